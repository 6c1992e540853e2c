#pragma once

#include <cstdint>

#include "core/names.hpp"

namespace tp_plan {

enum class Decay : std::uint8_t { Constant, Linear, Cosine };
constexpr auto enum_names(Decay) { return name_list("constant", "linear", "cosine"); }

/// The schedules of transformers: a rise from 0, and then a decay that ends at `total_steps`.
struct LearningRateSchedule {
  int warmup_steps = 0;
  Decay decay = Decay::Constant;
  double least_rate = 0;
  int total_steps = 0;

  /// The rate of the update that follows so many earlier ones.
  [[nodiscard]] double rate(double peak, int updates) const;
};

/// The dynamic loss scale of fp16, by the rule of PyTorch's GradScaler.
struct LossScaler {
  static constexpr int kGrowthInterval = 2000;

  double scale = 0;     // 0 until the first batch sets it
  int clean_steps = 0;  // since the scale last changed

  /// False if the gradients overflowed although they were not scaled up.
  bool adapt(bool overflowed);
};

/// What changes from step to step, besides the weights and the optimizer's moments.
struct TrainingProgress {
  int steps = 0;
  int updates = 0;           // the steps that were not skipped
  std::int64_t samples = 0;  // the place in the data, counted over all epochs
  LossScaler loss_scaler{};
};

}  // namespace tp_plan
