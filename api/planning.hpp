#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backend/job/job.hpp"
#include "models/fine_tuning.hpp"
#include "planner/search/shortfall.hpp"

namespace tp_plan {

/// The arguments of `plan` and `tune`. What is left out is defaulted or searched.
struct PlanOptions {
  std::string model{};
  std::string cluster{};

  std::optional<std::string> task{};
  std::optional<std::string> target{};
  std::optional<DType> dtype{};
  std::optional<std::int64_t> seq_len{};
  std::optional<int> global_batch{};

  Pins pins{};
  std::vector<std::string> strategies{};  // NAME=WORDS
  std::vector<std::string> shardings{};
  FineTuning fine_tuning{};
  std::optional<Optimizer> optimizer{};
  std::optional<bool> tp_overlap{};
  std::optional<double> expert_imbalance{};
  std::optional<double> expert_capacity{};
  // Of inference.
  std::optional<std::int64_t> input_len{};
  std::optional<std::int64_t> output_len{};
  std::optional<int> batch{};
  std::optional<DType> kv_dtype{};
  std::optional<Objective> objective{};
  std::optional<double> max_first_token_s{};
  std::optional<double> max_token_s{};
  int finalists = 5;
};

/// Loads the model and the cluster, and checks the options against them.
SearchRequest make_request(const PlanOptions& options, const Reporter& reporter = {},
                           Job& job = lone_job());

/// The longest sequence that the model was trained on, and has positions for.
std::int64_t usable_positions(const Graph& graph);

struct PlanOutcome {
  SearchResult search;
  std::optional<Shortfall> shortfall;  // if nothing fits, or keeps the limits
  int most_sequences = 0;              // in inference: that the headline's layout has memory for

  /// The plan to show: the best, or else the one that comes closest to fitting.
  [[nodiscard]] const Finalist& headline() const {
    return shortfall ? shortfall->closest : search.ranked.front();
  }
};

PlanOutcome find_plan(const SearchRequest& request, const Reporter& reporter = {});

Plan load_plan(const std::string& path);

/// The same sharding on other hardware with as many devices. From GPUs to CPUs it changes to fp32.
Plan on_cluster(Plan plan, const Cluster& cluster);

/// Another target's plan as this project's backend can run it.
Plan for_native(Plan plan, const Reporter& reporter = {});

/// Tokens a second, or samples for a model without a sequence. In inference, only new tokens count.
double throughput(const Plan& plan, double step_time_s);

/// The model's arithmetic as a share of what the devices could do at their peak.
double utilisation(const Plan& plan, double step_time_s);

}  // namespace tp_plan
