#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "calibration/measured_runs.hpp"
#include "calibration/readers/training_record.hpp"
#include "commands/common/input.hpp"
#include "core/reporter.hpp"

namespace tp_plan {

/// Relative errors, each computed as predicted / measured - 1.
struct RunErrors {
  std::vector<double> time{};
  std::vector<double> allocated{};
  std::vector<double> reserved{};  // Readings of the whole device's memory count here too.
  // Those of runs under a load.
  std::vector<double> token{};
  std::vector<double> tokens_per_s{};
  std::vector<double> first_token{};

  [[nodiscard]] bool has_served() const {
    return !token.empty() || !tokens_per_s.empty() || !first_token.empty();
  }
};

struct ComparedRun {
  std::string id;
  std::string source;
  std::string error{};  // why there is no prediction
  std::string target{};
  std::string layout_text{};
  std::shared_ptr<const Json> document{};  // the prediction and the layout
  Observed observed{};
  Observed predicted{};              // The same quantities, as predicted.
  std::vector<std::string> notes{};  // on its model
  bool has_load = false;
};

/// The runs of one source or target.
struct RunGroup {
  std::string name;
  int runs = 0;
  RunErrors errors{};
  int out_of_memory = 0;
  int missed = 0;  // Runs that ran out of memory, but were predicted to fit.
  int fitted = 0;
  int false_alarms = 0;
};

struct RunComparison {
  std::vector<ComparedRun> runs;
  std::vector<RunGroup> by_source{};
  std::vector<RunGroup> by_target{};
  RunGroup all{"all"};
  std::optional<TrainingRecord> log{};  // if the one run is a Megatron log's
};

/// Predicts each run of the file as `plan` would. If `own` is given, the runs are placed on that
/// cluster. A Megatron log stands for a file of one run, and needs `own`.
RunComparison compare_runs(const Input& file, const std::optional<Cluster>& own,
                           const Reporter& reporter = {});

double mean_size(const std::vector<double>& errors);
/// Runs under a load are judged by this, as one queue that is wrongly foreseen swamps a mean.
double median_size(std::vector<double> errors);
double mean_of(const std::vector<double>& errors);

Json runs_document(const RunComparison& comparison);

std::string runs_text(const RunComparison& comparison);

}  // namespace tp_plan
