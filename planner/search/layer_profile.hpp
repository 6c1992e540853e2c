#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "planner/plan.hpp"

// What one layer of each kind costs one rank. It is read off the lowered instructions, so the outer
// search can add layers up without lowering whole plans.

namespace tp_plan {

/// The time and activation memory of one layer, for one micro-batch.
struct LayerWork {
  double forward_s = 0;
  double backward_s = 0;
  double weights_s = 0;        // the weight gradients, if the backward pass is split
  double communication_s = 0;  // the exposed communication within those three times
  double host_wait_s = 0;      // the longest wait for kernel launches in any one of the three
  double all_host_waits_s = 0;
  /// The most that one of its passes saves if it is paired with one of another micro-batch.
  double hidden_s = 0;

  // Bytes that one task saves for another. The first is from the forward to the backward pass.
  double until_backward = 0;
  double until_weights = 0;  // from the forward pass to the weight gradients
  double from_backward = 0;  // from the backward pass to the weight gradients
  double scratch = 0;

  [[nodiscard]] double seconds() const { return forward_s + backward_s + weights_s; }
};

/// A scratch plan that all profiles of one choice of strategies share, because a graph is slow to
/// copy. Each profile sets it to its own layout before using it.
struct Specimen {
  explicit Specimen(Plan solved);

  std::vector<LayerRun> runs;     // of the whole model
  Plan plan;                      // with one layer of each kind
  std::vector<bool> has_experts;  // by block

  /// What a layer's work depends on. The mesh of experts counts only for a layer that has them, and
  /// recomputation only for one that allows it, so most layers are lowered for few profiles.
  struct Setting {
    const Cluster* cluster;
    int block;
    int cp;
    ContextExchange cp_exchange;
    std::array<int, 2> expert_mesh;
    Recompute recompute;
    bool splits_backward;

    friend auto operator<=>(const Setting&, const Setting&) = default;
  };
  std::map<Setting, LayerWork> known;
};

/// The layers of a model under one choice of strategies, for any dp and pp.
class WorkProfile {
 public:
  /// Of `layout`, only what shapes a layer's work is read: tp, cp and the experts' mesh.
  /// The cluster must outlive this.
  WorkProfile(std::shared_ptr<Specimen> specimen, Layout layout, const Cluster& cluster);
  WorkProfile(const Plan& solved, Layout layout, const Cluster& cluster)
      : WorkProfile(std::make_shared<Specimen>(solved), std::move(layout), cluster) {}

  /// The plan for one micro-batch, on as few ranks as the layout allows. It is valid until another
  /// profile of the same specimen is used.
  Plan& plan();

  /// The work of one layer of each block, indexed by block.
  const std::vector<LayerWork>& layers(Recompute recompute, bool splits_backward) {
    std::vector<LayerWork>& known = known_[ordinal(recompute)][splits_backward ? 1 : 0];
    if (known.empty()) known = look_up(recompute, splits_backward);
    return known;
  }
  /// The sum over all layers of the model, with no recomputation.
  LayerWork total();
  /// The bytes that a rank sends if a stage ends after a layer of this block.
  [[nodiscard]] std::int64_t output_bytes(int block) const { return output_bytes_[block]; }
  [[nodiscard]] const std::vector<LayerRun>& runs() const { return specimen_->runs; }

 private:
  std::vector<LayerWork> look_up(Recompute recompute, bool splits_backward);
  std::vector<LayerWork> measure(const std::vector<bool>& blocks, Recompute recompute,
                                 bool splits_backward);

  std::shared_ptr<Specimen> specimen_;
  Layout layout_;
  const Cluster* cluster_;
  std::vector<std::int64_t> output_bytes_;  // by block
  std::array<std::array<std::vector<LayerWork>, 2>, kEnumSize<Recompute>> known_;
};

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

/// Reads all of the plan's layout except its chunks and its schedule.
StateProfile profile_state(const Plan& plan);

}  // namespace tp_plan
