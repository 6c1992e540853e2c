#include "planner/lowering/passes/engine_memory.hpp"

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>

#include "planner/kv_cache.hpp"
#include "planner/lowering/passes/expert_padding.hpp"
#include "planner/paged_cache.hpp"

namespace tp_plan {
namespace {

/// Each kind of rotation has a table. Linear and dynamic scaling stretch it over more positions.
double rotary_table_bytes(const Plan& plan) {
  const Graph& graph = plan.graph;
  std::set<std::tuple<double, double, std::size_t>> tables;
  double entries = 0;
  for (const Operator& op : graph.ops) {
    if (op.kind != OpKind::Rotary) continue;
    const auto& rotation = op.as<Rotation>();
    const RotaryScaling& scaling = rotation.scaling;
    const std::int64_t width = graph.dims[graph.tensors[op.output].dims.back()].size;
    const std::size_t pairs = rotation.frequencies(width, plan.workload.seq_len).size();
    const bool stretches =
        scaling.dynamic || (scaling.original_length == 0 && scaling.divisors.empty());
    if (tables.emplace(rotation.theta, scaling.factor, pairs).second)
      entries += 2.0 * static_cast<double>(pairs) * (stretches ? scaling.factor : 1);
  }
  return entries *
         static_cast<double>(graph.trained_seq_len * bytes_per_element(plan.workload.dtype));
}

double stage_expert_padding(const std::vector<Segment>& segments, const Emitter& emitter) {
  std::int64_t bytes = 0;
  for (const Operator& op : emitter.graph.ops) {
    if (op.kind != OpKind::Experts) continue;
    for (const Segment& segment : segments) {
      if (segment.run.block == op.block)
        bytes += segment.run.count * expert_padding_bytes(op, emitter);
    }
  }
  return static_cast<double>(bytes);
}

}  // namespace

double added_weight_bytes(const std::vector<Segment>& segments, const Emitter& emitter) {
  return (emitter.traits.tabulates_rotary ? rotary_table_bytes(emitter.plan) : 0) +
         stage_expert_padding(segments, emitter);
}

void add_engine_memory(const std::vector<Segment>& segments, ProgramRecorder& emitter) {
  const auto declare = [&](const char* name, MemoryKind kind, double bytes) {
    if (bytes > 0)
      emitter.declare(
          emitter.on_each_rank(DType::Byte, {std::llround(bytes)}),
          {.name = name, .kind = kind, .region = Region::Persistent, .indexing = Indexing::None});
  };
  if (emitter.traits.tabulates_rotary)
    declare("the rotary table", MemoryKind::Weights, rotary_table_bytes(emitter.plan));
  if (emitter.traits.pads_cache_groups)
    declare("the cache's padding", MemoryKind::KvCache,
            static_cast<double>(cache_padding_bytes(emitter.plan, segments) *
                                cache_slots(emitter.plan)));
  int layers = 0;
  for (const Segment& segment : segments) layers += segment.run.count;
  declare("the graphs and the sampler's logits", MemoryKind::Workspace,
          engine_bytes_for_sequences(emitter.plan, layers,
                                     segments.back().run.block == emitter.graph.loss().block));
  declare("the experts' padding", MemoryKind::Weights, stage_expert_padding(segments, emitter));
}

}  // namespace tp_plan
