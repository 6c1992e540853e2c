#include "planner/lowering/library_buffers.hpp"

#include "cost/frameworks/target.hpp"
#include "planner/fast_settings.hpp"

namespace tp_plan {

std::int64_t library_bytes(const Plan& plan) {
  // One buffer for each collective of a layer's four GEMMs, forward and backward.
  constexpr std::int64_t kOverlapBuffers = 8;
  constexpr std::int64_t kDeepEpBytes = std::int64_t{1} << 30U;
  const Graph& graph = plan.graph;
  const Layout& layout = plan.layout;
  const int stream = graph.blocks[graph.loss().block].input;
  if (stream < 0) return 0;
  // The activations between two layers, for one micro-batch of a replica.
  const std::int64_t whole = element_count(graph.shape_of(graph.tensors[stream].dims)) /
                             layout.replicas() * bytes_per_element(plan.workload.dtype);
  const std::int64_t bytes = overlaps_tp(plan) ? kOverlapBuffers * whole : 0;
  const Dispatcher dispatcher = dispatcher_of(plan);
  if (dispatcher == Dispatcher::DeepEp) return bytes + kDeepEpBytes;
  // HybridEP has room for every token of the group to come to one rank.
  if (dispatcher == Dispatcher::HybridEp)
    return bytes + (whole / layout.tp() * layout.ep * layout.expert_tp);
  return bytes;
}

}  // namespace tp_plan
