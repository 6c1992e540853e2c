#include "planner/lowering/lower.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/caller.hpp"
#include "planner/lowering/arena.hpp"
#include "planner/lowering/chunk_steps.hpp"
#include "planner/lowering/generation_steps.hpp"
#include "planner/lowering/schedule.hpp"
#include "planner/lowering/streams.hpp"

namespace tp_plan {
namespace {

Role lower_stage(const Plan& plan, const LoweringOptions& options, int stage,
                 const std::vector<std::vector<Segment>>& chunks, const std::vector<Task>& tasks) {
  const Layout& layout = plan.layout;
  Role role;
  RecordingSink sink(plan, options, role);
  StageState state(sink, stage, chunks);
  std::vector<ChunkBodies> bodies(layout.virtual_stages());
  for (int own = 0; own < length(bodies); ++own) {
    const int chunk = (own * layout.pp) + stage;
    bodies[own] = lower_chunk(chunk, chunks, state, sink);
  }
  const auto add_once = [&](Body body) {
    role.schedule.push_back({length(role.bodies), 0});
    role.bodies.push_back(std::move(body));
  };
  auto [prepare, reduce, update] = std::move(state).finish();
  role.schedule.reserve(tasks.size() + 3);
  add_once(std::move(prepare));
  for (const auto& [phase, chunk, micro_batch] : tasks) {
    const ChunkBodies& own = bodies[chunk / layout.pp];
    const bool is_last = micro_batch + 1 == layout.micro_batches;
    role.schedule.push_back({(is_last ? own.last : own.usual)[ordinal(phase)], micro_batch});
  }
  add_once(std::move(reduce));
  add_once(std::move(update));

  for (Body& body : role.bodies) {
    for (Loop& loop : body.loops)
      place_on_streams(loop, sink.mesh, plan.cluster.overlaps_communication());
  }
  place_in_arena(role, layout.micro_batches);
  return role;
}

}  // namespace

Program lower(const Plan& plan, const LoweringOptions& options) {
  check_interrupt();  // all long work comes by here
  if (plan.workload.inference) return lower_generation(plan, options);
  const Layout& layout = plan.layout;
  Program program{layout.mesh(),        {},        layout.stages().stride,
                  layout.micro_batches, layout.pp, layout.attention_ring()};
  const std::vector<std::vector<Segment>> chunks = segments_of(plan.graph, layout.chunks);
  const std::vector<std::vector<Task>> tasks = pipeline_schedule(layout);
  for (int stage = 0; stage < layout.pp; ++stage)
    program.roles.push_back(lower_stage(plan, options, stage, chunks, tasks[stage]));
  return program;
}

}  // namespace tp_plan
