#pragma once

#include "planner/search/training/state_bounds.hpp"

// What can be said of a layout before its strategies, schedule and chunks are known.

namespace tp_plan {

/// A floor is a lower bound on time that is scaled down from a larger piece of work. A smaller
/// piece can happen to fill a GPU's waves better, so floors are multiplied by this margin.
constexpr double kFloorMargin = 0.97;

/// Filling and draining a pipeline costs at least one of the model's layers, or this share of a
/// stage, for each later stage.
struct PipelineFill {
  explicit PipelineFill(const SearchRequest& request);

  int layers;
  double stage_share = 0;
};

/// A lower bound on the step time. `micro_batch_s` is the least time that one micro-batch takes in
/// the whole model. `slowest_s` is its time in the slowest stage, if that is known to be more than
/// an even share.
double least_step_seconds(const Layout& layout, double micro_batch_s, const PipelineFill& fill,
                          double slowest_s = 0);

/// A cut adds up peaks that need not come at one time, so it tends to count too many bytes. One
/// that is over its budget by this factor is still simulated.
double most_overcount(const Target& target);

/// The fewest communicators that a Program of this layout opens.
int least_communicators(const Layout& layout);

class MemoryBound {
 public:
  explicit MemoryBound(const SearchRequest& request);
  /// A lower bound on the memory of the fullest device, with as much ZeRO and activation
  /// checkpointing as the pins allow.
  [[nodiscard]] double least_bytes(const Layout& layout) const;
  [[nodiscard]] const ModelState& state() const { return state_; }

 private:
  const SearchRequest& request_;
  double host_room_;  // of one rank
  ModelState state_;
  // Activation bytes for one sample: those saved across all layers, and those of the largest layer.
  double kept_ = 0;
  double largest_layer_ = 0;
};

}  // namespace tp_plan
