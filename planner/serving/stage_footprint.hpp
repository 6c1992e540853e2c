#pragma once

#include <vector>

#include "planner/plan.hpp"

namespace tp_plan {

/// What one rank of a server's stage holds, whatever the engine's limits.
struct StageFootprint {
  std::vector<Segment> segments{};
  int layers = 0;
  double weight_bytes = 0;
  // For each token of an iteration: the peak of a layer's activations, the hidden state, and the
  // two buffers in which the experts work, which are kept between iterations.
  double layer_token_bytes = 0;
  double hidden_token_bytes = 0;
  double expert_token_bytes = 0;
  /// The keys and values that latent attention expands for each earlier token of a prompt.
  double expanded_token_bytes = 0;
  double words = 0;  // of the vocabulary, if the stage samples
};

/// With `drafts`, the last stage has one more decoder layer, unless the model has layers for that.
std::vector<StageFootprint> stage_footprints(const Plan& server, bool drafts);

}  // namespace tp_plan
