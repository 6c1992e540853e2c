#include "planner/search/training/layer_kinds.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"

namespace tp_plan {

LayerKinds::LayerKinds(const Graph& graph)
    : graph_(&graph), layers_(total_layers(graph)), typical_(typical_blocks(graph)) {
  for (int block = 0; block < length(graph.blocks); ++block)
    kinds_.push_back({block, can_recompute(graph, block)});
  for (const LayerRun& run : graph.layers) {
    runs_.insert(runs_.end(), run.count, length(whole_));
    whole_.push_back({run});
    for (Kind& kind : kinds_) {
      for (int layer = 0; layer < run.count; ++layer)
        kind.before.push_back(kind.before.back() + (kind.block == run.block ? 1 : 0));
    }
  }
  for (const Tensor& tensor : graph.tensors) {
    if (tensor.role != TensorRole::Parameter || tensor.block >= 0) continue;
    for (const Use use : tensor.uses) kinds_[graph.ops[use.op].block].uses_shared = true;
  }
}

std::vector<int> typical_blocks(const Graph& graph) {
  constexpr double kMostDifference = 0.1;
  std::vector<double> parameters(graph.blocks.size());
  for (const Tensor& tensor : graph.tensors) {
    if (tensor.role == TensorRole::Parameter && tensor.block >= 0)
      parameters[tensor.block] += static_cast<double>(element_count(graph.shape_of(tensor.dims)));
  }
  const std::vector<int> blocks = graph.blocks_in_order();
  const int most = std::ranges::max(blocks, {}, [&](int block) {
    return can_recompute(graph, block) ? graph.layer_count(block) : 0;
  });
  std::vector typical = {most};
  for (const int block : blocks) {
    if (block != most && can_recompute(graph, block) &&
        std::abs(parameters[block] - parameters[most]) <= kMostDifference * parameters[most])
      typical.push_back(block);
  }
  return typical;
}

}  // namespace tp_plan
