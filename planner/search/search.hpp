#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/reporter.hpp"
#include "planner/search/bound_checker.hpp"
#include "planner/search/pins.hpp"
#include "simulator/simulate.hpp"

namespace tp_plan {

enum class Objective : std::uint8_t { Latency, Throughput };
constexpr auto enum_names(Objective) { return name_list("latency", "throughput"); }

/// What a search for inference aims at.
struct ServingGoal {
  Objective objective = Objective::Latency;
  bool searches_batch = false;  // otherwise the batch is the workload's
  std::optional<double> max_first_token_s{};
  std::optional<double> max_token_s{};

  [[nodiscard]] bool has_limits() const { return max_first_token_s || max_token_s; }
  /// The larger of TTFT and TPOT, each divided by its limit. Above 1, a limit is missed.
  [[nodiscard]] double strain(const GenerationTimes& times) const {
    return std::max(max_first_token_s ? times.first_token_s / *max_first_token_s : 0,
                    max_token_s ? times.token_s / *max_token_s : 0);
  }
  /// Whether the plan fits in memory and meets the latency limits.
  [[nodiscard]] bool admits(const Prediction& prediction) const {
    return prediction.fits && (!prediction.generation || strain(*prediction.generation) <= 1);
  }
};

struct SearchRequest {
  Graph graph;
  Cluster cluster;
  SharedTarget target;
  Workload workload;
  Pins pins{};
  int candidates = 5;
  bool prune = true;  // off only to check that pruning loses nothing
  ServingGoal goal{};
  bool wants_front = false;  // in inference: also find the Pareto front of latency and throughput
  Headroom headroom{};
  bool may_idle = false;  // whether a plan may leave GPUs unused
  /// The programs that the target stands for, if they are to be searched in its place.
  std::vector<SharedTarget> programs{};
  // Whether the dtypes were left to their defaults, so that each part of a mixed cluster chooses
  // its own.
  bool has_usual_dtype = false;
  bool has_usual_kv_dtype = false;
  bool has_usual_tp_overlap = false;  // it was left to the target
  // The GPUs that were removed from the cluster because they cannot run this workload, and why.
  int unfit_devices = 0;
  std::string unfit_reason{};
  /// Whether offload and the chunked loss are tried where the pins leave them open.
  bool searches_savings = false;
  bool has_stated_host = false;  // a machine's RAM is given, whatever its number of GPUs
  bool takes_first = false;      // the search ends at the first plan that keeps its headroom
  /// Turns the checked mode on. It changes no answer, and must outlive the search.
  BoundChecker* checker = nullptr;

  [[nodiscard]] Platform platform() const { return {cluster, target}; }
};

struct Candidate {
  Plan plan;  // its cluster is the part of the request's that it uses
  Prediction prediction;
};

struct SearchResult {
  /// Best first. All keep the goal's limits and their headroom, and each is the best of its tp, pp
  /// and sequence parallelism. Those that leave GPUs idle beat every plan that does not.
  std::vector<Candidate> ranked{};
  /// The best plan that fits without keeping its headroom, if it beats all of `ranked`.
  std::optional<Candidate> riskier{};
  int layouts = 0;  // meshes and micro-batch sizes
  int solved = 0;   // inner searches, each of which serves several layouts
  int simulated = 0;
  bool exact = true;  // false if the solver hit a size cap and had to approximate
  /// In inference: the Pareto front over all batches. Each plan has more latency and more
  /// throughput than the one before.
  std::vector<Candidate> front{};
};

/// With padded samples, gives the prediction the times of a typical step. Its memory stays that of
/// the longest.
void time_usual_step(const Plan& plan, Prediction& prediction);

/// What is to be expected of the plan: the simulator's prediction, or what was measured of it.
Candidate evaluate(Plan plan, const Headroom& headroom = {});

class StageMemories;
/// The same for a plan of training whose `memories` these are. The result may have no times.
Candidate evaluate_memory(const Plan& plan, StageMemories& memories, const Headroom& headroom);

/// Pins that no layout can meet are an InputError.
SearchResult search(const SearchRequest& request, const Reporter& reporter = {});

/// The plan with the least memory that can be found, whether it fits or not. It is not proved to be
/// the smallest. In inference, if any plan fits, it is the one that comes closest to the latency
/// limits.
Candidate smallest_plan(const SearchRequest& request);

}  // namespace tp_plan
