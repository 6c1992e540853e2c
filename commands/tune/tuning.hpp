#pragma once

#include <string>
#include <vector>

#include "backend/launch/placement.hpp"
#include "planner/search/search.hpp"

namespace tp_plan {

struct TuneOptions {
  int rounds = 3;
  int steps = 5;
};

struct TimedPlan {
  Plan plan;
  double predicted_s = 0;  // before it ran
  double measured_s = 0;
  double spread = 0;
  bool keeps_limits = true;  // Whether its measured TTFT and TPOT kept the limits.
};

struct Tuning {
  std::vector<std::vector<TimedPlan>> rounds;
  /// The plan of the last round that was measured fastest, on the calibrated cluster. Plans that
  /// keep the limits come before those that do not.
  Candidate best;
  double measured_s = 0;
  bool settled = false;  // planning again found nothing better than what had run
  bool keeps_limits = true;
};

/// Runs `candidates`, calibrates and plans again, until the best plan is one that has just run.
Tuning tune(SearchRequest request, std::vector<Candidate> candidates, const TuneOptions& options,
            const ExecutionContext& context = {}, const Reporter& reporter = {});

Json tuning_document(const Tuning& tuning);

std::string tuning_text(const Tuning& tuning);

}  // namespace tp_plan
