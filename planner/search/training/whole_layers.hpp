#pragma once

#include <span>
#include <vector>

#include "planner/search/training/layer_kinds.hpp"
#include "planner/search/training/layer_price.hpp"

namespace tp_plan {

/// A lower bound on a micro-batch's time in the slowest stage of any cut. Each stage takes whole
/// layers of the typical blocks, at the prices of its own GPUs, and recomputes as many of them as
/// its memory demands. It counts bytes as a cut does.
class WholeLayers {
 public:
  /// What a schedule means for the bound.
  struct Kind {
    bool pairs_passes;
    bool folds;
  };

  /// The prices are those of a whole backward pass. `levels` ascend. All must outlive this.
  WholeLayers(const LayerKinds& layers, const Layout& layout, LayerPrices& prices,
              std::span<const Recompute> levels, Kind schedule);

  /// `room` has each stage's bytes; without it, memory has no limit. The result is at least
  /// `least_s`, and infinite if the layers do not fit.
  double least_seconds(double least_s, std::span<const double> room = {});

 private:
  /// One layer at one level of recomputation.
  struct Level {
    double seconds = -1;  // negative until it is known, as a level's profile is slow to find
    double state_bytes = 0;
    double kept_bytes = 0;
    double scratch_bytes = 0;
  };

  const Level& level_of(int stage, int index);
  double seconds(int stage, int layers, double room);

  const LayerKinds& layers_;
  const Layout& layout_;
  LayerPrices& prices_;
  std::span<const Recompute> levels_;
  Kind schedule_;
  std::vector<Level> known_;  // by kind of stage and by level
};

}  // namespace tp_plan
