#include "backend/cuda/cuda_device.hpp"

#include <cstring>
#include <functional>
#include <utility>

#include "backend/cuda/checks.hpp"
#include "backend/runtime/gpus.hpp"
#include "core/error.hpp"

namespace tp_plan::cuda {
namespace {

constexpr std::int64_t kBlasWorkspaceBytes = 32 << 20;  // what cuBLAS recommends for Hopper
constexpr std::int64_t kPeerTotalsBytes = 1 << 20;
constexpr std::int64_t kLossScalesStart = kGpuScratchBytes - kBufferAlignment;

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
  queue_ = {stream,
            blas_.get(),
            floats(kPartialsStart, kLossScalesStart),
            attribute(cudaDevAttrMultiProcessorCount, gpu_),
            {scratch_.get(), kBlasWorkspaceBytes},
            floats(kLossScalesStart, kGpuScratchBytes).part(0, kLossScales).read_only()};
}

void CudaDevice::begin_step(const StepContext& context) {
  timeline_->set_timed(context.is_timed);
  const std::array<float, kLossScales> scales = {context.label_scale, context.gradient_scale};
  if (std::exchange(loss_scales_, scales) == scales) return;
  // The host need not wait, as the source stays as it is until the step has ended.
  check(cudaMemcpyAsync(scratch_.get() + kLossScalesStart, loss_scales_.data(), sizeof loss_scales_,
                        cudaMemcpyHostToDevice, queue_.stream),
        "cudaMemcpyAsync");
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
  const KernelKind kind = call.kernel->kind;
  if (kind == KernelKind::Attention || kind == KernelKind::AttentionBackward) {
    fused_->run(call);
  } else {
    launch_kernel(queue_, call);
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
