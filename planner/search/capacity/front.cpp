#include "planner/search/capacity/front.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

constexpr int kPointsOfFront = 6;

/// The deployment with the most tokens for a device within a limit on TPOT, and its users.
std::optional<ServingCandidate> front_point(ServerCatalog& catalog, Trials& trials,
                                            Question question, int devices, bool disaggregates) {
  constexpr int kMostRefusals = 8;
  std::vector<Estimated> all = list_arrangements(catalog, question, devices, disaggregates);
  if (length(all) > kMostRefusals) all.resize(kMostRefusals);
  for (const Estimated& each : all) {
    const Arrangement& own = each.arrangement;
    const SteadyState state = own.steady(question.load, {}).at_rate(1 / each.merit.cost);
    // Equal cells get equal numbers of users.
    const int cells = std::gcd(own.replicas, own.prefill_replicas);
    const double users = std::clamp<double>(
        std::round(state.rate * state.latency_s / cells) * cells, own.replicas, kMaxRequests);
    Question closed{question.load};
    closed.load.arrivals = Arrivals::Closed;
    closed.load.users = static_cast<int>(users);
    if (const std::optional<Trial> trial = trials.run(own, closed)) return *trial->candidate;
  }
  return std::nullopt;
}

}  // namespace

double user_tokens_per_s(const ServingPrediction& prediction) {
  const double token_s = prediction.stats.token.mean_s;
  return token_s > 0 ? 1 / token_s : 0;
}

double device_tokens_per_s(const ServingCandidate& candidate) {
  return candidate.prediction.stats.tokens_per_s / candidate.plan.devices();
}

std::vector<ServingCandidate> user_front(ServerCatalog& catalog, Trials& trials, int devices,
                                         bool disaggregates) {
  const Load& given = catalog.request().load;
  Question question{{.input_len = given.input_len,
                     .output_len = given.output_len,
                     .length_spread = given.length_spread,
                     .shared_prefix = given.shared_prefix,
                     .seed = given.seed}};
  const std::vector<Estimated> all = list_arrangements(catalog, question, devices, disaggregates);
  if (all.empty() || given.output_len == 1) return {};
  const auto token_s = [&](const Estimated& each, double rate) {
    return each.arrangement.steady(question.load, {}).at_rate(rate).token_s;
  };
  const double slowest_s = token_s(all.front(), 1 / all.front().merit.cost);
  double fastest_s = slowest_s;
  for (const Estimated& each : all) fastest_s = std::min(fastest_s, token_s(each, 0));

  std::vector<ServingCandidate> points;
  for (int index = 0; index < kPointsOfFront; ++index) {
    question.limits.token_s =
        1.01 * fastest_s * std::pow(slowest_s / fastest_s, index / (kPointsOfFront - 1.0));
    if (auto point = front_point(catalog, trials, question, devices, disaggregates))
      points.push_back(*std::move(point));
  }
  std::ranges::stable_sort(
      points, {}, [](const ServingCandidate& each) { return each.prediction.stats.token.mean_s; });
  std::vector<ServingCandidate> front;
  for (ServingCandidate& point : points) {
    if (front.empty() || device_tokens_per_s(point) > 1.01 * device_tokens_per_s(front.back()))
      front.push_back(std::move(point));
  }
  return front;
}

}  // namespace tp_plan
