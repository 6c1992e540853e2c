#include "planner/lowering/passes/stage_passes.hpp"

#include <algorithm>

#include "planner/fast_settings.hpp"
#include "planner/lowering/library_buffers.hpp"
#include "planner/lowering/passes/assign_streams.hpp"
#include "planner/lowering/passes/capture_graphs.hpp"
#include "planner/lowering/passes/engine_memory.hpp"
#include "planner/lowering/passes/host_stalls.hpp"
#include "planner/lowering/passes/place_buffers.hpp"
#include "planner/weight_storage.hpp"
#include "program/text.hpp"

namespace tp_plan {
namespace {

/// Whether a task overlaps communication on other streams. A decode step is captured as a CUDA
/// graph of one stream, and pipeline messages in inference are blocking.
bool uses_several_streams(const Task& task) {
  return task.pass == Pass::Training ||
         (task.pass == Pass::Prefill && task.phase == Phase::Forward);
}

}  // namespace

TaskRanges run_stage_passes(ProgramRecorder& emitter, int stage,
                            const std::vector<Segment>& served_layers, int micro_batches) {
  StageProgram& stage_program = emitter.stage_program;
  const auto run = [&](LoweringPass pass, const auto& rewrite) {
    run_pass(pass, emitter.options.observer, [&] { return to_text(stage_program); }, rewrite);
  };
  if (const std::int64_t bytes = tower_bytes(emitter.plan); stage == 0 && bytes > 0)
    emitter.declare(emitter.on_each_rank(DType::Byte, {bytes}), {.name = "the towers",
                                                                 .kind = MemoryKind::Weights,
                                                                 .region = Region::Persistent,
                                                                 .indexing = Indexing::None});
  if (!served_layers.empty()) {
    run(LoweringPass::EngineMemory, [&] { add_engine_memory(served_layers, emitter); });
  } else if (!emitter.traits.own_backend) {
    run(LoweringPass::HostStalls, [&] { add_host_stalls(stage_program); });
  }
  run(LoweringPass::AssignStreams, [&] {
    const bool overlaps = emitter.plan.cluster.overlaps_communication();
    for (Task& task : stage_program.tasks) {
      for (Loop& loop : task.loops)
        assign_streams(loop, emitter.mesh, overlaps && uses_several_streams(task));
    }
  });
  TaskRanges ranges;
  run(LoweringPass::PlaceBuffers, [&] {
    ranges = emitter.options.profiled_blocks != nullptr
                 ? place_scratch_buffers(stage_program)
                 : place_buffers(stage_program, micro_batches);
  });
  if (served_layers.empty() && !emitter.traits.own_backend) {
    stage_program.library_bytes = library_bytes(emitter.plan);
    if (replays_graphs(emitter.plan))
      run(LoweringPass::CaptureGraphs, [&] { capture_graphs(stage_program, emitter.plan); });
  }
  if (!served_layers.empty() && emitter.traits.graph_scope == GraphScope::Step)
    run(LoweringPass::CaptureGraphs, [&] { capture_decode_steps(stage_program); });
  stage_program.host_bytes = std::max(stage_program.host_bytes, loading_bytes(emitter.plan));
  return ranges;
}

}  // namespace tp_plan
