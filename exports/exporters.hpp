#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "exports/launch.hpp"
#include "exports/model_facts.hpp"
#include "planner/plan.hpp"
#include "simulator/simulate.hpp"

namespace tp_plan {

struct Export {
  const Plan& plan;
  const ModelFacts& model;
  std::vector<std::string> heading;        // paragraphs that say what this is
  std::string file;                        // where it will be saved
  std::optional<Prediction> prediction{};  // none for CPU ranks
};

/// What is to be launched, whatever the layout.
struct ExportWorkload {
  const Graph& graph;
  const ModelFacts& model;
  const Workload& workload;
  const Cluster& cluster;
  const Target& target;  // if the target has several programs, one of them
};

struct Exporter {
  std::string_view name;  // also that of its target in cost/data/targets, if it has one
  std::string_view usual_file;
  /// Throws an Obstacle if the framework cannot run the workload.
  void (*check_workload)(const ExportWorkload& request);
  /// Accepts every plan that a search for its target finds. For other plans it may throw an
  /// Obstacle.
  Launch (*write)(const Export& request);
  /// Set by an export of traced modules, which have no ModelFacts. It gives the target's own plan
  /// with the layout of the one given, or throws an Obstacle.
  Plan (*adopt)(const Plan& plan, const SharedTarget& target) = nullptr;
};

Exporter megatron_exporter();
Exporter torchtitan_exporter();
Exporter deepspeed_exporter();
Exporter transformers_exporter();
Exporter vllm_exporter();
Exporter sglang_exporter();
Exporter trtllm_exporter();
Exporter dtensor_exporter();
Exporter pytorch_exporter();

inline std::vector<Exporter> exporters() {
  return {megatron_exporter(),     torchtitan_exporter(), deepspeed_exporter(),
          transformers_exporter(), vllm_exporter(),       sglang_exporter(),
          trtllm_exporter(),       dtensor_exporter(),    pytorch_exporter()};
}

}  // namespace tp_plan
