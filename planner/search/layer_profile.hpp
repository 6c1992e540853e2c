#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "planner/plan.hpp"
#include "program/program.hpp"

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
  /// A lower bound on what full recomputation adds. Only a layer without any has it.
  double repeated_s = 0;

  // Bytes that one task saves for another. The first is from the forward to the backward pass.
  double until_backward = 0;
  double until_weights = 0;  // from the forward pass to the weight gradients
  double from_backward = 0;  // from the backward pass to the weight gradients
  double scratch = 0;

  [[nodiscard]] double seconds() const { return forward_s + backward_s + weights_s; }
};

class WorkProfile;

/// What all profiles on one tp mesh share: the layers that have been lowered so far, and a scratch
/// plan, because a graph is slow to copy.
struct Specimen {
  /// Layers are lowered for the plan's cluster, as one Program runs on all of its groups. They are
  /// then priced on each of the uniform clusters `kinds`, which must outlive this.
  explicit Specimen(Plan solved, std::vector<const Cluster*> kinds = {});

  /// The clusters to price a layer on if `wanted` is asked for, that one first.
  [[nodiscard]] std::vector<const Cluster*> priced_with(const Cluster& wanted) const;

  std::vector<LayerRun> runs;         // of the whole model
  Plan plan;                          // with one layer of each kind
  const WorkProfile* user = nullptr;  // the profile that the plan is set to, if any
  std::vector<bool> has_experts;      // by block
  std::vector<const Cluster*> kinds;

  /// The inner search's choices for one block. Its solutions often differ in just one block.
  struct BlockChoice {
    int block;
    int micro_batch;
    bool sequence_parallel;
    std::vector<TensorSharding> shardings{};  // of its operators and their tensors, over tp

    friend auto operator<=>(const BlockChoice&, const BlockChoice&) = default;
  };
  /// What else a layer's work depends on. The mesh of experts counts only for a layer that has
  /// them, and recomputation only for one that allows it.
  struct Setting {
    const Cluster* cluster;
    int cp;
    ContextExchange cp_exchange;
    std::array<int, 2> expert_mesh;
    Recompute recompute;
    bool splits_backward;

    friend auto operator<=>(const Setting&, const Setting&) = default;
  };
  using Known = std::map<Setting, LayerWork>;
  std::map<BlockChoice, Known> known;
};

/// A solution of the inner search, without its graph and its cluster.
struct Strategies {
  /// The specimen must be of the plan's tp mesh.
  Strategies(const Plan& solved, std::shared_ptr<Specimen> own);

  /// `plan` gives the graph and the target, and `other` must have the same tp axes.
  [[nodiscard]] Plan applied_to(Plan plan, Cluster cluster, const Workload& workload,
                                Layout other) const;

  Layout layout;
  int micro_batch;
  bool sequence_parallel;
  std::vector<Strategy> of_operators;
  std::vector<TensorSharding> of_tensors;
  std::shared_ptr<Specimen> specimen;
  std::vector<Specimen::Known*> known;  // by block
};

/// The layers of a model under one choice of strategies, for any dp and pp.
class WorkProfile {
 public:
  /// Of `layout`, only what shapes a layer's work is read: tp, cp and the experts' mesh.
  /// The cluster must outlive this.
  WorkProfile(std::shared_ptr<const Strategies> strategies, Layout layout, const Cluster& cluster);
  WorkProfile(const Plan& solved, Layout layout, const Cluster& cluster);
  WorkProfile(const WorkProfile&) = delete;
  WorkProfile& operator=(const WorkProfile&) = delete;
  ~WorkProfile();

  /// The plan for one micro-batch, on as few ranks as the layout allows. It is valid until another
  /// profile of the same specimen is used.
  Plan& plan();

  /// The work of one layer of the block. It stays in place for as long as the specimen lives.
  const LayerWork& layer(int block, Recompute recompute = Recompute::None,
                         bool splits_backward = false);
  /// The sum over all layers of the model, with no recomputation.
  const LayerWork& total();
  /// The most scratch bytes that are live in a layer's backward pass, with no gaps between them.
  double live_scratch(int block, Recompute recompute);
  /// The bytes that a rank sends if a stage ends after a layer of this block.
  std::int64_t output_bytes(int block);
  [[nodiscard]] const std::vector<LayerRun>& runs() const { return strategies_->specimen->runs; }

 private:
  [[nodiscard]] Specimen::Setting setting_of(int block, Recompute recompute, bool splits_backward,
                                             const Cluster* cluster) const;
  void measure(int wanted, Recompute recompute, bool splits_backward);
  Program lowered(const std::vector<bool>& blocks, Recompute recompute, bool splits_backward);

  std::shared_ptr<const Strategies> strategies_;
  Layout layout_;
  const Cluster* cluster_;
  std::vector<std::int64_t> output_bytes_;  // by block
  std::optional<LayerWork> total_;
  std::vector<const LayerWork*> known_;  // by block, recomputation and split
};

}  // namespace tp_plan
