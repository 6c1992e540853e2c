#pragma once

#include "planner/search/search.hpp"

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

class MemoryBound {
 public:
  explicit MemoryBound(const SearchRequest& request);
  /// A lower bound on the memory of the fullest device, with as much ZeRO and activation
  /// checkpointing as the pins allow.
  [[nodiscard]] double least_bytes(const Layout& layout) const;
  /// A lower bound on a rank's state for the layers that can be recomputed, if one stage had them
  /// all.
  [[nodiscard]] double least_layer_state_bytes(const Layout& layout) const;

 private:
  void add_state(int index);

  const SearchRequest& request_;
  double host_room_;       // of one rank
  double host_bytes_ = 0;  // the offloaded state of the whole model
  /// Bytes of state: those that the pins allow to be sharded over replicas, and those that every
  /// replica must hold.
  struct State {
    double shared_out = 0;
    double replicated = 0;

    [[nodiscard]] double of_rank(const Layout& layout) const {
      return (replicated + (shared_out / layout.replicas())) / layout.tp();
    }
  };
  State all_;
  State of_layers_;
  // Activation bytes for one sample: those saved across all layers, and those of the largest layer.
  double kept_ = 0;
  double largest_layer_ = 0;
};

}  // namespace tp_plan
