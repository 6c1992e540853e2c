#include "planner/search/strategies/choices.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <set>

#include "core/arithmetic.hpp"
#include "planner/kv_cache.hpp"
#include "planner/module_rules.hpp"
#include "planner/search/strategies/module_terms.hpp"
#include "planner/search/strategies/strategy_names.hpp"

namespace tp_plan {
namespace {

/// Whether the operator is one of the narrow projections before latent attention. Every head needs
/// their whole output.
bool makes_latent(const Graph& graph, const Operator& op) {
  const Tensor& output = graph.tensors[op.output];
  const auto is_latent = [&](int other) {
    return graph.ops[other].kind == OpKind::LatentAttention;
  };
  const auto reads_whole = [&](Use use) {
    return graph.ops[use.op].is_norm() || graph.ops[use.op].kind == OpKind::Rotary;
  };
  return output.dims.size() == 3 && std::ranges::all_of(output.uses, reads_whole) &&
         std::ranges::any_of(graph.blocks[op.block].ops, is_latent);
}

/// Whether tp must split the operator's weight, which is what tp normally means. The exceptions are
/// a weight with fewer heads than ranks, such as K and V of grouped-query attention; one whose
/// operator has no batch, such as a table of positions; and routers, adapters and latent
/// projections, which are tiny.
bool must_split_weight(const Plan& plan, const Operator& op, int weight) {
  if (weight < 0 || !factor_dims(op.rule).contains(kBatchDim) || plan.graph.is_router(op) ||
      makes_latent(plan.graph, op) || plan.graph.tensors[op.inputs[weight]].is_adapter)
    return false;
  std::int64_t features = 1;
  for (const int index : op.rule.inputs[weight]) {
    const Factor& factor = op.rule.factors[index];
    if (factor.kind == FactorKind::Free && !is_head_size(plan.graph, factor.dim)) {
      features *= plan.graph.dims[factor.dim].size;
    }
  }
  return op.kind == OpKind::Embedding || features >= plan.layout.tp();
}

/// Serving engines add the partial results of the routed and the shared experts, and reduce once.
bool adds_shared_expert(const Graph& graph, const Operator& op) {
  return std::ranges::any_of(graph.ops, [&](const Operator& other) {
    return other.kind == OpKind::Experts && other.output == op.inputs[0];
  });
}

/// Whether a placement follows Megatron's conventions, which other frameworks share. They split
/// heads, the MLP's inner features and the vocabulary, and between those at most the sequence. The
/// hidden features that pass from layer to layer stay whole.
bool is_conventional(const Plan& plan, const Operator& op, Placement placement) {
  const Graph& graph = plan.graph;
  if (placement.kind == PlacementKind::Partial)
    return plan.workload.inference && adds_shared_expert(graph, op);
  if (placement.kind != PlacementKind::Split) return true;
  const Block& block = graph.blocks[op.block];
  const Dims& carried = graph.tensors[block.input >= 0 ? block.input : block.output].dims;
  const int dim = op.rule.factors[placement.dim].dim;
  if (dim == kSeqDim) {
    const Dims& dims = graph.tensors[op.output].dims;
    return !op.is_loss() && (dims.size() <= 3 || dims == carried) && op.kind != OpKind::Activation;
  }
  return dim != kBatchDim && !is_head_size(graph, dim) &&
         (carried.empty() || dim != carried.back());
}

std::vector<Placement> searched_placements(const Plan& plan, const Operator& op) {
  std::vector<Placement> placements = legal_placements(op.rule);
  const Dims dims = factor_dims(op.rule);
  const int weight = op.rule.weight;
  if (must_split_weight(plan, op, weight)) {
    std::erase_if(placements, [&](Placement placement) {
      return placement.kind != PlacementKind::Split ||
             !op.rule.inputs[weight].contains(placement.dim);
    });
  } else if (dims.contains(kSeqDim) && dims.contains(kBatchDim) && !op.reads_other_tokens()) {
    // Splitting the batch saves no more than splitting the sequence, and needs a larger
    // micro-batch.
    std::erase(placements, split_on(dims.index_of(kBatchDim)));
  }
  const auto is_usual = [&](Placement placement) { return is_conventional(plan, op, placement); };
  if (!plan.target->rules.any_layout && std::ranges::any_of(placements, is_usual))
    std::erase_if(placements, std::not_fn(is_usual));
  return placements;
}

/// Keeps only the strategies with the smallest KV cache. The inner search does not know how many
/// sequences there will be, so it cannot price a larger cache.
std::vector<Strategy> with_least_cache(const Plan& plan, const Operator& op,
                                       std::vector<Strategy> strategies) {
  if (!plan.workload.inference || !op.reads_other_tokens() || strategies.empty()) return strategies;
  const Mesh mesh = plan.layout.mesh();
  const auto bytes = [&](const Strategy& strategy) {
    return largest_shard_bytes(cache_layouts(plan, op, strategy)[0], mesh);
  };
  const std::int64_t least = bytes(std::ranges::min(strategies, {}, bytes));
  std::erase_if(strategies, [&](const Strategy& strategy) { return bytes(strategy) > least; });
  return strategies;
}

std::vector<Strategy> list_strategies(const Plan& plan, const Pins& pins, int index) {
  const Operator& op = plan.graph.ops[index];
  const auto pin = pins.strategies.find(index);
  if (pin == pins.strategies.end())
    return with_least_cache(
        plan, op, all_shardings(plan, factor_dims(op.rule), searched_placements(plan, op)));
  std::vector<Strategy> strategies =
      all_shardings(plan, factor_dims(op.rule), legal_placements(op.rule));
  std::erase_if(strategies, [&](const Strategy& strategy) {
    return !meets_pin(pin->second, plan, op, strategy);
  });
  return strategies;
}

/// The shardings that producers give and consumers want, indexed by each tensor's boundary
/// representative.
std::vector<std::set<Sharding>> neighbouring_shardings(const Plan& plan, const Pins& pins,
                                                       const Choices& choices) {
  const Graph& graph = plan.graph;
  std::vector<std::set<Sharding>> seen(graph.tensors.size());
  for (int index = 0; index < length(graph.ops); ++index) {
    const Operator& op = graph.ops[index];
    for (const Strategy& strategy : choices.strategies[index]) {
      if (!follows_consumer(graph, pins, op.output)) {
        seen[choices.representatives[op.output]].insert(output_sharding(op.rule, strategy));
      }
      for (int input = 0; input < length(op.inputs); ++input) {
        const int tensor = op.inputs[input];
        seen[choices.representatives[tensor]].insert(
            sharding_for(graph.tensors[tensor], input_sharding(op.rule, strategy, input)));
      }
    }
  }
  return seen;
}

std::vector<TensorSharding> list_tensor_shardings(const Plan& plan, const Pins& pins,
                                                  const Choices& choices, int index,
                                                  const std::set<Sharding>& neighbouring) {
  const Tensor& tensor = plan.graph.tensors[index];
  std::vector<Sharding> shardings(neighbouring.begin(), neighbouring.end());
  bool pinned = false;
  for (const auto& [other, words] : pins.shardings) {
    if (choices.representatives[other] != index) continue;
    if (!std::exchange(pinned, true))
      shardings = all_shardings(plan, tensor.dims, legal_tensor_placements(tensor));
    std::erase_if(shardings, [&, &pin = words](const Sharding& sharding) {
      return !meets_pin(pin, plan, tensor, sharding) ||
             (plan.workload.inference && splits_tokens(plan, tensor.dims, sharding));
    });
  }
  const bool may_regather = plan.graph.can_regather(index) && plan.layout.tp() > 1;
  std::vector<TensorSharding> tensor_shardings;
  for (const Sharding& sharding : shardings) {
    tensor_shardings.push_back({sharding, false});
    // Regathering can save memory only if the tensor is replicated along some axis.
    if (may_regather && axes_with(as_stored(sharding), {}) != 0)
      tensor_shardings.push_back({sharding, true});
  }
  return tensor_shardings;
}

/// Besides the ties between layers, a layer that shares its input has one sharding for that, the
/// copy and its output. Where each layer reads many such copies, choosing them freely would
/// multiply all their choices.
std::vector<int> tied_shardings(const Graph& graph, const Pins& pins) {
  std::vector<int> representatives = boundary_representatives(graph);
  for (const Operator& op : graph.ops) {
    const Block& block = graph.blocks[op.block];
    if (op.kind != OpKind::Share || op.inputs[0] != block.input || !pins.shardings.empty())
      continue;
    for (const int tensor : {op.output, block.output}) {
      if (graph.tensors[tensor].dims != graph.tensors[block.input].dims) continue;
      const auto [first, other] =
          std::minmax({representatives[block.input], representatives[tensor]});
      std::ranges::replace(representatives, other, first);
    }
  }
  return representatives;
}

/// All that a traced module allows of each operator and tensor by itself, and that meets the pins.
void list_module_choices(const Plan& plan, const Pins& pins, Choices& choices) {
  const Graph& graph = plan.graph;
  const ModuleRules rules(graph, plan.layout.tp());
  for (int index = 0; index < length(graph.ops); ++index) {
    const Operator& op = graph.ops[index];
    const auto pin = pins.strategies.find(index);
    std::erase_if(
        choices.strategies.emplace_back(
            all_shardings(plan, factor_dims(op.rule), legal_placements(op.rule))),
        [&](const Strategy& strategy) {
          return !rules.allows(op, strategy.back()) ||
                 (pin != pins.strategies.end() && !meets_pin(pin->second, plan, op, strategy));
        });
  }
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (!tensor.has_sharding() || choices.representatives[index] != index) continue;
    const auto pin = pins.shardings.find(index);
    for (const Sharding& sharding :
         all_shardings(plan, tensor.dims, legal_tensor_placements(tensor))) {
      if (rules.may_store(index, sharding.back()) &&
          (pin == pins.shardings.end() || meets_pin(pin->second, plan, tensor, sharding)))
        choices.tensor_shardings[index].push_back({sharding});
    }
  }
}

}  // namespace

