#include "planner/module_rules.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

constexpr Placement kWholePlacement{PlacementKind::Identical};

bool is_split(Placement placement) { return placement.kind == PlacementKind::Split; }

bool can_end_part(const Operator& op) {
  return op.kind == OpKind::Linear || op.kind == OpKind::Embedding;
}

/// The dimension of the stored tensor along which a stride moves.
int stored_dim(const Shape& dense, std::int64_t stride) {
  const auto* found = std::ranges::find_if(dense, [&](std::int64_t own) { return own <= stride; });
  return static_cast<int>(found - dense.begin());
}

std::int64_t code_of(Placement placement) {
  return static_cast<std::int64_t>(ordinal(placement.kind) * kMaxRank) + placement.dim;
}

}  // namespace

Placement wanted_placement(const Graph& graph, Use use, Placement strategy) {
  const Operator& op = graph.ops[use.op];
  const Placement wanted = input_sharding(op.rule, {strategy}, use.input)[0];
  return use.input == op.rule.addend && wanted.kind == PlacementKind::Partial ? kWholePlacement
                                                                              : wanted;
}

ModuleRules::ModuleRules(const Graph& graph, int tp)
    : graph_(graph), tp_(tp), makers_(graph.tensors.size(), -1), stored_of_(makers_) {
  for (int op = 0; op < length(graph.ops); ++op) makers_[graph.ops[op].output] = op;
  std::map<std::pair<int, std::string>, int> known;
  for (int index = 0; index < length(graph.tensors); ++index) {
    if (graph.tensors[index].role != TensorRole::Parameter) continue;
    const auto [entry, is_new] = known.try_emplace(
        {graph.tensors[index].block, graph.checkpoint_view(index).name}, length(stored_));
    if (is_new) stored_.emplace_back();
    stored_[stored_of_[index] = entry->second].push_back(index);
  }
}

bool ModuleRules::is_fused(int parameter) const {
  return stored_[stored_of_[parameter]].size() > 1;
}

std::optional<StoredSplit> ModuleRules::split_of(int parameter, int dim) const {
  const CheckpointView view = graph_.checkpoint_view(parameter);
  const Shape dense = dense_strides(view.stored_shape);
  const int own = stored_dim(dense, view.strides[dim]);
  const std::int64_t unit = view.strides[dim] / dense[own];
  const std::int64_t period = unit * graph_.dims[graph_.tensors[parameter].dims[dim]].size;
  const std::int64_t start = view.offset / dense[own] % view.stored_shape[own];
  if (view.strides[dim] % dense[own] != 0 || period / unit % tp_ != 0) return std::nullopt;
  return StoredSplit{own, period, view.stored_shape[own] % period == 0 && start % period < unit};
}

std::optional<StoredRange> ModuleRules::range_of(int parameter) const {
  const CheckpointView view = graph_.checkpoint_view(parameter);
  const Shape dense = dense_strides(view.stored_shape);
  const Shape shape = graph_.shape_of(graph_.tensors[parameter].dims);
  if (dense.empty()) return std::nullopt;
  Shape extents = Shape::filled(dense.size(), 1);
  for (int dim = 0; dim < shape.size(); ++dim) {
    const int own = stored_dim(dense, view.strides[dim]);
    extents[own] += (shape[dim] - 1) * view.strides[dim] / dense[own];
  }
  const auto [cut, whole] = std::ranges::mismatch(extents, view.stored_shape);
  const int dim = cut == extents.end() ? 0 : static_cast<int>(cut - extents.begin());
  if (element_count(shape) * view.stored_shape[dim] !=
      extents[dim] * element_count(view.stored_shape))
    return std::nullopt;
  return StoredRange{dim, view.offset / dense[dim], extents[dim]};
}

bool ModuleRules::adds_terms(const Operator& op) const {
  return op.kind == OpKind::Add && is_term(op.inputs[0]) && is_term(op.inputs[1]);
}

bool ModuleRules::is_term(int tensor) const {
  const Tensor& own = graph_.tensors[tensor];
  // The tracer names the terms and their running sums, as a sum of two halves looks the same.
  return own.name.ends_with(".term") && own.uses.size() == 1 &&
         graph_.ops[own.uses[0].op].kind == OpKind::Add;
}

