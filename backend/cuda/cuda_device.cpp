#include "backend/cuda/cuda_device.hpp"

#include <cstring>
#include <functional>

#include "backend/cuda/checks.hpp"
#include "backend/runtime/gpus.hpp"
#include "core/error.hpp"

namespace tp_plan::cuda {
namespace {

constexpr std::int64_t kBlasWorkspaceBytes = 32 << 20;  // what cuBLAS recommends for Hopper
constexpr std::int64_t kPeerTotalsBytes = 1 << 20;

}  // namespace

CudaDevice::~CudaDevice() {
  if (arena_ || scratch_) check_release(cudaSetDevice(gpu_), "cudaSetDevice");
}

void CudaDevice::make_current() { check(cudaSetDevice(gpu_), "cudaSetDevice"); }

std::byte* CudaDevice::prepare(const Program& program, int rank) {
  const StageProgram& stage_program = program.stage_program_of(rank);
  fused_.reset();
  arena_.reset();
  host_.reset();
  arena_ = allocate(stage_program.arena_bytes());
  host_bytes_ = stage_program.host_bytes;
  if (host_bytes_ > 0) {
    host_ = allocate_pinned(host_bytes_);
    std::memset(host_.get(), 0, host_bytes_);
  }
  if (!timeline_) open();
  timeline_->serve(stage_program);
  fused_.emplace(program, rank, queue_.stream);
  clear(queue_, {arena_.get(), stage_program.persistent_bytes});
  timeline_->wait_for(queue_.stream);
  return arena_.get();
}

void CudaDevice::open() {
  scratch_ = allocate(kGpuScratchBytes);
  cudaStream_t stream = timeline_.emplace().stream(kComputeStream);
  blas_ = make_blas(stream, {scratch_.get(), kBlasWorkspaceBytes});
  recorder_.emplace(*timeline_);

  const auto floats = [&](std::int64_t from, std::int64_t to) {
    return Span<float>{reinterpret_cast<float*>(scratch_.get() + from), (to - from) / 4};
  };
  constexpr std::int64_t kPartialsStart = kBlasWorkspaceBytes + kPeerTotalsBytes;
  peer_totals_ = floats(kBlasWorkspaceBytes, kPartialsStart);
  queue_ = {stream, blas_.get(), floats(kPartialsStart, kGpuScratchBytes),
            attribute(cudaDevAttrMultiProcessorCount, gpu_)};
}

bool CudaDevice::is_on_host(const std::byte* data) const {
  const std::less<> before;
  return host_ && !before(data, host_.get()) && before(data, host_.get() + host_bytes_);
}

void CudaDevice::upload(std::byte* data, std::span<const std::byte> host) {
  if (is_on_host(data)) {
    timeline_->wait_for_all();
    std::memcpy(data, host.data(), host.size());
    return;
  }
  check(cudaMemcpyAsync(data, host.data(), host.size(), cudaMemcpyHostToDevice, queue_.stream),
        "cudaMemcpyAsync");
  timeline_->wait_for(queue_.stream);
}

void CudaDevice::download(std::span<std::byte> host, const std::byte* data) {
  timeline_->wait_for_all();
  if (is_on_host(data)) {
    std::memcpy(host.data(), data, host.size());
    return;
  }
  check(cudaMemcpyAsync(host.data(), data, host.size(), cudaMemcpyDeviceToHost, queue_.stream),
        "cudaMemcpyAsync");
  timeline_->wait_for(queue_.stream);
}

void CudaDevice::launch(const KernelCall& call) {
  ensure(timeline_->current_stream() == queue_.stream,
         "kernels share the compute stream's scratch");
  switch (call.kernel->kind) {
    case KernelKind::Matmul: matmul(queue_, call); break;
    case KernelKind::Attention:
    case KernelKind::AttentionBackward: fused_->run(call); break;
    case KernelKind::TiledAttention: tiled_attention(queue_, call); break;
    case KernelKind::TiledAttentionBackward: tiled_attention_backward(queue_, call); break;
    case KernelKind::Norm: norm(queue_, call); break;
    case KernelKind::NormBackward: norm_backward(queue_, call); break;
    case KernelKind::Activation: activation(queue_, call); break;
    case KernelKind::ActivationBackward: activation_backward(queue_, call); break;
    case KernelKind::Rotary: rotary(queue_, call); break;
    case KernelKind::Embedding: embedding(queue_, call); break;
    case KernelKind::EmbeddingBackward: embedding_backward(queue_, call); break;
    case KernelKind::Add: add(queue_, call); break;
    case KernelKind::Sum: sum(queue_, call); break;
    case KernelKind::Permute: permute(queue_, call); break;
    case KernelKind::Copy: cuda::copy(queue_, call); break;
    case KernelKind::Pack: pack(queue_, call); break;
    case KernelKind::Unpack: unpack(queue_, call); break;
    case KernelKind::Zero: start_sum(queue_, output(call.outputs[0])); break;
    case KernelKind::Dropout: dropout(queue_, call); break;
    case KernelKind::RowMax: row_max(queue_, call); break;
    case KernelKind::RowSums: row_sums(queue_, call); break;
    case KernelKind::CrossEntropy: cross_entropy(queue_, call); break;
    case KernelKind::CrossEntropyBackward: cross_entropy_backward(queue_, call); break;
    case KernelKind::SquareSum: square_sum(queue_, call); break;
    case KernelKind::Scale: scale(queue_, call); break;
    case KernelKind::AdamW: adamw(queue_, call); break;
    case KernelKind::Route: route(queue_, call); break;
    case KernelKind::RouteBackward: route_backward(queue_, call); break;
    case KernelKind::Dispatch: dispatch(queue_, call); break;
    case KernelKind::Combine: combine(queue_, call); break;
    case KernelKind::MergeAttention: merge_attention(queue_, call); break;
    case KernelKind::Sgd: sgd(queue_, call); break;
    case KernelKind::AttentionSink: sink(queue_, call); break;
    case KernelKind::AttentionSinkBackward: sink_backward(queue_, call); break;
    case KernelKind::Join: join(queue_, call); break;
    case KernelKind::Slice: slice(queue_, call); break;
    case KernelKind::CacheWrite: cache_write(queue_, call); break;
    case KernelKind::CachedAttention: cached_attention(queue_, call); break;
    case KernelKind::ExpertMatmul: expert_matmul(queue_, call); break;
    case KernelKind::LastToken: last_token(queue_, call); break;
    case KernelKind::RowBest: row_best(queue_, call); break;
    case KernelKind::Sample: sample(queue_, call); break;
    case KernelKind::Latest: latest(queue_, call); break;
    case KernelKind::Advance: advance(queue_, call); break;
    case KernelKind::Product:
    case KernelKind::InverseRoot:
    case KernelKind::Edges:
    case KernelKind::Convolution:
    case KernelKind::ConvolutionWeights:
    case KernelKind::Pool:
    case KernelKind::PoolBackward:
    case KernelKind::PoolBias:
    case KernelKind::Recurrence:
    case KernelKind::RecurrenceBackward:
    case KernelKind::Indexer:
    case KernelKind::SparseAttention:
    case KernelKind::SparseAttentionBackward:
    case KernelKind::StreamWeights:
    case KernelKind::StreamWeightsBackward:
    case KernelKind::MixStreams:
    case KernelKind::MixStreamsBackward:
    case KernelKind::AttentionResidual:
    case KernelKind::AttentionResidualBackward:
    case KernelKind::CloseExperts:
    case KernelKind::ScaleChoices:
    case KernelKind::ScaleChoicesBackward:
    case KernelKind::TakePositions:
    case KernelKind::PutPositions:
    case KernelKind::MuonMomentum:
    case KernelKind::MuonNormalise:
    case KernelKind::MuonUpdate: portable_kernel(queue_, call); break;
    case KernelKind::Custom:
    case KernelKind::Softmax:
    case KernelKind::PagedAttention:
    case KernelKind::Stall: fail_invariant("a kernel that no device runs was launched");
  }
}

void CudaDevice::copy(std::byte* destination, const std::byte* source, std::int64_t bytes) {
  if (destination == source || bytes == 0) return;
  cudaMemcpyKind kind = is_on_host(source) ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToDevice;
  if (is_on_host(destination)) kind = cudaMemcpyDeviceToHost;
  check(cudaMemcpyAsync(destination, source, bytes, kind, timeline_->current_stream()),
        "cudaMemcpyAsync");
}

void CudaDevice::reduce(const PeerReduction& reduction) {
  reduce_peers({timeline_->current_stream(), nullptr, peer_totals_, queue_.multiprocessors},
               reduction);
}

std::int64_t CudaDevice::finished_instructions() {
  // This must not throw, because it is called after failures too.
  check_release(cudaSetDevice(gpu_), "cudaSetDevice");
  return timeline_->finished_instructions();
}

}  // namespace tp_plan::cuda