std::vector<Sharding> all_shardings(const Plan& plan, const Dims& dims,
                                    const std::vector<Placement>& placements) {
  std::vector<Sharding> shardings = {data_placements(plan.layout, dims)};
  for (std::size_t axis = 0; axis < plan.layout.tp_axes.size(); ++axis) {
    std::vector<Sharding> longer;
    for (const Sharding& sharding : shardings) {
      for (const Placement placement : placements) longer.push_back(sharding + Sharding{placement});
    }
    shardings = std::move(longer);
  }
  const Shape shape = plan.graph.shape_of(dims);
  const Mesh mesh = plan.layout.mesh();
  std::erase_if(shardings,
                [&](const Sharding& sharding) { return has_empty_shards(shape, sharding, mesh); });
  return shardings;
}

bool follows_consumer(const Graph& graph, const Pins& pins, int tensor) {
  return graph.tensors[tensor].role != TensorRole::Carried && !graph.leaves_layer(tensor) &&
         graph.tensors[tensor].uses.size() == 1 && !pins.shardings.contains(tensor);
}

Sharding sharding_for(const Tensor& tensor, const Sharding& wanted) {
  if (tensor.role != TensorRole::Parameter) return wanted;
  if (tensor.of_experts) return Sharding::filled(wanted.size(), {PlacementKind::Replicated});
  return with_placement(wanted, axes_with(wanted, {PlacementKind::Partial}),
                        {PlacementKind::Identical});
}

