#include "planner/lowering/passes/capture_graphs.hpp"

#include <algorithm>

#include "cost/frameworks/target.hpp"
#include "simulator/liveness.hpp"

namespace tp_plan {
namespace {

/// Whether the instruction's sizes depend on the router, so that a graph cannot hold it.
bool follows_router(const Action& action) {
  if (const auto* kernel = std::get_if<Kernel>(&action))
    return kernel->routing != nullptr || kernel->kind == KernelKind::Dispatch ||
           kernel->kind == KernelKind::Combine;
  const auto* collective = std::get_if<Collective>(&action);
  return collective != nullptr && collective->usage.purpose == Purpose::Experts;
}

bool is_layer(const Loop& loop, const Graph& graph) {
  const auto block = std::ranges::find(graph.blocks, loop.block, &Block::name);
  return block != graph.blocks.end() &&
         can_recompute(graph, static_cast<int>(block - graph.blocks.begin()));
}

}  // namespace

void capture_decode_steps(StageProgram& stage_program) {
  for (Task& task : stage_program.tasks) {
    for (Loop& loop : task.loops) {
      for (Instruction& instruction : loop.instructions)
        instruction.is_replayed = task.pass == Pass::Decode;
    }
  }
}

void capture_graphs(StageProgram& stage_program, const Plan& plan) {
  const bool is_whole = plan.target->traits.graph_scope == GraphScope::Step;
  std::int64_t pool_bytes = 0;
  for (Task& task : stage_program.tasks) {
    if (task.phase == Phase::Prepare || task.phase >= Phase::Reduce) continue;
    for (Loop& loop : task.loops) {
      if (!is_whole && !is_layer(loop, plan.graph)) continue;
      for (Instruction& instruction : loop.instructions)
        instruction.is_replayed = is_whole || !follows_router(instruction.action);
      pool_bytes = std::max(pool_bytes, scratch_extent(stage_program, loop));
    }
  }
  // What runs between the layers' graphs cannot reuse the blocks that they have freed.
  if (!is_whole) stage_program.library_bytes += pool_bytes;
}

}  // namespace tp_plan
