#include "planner/lowering/target_steps.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cost/price.hpp"

namespace tp_plan {
namespace {

constexpr StallOptions kNoStall{StallCause::Nothing, 0};

double elements_of(const Operand& operand, const Sink& sink) {
  return static_cast<double>(element_count(largest_shard(operand.layout, sink.mesh)));
}

double held_bytes(const OperatorCall& call, const Sink& sink) {
  const Operator& op = sink.graph.ops[call.op];
  const Cluster& cluster = sink.plan.cluster;
  if (op.kind == OpKind::CrossEntropy)
    return elements_of(call.inputs[0], sink) * figure_of(cluster, Figure::LogitBytes);
  double each = 0;
  if (op.is_norm()) each = figure_of(cluster, Figure::NormBytes);
  if (op.kind == OpKind::Activation && op.inputs.size() > 1 && sink.traits.keeps_activated_gate)
    each = static_cast<double>(bytes_per_element(call.output.layout.dtype));
  if (!op.attends() && target_dropout(call.op, sink) > 0) each += 1;
  return each * elements_of(call.output, sink);
}

Operand occupy(double bytes, Sink& sink) {
  const Operand buffer = sink.allocate_flat(DType::Fp8, std::llround(bytes));
  sink.kernel(KernelKind::Stall, {}, {buffer}, kNoStall);
  return buffer;
}

}  // namespace

double target_dropout(int op, const Sink& sink) {
  const Graph& graph = sink.graph;
  const Operator& own = graph.ops[op];
  if (!sink.traits.dropout || sink.options.pass != Pass::Training) return 0;
  const auto adds = [&](Use use) { return graph.ops[use.op].kind == OpKind::Add; };
  if (own.kind != OpKind::Add)
    return std::ranges::any_of(graph.tensors[own.output].uses, adds) ? 0 : own.attributes.dropout;
  double probability = own.attributes.dropout;
  for (const int other : graph.blocks[own.block].ops) {
    if (std::ranges::count(own.inputs, graph.ops[other].output) > 0 &&
        graph.ops[other].kind != OpKind::Add)
      probability = std::max(probability, graph.ops[other].attributes.dropout);
  }
  return probability;
}

void hold_for_backward(OperatorCall& call, Sink& sink) {
  if (!sink.is_foreign() || !sink.graph.tensors[sink.graph.ops[call.op].output].has_gradient())
    return;
  if (const double bytes = held_bytes(call, sink); bytes > 0) call.held = occupy(bytes, sink);
}

void release_held(const OperatorCall& call, Sink& sink) {
  if (!call.held) return;
  std::vector live = {*call.held};
  if (sink.graph.ops[call.op].kind == OpKind::CrossEntropy) {
    live.push_back(occupy(
        elements_of(call.inputs[0], sink) * figure_of(sink.plan.cluster, Figure::LogitScratchBytes),
        sink));
  }
  sink.kernel(KernelKind::Stall, std::move(live), {}, kNoStall);
}

JointProduct joint_product(const Operator& op, const Sink& sink) {
  const Graph& graph = sink.graph;
  const auto joins = [&](const Operator& each) {
    return each.kind == OpKind::Linear && !graph.is_router(each) &&
           !graph.tensors[each.inputs[1]].is_adapter;
  };
  if (!sink.traits.joins_projections || !joins(op)) return {};
  const auto width = [&](const Operator& each) {
    return static_cast<double>(element_count(graph.shape_of(graph.tensors[each.inputs[1]].dims)));
  };
  double all = 0;
  for (const Use use : graph.tensors[op.inputs[0]].uses) {
    if (use.input == 0 && joins(graph.ops[use.op])) all += width(graph.ops[use.op]);
  }
  return {static_cast<float>(width(op) / all), op.rule.output.back()};
}

void cover_with_products(Loop& loop, const Sink& sink) {
  const int count = length(loop.steps);
  for (int index = 0; index < count; ++index) {
    auto* collective = std::get_if<Collective>(&loop.steps[index].action);
    if (collective == nullptr || collective->usage.purpose != Purpose::Tensor ||
        (collective->kind != CommKind::AllGather && collective->kind != CommKind::ReduceScatter))
      continue;
    const int way = collective->kind == CommKind::AllGather ? 1 : -1;
    for (int other = index + way; other >= 0 && other < count; other += way) {
      const Signature signature =
          signature_of(loop.steps[other].action, sink.mesh, sink.plan.cluster);
      collective->usage.cover_flops = static_cast<float>(kernel_flops(signature));
      if (collective->usage.cover_flops > 0) break;
    }
  }
}

}  // namespace tp_plan
