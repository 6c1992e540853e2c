#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "calibration/readers/nccl_log.hpp"
#include "calibration/readers/reader.hpp"
#include "calibration/readers/run_lines.hpp"
#include "calibration/readers/serving_benchmark.hpp"
#include "calibration/readers/topology.hpp"
#include "calibration/readers/training_record.hpp"
#include "calibration/timing.hpp"
#include "cost/measurements.hpp"

namespace tp_plan {

/// What one file says about a cluster. The fits look at the contents, never at the format.
struct Evidence {
  std::string path;
  std::string_view format{};
  /// Empty for a topology and for nccl-tests, whose summaries depend on the cluster.
  std::string summary{};

  std::vector<Timing> timings{};
  LeftOut left_out{};  // Counts the timings that the cost model has no use for.
  /// These become timings only on a cluster, because a log may not say which ranks took part.
  std::vector<NcclTest> nccl_tests{};
  std::optional<Topology> topology{};
  std::optional<std::vector<RunLine>> runs{};
  std::optional<Measurements> stats{};
  std::optional<TrainingRecord> training{};
  std::vector<ServingBenchmark> benchmarks{};
};

/// Reads a file with the readers that recognise it, and refuses it if none does.
Evidence read_evidence(const EvidenceFile& file);

}  // namespace tp_plan
