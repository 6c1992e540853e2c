#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "planner/search/layer_profile.hpp"
#include "planner/search/state_profile.hpp"

namespace tp_plan {

/// The times of one micro-batch in a chunk.
struct ChunkTimes {
  double forward_s = 0;
  double backward_s = 0;
  double weights_s = 0;
  double hidden_s = 0;  // the most that a pass saves if it is paired

  [[nodiscard]] double seconds() const { return forward_s + backward_s + weights_s; }

  ChunkTimes& operator+=(const ChunkTimes& other) {
    forward_s += other.forward_s;
    backward_s += other.backward_s;
    weights_s += other.weights_s;
    hidden_s += other.hidden_s;
    return *this;
  }
};

/// The time of a pass through a layer with overlapped traffic. A share of the traffic delays the
/// compute, but that is free for as long as the device would wait for its host anyway.
double overlapped_seconds(double work_s, double traffic_s, double hindering,
                          const LayerWork& layer);

/// The time of layers of one kind with their ZeRO traffic, as the prefetch pass orders it: beside
/// a layer's work travel the weights of the layer that runs next, and the gradients of the last.
class LayerPrice {
 public:
  /// `work` must outlive this.
  LayerPrice(const LayerWork& work, const StateProfile& profile, const Graph& graph, int block,
             bool splits_backward, bool overlaps);

  [[nodiscard]] const LayerWork& work() const { return *work_; }

  /// The times of a run of layers. `before` and `after` are its neighbours in the model, or null
  /// at an end of the chain, where its traffic is exposed.
  [[nodiscard]] ChunkTimes times(int layers, const LayerPrice* before = nullptr,
                                 const LayerPrice* after = nullptr) const;

  /// The time of a layer among others of its kind.
  [[nodiscard]] double within_s() const { return within_s_; }
  /// What the two ends add to a chain of so many layers.
  [[nodiscard]] double ends_s(int layers) const { return ends_s_[layers > 1 ? 1 : 0]; }

 private:
  struct PassPrice {
    double work_s = 0;
    double gather_s = 0;
    double scatter_s = 0;
  };

  /// `last` and `next` are the neighbours in the order in which this pass runs.
  [[nodiscard]] double seconds(PassPrice LayerPrice::* pass, int layers, const LayerPrice* last,
                               const LayerPrice* next) const;

  const LayerWork* work_;
  double hindering_;
  bool overlaps_;
  PassPrice forward_;
  PassPrice backward_;
  PassPrice weights_;
  double within_s_ = 0;
  std::array<double, 2> ends_s_{};
};

/// What layers cost on one stage's devices.
struct StageProfile {
  WorkProfile* work;
  const StateProfile* state;

  friend bool operator==(const StageProfile&, const StageProfile&) = default;
};

/// The prices of layers on each stage. They are cached, as a cut looks them up thousands of times.
class LayerPrices {
 public:
  /// There is a profile for each stage that is asked for. They and the graph must outlive this.
  LayerPrices(const Graph& graph, std::span<const StageProfile> profiles, bool splits_backward,
              bool overlaps);

  const LayerPrice& at(int block, int stage, Recompute recompute) {
    std::optional<LayerPrice>& known =
        prices_[(kinds_[stage] * graph_->blocks.size()) + block][ordinal(recompute)];
    return known ? *known : known.emplace(new_price(block, stage, recompute));
  }
  [[nodiscard]] const StageProfile& profile(int stage) const { return profiles_[stage]; }
  /// Neighbours with the same profile are of one kind. The kinds are numbered from 0.
  [[nodiscard]] int kind_of(int stage) const { return kinds_[stage]; }

 private:
  LayerPrice new_price(int block, int stage, Recompute recompute);

  const Graph* graph_;
  std::span<const StageProfile> profiles_;
  bool splits_backward_;
  bool overlaps_;
  std::vector<int> kinds_;
  // By kind of stage and by block.
  std::vector<std::array<std::optional<LayerPrice>, kEnumSize<Recompute>>> prices_;
};

}  // namespace tp_plan
