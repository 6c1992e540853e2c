#pragma once

#include <array>
#include <cmath>
#include <deque>
#include <functional>
#include <memory>
#include <queue>

#include "planner/search/ranking.hpp"

namespace tp_plan {

enum class Traversal : std::uint8_t {
  BestFirst,
  Exhaustive,
  /// For the checked mode: a few descents to a simulation, which ignore what the bounds rule out.
  Probing,
};

/// The open nodes of a branch and bound. A node has a lower bound on the step times that it can
/// lead to. Running it adds nodes with tighter bounds, or simulates a plan.
class NodeQueue {
 public:
  NodeQueue(Ranking& ranking, Traversal traversal, BoundChecker* checker)
      : traversal_(traversal), ranking_(&ranking), checker_(checker) {}

  /// Scales all bounds by `share`. Bounds are priced on the whole cluster, but plans on fewer
  /// devices have less jitter and take only this share of that time.
  void discount_bounds(double share) { share_ = share; }

  /// Whether any plan that takes `seconds` could still rank.
  [[nodiscard]] bool is_open(double seconds) const {
    return traversal_ != Traversal::BestFirst || ranking_->is_open_to(seconds * share_);
  }
  /// Whether a plan of this kind that takes `seconds` could still rank.
  [[nodiscard]] bool is_open(double seconds, const PlanKind& kind) const {
    return traversal_ != Traversal::BestFirst || ranking_->is_open_to(seconds * share_, kind);
  }
  /// Whether a plan that takes `seconds` is of interest even if it does not keep its headroom.
  [[nodiscard]] bool takes_risk(double seconds) const {
    return is_open(seconds, {{}, {}, Aim::Riskier});
  }
  /// `bound_of(keeps_headroom)` for the plans that are still of interest. Both are at least
  /// `least_s`.
  template <class BoundOf>
  [[nodiscard]] double lowest_wanted(double least_s, const BoundOf& bound_of) const {
    if (!takes_risk(least_s)) return bound_of(true);
    const double riskier_s = bound_of(false);
    return takes_risk(riskier_s) || std::isinf(riskier_s) ? riskier_s : bound_of(true);
  }
  /// An infinite bound says that no plan fits, or that none could rank.
  [[nodiscard]] bool is_possible(double bound_s) const;

  /// Queues a node with its lower bound. If `kind` is given, the node is dropped once a plan of
  /// that kind beats the bound, either now or by the time that its turn comes.
  void add(Bound bound, double bound_s, std::optional<PlanKind> kind, std::function<void()> node);
  /// The same for a bound that rises as the ranking fills. It is found again at the node's turn.
  void add_rising(Bound bound, std::optional<PlanKind> kind, std::function<double()> bound_of,
                  std::function<void()> node);
  /// Runs the nodes that could change the ranking, and drops the others.
  void run();

  /// For the checked mode: records that every plan below the running node takes at least
  /// `claimed_s`.
  void claim(Bound bound, double claimed_s);
  /// Checks a plan that the running node has simulated against the bounds that were claimed for it.
  void check(const Candidate& candidate) const;
  void rank(Candidate candidate) {
    ranking_->add(std::move(candidate));
    ++ranked_;
  }

 private:
  using Place = std::pair<double, std::size_t>;  // ties go to the earlier node
  using Claims = std::array<double, kEnumSize<Bound>>;

  void claim(Claims& claims, Bound bound, double claimed_s) const;
  struct Rising {
    Bound bound;
    std::optional<PlanKind> kind;
    std::function<double()> bound_of;
    std::function<void()> node;
  };
  void add(const std::shared_ptr<Rising>& rising, double bound_s);
  void run_node(std::size_t index);
  void probe();

  Traversal traversal_;
  Ranking* ranking_;
  double share_ = 1;
  int ranked_ = 0;  // the plans that the ranking has been offered
  std::deque<std::pair<std::optional<PlanKind>, std::function<void()>>> nodes_;
  std::priority_queue<Place, std::vector<Place>, std::greater<>> order_;

  BoundChecker* checker_;
  std::deque<Claims> claims_;  // of each node, if there is a checker
  Claims running_{};
  std::uint64_t probes_ = 0;
};

}  // namespace tp_plan
