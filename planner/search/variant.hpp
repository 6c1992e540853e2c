#pragma once

#include <algorithm>
#include <array>
#include <map>

#include "planner/search/training/stages.hpp"

namespace tp_plan {

/// The uniform clusters that a search prices on.
class Hardware {
 public:
  explicit Hardware(const Cluster& cluster)
      : cluster_(cluster), strongest_(strongest_of(cluster)) {}

  /// The best of each value over all groups, on which lower bounds are priced.
  [[nodiscard]] const Cluster& strongest() const { return strongest_; }
  /// Stages with the same GPUs get the same object.
  const std::vector<const Cluster*>& of_stages(const Layout& layout);
  /// Whether the cluster is that of one group of a mixed cluster.
  [[nodiscard]] bool is_one_group(const Cluster& part) const {
    return std::ranges::any_of(parts_, [&](const auto& each) {
      return &each.second == &part && each.first.first == each.first.second;
    });
  }
  /// The strongest, and each group's own.
  std::vector<const Cluster*> kinds();

 private:
  const Cluster& of_ranks(int first_rank, int last_rank);

  const Cluster& cluster_;
  Cluster strongest_;
  std::map<std::pair<int, int>, Cluster> parts_;  // by their first and last group
  // By pp, the stride of the stages and the number of devices.
  std::map<std::array<int, 3>, std::vector<const Cluster*>> stages_;
};

/// How many times an even split over tp a rank holds at least, in any layer that can be recomputed.
struct Redundancy {
  double state = 1;  // of the parameters outside the experts
  double kept = 1;   // what is saved for the backward pass without recomputation
  double input = 1;  // the layer's input, which is all that full recomputation saves
};

/// Strategies with a form of context and expert parallelism, and what they make a layer cost.
class Variant {
 public:
  explicit Variant(const std::shared_ptr<const Strategies>& own) : Variant(own, own->layout) {}
  /// With the context and expert parallelism of `other`.
  Variant(std::shared_ptr<const Strategies> own, Layout other)
      : strategies(std::move(own)), layout(std::move(other)) {}

  /// The cluster must outlive this.
  WorkProfile& work(const Cluster& cluster) {
    return work_.try_emplace(&cluster, strategies, layout, cluster).first->second;
  }

  const std::shared_ptr<const Strategies> strategies;
  const Layout layout;
  Redundancy redundancy;

 private:
  std::map<const Cluster*, WorkProfile> work_;
};

/// A cache of what parameters cost. Variants that shard their parameters alike share entries.
class StateProfiles {
 public:
  explicit StateProfiles(const Workload& workload) : workload_(workload) {}

  /// The cached profiles for one way of sharding the parameters over tp.
  using Known = std::map<std::pair<const Cluster*, std::array<int, 9>>, StateProfile>;
  Known& known_for(const Variant& variant);
  /// The cluster must outlive this.
  const StateProfile& of(const Variant& variant, Known& known, const Layout& layout,
                         const Cluster& cluster) const;

 private:
  const Workload& workload_;
  std::map<std::pair<std::vector<int>, std::vector<Sharding>>, Known> known_;
};

}  // namespace tp_plan
