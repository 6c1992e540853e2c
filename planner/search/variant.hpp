#pragma once

#include <map>

#include "planner/search/stages.hpp"

namespace tp_plan {

/// The uniform clusters that a search prices on.
class Hardware {
 public:
  explicit Hardware(const Cluster& cluster)
      : cluster_(cluster), strongest_(strongest_of(cluster)) {}

  /// For bounds.
  [[nodiscard]] const Cluster& strongest() const { return strongest_; }
  /// Stages with the same GPUs get the same object.
  const Cluster& of_stage(const Layout& layout, int stage);

 private:
  const Cluster& cluster_;
  Cluster strongest_;
  std::map<std::pair<int, int>, Cluster> parts_;  // by their first and last group
};

/// Strategies with a form of context and expert parallelism, and what they make a layer cost.
class Variant {
 public:
  /// `layout` gives those forms.
  Variant(std::shared_ptr<const Plan> solved, Layout layout)
      : solved(std::move(solved)),
        layout(std::move(layout)),
        sequence_parallel(this->solved->sequence_parallel()) {}

  /// The cluster must outlive this.
  WorkProfile& work(const Cluster& cluster) {
    return work_.try_emplace(&cluster, *solved, layout, cluster).first->second;
  }

  const std::shared_ptr<const Plan> solved;
  const Layout layout;
  const bool sequence_parallel;

 private:
  std::map<const Cluster*, WorkProfile> work_;
};

/// A variant on one dp, pp and ZeRO stage.
class Arranged {
 public:
  /// `plan` has the right dp. The rest of its layout is overwritten at will.
  Arranged(std::shared_ptr<Variant> variant, std::shared_ptr<Plan> plan, Layout layout)
      : variant(std::move(variant)), plan(std::move(plan)), layout_(std::move(layout)) {}

  StageProfile on(const Cluster& cluster);
  std::vector<StageProfile> on_stages(Hardware& hardware);

  const std::shared_ptr<Variant> variant;
  const std::shared_ptr<Plan> plan;

 private:
  Layout layout_;
  std::map<const Cluster*, StateProfile> states_;
};

}  // namespace tp_plan
