#pragma once

#include <span>
#include <vector>

#include "planner/plan.hpp"

namespace tp_plan {

/// The memory and time that a layer's parameters cost: weights, gradients and optimizer state.
struct LayerState {
  double bytes = 0;
  double transient_bytes = 0;  // gathered weights and whole gradients
  double reduce_s = 0;
  double hideable_s = 0;  // reduction time that the last backward pass can overlap with
  double update_s = 0;
  // Times that are paid for each micro-batch, from ZeRO 2 on.
  double gather_s = 0;
  double scatter_s = 0;
  double accumulate_s = 0;
};

struct StateProfile {
  std::vector<LayerState> layers;  // by block
  LayerState shared;
  // The shares of ZeRO's traffic and of the gradients' reduction that hold up the arithmetic.
  double zero_hindering = 0;
  double reduction_hindering = 0;
};

/// Reads all of the plan's layout except its chunks and its schedule. There is a profile for each
/// of the uniform `clusters` that it is priced on.
std::vector<StateProfile> profile_state(const Plan& plan, std::span<const Cluster* const> clusters);

}  // namespace tp_plan
