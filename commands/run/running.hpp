#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "backend/launch/placement.hpp"
#include "backend/launch/world.hpp"
#include "commands/common/input.hpp"
#include "commands/run/recipe.hpp"
#include "core/reporter.hpp"
#include "cost/measurements.hpp"
#include "planner/plan.hpp"

namespace tp_plan {

struct RunOptions {
  std::optional<std::string> backend{};
  std::optional<DType> dtype{};
  std::optional<Input> weights{};  // a folder
  std::optional<Input> tokens{};
  std::optional<Input> inputs{};
  std::optional<std::string> dump{};
  std::optional<int> steps{};
  std::optional<bool> profiles{};  // by default, unless there is data

  Recipe recipe{};
  std::optional<double> loss_scale{};
  std::optional<Input> eval_data{};
  std::optional<int> eval_every{};
  std::optional<int> eval_batches{};
  std::optional<std::string> metrics{};

  std::optional<std::string> save{};
  std::optional<int> save_every{};
  bool overwrites = false;
  std::optional<Input> resume{};  // a folder
  bool restarts_data = false;

  std::optional<double> temperature{};
  std::optional<int> top_k{};
  std::optional<double> top_p{};
  std::vector<std::string> stop_tokens{};
};

/// What `run` is given besides its options.
struct RunSite {
  const Reporter& reporter;
  ProcessWorld& world;
  ExecutionContext context;
};

// These measure every step. A loss that is not finite is a RunError.
Measurements train(const Plan& plan, RunOptions options, const RunSite& site);
Measurements generate(const Plan& plan, const RunOptions& options, const RunSite& site);

std::string run_text(const Plan& plan, const Measurements& measurements, int processes);

}  // namespace tp_plan
