#include "planner/lowering/ops/attention.hpp"

#include <algorithm>
#include <cmath>

#include "planner/lowering/ops/biased_attention.hpp"
#include "planner/lowering/ops/context_parallel_attention.hpp"
#include "planner/lowering/ops/kv_cache.hpp"
#include "planner/sample_lengths.hpp"

namespace tp_plan {
namespace {

void attention_forward(const Operator& op, OperatorCall& call, Emitter& emitter) {
  const AttentionOptions options = attention_options(call, emitter);
  if (emitter.options.pass != Pass::Training)
    lower_cache_writes(call, {call.inputs[1], call.inputs[2]}, emitter);
  if (emitter.options.pass == Pass::Decode) {
    lower_cached_attention(call, options, emitter);
  } else if (op.as<AttentionAttributes>().has_bias) {
    lower_biased_attention(call, options, emitter);
  } else {
    lower_attention(call, options, emitter);
  }
}

void attention_gradients(const Operator& op, OperatorCall& call, Emitter& emitter) {
  const auto lower = op.as<AttentionAttributes>().has_bias ? lower_biased_attention_backward
                                                           : lower_attention_backward;
  lower(call, attention_options(call, emitter), emitter);
}

}  // namespace

AttentionOptions attention_options(const OperatorCall& call, const Emitter& emitter) {
  const Operator& op = emitter.graph.ops[call.op];
  const auto& attention = op.as<AttentionAttributes>();
  const auto head_size = static_cast<double>(call.inputs[0].layout.shape.back());
  const Workload& workload = emitter.plan.workload;
  const Dims& query = emitter.graph.tensors[op.inputs[0]].dims;
  const int tokens = 1 - query.index_of(kBatchDim);
  const int key_dim = emitter.graph.key_dim(op);
  const std::int64_t key_len = key_dim == query[tokens] ? 0 : emitter.graph.dims[key_dim].size;
  ScoreRules rules = attention.scores;
  if (query[tokens] == kSeqDim && key_len == 0) {
    rules = rules.within(emitter.options.pass == Pass::Prefill ? inference_of(workload).input_len
                                                               : workload.seq_len);
    if (const std::int64_t packed = packed_window(workload);
        packed > 0 && packed < workload.seq_len)
      rules.window = rules.window > 0 ? std::min(rules.window, packed) : packed;
  }
  return {tokens,
          attention.causal,
          attention.scale.value_or(1 / std::sqrt(head_size)),
          dropout_options(call.op, emitter),
          {},
          rules,
          call.output.layout.shape.back(),
          0,
          key_len};
}

const OperatorLowering kAttentionLowering{
    .forward = attention_forward,
    .input_gradients = attention_gradients,
    .parameter_gradients = no_parameter_gradients,
};

}  // namespace tp_plan
