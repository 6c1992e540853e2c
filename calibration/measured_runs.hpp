#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "calibration/readers/run_lines.hpp"
#include "cost/frameworks/targets.hpp"
#include "planner/search/search.hpp"

// Files of runs that were made with any software, one JSON object a line.

namespace tp_plan {

struct ServingPlan;

enum class MemoryCounter : std::uint8_t { Allocated, Reserved, Device };
constexpr auto enum_names(MemoryCounter) { return name_list("allocated", "reserved", "device"); }

enum class StageChoice : std::uint8_t { First, Last, Max };
constexpr auto enum_names(StageChoice) { return name_list("first", "last", "max"); }

struct MemoryReading {
  double bytes = 0;
  MemoryCounter counter{};
  StageChoice stage = StageChoice::Max;

  [[nodiscard]] double predicted_bytes(const std::vector<StageMemory>& stages) const;
};

struct Observed {
  std::optional<bool> fitted{};    // false if it ran out of memory
  std::optional<double> time_s{};  // The time of a training step, or of a whole generation.
  std::optional<double> first_token_s{};
  std::optional<MemoryReading> memory{};
  // Under a load, `first_token_s` is the mean TTFT, and these are the mean TPOT and the throughput.
  std::optional<double> token_s{};
  std::optional<double> tokens_per_s{};
};

struct RunCase {
  SearchRequest request;
  Software software;
  std::string gpu;  // The preset's name. It is empty on the user's own cluster.
  Observed observed;
  std::shared_ptr<const ServingPlan> served{};  // The deployment, if the task is serve.
};

/// Turns a line into a run. If a cluster is given, the run is placed on it. A run's keys are
/// options of `plan`, so the reader lives with the commands, which pass it to the fits.
using RunReader = std::function<RunCase(const RunLine&, const std::optional<Cluster>&)>;

/// The plan of the layout that was run. What the run leaves open is searched. If nothing fits, this
/// is the plan that needs the least memory.
Candidate plan_of(const SearchRequest& run);

/// The same, but an error names the line.
Candidate plan_of(const RunLine& line, const RunCase& run);

}  // namespace tp_plan
