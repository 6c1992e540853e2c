#include "planner/serving/search.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "planner/serving/batches.hpp"
#include "planner/serving/deployments.hpp"

namespace tp_plan {
namespace {

/// Throughput has stopped growing long before.
constexpr int kMostReplicaBatch = 4096;

/// An estimate this much worse than what has been simulated is not simulated.
constexpr double kEstimateMargin = 1.03;

constexpr int kFrontPoints = 8;

struct ServingPoint {
  const Deployment* deployment;
  ServingEstimate estimate;
};

double sequences_per_s(int batch, double total_s) { return batch / total_s; }

/// Keeps those that no other beats in both latency and throughput, quickest first.
template <class Item, class Figures>
void keep_front(std::vector<Item>& items, const Figures& batch_and_seconds) {
  constexpr double kLeastGain = 1.01;
  const auto rate = [&](const Item& item) {
    return std::apply(sequences_per_s, batch_and_seconds(item));
  };
  std::ranges::stable_sort(items, {}, [&](const Item& item) {
    return std::pair(batch_and_seconds(item).second, -rate(item));
  });
  std::vector<Item> kept;
  for (Item& item : items) {
    if (kept.empty() || rate(item) > kLeastGain * rate(kept.back()))
      kept.push_back(std::move(item));
  }
  items = std::move(kept);
}

class ServingSearch {
 public:
  ServingSearch(const SearchRequest& request, const Reporter& reporter)
      : request_(request), goal_(request.goal), deployments_(list_deployments(request, reporter)) {}

  SearchResult run() && {
    SearchResult result{{}, length(deployments_.all), deployments_.solved, 0, deployments_.exact};
    result.ranked = rank();
    if (request_.wants_front && !result.ranked.empty()) result.front = front();
    result.simulated = simulated_;
    return result;
  }

  Finalist closest() {
    const auto distance = [&](const ServingPoint& point) {
      const ServingEstimate& estimate = point.estimate;
      return std::pair(std::max(0.0, -estimate.spare_bytes), goal_.strain(estimate.times));
    };
    std::vector<ServingPoint> points;
    points.reserve(deployments_.all.size());
    for (const Deployment& deployment : deployments_.all)
      points.push_back({&deployment, deployment.estimate(deployment.least_batch())});
    const ServingPoint best = std::ranges::min(points, {}, distance);
    return simulate(*best.deployment, best.estimate.batch);
  }

 private:
  static int most_replica_batch(const Deployment& deployment) {
    return std::clamp(kMaxGlobalBatch / deployment.layout().dp, 1, kMostReplicaBatch);
  }

  /// Less is better.
  [[nodiscard]] double score(int batch, double total_s) const {
    return goal_.objective == Objective::Latency ? total_s : total_s / batch;
  }
  [[nodiscard]] double score(const ServingPoint& point) const {
    return score(point.estimate.batch, point.estimate.total_s);
  }
  [[nodiscard]] double score(const Finalist& finalist) const {
    return score(finalist.plan.workload.global_batch, finalist.prediction.step_time_s);
  }

  [[nodiscard]] bool grows_batch() const {
    return goal_.searches_batch && goal_.objective == Objective::Throughput;
  }

  /// Powers of two on each replica, and the largest batch that the goal admits.
  static std::vector<ServingPoint> batches_of(const Deployment& deployment,
                                              const ServingGoal& goal) {
    const int dp = deployment.layout().dp;
    const int largest = largest_passing(1, most_replica_batch(deployment), [&](int own) {
      const ServingEstimate estimate = deployment.estimate(own * dp);
      return estimate.spare_bytes >= 0 && goal.strain(estimate.times) <= 1;
    });
    std::vector<ServingPoint> points;
    for (int own = 1; own < 2 * largest; own *= 2)
      points.push_back({&deployment, deployment.estimate(std::min(own, largest) * dp)});
    return points;
  }

