#include "planner/lowering/ops/attention.hpp"

#include <algorithm>
#include <cmath>

#include "planner/lowering/ops/context_parallel_attention.hpp"
#include "planner/lowering/ops/kv_cache.hpp"
#include "planner/sample_lengths.hpp"

namespace tp_plan {
namespace {

void attention_forward(const Operator&, OperatorCall& call, Emitter& emitter) {
  const AttentionOptions options = attention_options(call, emitter);
  if (emitter.options.pass != Pass::Training)
    lower_cache_writes(call, {call.inputs[1], call.inputs[2]}, emitter);
  if (emitter.options.pass == Pass::Decode) {
    lower_cached_attention(call, options, emitter);
  } else {
    lower_attention(call, options, emitter);
  }
}

void attention_gradients(const Operator&, OperatorCall& call, Emitter& emitter) {
  lower_attention_backward(call, attention_options(call, emitter), emitter);
}

}  // namespace

AttentionOptions attention_options(const OperatorCall& call, const Emitter& emitter) {
  const Operator& op = emitter.graph.ops[call.op];
  const auto& attention = op.as<AttentionAttributes>();
  const auto head_size = static_cast<double>(call.inputs[0].layout.shape.back());
  const Workload& workload = emitter.plan.workload;
  ScoreRules rules = attention.scores.within(
      emitter.options.pass == Pass::Prefill ? inference_of(workload).input_len : workload.seq_len);
  if (const std::int64_t packed = packed_window(workload); packed > 0 && packed < workload.seq_len)
    rules.window = rules.window > 0 ? std::min(rules.window, packed) : packed;
  return {emitter.graph.tensors[op.inputs[0]].dims.index_of(kSeqDim),
          attention.causal,
          attention.scale.value_or(1 / std::sqrt(head_size)),
          dropout_options(call.op, emitter),
          {},
          rules,
          call.output.layout.shape.back()};
}

const OperatorLowering kAttentionLowering{
    .forward = attention_forward,
    .input_gradients = attention_gradients,
    .parameter_gradients = no_parameter_gradients,
};

}  // namespace tp_plan