/// The input that makes the module's code work on parts; -1 if none does.
int ModuleRules::leading_input(const Operator& op, Placement strategy) const {
  const auto first = [&](bool of_parameters) {
    for (int input = 0; input < length(op.inputs); ++input) {
      const Tensor& tensor = graph_.tensors[op.inputs[input]];
      if (tensor.role != TensorRole::Input &&
          (tensor.role == TensorRole::Parameter) == of_parameters &&
          (!is_split(strategy) || op.rule.inputs[input].contains(strategy.dim)))
        return input;
    }
    return -1;
  };
  const int preferred = first(can_end_part(op));
  return preferred >= 0 ? preferred : first(!can_end_part(op));
}

bool ModuleRules::allows(const Operator& op, Placement strategy) const {
  if (strategy == kWholePlacement) return true;
  if (strategy.kind == PlacementKind::Partial) return adds_terms(op);
  const auto is_parameter = [&](int tensor) {
    return graph_.tensors[tensor].role == TensorRole::Parameter;
  };
  const bool is_einsum = op.kind == OpKind::Matmul || op.kind == OpKind::Multiply;
  const bool is_indexed = op.kind == OpKind::Embedding && op.is_written_out.value_or(false);
  if (op.is_loss() || op.kind == OpKind::Custom || is_indexed || leading_input(op, strategy) < 0 ||
      (is_einsum && std::ranges::any_of(op.inputs, is_parameter)) || adds_terms(op))
    return false;
  if (!is_split(strategy)) return !is_term(op.output);
  const Factor& factor = op.rule.factors[strategy.dim];
  const bool is_reduced = factor.kind != FactorKind::Free;
  if (factor.dim <= kSeqDim || graph_.dims[factor.dim].size % tp_ != 0 ||
      (is_reduced && !can_end_part(op)))
    return false;
  // A fused weight is split along the dimension in which its pieces follow one another.
  if (can_end_part(op) && is_fused(op.inputs[1]) && is_reduced != is_term(op.output)) return false;
  // The module's convolution takes the tensor that the windows are read from, and whole kernels.
  const int maker = makers_[op.inputs[0]];
  if (maker >= 0 && graph_.ops[maker].kind == OpKind::Unfold &&
      strategy.dim == op.rule.inputs[0].back())
    return false;
  for (int input = 0; input < length(op.inputs); ++input) {
    const int dim = op.rule.inputs[input].index_of(strategy.dim);
    if (dim >= 0 && is_parameter(op.inputs[input]) && !split_of(op.inputs[input], dim))
      return false;
  }
  // A transposed convolution's windows are added up within the same call.
  return std::ranges::none_of(graph_.tensors[op.output].uses,
                              [&](Use use) { return graph_.ops[use.op].kind == OpKind::Fold; });
}

bool ModuleRules::may_store(int tensor, Placement stored) const {
  const Tensor& own = graph_.tensors[tensor];
  if (stored == kWholePlacement) return true;
  if (own.role == TensorRole::Parameter) {
    const std::optional<StoredSplit> split =
        is_split(stored) ? split_of(tensor, stored.dim) : std::nullopt;
    const Shape whole = graph_.checkpoint_view(tensor).stored_shape;
    // FSDP needs a dimension of its own beside one with several periods.
    return split && split->is_periodic && (whole.size() > 1 || split->period == whole[0]);
  }
  // FSDP's hooks find only whole tensors among a layer's inputs and outputs.
  if (own.role == TensorRole::Carried || graph_.blocks[own.block].output == tensor) return false;
  return stored.kind == PlacementKind::Partial ? is_term(tensor)
                                               : stored.kind != PlacementKind::Single;
}

bool ModuleRules::may_produce(const Operator& op, Placement strategy, Placement stored) const {
  const Placement made = output_sharding(op.rule, {strategy})[0];
  if (made == stored) return true;
  if (stored != kWholePlacement || is_term(op.output)) return false;
  return made.kind == PlacementKind::Partial ||
         (is_split(made) && can_end_part(op) && op.rule.inputs[1].contains(strategy.dim));
}

bool ModuleRules::may_consume(Use use, Placement strategy, Placement stored) const {
  const Operator& op = graph_.ops[use.op];
  const int index = op.inputs[use.input];
  const Tensor& tensor = graph_.tensors[index];
  const Placement wanted = wanted_placement(graph_, use, strategy);
  if (wanted == stored) return true;
  if (wanted == kWholePlacement || wanted.kind == PlacementKind::Partial) return false;
  if (tensor.role == TensorRole::Parameter) {
    if (stored != kWholePlacement) return false;
    if (!is_fused(index) && !is_split(wanted)) return true;
    const std::optional<StoredRange> range = range_of(index);
    if (!range || !is_split(wanted)) return range.has_value();
    const std::optional<StoredSplit> split = split_of(index, wanted.dim);
    return split && split->dim == range->dim && (is_fused(index) || !may_store(index, wanted));
  }
  if (use.input == leading_input(op, strategy)) return false;
  if (stored.kind == PlacementKind::Replicated) return true;
  if (stored != kWholePlacement) return false;
  // Keys that the module repeats for each head would be summed at that size.
  return !tensor.has_gradient() || (!is_split(wanted) && !op.attends());
}

