#include "backend/runtime/training_progress.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tp_plan {

double LearningRateSchedule::rate(double peak, int updates) const {
  if (updates < warmup_steps) return peak * updates / warmup_steps;
  if (decay == Decay::Constant) return peak;
  const double done = std::min(
      1.0, static_cast<double>(updates - warmup_steps) / std::max(1, total_steps - warmup_steps));
  const double share =
      decay == Decay::Linear ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
  return least_rate + ((peak - least_rate) * share);
}

bool LossScaler::adapt(bool overflowed) {
  if (overflowed && scale <= 1) return false;
  if (overflowed || ++clean_steps == kGrowthInterval) {
    constexpr double kLargestScale = 0x1p60;
    scale = std::clamp(overflowed ? scale / 2 : scale * 2, 1.0, kLargestScale);
    clean_steps = 0;
  }
  return true;
}

}  // namespace tp_plan
