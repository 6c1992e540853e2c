#pragma once

#include <optional>
#include <string>
#include <vector>

#include "exports/serving/benchmark_command.hpp"
#include "exports/serving/engine_launcher.hpp"

namespace tp_plan {

/// The commands of a deployment.
struct DeploymentParts {
  std::vector<std::string> paragraphs;
  std::string model;  // shell text that sets $model
  Script decode;
  std::optional<Script> prefill;
  Script (*router)(const std::vector<ServerAddress>& servers);
  Benchmark benchmark;
};

/// One script for every node. It starts that node's servers, and on the first the router. With the
/// argument `benchmark` it sends the plan's load instead.
Launch deployment_launch(const ServingPlan& plan, const DeploymentParts& parts,
                         const std::string& file);

}  // namespace tp_plan