std::vector<std::vector<Agreement>> ModuleRules::agreements() const {
  std::vector<std::vector<Agreement>> all;
  for (const std::vector<int>& pieces : stored_) {
    std::vector<Agreement> storage;
    std::vector<Agreement> as_parts;
    std::vector<Agreement> results;
    for (const int piece : pieces) {
      storage.push_back({true, piece, [this, piece](Placement stored) {
                           const StoredSplit split =
                               is_split(stored)
                                   ? split_of(piece, stored.dim).value_or(StoredSplit{})
                                   : StoredSplit{};
                           return (split.period * kMaxRank) + split.dim;
                         }});
      std::vector<Agreement>& readings = all.emplace_back();
      for (const Use use : graph_.tensors[piece].uses) {
        const auto reading = [this, use](Placement strategy) {
          return code_of(wanted_placement(graph_, use, strategy));
        };
        readings.push_back({false, use.op, reading});
        as_parts.push_back({false, use.op, [reading](Placement strategy) {
                              return reading(strategy) == code_of(kWholePlacement) ? 0 : 1;
                            }});
        if (can_end_part(graph_.ops[use.op]))
          results.push_back({true, graph_.ops[use.op].output,
                             [](Placement stored) { return stored == kWholePlacement ? 0 : 1; }});
      }
    }
    all.insert(all.end(), {std::move(storage), std::move(as_parts), std::move(results)});
  }
  std::erase_if(all, [](const std::vector<Agreement>& list) { return list.size() < 2; });
  return all;
}

std::string fsdp_obstacle(const Plan& plan) {
  const Layout& layout = plan.layout;
  if (layout.tp() == 1 || layout.zero == 0) return "";
  const ModuleRules rules(plan.graph, layout.tp());
  for (const std::vector<int>& pieces : rules.stored_tensors()) {
    const Placement stored = plan.tensor_shardings[pieces[0]].sharding.back();
    const auto split = is_split(stored) ? rules.split_of(pieces[0], stored.dim) : std::nullopt;
    const CheckpointView view = plan.graph.checkpoint_view(pieces[0]);
    const Shape& shape = view.stored_shape;
    if (split && split->dim == 0 && split->period < shape[0] && shape.size() > 1 &&
        shape[1] % layout.zero_shards != 0)
      return fmt::format("FSDP must cut the {} columns of {} into {} equal shards", shape[1],
                         view.name, layout.zero_shards);
  }
  return "";
}

std::string module_obstacle(const Plan& plan) {
  const Graph& graph = plan.graph;
  if (plan.layout.tp() == 1) return "";
  if (plan.layout.tp_axes.size() > 1) return "tp has two axes";
  const ModuleRules rules(graph, plan.layout.tp());
  const auto stored = [&](int tensor) { return plan.tensor_shardings[tensor].sharding.back(); };
  const auto refusal = [&](int tensor) {
    return graph.full_name(tensor) + " is split in a way that the module's own code cannot follow";
  };
  for (int index = 0; index < length(graph.ops); ++index) {
    const Operator& op = graph.ops[index];
    const Placement strategy = plan.strategies[index].back();
    bool holds = rules.allows(op, strategy) &&
                 (op.is_loss() || rules.may_produce(op, strategy, stored(op.output)));
    for (int input = 0; holds && input < length(op.inputs); ++input) {
      const int tensor = op.inputs[input];
      holds = !graph.tensors[tensor].has_sharding() ||
              (rules.may_store(tensor, stored(tensor)) &&
               rules.may_consume({index, input}, strategy, stored(tensor)));
    }
    if (!holds) return refusal(op.output);
  }
  for (const std::vector<Agreement>& list : rules.agreements()) {
    const auto key = [&](const Agreement& each) {
      return each.key(each.is_tensor ? stored(each.index) : plan.strategies[each.index].back());
    };
    for (const Agreement& each : list) {
      if (key(each) != key(list[0]))
        return refusal(each.is_tensor ? each.index : graph.ops[each.index].output);
    }
  }
  return fsdp_obstacle(plan);
}

}  // namespace tp_plan
