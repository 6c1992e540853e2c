#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "planner/search/capacity/arrangements.hpp"

namespace tp_plan {

/// What keeps a deployment from taking more load.
enum class Binding : std::uint8_t { FirstToken, TokenTime, Cache, Sequences, Throughput, Prefill };
constexpr auto enum_names(Binding) {
  return name_list("first_token", "token_time", "cache", "sequences", "throughput", "prefill");
}

struct ServingCandidate {
  ServingPlan plan;
  ServingPrediction prediction;
  std::optional<Binding> binding{};  // none under a load that is far from every bound

  /// The larger of TTFT and TPOT, each divided by its limit.
  [[nodiscard]] double strain() const;
  /// An endless open load's share of the rate that saturates it. Otherwise, and far below, 0.
  [[nodiscard]] double fullness() const {
    return prediction.saturated_rate ? plan.load.rate / *prediction.saturated_rate : 0;
  }
  /// Whether it fits, answers its load with some rate to spare, and keeps its limits.
  [[nodiscard]] bool keeps() const {
    return prediction.fits && fullness() <= kHighestLoad && strain() <= 1;
  }
};

/// A deployment, as the simulator judges it.
struct Trial {
  Arrangement arrangement;
  std::shared_ptr<const ServingCandidate> candidate;
  Merit merit;
};

/// Simulates deployments. Rates that it seeks lie on one grid, in steps of 1.8%, so that the answer
/// does not depend on where a search for it began.
class Trials {
 public:
  explicit Trials(const ServingRequest& request) : request_(request) {}

  /// Nothing if the deployment cannot be launched. If a rate is sought and `rival` keeps the
  /// limits, also nothing unless it gets a higher rate than that.
  std::optional<Trial> run(const Arrangement& arrangement, const Question& question,
                           const Trial* rival = nullptr);
  /// Under a load that has a size. The servers need not fit.
  [[nodiscard]] ServingCandidate predict(const Arrangement& arrangement, const Question& question);

  /// Its candidate with the saturated rate, which a trial under a light load does without.
  ServingCandidate completed(const Trial& trial);

  /// The requests that have been measured, which stands for the time that this took.
  [[nodiscard]] std::int64_t work() const { return work_; }
  [[nodiscard]] int simulated() const { return simulated_; }
  /// Why the first deployment that could not be launched was refused; empty if none was.
  [[nodiscard]] const std::string& refusal() const { return refusal_; }

 private:
  [[nodiscard]] ServingPlan plan_of(const Arrangement& arrangement, const Question& question) const;
  double saturation(const Arrangement& arrangement);
  std::optional<Trial> at_highest_rate(const Arrangement& arrangement, Question question,
                                       const Trial* rival);

  const ServingRequest& request_;
  std::vector<std::pair<Arrangement, double>> saturations_;
  std::int64_t work_ = 0;
  int simulated_ = 0;
  std::string refusal_;
};

}  // namespace tp_plan
