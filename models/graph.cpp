#include "models/graph.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <boost/graph/adjacency_list.hpp>
#include <boost/graph/connected_components.hpp>
#include <limits>

#include "core/arithmetic.hpp"
#include "models/ops/operator_type.hpp"

namespace tp_plan {
namespace {

template <class Counted>
std::int64_t count_parameters(const Graph& graph, const Counted& counted) {
  std::int64_t count = 0;
  for (const Tensor& tensor : graph.tensors) {
    if (tensor.role != TensorRole::Parameter || tensor.is_constant) continue;
    count += counted(tensor, element_count(graph.shape_of(tensor.dims))) *
             graph.layer_count(tensor.block);
  }
  return count;
}

}  // namespace

std::vector<std::string> Graph::labels(const Dims& list) const {
  std::vector<std::string> names;
  for (const int dim : list) names.push_back(dims[dim].name);
  return told_apart(names);
}

std::vector<std::string> Graph::factor_labels(const Operator& op) const {
  return labels(factor_dims(op.rule));
}

std::string Graph::full_name(int tensor) const {
  const Tensor& named = tensors[tensor];
  return named.block < 0 ? named.name : blocks[named.block].name + "." + named.name;
}

bool Graph::is_called(int tensor, const std::string& pattern) const {
  return fnmatch(pattern.c_str(), full_name(tensor).c_str(), 0) == 0 ||
         fnmatch(pattern.c_str(), tensors[tensor].name.c_str(), 0) == 0;
}

int Graph::layer_count(int block) const {
  if (block < 0) return 1;
  int count = 0;
  for (const LayerRun& run : layers) count += run.block == block ? run.count : 0;
  return count;
}

CheckpointView Graph::checkpoint_view(int parameter) const {
  const Tensor& tensor = tensors[parameter];
  if (tensor.checkpoint) return *tensor.checkpoint;
  const bool repeats = layer_count(tensor.block) > 1;
  const Shape shape = shape_of(tensor.dims);
  return {repeats ? blocks[tensor.block].name + ".{layer}." + tensor.name : full_name(parameter),
          shape, 0, dense_strides(shape)};
}

std::vector<int> Graph::blocks_in_order() const {
  std::vector<int> order;
  for (const LayerRun& run : layers) {
    if (std::ranges::count(order, run.block) == 0) order.push_back(run.block);
  }
  return order;
}

void Graph::keep_one_of_each_block() {
  const std::vector<int> order = blocks_in_order();
  layers.clear();
  for (const int block : order) layers.push_back({block, 1, 0});
}

bool Graph::uses_dim(int dim) const {
  return std::ranges::any_of(tensors,
                             [&](const Tensor& tensor) { return tensor.dims.contains(dim); });
}

bool Graph::is_kept(int tensor) const {
  return std::ranges::any_of(tensors[tensor].uses, [&](const Use& use) {
    return ops[use.op].rule.keeps_input[use.input];
  });
}

bool Graph::has_experts() const {
  return std::ranges::count(ops, OpKind::Experts, &Operator::kind) > 0;
}

int Graph::expert_inner_dim(int parameter) const {
  const Use use = tensors[parameter].uses[0];
  return use.input == ops[use.op].rule.last_matrix ? 2 : 1;
}

bool Graph::is_router(const Operator& op) const {
  return std::ranges::any_of(tensors[op.output].uses, [&](const Use& use) {
    const OpKind kind = ops[use.op].kind;
    return kind == OpKind::TokenRouting || (kind == OpKind::Experts && use.input == 1);
  });
}

std::int64_t Graph::id_range(int tensor) const {
  std::int64_t range = std::numeric_limits<std::int32_t>::max();
  for (const Use& use : tensors[tensor].uses) {
    const Operator& op = ops[use.op];
    if (const std::optional<IdInput>& ids = type_of(op.kind).ids)
      range = std::min(range, ids->range(*this, op));
  }
  return range;
}

Dims factor_dims(const Rule& rule) {
  Dims dims;
  for (const Factor& factor : rule.factors) dims.push_back(factor.dim);
  return dims;
}

std::vector<Placement> legal_tensor_placements(const Tensor& tensor) {
  if (tensor.of_experts) return {{PlacementKind::Replicated}};
  std::vector<Placement> placements = {
      {PlacementKind::Identical}, {PlacementKind::Replicated}, {PlacementKind::Single}};
  // A parameter cannot be a partial sum, because an optimizer cannot update the terms separately.
  if (tensor.role != TensorRole::Parameter) placements.push_back({PlacementKind::Partial});
  for (int dim = 0; dim < tensor.dims.size(); ++dim) placements.push_back(split_on(dim));
  return placements;
}

std::vector<int> boundary_representatives(const Graph& graph) {
  boost::adjacency_list<boost::vecS, boost::vecS, boost::undirectedS> ties(graph.tensors.size());
  for (int run = 0; run < length(graph.layers); ++run) {
    const Block& block = graph.blocks[graph.layers[run].block];
    if (graph.layers[run].count > 1) boost::add_edge(block.output, block.input, ties);
    if (run > 0)
      boost::add_edge(graph.blocks[graph.layers[run - 1].block].output, block.input, ties);
  }
  std::vector<int> component(graph.tensors.size());
  std::vector<boost::default_color_type> colours(graph.tensors.size());
  std::vector<int> first(
      boost::connected_components(ties, component.data(), boost::color_map(colours.data())), -1);
  for (int tensor = 0; tensor < length(component); ++tensor) {
    int& representative = first[component[tensor]];
    if (representative < 0) representative = tensor;
    component[tensor] = representative;
  }
  return component;
}

std::int64_t parameter_count(const Graph& graph) {
  return count_parameters(graph, [](const Tensor&, std::int64_t size) { return size; }) +
         (graph.module.empty() ? 0 : graph.tower_parameters);
}

std::int64_t trained_parameter_count(const Graph& graph) {
  return count_parameters(
      graph, [](const Tensor& tensor, std::int64_t size) { return tensor.frozen ? 0 : size; });
}

std::int64_t active_parameter_count(const Graph& graph) {
  return count_parameters(graph, [&](const Tensor& tensor, std::int64_t size) {
    if (!tensor.of_experts) return size;
    return size / graph.dims[tensor.dims[0]].size *
           graph.ops[tensor.uses[0].op].as<ExpertsAttributes>().routing.top_k;
  });
}

double training_flops(const Graph& graph, const Operator& op) {
  return type_of(op.kind).training_flops(graph, op);
}

double training_flops(const Graph& graph) {
  double flops = 0;
  for (const Operator& op : graph.ops) {
    flops += training_flops(graph, op) * graph.layer_count(op.block);
  }
  return flops;
}

}  // namespace tp_plan
