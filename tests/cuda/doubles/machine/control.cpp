#include "doubles/control.hpp"

#include "tests/cuda/doubles/machine/world.hpp"

namespace tp_plan::doubles {

void reset(const Machine& machine) {
  const std::scoped_lock lock(world_lock());
  replace_world(machine);
}

std::string violation() {
  const std::scoped_lock lock(world_lock());
  return the_world().violation;
}

Counts counts() {
  const std::scoped_lock lock(world_lock());
  const World& world = the_world();
  Counts counts = world.counts;
  counts.live_handles = world.memory.live_allocations() + world.streams.size() +
                        world.events.size() + world.blas_handles.size() +
                        world.communicators.size() + world.graphs.size() +
                        world.launchable_graphs.size();
  return counts;
}

}  // namespace tp_plan::doubles
