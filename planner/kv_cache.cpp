#include "planner/kv_cache.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "cost/frameworks/target.hpp"
#include "models/ops/operator_type.hpp"

namespace tp_plan {

std::vector<TensorLayout> cache_layouts(const Plan& plan, const Operator& op,
                                        const Strategy& strategy) {
  std::vector<TensorLayout> layouts;
  for (const auto& [shape, sharded_like, type] :
       type_of(op.kind).sequence_state(plan.graph, op, plan.workload.seq_len)) {
    // The input's seq and batch become one dimension of slots.
    Sharding sharding = as_stored(input_sharding(op.rule, strategy, sharded_like));
    for (Placement& placement : sharding) {
      if (placement.kind == PlacementKind::Split && placement.dim < shape.size()) --placement.dim;
    }
    DType dtype = type == StateType::Fp32 ? DType::Fp32 : plan.workload.dtype;
    if (type == StateType::KvCache) dtype = inference_of(plan.workload).kv_dtype;
    // The engines fix the type of an indexer's keys, whatever that of the cache.
    if (op.kind == OpKind::Indexer && !plan.target->traits.own_backend)
      dtype = op.as<IndexerOptions>().weighs_heads ? DType::Fp8 : plan.workload.dtype;
    layouts.push_back({dtype, Shape{plan.layout.dp * cache_slots(plan)} + shape, sharding});
  }
  return layouts;
}

bool reads_earlier_cache(const Graph& graph, const Operator& op) {
  return graph.shares_cache(op) && graph.tensors[op.inputs[1]].block != op.block;
}

std::int64_t cache_bytes(const Plan& plan, int block) {
  const Mesh mesh = plan.layout.mesh();
  std::int64_t bytes = 0;
  for (const int index : plan.graph.blocks[block].ops) {
    const Operator& op = plan.graph.ops[index];
    if (reads_earlier_cache(plan.graph, op)) continue;
    for (const TensorLayout& layout : cache_layouts(plan, op, plan.strategies[index]))
      bytes += largest_shard_bytes(layout, mesh);
  }
  return bytes / cache_slots(plan);
}

double captured_share(std::int64_t sequences) {
  constexpr double kCapturedSequences = 256;  // few graphs are captured for larger batches
  return std::min(1.0, static_cast<double>(sequences) / kCapturedSequences);
}

double engine_bytes_for_sequences(const Plan& plan, int layers, bool samples_tokens) {
  const Graph& graph = plan.graph;
  const std::int64_t sequences = std::max(cache_slots(plan), kLeastServedSequences);
  const auto vocabulary =
      static_cast<double>(graph.shape_of(graph.tensors[graph.loss().inputs[0]].dims).back());
  return (plan.target[Coefficient::GraphBytes] * layers * captured_share(sequences)) +
         (samples_tokens
              ? plan.target[Coefficient::SamplerBytes] * vocabulary * static_cast<double>(sequences)
              : 0);
}

}  // namespace tp_plan
