#include "planner/search/variant.hpp"

#include "core/arithmetic.hpp"

namespace tp_plan {

const std::vector<const Cluster*>& Hardware::of_stages(const Layout& layout) {
  const bool is_mixed = !cluster_.groups.empty();
  const auto [entry, is_new] = stages_.try_emplace(
      {layout.pp, is_mixed ? layout.stages().stride : 0, is_mixed ? layout.devices() : 0},
      layout.pp, &strongest_);
  for (int stage = 0; is_new && is_mixed && stage < layout.pp; ++stage) {
    const Peer span = layout.peer_in_stage(stage, stage);
    entry->second[stage] =
        &of_ranks(span.first_rank, span.last_rank + layout.devices() - span.period);
  }
  return entry->second;
}

const Cluster& Hardware::of_ranks(int first_rank, int last_rank) {
  const auto group_of = [&](int rank) {
    int group = 0;
    while ((rank -= cluster_.groups[group].devices) >= 0) ++group;
    return group;
  };
  const auto [part, is_new] = parts_.try_emplace({group_of(first_rank), group_of(last_rank)});
  if (is_new) part->second = part_of(cluster_, first_rank, last_rank);
  return part->second;
}

std::vector<const Cluster*> Hardware::kinds() {
  std::vector<const Cluster*> all = {&strongest_};
  for (int first = 0; const NodeGroup& group : cluster_.groups) {
    all.push_back(&of_ranks(first, first));
    first += group.devices;
  }
  return all;
}

StateProfiles::Known& StateProfiles::known_for(const Variant& variant) {
  const Strategies& strategies = *variant.strategies;
  const Graph& graph = strategies.specimen->plan.graph;
  std::vector<Sharding> over_tp;
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Sharding& sharding = strategies.of_tensors[index].sharding;
    if (graph.tensors[index].role == TensorRole::Parameter)
      over_tp.push_back(sharding.slice(strategies.layout.first_tp_axis(), sharding.size()));
  }
  return known_[{strategies.layout.tp_axes, over_tp}];
}

const StateProfile& StateProfiles::of(const Variant& variant, Known& known, const Layout& layout,
                                      const Cluster& cluster) const {
  // In another framework, how much of the parameters' traffic is hidden depends on the tokens that
  // pass through a layer, so the key includes the micro-batch and cp.
  Specimen& specimen = *variant.strategies->specimen;
  Plan& plan = specimen.plan;
  const bool is_framework = !plan.target->traits.own_backend;
  const int micro_batch = is_framework ? variant.strategies->micro_batch : 0;
  const std::array key = {
      layout.replicas(),
      is_framework || layout.pipelines_inside ? layout.pp : std::min(layout.pp, 2),
      layout.pipelines_inside ? 1 : 0,
      layout.zero,
      layout.zero_shards,
      layout.ep,
      layout.expert_tp,
      micro_batch,
      is_framework ? layout.cp : 0};
  if (const auto entry = known.find({&cluster, key}); entry != known.end()) return entry->second;
  specimen.user = nullptr;
  Cluster own = std::move(plan.cluster);
  plan = variant.strategies->applied_to(std::move(plan), std::move(own), workload_, layout);
  plan.layout.schedule = Schedule::Interleaved;  // the schedule that hides the most traffic
  const std::vector<const Cluster*> clusters = specimen.priced_with(cluster);
  std::vector<StateProfile> profiles = profile_state(plan, clusters);
  for (int index = 0; index < length(clusters); ++index)
    known.try_emplace({clusters[index], key}, std::move(profiles[index]));
  return known.at({&cluster, key});
}

}  // namespace tp_plan