  /// Each deployment's best batch, best first. Those that only just miss the goal are there too.
  [[nodiscard]] std::vector<ServingPoint> best_points() const {
    const auto by_score = [&](const ServingPoint& point) { return score(point); };
    const double slack_bytes =
        static_cast<double>(request_.cluster.device.memory_bytes) * (kEstimateMargin - 1);
    std::vector<ServingPoint> best;
    for (const Deployment& deployment : deployments_.all) {
      const ServingEstimate least = deployment.estimate(deployment.least_batch());
      if (least.spare_bytes < -slack_bytes || goal_.strain(least.times) > kEstimateMargin) continue;
      std::vector<ServingPoint> points =
          grows_batch() ? batches_of(deployment, goal_) : std::vector<ServingPoint>{};
      points.push_back({&deployment, least});
      best.push_back(std::ranges::min(points, {}, by_score));
    }
    std::ranges::stable_sort(best, {}, by_score);
    return best;
  }

  Finalist simulate(const Deployment& deployment, int batch) {
    ++simulated_;
    return deployment.simulate(batch);
  }

  /// The estimate's batch, or the largest below it that the goal really admits.
  std::optional<Finalist> confirm(const ServingPoint& point, const ServingGoal& goal) {
    const int dp = point.deployment->layout().dp;
    std::optional<Finalist> admitted;
    const auto admits = [&](int batch) {
      Finalist finalist = simulate(*point.deployment, batch);
      if (!goal.admits(finalist.prediction)) return false;
      admitted = std::move(finalist);
      return true;
    };
    if (const int own = point.estimate.batch / dp;
        !admits(point.estimate.batch) && goal.searches_batch && own > 1)
      largest_passing(own - 1, own - 1, [&](int fewer) { return admits(fewer * dp); });
    return admitted;
  }

  /// The best of each tp and pp.
  std::vector<Finalist> rank() {
    std::vector<Finalist> ranked;
    for (const ServingPoint& point : best_points()) {
      const Layout& layout = point.deployment->layout();
      const auto rival = std::ranges::find_if(ranked, [&](const Finalist& other) {
        return other.plan.layout.tp() == layout.tp() && other.plan.layout.pp == layout.pp;
      });
      const bool is_full = length(ranked) == request_.finalists;
      const auto displaced = rival == ranked.end() && is_full ? ranked.end() - 1 : rival;
      if (displaced != ranked.end() && score(point) > kEstimateMargin * score(*displaced)) continue;
      std::optional<Finalist> finalist = confirm(point, goal_);
      if (!finalist ||
          (displaced != ranked.end() && score(*finalist) >= score(*displaced) * (1 - 1e-9)))
        continue;
      if (displaced != ranked.end()) ranked.erase(displaced);
      ranked.push_back(*std::move(finalist));
      std::ranges::stable_sort(ranked, {}, [&](const Finalist& each) { return score(each); });
    }
    return ranked;
  }

  /// Over all batches and without the limits. Points are about equal ratios of latency apart.
  std::vector<Finalist> front() {
    const ServingGoal open{.searches_batch = true};
    std::vector<ServingPoint> points;
    for (const Deployment& deployment : deployments_.all)
      std::ranges::copy(batches_of(deployment, open), std::back_inserter(points));
    keep_front(points, [](const ServingPoint& point) {
      return std::pair(point.estimate.batch, point.estimate.total_s);
    });
    std::vector<Finalist> finalists;
    double next_s = 0;
    for (const ServingPoint& point : points) {
      if (point.estimate.total_s < next_s && &point != &points.back()) continue;
      next_s = point.estimate.total_s *
               std::pow(points.back().estimate.total_s / points.front().estimate.total_s,
                        1.0 / (kFrontPoints - 1));
      if (std::optional<Finalist> finalist = confirm(point, open))
        finalists.push_back(*std::move(finalist));
    }
    keep_front(finalists, [](const Finalist& each) {
      return std::pair(each.plan.workload.global_batch, each.prediction.step_time_s);
    });
    return finalists;
  }

  const SearchRequest& request_;
  const ServingGoal& goal_;
  Deployments deployments_;
  int simulated_ = 0;
};

}  // namespace

SearchResult search_serving(const SearchRequest& request, const Reporter& reporter) {
  return ServingSearch(request, reporter).run();
}

Finalist closest_serving_plan(const SearchRequest& request) {
  return ServingSearch(request, {}).closest();
}

}  // namespace tp_plan
