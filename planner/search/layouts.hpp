#pragma once

#include <vector>

#include "planner/search/pins.hpp"
#include "planner/search/search.hpp"

namespace tp_plan {

/// Every dp, cp, pp, mesh of one or two tp axes and micro-batch size that the pins allow, plainest
/// first. Pins that contradict the model, the cluster or the batch are an InputError.
std::vector<Layout> list_layouts(const SearchRequest& request);

/// The forms of context parallelism that the pins and the sequence allow at this cp.
std::vector<ContextExchange> context_exchanges(int cp, const SearchRequest& request);

/// `layout` with each ep and expert_tp.
std::vector<Layout> expert_meshes(const Layout& layout, const SearchRequest& request);

/// `layout` with each ZeRO stage and group, and each order of stages and replicas on the links.
std::vector<Layout> replica_arrangements(const Layout& layout, const SearchRequest& request);

/// False for a complete layout that the target's mesh rules out, unless the pins ask for it.
bool target_takes_mesh(const Layout& layout, const SearchRequest& request);

struct ScheduleChoice {
  Schedule schedule{};
  int virtual_stages = 1;

  /// The layout's chunks are then counted, but not cut.
  void apply_to(Layout& layout) const {
    layout.schedule = schedule;
    layout.chunks.resize(static_cast<std::size_t>(layout.pp) * virtual_stages);
  }
};

std::vector<ScheduleChoice> schedules_for(const Layout& layout, int layers,
                                          const SearchRequest& request);

/// Whether a layout with less cp and as much more dp is allowed, and gives each rank as many
/// tokens in each micro-batch. It does the same work, with less exchanged in attention.
bool has_needless_cp(const Layout& layout, const SearchRequest& request);

}  // namespace tp_plan
