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
  /// What pairs of passes took off `work_s`. A plan has none if any layer is fully recomputed.
  double hidden_s = 0;
  double repeated_s = 0;  // all that full recomputation repeats, as far as that is known
  Redundancy redundancy{};
  /// Set once the layers have been profiled. It gives their times on weaker GPUs.
  Variant* variant = nullptr;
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

  /// The variant must have no cp, and all experts on each rank. The result holds for its other
  /// forms.
  Redundancy redundancy_of(Variant& variant) const;

  /// A lower bound on a micro-batch's time on the slowest stage; infinite if nothing fits. A layout
  /// without chunks stands for all schedules.
  double least_stage_seconds(const Layout& layout, const Demand& demand, bool keeps_headroom);

 private:
  /// The cost of one sample on one device. The arrays cover the repeated layers, at each level of
  /// recomputation.
  struct Unsharded {
    double seconds = 0;
    std::array<double, kEnumSize<Recompute>> kept_bytes{};
    std::array<double, kEnumSize<Recompute>> repeated_s{};
  };
  class Capacity;

  /// `most` is the highest level of recomputation that may be used.
  double divided_seconds(const Layout& layout, const Demand& demand, double samples,
                         bool keeps_headroom, Recompute most);
  [[nodiscard]] bool holds_whole_layers(const Layout& layout, const Demand& demand, double samples,
                                        double room) const;
  [[nodiscard]] double room_of(const Layout& layout, const DeviceSpec& device,
                               bool keeps_headroom) const;
  const Unsharded& unsharded_on(const Cluster& cluster);

  const SearchRequest& request_;
  Hardware& hardware_;
  MemoryBudget budget_;
  double overcount_;
  std::shared_ptr<const Strategies> whole_;  // the unsharded model
  double sample_s_ = 0;
  std::vector<int> blocks_;
  std::vector<double> kept_bytes_;  // by block, saved for one sample without recomputation
  // The next fields describe the layers of the typical blocks.
  int layers_ = 0;
  int longest_run_ = 1;
  double layer_s_ = 0;           // of one layer, for one sample
  double least_kept_bytes_ = 0;  // saved by one layer for one sample, under full recomputation
  /// Saved by one layer for one sample until its weight gradients, under zero bubble.
  double waiting_bytes_ = 0;
  // The scratch memory of one layer's backward pass for one sample. The peak also has what the
  // layer saves or makes again, beyond `least_kept_bytes_`.
  double scratch_bytes_ = 0;
  double peak_bytes_ = 0;
  std::map<const Cluster*, Unsharded> known_;
};

}  // namespace tp_plan
