#pragma once

#include <optional>
#include <set>
#include <string>

#include "backend/datasets/dataset.hpp"
#include "backend/runtime/kernel_call.hpp"
#include "backend/runtime/training_progress.hpp"
#include "commands/common/option.hpp"

namespace tp_plan {

constexpr int kMostRunSteps = 1'000'000'000;

/// The flags that decide what training computes. A checkpoint keeps them, and a resumed run takes
/// from it those that it is not given.
struct Recipe {
  std::uint64_t seed = 0;
  std::optional<Input> data{};
  DataOptions data_options{};
  OptimizerSettings optimizer{};
  bool decays_vectors = true;
  int warmup_steps = 0;
  std::optional<Decay> decay{};
  double least_rate = 0;
  // A checkpoint keeps the job's length as one of these. In epochs, it holds at any batch size.
  std::optional<int> total_steps{};
  std::optional<double> epochs{};
  bool dropout = false;
  double balancing_loss = 0;

  std::set<std::string> given{};  // the flags

  [[nodiscard]] LearningRateSchedule schedule() const {
    return {warmup_steps, decay.value_or(Decay::Constant), least_rate, total_steps.value_or(0)};
  }
};

OptionTable recipe_options(Recipe& recipe);

/// Each flag that has a value, by its key.
Json recipe_json(Recipe recipe);
/// `recipe`, with the saved value of each flag that it was not given.
Recipe resumed_recipe(Recipe recipe, const JsonNode& saved);

}  // namespace tp_plan
