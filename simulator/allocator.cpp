#include "simulator/allocator.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cost/frameworks/target.hpp"

namespace tp_plan {
namespace {

/// Whether the forward pass has tp collectives. The allocator then caches more, because it frees
/// blocks late if another stream has used them.
bool communicates_in_layers(const StageProgram& stage_program) {
  return std::ranges::any_of(
      counted_instructions(stage_program), [](const CountedInstruction& counted) {
        const auto* collective = std::get_if<Collective>(&counted.instruction->action);
        return collective != nullptr && collective->usage.purpose == Purpose::Tensor &&
               counted.task->phase == Phase::Forward;
      });
}

std::int64_t largest_passing_bytes(const StageProgram& stage_program) {
  std::int64_t largest = 0;
  for (const Buffer& buffer : stage_program.buffers) {
    if (!is_lasting(buffer.region) && buffer.kind != MemoryKind::Optimizer)
      largest = std::max(largest, buffer.bytes);
  }
  return largest;
}

/// The weight bytes of the largest trained layer. Experts do not count, nor do buckets with few
/// parameters, such as an embedding table.
std::int64_t layer_weight_bytes(const StageProgram& stage_program) {
  constexpr std::size_t kLeastMatrices = 3;
  std::int64_t largest = 0;
  for (const BucketEntry& bucket : stage_program.buckets) {
    if (bucket.gradient && bucket.parameters.size() >= kLeastMatrices &&
        !bucket.parameters[0].layout.on_experts)
      largest = std::max(largest, bucket.weight.layout.bytes_of(bucket.elements));
  }
  return largest;
}

/// The tokens that pass through a layer in one prefill, read off the rows of a norm's output. It is
/// 0 in training.
std::int64_t prefill_tokens(const StageProgram& stage_program) {
  for (const CountedInstruction& counted : counted_instructions(stage_program)) {
    const auto* kernel = std::get_if<Kernel>(&counted.instruction->action);
    if (counted.task->pass != Pass::Prefill || kernel == nullptr ||
        kernel->kind != KernelKind::Norm)
      continue;
    const Operand& result = kernel->outputs[0];
    return stage_program.buffers[result.ref.buffer].bytes /
           result.layout.bytes_of(result.layout.shape.back());
  }
  return 0;
}

BytesByKind persistent_by_kind(const StageProgram& stage_program) {
  BytesByKind bytes{};
  for (const Buffer& buffer : stage_program.buffers) {
    if (buffer.region == Region::Persistent)
      bytes[ordinal(buffer.kind)] += buffer.bytes * buffer.copies;
  }
  return bytes;
}

/// Scales the peak down for chunked prefill, where only one chunk's activations are live. The
/// Program prefills a prompt in one piece, which is taken to cost the same time.
void keep_one_chunk(const StageProgram& stage_program, Platform platform, BytesByKind& peak) {
  const double share = live_prompt_share(platform, prefill_tokens(stage_program));
  const BytesByKind lasting = persistent_by_kind(stage_program);
  for (const MemoryKind kind : {MemoryKind::Activations, MemoryKind::Workspace}) {
    std::int64_t& bytes = peak[ordinal(kind)];
    bytes -= std::llround((1 - share) * static_cast<double>(bytes - lasting[ordinal(kind)]));
  }
}

/// The memory that gradients take while the optimizer casts them all at once to `bytes_each` bytes
/// an element. A shard is first copied into one flat tensor. Under ZeRO 3 they are cast in small
/// groups, and this is 0.
std::int64_t widened_gradient_bytes(const StageProgram& stage_program, double bytes_each) {
  double bytes = 0;
  for (const BucketEntry& bucket : stage_program.buckets) {
    if (bytes_each == 0 || !bucket.gradient || bucket.master.ref.on_host ||
        bucket.weight.layout.shape[0] < bucket.elements)
      continue;
    const std::int64_t own = bucket.master.layout.shape[0];
    const auto narrow = static_cast<double>(bytes_per_element(bucket.weight.layout.dtype));
    bytes += static_cast<double>(own * stage_program.buffers[bucket.master.ref.buffer].copies) *
             ((narrow < bytes_each ? bytes_each : 0) + ((own < bucket.elements ? 2 : 1) * narrow));
  }
  return std::llround(bytes);
}

std::int64_t sum_of(const BytesByKind& bytes) {
  return std::accumulate(bytes.begin(), bytes.end(), std::int64_t{0});
}

}  // namespace

StageMemory under_allocator(const StageProgram& stage_program, BytesByKind peak, int communicators,
                            Platform platform) {
  const DeviceSpec& device = platform.cluster.device;
  const auto part = [&](Coefficient coefficient, std::int64_t bytes = 1) -> std::int64_t {
    return std::llround(platform.target[coefficient] * static_cast<double>(bytes));
  };
  if (platform.target.traits.reads_in_chunks) keep_one_chunk(stage_program, platform, peak);
  if (const std::int64_t widened =
          widened_gradient_bytes(stage_program, platform.target[Coefficient::UpdateBytes]);
      widened > 0) {
    BytesByKind in_update = persistent_by_kind(stage_program);
    in_update[ordinal(MemoryKind::Gradients)] = widened;
    if (sum_of(in_update) > sum_of(peak)) peak = in_update;
  }
  peak[ordinal(MemoryKind::Workspace)] +=
      part(Coefficient::WorkspaceBytes) +
      part(Coefficient::LayerCopies, layer_weight_bytes(stage_program));
  const std::int64_t allocated = sum_of(peak);
  std::int64_t passing = allocated - stage_program.persistent_bytes;
  // Eager gradients and the update's scratch have the parameters' sizes, step after step, so their
  // blocks are reused whole.
  if (platform.target.traits.eager_modules) {
    const BytesByKind lasting = persistent_by_kind(stage_program);
    for (const MemoryKind kind : {MemoryKind::Gradients, MemoryKind::Optimizer})
      passing -= std::max<std::int64_t>(0, peak[ordinal(kind)] - lasting[ordinal(kind)]);
    passing = std::max<std::int64_t>(0, passing);
  }
  const std::int64_t largest = largest_passing_bytes(stage_program);
  const std::int64_t held = allocated + part(Coefficient::Fragmentation, passing);
  const std::int64_t outside =
      device.context_bytes + part(Coefficient::ContextBytes) + stage_program.library_bytes +
      part(Coefficient::Communicators, communicators * device.communicator_bytes);
  const std::int64_t headroom =
      part(Coefficient::HeadroomShare, passing) + part(Coefficient::HeadroomLargest, largest);
  const std::int64_t room = device.memory_bytes - held - outside;
  if (headroom > room)
    return {allocated, held + headroom, held + headroom + outside, peak, device.memory_bytes};
  const std::int64_t cached = std::min(
      room,
      part(Coefficient::CachedShare, allocated) + part(Coefficient::CachedLargest, largest) +
          (communicates_in_layers(stage_program) ? part(Coefficient::CachedUnderTp, passing) : 0));
  return {allocated, held + cached, held + cached + outside, peak, device.memory_bytes,
          cached,    headroom};
}

}  // namespace tp_plan
