#include <fmt/format.h>

#include <cmath>

#include "coordinator/custom.hpp"
#include "coordinator/distributions.hpp"
#include "coordinator/lowered_operation.hpp"
#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

/// `source` and `target` differ only in their sharding.
BoundProgram resharding(OperandBinding source, OperandBinding target, const Plan& plan) {
  ProgramWriter writer(plan);
  for (OperandBinding* binding : {&source, &target}) {
    TensorLayout layout = layout_of(binding->tensor, writer.emitter().mesh);
    layout.dtype = plan.workload.dtype;
    binding->operand = writer.keep(binding->tensor.name, layout);
  }
  writer.emitter().set_label(target.tensor.name);
  if (source.operand.layout == target.operand.layout) {
    writer.emitter().kernel(KernelKind::Copy, {source.operand}, {target.operand});
  } else {
    writer.emitter().convert(source.operand, target.operand);
  }
  return std::move(writer).finish({source}, {target});
}

/// The sharding that a built-in combination leaves, and its name.
std::pair<Sharding, const char*> combined_sharding(const Distribution& input,
                                                   const Combination& how, const Mesh& mesh) {
  const Sharding sharding = layout_of(input, mesh).sharding;
  const auto completed = [&](Placement placement, const std::string& lack) {
    const AxisSet axes = axes_with(sharding, placement);
    if (axes != 0 || mesh.size() == 1) return with_placement(sharding, axes, {});
    throw InputError(
        fmt::format("tensor '{}': is {}, and so {}", input.name, distribution_text(input), lack),
        "concatenate along a dimension that is cut, and all-reduce partial sums");
  };
  if (const auto* along = std::get_if<Combination::Concatenate>(&how.choice))
    return {completed(split_on(dim_called(along->dim, input.name, input.dims)),
                      "not cut along " + along->dim),
            "concatenate"};
  if (std::holds_alternative<Combination::AllReduce>(how.choice))
    return {completed({PlacementKind::Partial}, "no partial sum"), "all_reduce"};
  if (std::holds_alternative<Combination::Gather>(how.choice))
    return {Sharding::filled(mesh.axis_count(), {PlacementKind::Single}), "gather"};
  return {sharding_for(input.name, input.dims, std::get<Partitioning>(how.choice), mesh),
          "repartition"};
}

/// The partitions travel as the rows of one tensor, padded to the largest.
void add_pattern(LoweredOperation& lowered, const Plan& plan) {
  const Mesh mesh = plan.layout.mesh();
  const Distribution& input = lowered.inputs[0];
  lowered.pattern = custom_patterns().at(lowered.kind, fmt::format("tensor '{}'", input.name));
  const Sharding everywhere = Sharding::filled(mesh.axis_count(), {});
  lowered.output = distribution_of(lowered.id, input.dims, everywhere, mesh);
  const std::int64_t elements = element_count(largest_shard(layout_of(input, mesh), mesh));
  const std::vector<Extent> rows = {{"rank", mesh.size()}, {"element", elements}};
  lowered.forward = resharding(
      {distribution_of(input.name, rows, Sharding::filled(mesh.axis_count(), split_on(0)), mesh),
       {}},
      {distribution_of(lowered.id, rows, everywhere, mesh), {}}, plan);
  const double own_s = lowered.pattern->cost_s(length(input.partitions), elements);
  if (!std::isfinite(own_s) || own_s < 0)
    throw InputError(fmt::format("pattern '{}': its cost is {}", lowered.kind, own_s),
                     "return a number of seconds");
  lowered.forward.requirements.predicted_s += own_s;
}

}  // namespace

LoweredOperation lower_combination(const std::string& id, const Distribution& input,
                                   const Combination& how, const Plan& plan) {
  const Mesh mesh = plan.layout.mesh();
  LoweredOperation lowered;
  lowered.id = id;
  lowered.inputs = {distribution_of(input.name, input.dims, layout_of(input, mesh).sharding, mesh)};
  if (const auto* custom = std::get_if<Combination::Custom>(&how.choice)) {
    lowered.kind = custom->pattern;
    add_pattern(lowered, plan);
    return lowered;
  }
  const auto [sharding, kind] = combined_sharding(input, how, mesh);
  lowered.kind = kind;
  lowered.output = distribution_of(id, input.dims, sharding, mesh);
  lowered.forward = resharding({lowered.inputs[0], {}}, {lowered.output, {}}, plan);
  lowered.backward = resharding({gradient_distribution(lowered.output, mesh), {}, true},
                                {gradient_distribution(input, mesh), {}, true}, plan);
  return lowered;
}

}  // namespace tp_plan