Choices list_choices(const Plan& plan, const Pins& pins) {
  const Graph& graph = plan.graph;
  Choices choices{{},
                  std::vector<std::vector<TensorSharding>>(graph.tensors.size()),
                  tied_shardings(graph, pins),
                  {}};
  const auto block = [&](int tensor, bool pinned) {
    choices.obstacle = fmt::format(
        "{} {}", graph.full_name(tensor),
        pinned ? "cannot be split as it is pinned" : "is too small to split that many ways");
    return choices;
  };
  const bool is_module = follows_module_rules(plan);
  if (is_module) list_module_choices(plan, pins, choices);
  for (int op = 0; op < length(graph.ops); ++op) {
    if (!is_module) choices.strategies.push_back(list_strategies(plan, pins, op));
    if (choices.strategies[op].empty())
      return block(graph.ops[op].output, pins.strategies.contains(op));
  }
  const std::vector<std::set<Sharding>> neighbouring = neighbouring_shardings(plan, pins, choices);
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (!tensor.has_sharding() || choices.representatives[index] != index) continue;
    if (!is_module)
      choices.tensor_shardings[index] =
          list_tensor_shardings(plan, pins, choices, index, neighbouring[index]);
    if (choices.tensor_shardings[index].empty()) return block(index, true);
  }
  return choices;
}

}  // namespace tp_plan
