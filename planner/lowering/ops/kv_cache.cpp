#include "planner/lowering/ops/kv_cache.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "planner/lowering/ops/local_attention.hpp"
#include "program/attention.hpp"

namespace tp_plan {

std::int64_t expected_keys(const Plan& plan, std::int64_t capacity, std::int64_t ratio) {
  constexpr std::int64_t kSamples = 16;
  const Inference& inference = inference_of(plan.workload);
  const std::int64_t multiple =
      plan.cluster.device.kind == DeviceKind::Gpu && plan.target->traits.own_backend
          ? kCachedKeysMultiple
          : 1;
  std::int64_t total = 0;
  for (std::int64_t sample = 0; sample < kSamples; ++sample) {
    const std::int64_t decode_step =
        1 + ((inference.output_len - 1) * ((2 * sample) + 1) / (2 * kSamples));
    total += std::min(capacity, round_up(inference.input_len + decode_step, multiple) / ratio);
  }
  return std::max<std::int64_t>(1, ceil_div(total, kSamples));
}

void lower_cache_write(const OperatorCall& call, const Operand& entries, int state,
                       std::int64_t ratio, Emitter& emitter) {
  emitter.kernel(KernelKind::CacheWrite, {entries, call.state[0]},
                 {accumulating(call.state[state])},
                 CacheOptions{emitter.options.pass == Pass::Decode, ratio});
}

void lower_cache_writes(const OperatorCall& call, const std::vector<Operand>& entries,
                        Emitter& emitter) {
  for (int i = 0; i < length(entries); ++i) lower_cache_write(call, entries[i], 1 + i, 1, emitter);
}

void lower_cached_attention(OperatorCall& call, AttentionOptions options, Emitter& emitter) {
  const TensorLayout& query = call.inputs[0].layout;
  options.value_size = call.output.layout.shape.back();
  const AttentionSize size =
      cached_attention_size(largest_shard(query, emitter.mesh),
                            largest_shard(call.state[1].layout, emitter.mesh), options);
  options.expected_keys = expected_keys(emitter.plan, size.seq);
  // CPU ranks hold the scores of one KV head there, also when they run a GPU's Program.
  std::int64_t floats = size.group * size.seq;
  if (emitter.plan.cluster.device.kind == DeviceKind::Gpu)
    floats = std::max(floats, CacheSplits::workspace(size));
  if (!emitter.traits.own_backend) floats = 1;
  call.stash = {emitter.allocate(row_statistics(call.output.layout, 1))};
  emitter.kernel(
      !emitter.traits.own_backend ? KernelKind::PagedAttention : KernelKind::CachedAttention,
      {call.inputs[0], call.state[1], call.state.back(), call.state[0]},
      {call.output, call.stash[0], emitter.allocate_flat(DType::Fp32, floats)}, options);
  lower_sinks(call, options, emitter);
}

}  // namespace tp_plan
