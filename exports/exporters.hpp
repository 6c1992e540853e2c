#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "exports/launch.hpp"
#include "exports/model_facts.hpp"
#include "planner/plan.hpp"

namespace tp_plan {

struct Export {
  const Plan& plan;
  const ModelFacts& model;
  std::vector<std::string> heading;  // paragraphs that say what this is
  std::string file;                  // where it will be saved
  double reserved_share = 0;         // of the fullest device, as predicted
};

/// Both functions throw an Obstacle.
struct Exporter {
  std::string_view name;  // also that of its target in cost/data/targets, if it has one
  std::string_view usual_file;
  /// Of the model and the workload, whatever the layout.
  void (*check_job)(const ModelFacts& model, const Workload& workload);
  /// For a layout that keeps the target's rules.
  Launch (*write)(const Export& job);
};

Exporter megatron_exporter();
Exporter torchtitan_exporter();
Exporter deepspeed_exporter();
Exporter vllm_exporter();
Exporter dtensor_exporter();

inline std::vector<Exporter> exporters() {
  return {megatron_exporter(), torchtitan_exporter(), deepspeed_exporter(), vllm_exporter(),
          dtensor_exporter()};
}

}  // namespace tp_plan
