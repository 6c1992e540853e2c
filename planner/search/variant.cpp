#include "planner/search/variant.hpp"

namespace tp_plan {

const Cluster& Hardware::of_stage(const Layout& layout, int stage) {
  if (cluster_.groups.empty()) return strongest_;
  const Peer span = layout.peer_in_stage(stage, stage);
  const int last_rank = span.last_rank + cluster_.devices - span.period;
  const auto group_of = [&](int rank) {
    int group = 0;
    while ((rank -= cluster_.groups[group].devices) >= 0) ++group;
    return group;
  };
  const auto [part, is_new] = parts_.try_emplace({group_of(span.first_rank), group_of(last_rank)});
  if (is_new) part->second = part_of(cluster_, span.first_rank, last_rank);
  return part->second;
}

StageProfile Arranged::on(const Cluster& cluster) {
  const auto [state, is_new] = states_.try_emplace(&cluster);
  if (is_new) {
    plan->layout = layout_;
    if (plan->cluster.groups.empty()) {
      state->second = profile_state(*plan);
    } else {
      state->second = profile_state(with_layout(*plan, cluster, plan->workload, layout_));
    }
  }
  return {&variant->work(cluster), &state->second};
}

std::vector<StageProfile> Arranged::on_stages(Hardware& hardware) {
  std::vector<StageProfile> profiles;
  profiles.reserve(layout_.pp);
  for (int stage = 0; stage < layout_.pp; ++stage)
    profiles.push_back(on(hardware.of_stage(layout_, stage)));
  return profiles;
}

}  // namespace tp_plan
