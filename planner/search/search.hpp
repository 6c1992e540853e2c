#pragma once

#include <optional>
#include <vector>

#include "core/reporter.hpp"
#include "planner/search/pins.hpp"
#include "simulator/simulate.hpp"

namespace tp_plan {

struct SearchRequest {
  Graph graph;
  Cluster cluster;
  Workload workload;
  Pins pins{};
  int finalists = 5;
  bool prune = true;  // off only to check that pruning loses nothing
};

struct Finalist {
  Plan plan;
  Prediction prediction;  // the simulator's
};

struct SearchResult {
  /// Fastest first. All fit, and each is the best of its tp, pp and sequence parallelism.
  std::vector<Finalist> ranked;
  int layouts = 0;  // meshes and micro-batch sizes
  int solved = 0;   // inner searches, each of which serves several of those
  int simulated = 0;
  bool exact = true;  // false if a cap cut a front or a wide graph
};

/// Pins that no layout can meet are an InputError.
SearchResult search(const SearchRequest& request, const Reporter& reporter = {});

/// The smallest plan that can be found, whether it fits or not. It is not proved the smallest.
Finalist smallest_plan(const SearchRequest& request);

}  // namespace tp_plan
