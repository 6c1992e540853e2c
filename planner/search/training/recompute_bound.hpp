#pragma once

#include <array>
#include <map>

#include "planner/confidence.hpp"
#include "planner/search/search.hpp"
#include "planner/search/variant.hpp"

namespace tp_plan {

/// Lower bounds on the time and memory of a rank, if its stage held the whole model.
struct Demand {
  double work_s = 0;       // of one micro-batch, without recomputation
  double state_bytes = 0;  // of the repeated layers
  /// Activations that those layers save beyond their share of the unsharded model's.
  double extra_bytes = 0;
  double scratch_bytes = 0;   // on any stage that has a repeated layer
  double gathered_bytes = 0;  // whole weights and gradients
  double redone_bytes = 0;    // more scratch, for what full recomputation makes again
  double redone_s = 0;        // communication that full recomputation repeats
  double layer_bytes = 0;     // the state of one layer of the typical blocks
  double hidden_s = 0;  // what pairs of passes took off `work_s`, and full recomputation gives back
};

/// A lower bound on the time that memory limits force on a layout through activation checkpointing.
/// It treats the model as infinitely divisible among the stages. The unsharded model tells it how
/// many bytes layers save, and how much time they pay to save fewer.
class RecomputeBound {
 public:
  /// Without `is_sound`, the bound is just the even share of the work.
  RecomputeBound(const SearchRequest& request, Hardware& hardware, bool is_sound);

  /// A lower bound on the time of one sample on one device.
  [[nodiscard]] double sample_seconds() const { return sample_s_; }
  /// The blocks of the repeated layers; empty if this bound does not apply.
  [[nodiscard]] const std::vector<int>& blocks() const { return blocks_; }

  /// A lower bound on a micro-batch's time on the slowest stage; infinite if nothing fits. A layout
  /// without chunks stands for all schedules.
  double least_stage_seconds(const Layout& layout, const Demand& demand);

 private:
  /// The cost of one sample on one device. The arrays cover the repeated layers, at each level of
  /// recomputation.
  struct Unsharded {
    double seconds = 0;
    std::array<double, kEnumSize<Recompute>> kept_bytes{};
    std::array<double, kEnumSize<Recompute>> repeated_s{};
  };
  class Capacity;

  [[nodiscard]] bool holds_whole_layers(const Layout& layout, const Demand& demand,
                                        double samples) const;
  [[nodiscard]] WorkProfile whole_profile(const Cluster& cluster) const;
  const Unsharded& unsharded_on(const Cluster& cluster);

  const SearchRequest& request_;
  Hardware& hardware_;
  MemoryBudget budget_;
  double sample_s_ = 0;
  std::vector<int> blocks_;
  // The next fields describe the layers of the typical blocks.
  int layers_ = 0;
  int longest_run_ = 1;
  double layer_s_ = 0;           // of one layer, for one sample
  double least_kept_bytes_ = 0;  // saved by one layer for one sample, under full recomputation
  /// Saved by one layer for one sample until its weight gradients, under zero bubble.
  double waiting_bytes_ = 0;
  std::map<const Cluster*, Unsharded> known_;
};

}  // namespace tp_plan
