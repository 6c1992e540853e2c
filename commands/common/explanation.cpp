#include "commands/common/explanation.hpp"

#include <algorithm>
#include <set>

#include "core/arithmetic.hpp"
#include "planner/lowering/block_lowering.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/lowering/training_lowering.hpp"
#include "planner/search/strategies/strategy_names.hpp"

namespace tp_plan {
namespace {

std::string group_name(const Group& group, const Plan& plan, const Signature& signature) {
  const Mesh mesh = plan.layout.mesh();
  for (AxisSet axes = 1; axes <= mesh.all_axes(); ++axes) {
    if (mesh.group(axes) == group) return mesh.describe(axes);
  }
  if (plan.layout.zero > 0 && group == group_along({plan.layout.zero_group()}))
    return "a ZeRO group";
  if (plan.graph.has_experts()) {
    const Mesh experts = mesh.of_experts();
    for (AxisSet axes = 1; axes <= experts.all_axes(); ++axes) {
      if (experts.group(axes) == group) return experts.describe(axes);
    }
    if (group == group_along({plan.layout.zero_group(true)})) return "a ZeRO group of experts";
  }
  if (plan.workload.inference && group.strides.size() == 1 &&
      group.strides[0].stride == plan.layout.tp() && plan.graph.has_experts())
    return "replicas that share experts";
  if (plan.layout.pp > 1 &&
      group.size() >= plan.layout.pp * plan.layout.zero_shards * plan.layout.tp())
    return "all stages";
  // What is left is one half of a hierarchical all-reduce: within a node, or between nodes.
  return signature.sizes.size() == 1 ? "node" : "nodes";
}

Exchange describe_exchange(const Instruction& instruction, Phase phase, const Program& program,
                           const Plan& plan) {
  const Signature signature = signature_of(instruction.action, program.mesh, plan.platform());
  std::string over = "pairs";
  if (const auto* collective = std::get_if<Collective>(&instruction.action)) {
    over = group_name(collective->group, plan, signature);
  } else if (const auto& sent = std::get<Transfer>(instruction.action).send;
             sent && sent->peer.turn != 0) {
    over = "a ring of " + group_name({{sent->peer.ring}}, plan, signature);
  }
  return {phase, std::string(signature.name()), over, signature.bytes};
}

std::vector<Exchange> exchanges_labelled(const std::string& label, const std::string& block,
                                         const Program& program, const Plan& plan) {
  std::vector<Exchange> exchanges;
  for (const Task& task : program.stage_programs[0].tasks) {
    const Phase phase = task.phase;
    if (phase != Phase::Forward && phase != Phase::Backward) continue;
    const std::vector<Loop>& loops = task.loops;
    for (const Instruction& instruction :
         std::ranges::find(loops, block, &Loop::block)->instructions) {
      if (!instruction.communicates() || instruction.label != label) continue;
      Exchange one = describe_exchange(instruction, phase, program, plan);
      one.pass = task.pass;
      const auto same = std::ranges::find_if(exchanges, [&](const Exchange& other) {
        return other.phase == phase && other.pass == one.pass && other.kind == one.kind &&
               other.over == one.over && other.bytes == one.bytes;
      });
      if (same != exchanges.end() && std::holds_alternative<Transfer>(instruction.action)) {
        ++same->calls;
      } else {
        exchanges.push_back(one);
      }
    }
  }
  return exchanges;
}

OperatorLine explain_operator(int index, const Plan& plan, const Program& program) {
  const Graph& graph = plan.graph;
  const Operator& op = graph.ops[index];
  const Tensor& output = graph.tensors[op.output];
  const std::string& block = graph.blocks[op.block].name;
  const char* const picking = &op == &graph.loss() ? "picks the next token" : "drafts a token";
  OperatorLine line{output.name,
                    op.kind,
                    strategy_name(plan, index),
                    op.is_loss() && plan.workload.inference
                        ? picking
                        : describe(output_sharding(op.rule, plan.strategies[index]),
                                   graph.labels(output.dims), program.mesh),
                    {},
                    exchanges_labelled(graph.full_name(op.output), block, program, plan)};
  for (int input = 0; input < length(op.inputs); ++input) {
    if (std::ranges::find(op.inputs, op.inputs[input]) != op.inputs.begin() + input) continue;
    auto exchanges = exchanges_labelled(use_label(graph, {index, input}), block, program, plan);
    if (!exchanges.empty())
      line.before.emplace_back(graph.tensors[op.inputs[input]].name, std::move(exchanges));
  }
  return line;
}

}  // namespace

std::vector<Exchange> other_traffic(const Plan& plan) {
  if (plan.workload.inference) return {};
  std::set<std::string> of_operators;
  for (int op = 0; op < length(plan.graph.ops); ++op) {
    of_operators.insert(plan.graph.full_name(plan.graph.ops[op].output));
    for (int input = 0; input < length(plan.graph.ops[op].inputs); ++input)
      of_operators.insert(use_label(plan.graph, {op, input}));
  }
  TrainingLowering lowering(plan, {}, plan.layout.micro_batches);
  Program program = lowering.outline();
  program.stage_programs[0] = lowering.lower_stage(0);
  std::vector<Exchange> sums;
  for (const auto& [instruction, calls, task] : counted_instructions(program.stage_programs[0])) {
    if (!instruction->communicates() || of_operators.contains(instruction->label)) continue;
    const Exchange one = describe_exchange(*instruction, Phase::Reduce, program, plan);
    const auto known = std::ranges::find_if(
        sums, [&](const Exchange& sum) { return sum.kind == one.kind && sum.over == one.over; });
    Exchange& sum =
        known != sums.end() ? *known : sums.emplace_back(one.phase, one.kind, one.over, 0, 0);
    sum.calls += calls;
    sum.bytes += calls * one.bytes;
  }
  return sums;
}

std::vector<BlockLines> explain(const Plan& plan) {
  // Operators communicate alike on every stage, so one stage with all layers shows them.
  Plan one_stage = plan;
  one_stage.layout = plan.layout.plain_stage(plan.layout.dp);
  one_stage.layout.chunks = {{total_layers(plan.graph)}};
  if (plan.workload.inference) {
    one_stage.layout.micro_batches = plan.layout.micro_batches;
    one_stage.layout.prefill_batch = plan.layout.prefill_batch;
  }
  const Program program = lower(one_stage, {.reduce_in_backward = false});
  std::vector<BlockLines> blocks;
  for (const int index : plan.graph.blocks_in_order()) {
    const Block& block = plan.graph.blocks[index];
    BlockLines& lines = blocks.emplace_back(block.name, plan.graph.layer_count(index));
    for (const int op : block.ops)
      lines.operators.push_back(explain_operator(op, one_stage, program));
  }
  return blocks;
}

}  // namespace tp_plan
