#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "calibration/measured_runs.hpp"

namespace tp_plan {

/// Takes a file of measured runs apart, and notes the keys that will be ignored.
std::vector<RunLine> read_run_lines(const std::string& path, std::string_view text,
                                    const Reporter& reporter = {});

/// Notes the keys that will be ignored, and refuses a file in which no line is a run.
void check_run_lines(const std::string& path, const std::vector<RunLine>& lines,
                     const Reporter& reporter);

/// `own`, with the size and the nodes that the run states.
Cluster cluster_of_run(const RunLine& line, const Cluster& own);

/// If `own` is given, the run is placed on that cluster, which must have the run's kind of GPU.
RunCase read_run(const RunLine& line, const std::optional<Cluster>& own);

}  // namespace tp_plan
