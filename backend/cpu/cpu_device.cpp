#include "backend/cpu/cpu_device.hpp"

#include <sys/mman.h>

#include <cstring>
#include <utility>

#include "backend/cpu/dense_call.hpp"
#include "backend/cpu/fused_matmul.hpp"
#include "backend/cpu/kernels.hpp"
#include "backend/cpu/reduction.hpp"
#include "core/arithmetic.hpp"
#include "core/error.hpp"
#include "core/precision.hpp"
#include "core/units.hpp"

namespace tp_plan {

namespace {

void compute(const KernelCall& call, cpu::ThreadPool& pool) {
  switch (call.kernel->kind) {
    case KernelKind::Matmul: cpu::fused_matmul(call, pool); break;
    case KernelKind::TiledAttention:
    case KernelKind::Attention: cpu::attention(call, pool); break;
    case KernelKind::TiledAttentionBackward:
    case KernelKind::AttentionBackward: cpu::attention_backward(call, pool); break;
    case KernelKind::Norm: cpu::norm(call, pool); break;
    case KernelKind::NormBackward: cpu::norm_backward(call); break;
    case KernelKind::Activation: cpu::activation(call, pool); break;
    case KernelKind::ActivationBackward: cpu::activation_backward(call, pool); break;
    case KernelKind::Rotary: cpu::rotary(call); break;
    case KernelKind::Embedding: cpu::embedding(call); break;
    case KernelKind::EmbeddingBackward: cpu::embedding_backward(call); break;
    case KernelKind::Add: cpu::add(call); break;
    case KernelKind::Sum: cpu::sum(call); break;
    case KernelKind::Permute: cpu::permute(call); break;
    case KernelKind::Copy: cpu::copy(call); break;
    case KernelKind::Pack: cpu::pack(call); break;
    case KernelKind::Unpack: cpu::unpack(call); break;
    case KernelKind::Zero: cpu::start_sum(call.outputs[0]); break;
    case KernelKind::Dropout: cpu::dropout(call); break;
    case KernelKind::RowMax: cpu::row_max(call, pool); break;
    case KernelKind::RowSums: cpu::row_sums(call, pool); break;
    case KernelKind::CrossEntropy: cpu::cross_entropy(call); break;
    case KernelKind::CrossEntropyBackward: cpu::cross_entropy_backward(call, pool); break;
    case KernelKind::SquareSum: cpu::square_sum(call, pool); break;
    case KernelKind::Scale: cpu::scale(call); break;
    case KernelKind::AdamW: cpu::adamw(call, pool); break;
    case KernelKind::Route: cpu::route(call); break;
    case KernelKind::RouteBackward: cpu::route_backward(call); break;
    case KernelKind::Dispatch: cpu::dispatch(call); break;
    case KernelKind::Combine: cpu::combine(call); break;
    case KernelKind::MergeAttention: cpu::merge_attention(call); break;
    case KernelKind::Sgd: cpu::sgd(call); break;
    case KernelKind::AttentionSink: cpu::sink(call); break;
    case KernelKind::AttentionSinkBackward: cpu::sink_backward(call); break;
    case KernelKind::Join: cpu::join(call); break;
    case KernelKind::Slice: cpu::slice(call); break;
    case KernelKind::CacheWrite: cpu::cache_write(call); break;
    case KernelKind::CachedAttention: cpu::cached_attention(call, pool); break;
    case KernelKind::ExpertMatmul: cpu::expert_matmul(call, pool); break;
    case KernelKind::ExpertSum: cpu::expert_sum(call); break;
    case KernelKind::CountChoices: cpu::count_choices(call); break;
    case KernelKind::Balance: cpu::balance(call); break;
    case KernelKind::LastToken: cpu::last_token(call); break;
    case KernelKind::RowBest: cpu::row_best(call); break;
    case KernelKind::Sample: cpu::sample(call); break;
    case KernelKind::Latest: cpu::latest(call); break;
    case KernelKind::Advance: cpu::advance(call); break;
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
    case KernelKind::Elementwise:
    case KernelKind::Rowwise:
    case KernelKind::RowwiseBackward:
    case KernelKind::Unfold:
    case KernelKind::Fold:
    case KernelKind::Concat:
    case KernelKind::TableRotary:
    case KernelKind::MuonMomentum:
    case KernelKind::MuonNormalise:
    case KernelKind::MuonUpdate: cpu::portable_kernel(call, pool); break;
    case KernelKind::Custom:
    case KernelKind::Softmax:
    case KernelKind::PagedAttention:
    case KernelKind::Stall: fail_invariant("a kernel that no device runs was launched");
  }
}

}  // namespace

std::int64_t CpuDevice::widening_bytes(const StageProgram& stage_program, const Mesh& mesh) {
  std::int64_t most = 0;
  for (const CountedInstruction& counted : counted_instructions(stage_program)) {
    const auto* kernel = std::get_if<Kernel>(&counted.instruction->action);
    if (kernel == nullptr) continue;
    std::int64_t bytes = 0;
    for (const auto* operands : {&kernel->inputs, &kernel->outputs}) {
      for (const Operand& operand : *operands) {
        if (is_half(operand.layout.dtype)) bytes += 2 * largest_shard_bytes(operand.layout, mesh);
      }
    }
    most = std::max(most, bytes);
  }
  return most;
}

std::byte* CpuDevice::prepare(const Program& program, int rank) {
  const StageProgram& stage_program = program.stage_program_of(rank);
  arena_.reset();
  timers_.assign(counted_instructions(stage_program).size(), 0);
  finished_ = 0;
  widened_.resize(widening_bytes(stage_program, program.mesh) / sizeof(float));
  const std::int64_t bytes = stage_program.arena_bytes() + stage_program.host_bytes;
  constexpr std::int64_t kHugePage = 2 << 20;
  constexpr std::int64_t kPage = 4 << 10;
  const std::int64_t alignment = bytes >= kHugePage ? kHugePage : kPage;
  const std::int64_t size = round_up(std::max<std::int64_t>(bytes, 1), alignment);
  arena_.reset(static_cast<std::byte*>(std::aligned_alloc(alignment, size)));
  if (!arena_) throw RunError("a rank could not allocate its " + format_bytes(bytes));
  madvise(arena_.get(), size, MADV_HUGEPAGE);  // This is only a hint, so it may fail.
  // Touching the pages now keeps page faults out of the timings. The bytes spell NaN, which exposes
  // any read of memory that was never written.
  std::memset(arena_.get(), 0xFF, size);
  std::memset(arena_.get(), 0, stage_program.persistent_bytes);
  host_ = arena_.get() + stage_program.arena_bytes();
  std::memset(host_, 0, stage_program.host_bytes);
  return arena_.get();
}

void CpuDevice::upload(std::byte* data, std::span<const std::byte> host) {
  std::memcpy(data, host.data(), host.size());
}

void CpuDevice::download(std::span<std::byte> host, const std::byte* data) {
  std::memcpy(host.data(), data, host.size());
}

void CpuDevice::end_instruction(int timer) {
  timers_.at(timer) += clock_.seconds() - instruction_start_s_;
  ++finished_;
}

std::vector<double> CpuDevice::take_timers() {
  return std::exchange(timers_, std::vector<double>(timers_.size()));
}

void CpuDevice::launch(const KernelCall& call) {
  if (cpu::DenseCall::is_needed(call)) {
    const cpu::DenseCall dense(call);
    launch(dense.call());
    dense.write_back();
    return;
  }
  if (widened_.empty()) {
    compute(call, pool_);
    return;
  }
  KernelCall wide = call;
  float* unused = widened_.data();
  const auto redirect = [&](Shard& shard, bool is_read) {
    if (!is_half(shard.dtype())) return;
    const std::span values(unused, shard.box.size());
    if (is_read) widen(shard.dtype(), shard.data, values);
    shard.data = reinterpret_cast<std::byte*>(unused);
    unused += values.size();
  };
  for (Shard& input : wide.inputs) redirect(input, true);
  for (Shard& output : wide.outputs) redirect(output, output.accumulate);
  compute(wide, pool_);
  for (int i = 0; i < length(call.outputs); ++i) {
    const Shard& output = call.outputs[i];
    if (is_half(output.dtype()))
      narrow(output.dtype(), std::span(cpu::floats(wide.outputs[i]), output.box.size()),
             output.data);
  }
}

void CpuDevice::copy(std::byte* destination, const std::byte* source, std::int64_t bytes) {
  if (destination != source) std::memcpy(destination, source, bytes);
}

void CpuDevice::reduce(const PeerReduction& reduction) { reduce_on_host(reduction); }

}  // namespace tp_plan
