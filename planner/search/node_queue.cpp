#include "planner/search/node_queue.hpp"

#include <cmath>
#include <random>
#include <utility>

#include "core/caller.hpp"
#include "planner/confidence.hpp"

namespace tp_plan {

bool NodeQueue::is_possible(double bound_s) const {
  return traversal_ == Traversal::Probing || std::isfinite(bound_s);
}

void NodeQueue::add(Bound bound, double bound_s, std::optional<PlanKind> kind,
                    std::function<void()> node) {
  if (!is_possible(bound_s) || !(kind ? is_open(bound_s, *kind) : is_open(bound_s))) return;
  order_.emplace(bound_s, nodes_.size());
  nodes_.emplace_back(kind, std::move(node));
  if (checker_ != nullptr) claim(claims_.emplace_back(running_), bound, bound_s);
}

void NodeQueue::add_rising(Bound bound, std::optional<PlanKind> kind,
                           std::function<double()> bound_of, std::function<void()> node) {
  const double bound_s = bound_of();
  if (is_possible(bound_s))
    add(std::make_shared<Rising>(bound, kind, std::move(bound_of), std::move(node)), bound_s);
}

void NodeQueue::add(const std::shared_ptr<Rising>& rising, double bound_s) {
  add(rising->bound, bound_s, rising->kind, [=, this, ranked = ranked_] {
    if (const double now_s = ranked == ranked_ ? bound_s : rising->bound_of(); now_s > bound_s) {
      add(rising, now_s);
    } else {
      rising->node();
    }
  });
}

void NodeQueue::claim(Bound bound, double claimed_s) { claim(running_, bound, claimed_s); }

void NodeQueue::claim(Claims& claims, Bound bound, double claimed_s) const {
  double& known_s = claims[ordinal(bound)];
  known_s = std::max(bound < Bound::Schedule ? known_s : 0, claimed_s * share_);
}

void NodeQueue::check(const Candidate& candidate) const {
  const Prediction& prediction = candidate.prediction;
  if (checker_ == nullptr || !prediction.fits || prediction.has_run) return;
  if (candidate.plan.workload.is_padded()) return;  // its search prunes by none of them
  // The probes' bounds never assume the headroom. Elsewhere, only these do not.
  const bool checks_all =
      traversal_ != Traversal::BestFirst || !is_near_limit(candidate.plan, prediction);
  const auto is_for_any_plan = [](Bound bound) {
    return bound == Bound::Arithmetic || bound == Bound::ExactFit || bound >= Bound::Chunks;
  };
  for (std::size_t bound = 0; bound < running_.size(); ++bound) {
    if (running_[bound] > 0 && (checks_all || is_for_any_plan(static_cast<Bound>(bound))))
      checker_->check(static_cast<Bound>(bound), running_[bound], prediction.step_time_s,
                      candidate.plan);
  }
}

void NodeQueue::run_node(std::size_t index) {
  check_interrupt();
  if (checker_ != nullptr) running_ = claims_[index];
  std::exchange(nodes_[index].second, nullptr)();
}

void NodeQueue::run() {
  if (traversal_ == Traversal::Probing) probe();
  while (traversal_ != Traversal::Probing && !order_.empty() && is_open(order_.top().first)) {
    const auto [bound_s, index] = order_.top();
    order_.pop();
    const std::optional<PlanKind>& kind = nodes_[index].first;
    if (kind && !is_open(bound_s, *kind)) {
      nodes_[index].second = nullptr;
    } else {
      run_node(index);
    }
  }
  order_ = {};
  nodes_.clear();
  claims_.clear();
  running_ = {};
}

/// Makes a few random descents. Each starts at a root or at a node that an earlier descent skipped,
/// and then takes random children. The first call of a search covers the layouts on all devices,
/// and gets the most descents.
void NodeQueue::probe() {
  constexpr std::uint64_t kFirstDescents = 8;
  constexpr std::uint64_t kMostDescents = 14;
  const std::uint64_t end = std::min(kMostDescents, std::max(kFirstDescents, probes_ + 2));
  const std::size_t roots = nodes_.size();
  for (; probes_ < end && roots > 0; ++probes_) {
    std::mt19937 random(probes_);
    std::size_t first = 0;
    for (std::size_t last = probes_ % 2 == 0 ? roots : nodes_.size();; last = nodes_.size()) {
      std::vector<std::size_t> waiting;
      for (std::size_t index = first; index < last; ++index) {
        if (nodes_[index].second) waiting.push_back(index);
      }
      if (waiting.empty() && first == 0 && last < nodes_.size()) continue;
      if (waiting.empty()) break;
      first = nodes_.size();
      run_node(waiting[random() % waiting.size()]);
    }
  }
}

}  // namespace tp_plan
