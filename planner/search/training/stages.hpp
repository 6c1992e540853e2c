#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "cost/frameworks/target.hpp"
#include "planner/search/training/layer_kinds.hpp"
#include "planner/search/training/layer_price.hpp"

namespace tp_plan {

/// What a stage does once a step.
struct StageTail {
  double reduce_s = 0;
  double update_s = 0;
};

/// Lower bounds on a model's times, however it is cut into chunks.
struct ModelTimes {
  ChunkTimes work;
  double once_s = 0;  // work that is done once in each training step
  // The next three describe the layers of the typical blocks.
  int layers = 0;
  double layer_s = 0;
  double paired_layer_s = 0;  // the same if passes are paired
  /// What cutting them once more adds, as each part's first ZeRO traffic is exposed.
  double restart_s = 0;
};

/// The levels of recomputation that the pin and the target allow, in ascending order.
std::vector<Recompute> recompute_levels(std::optional<Recompute> pinned, const Target& target,
                                        bool splits_backward);

/// Cuts a model into chunks, and prices them, from the profiles of its layers.
class StagePlanner {
 public:
  /// `layout` has its schedule, and its chunks counted; it, `layers` and the profiles must outlive
  /// this. There is a profile for each stage, though `model_times` reads only the first.
  StagePlanner(const LayerKinds& layers, const Layout& layout, bool overlaps,
               std::span<const StageProfile> profiles, std::optional<Recompute> pinned,
               const Target& target);

  /// Chunks that make the slowest stage as fast as can be, where each stage recomputes as few
  /// layers as keep it within its `room` of bytes. Nothing if there are none.
  std::optional<std::vector<Chunk>> balance(const std::vector<double>& room);
  /// Chunks that make the fullest stage small.
  std::vector<Chunk> smallest();

  ModelTimes model_times();
  /// The estimated memory of each stage.
  std::vector<double> bytes(const std::vector<Chunk>& chunks);
  ChunkTimes times(const std::vector<Segment>& chunk, int stage) {
    return times(chunk, stage, std::nullopt);
  }
  /// The time of each stage's gradient reduction and optimizer update.
  std::vector<StageTail> tails(const std::vector<std::vector<Segment>>& chunks);

 private:
  /// The level of recomputation, if there is no choice of it.
  using Pin = std::optional<Recompute>;
  struct Span {
    int first;
    int end;
  };
  struct Load {
    double seconds = 0;
    double bytes = 0;
    double scratch = 0;
    int recomputable = 0;
    bool uses_shared = false;
  };
  /// The share of a stage's layers that recompute at `level`; the rest do so one level lower.
  struct Fit {
    double seconds;
    Recompute level = Recompute::None;
    double share = 0;
  };

  /// `level` stands for the segments' own recomputation, if it is set.
  ChunkTimes times(const std::vector<Segment>& chunk, int stage, std::optional<Recompute> level);
  void add_load(Span span, int stage, Recompute recompute, double in_flight, Load& sum);
  [[nodiscard]] int recomputable(Span span) const;
  Load load(std::span<const Span> spans, int stage, Recompute recompute);
  Fit fit(std::span<const Span> spans, int stage, double room, Pin pin);
  template <class Price>
  std::optional<std::vector<Span>> cut(const Price& price, double low);
  std::optional<std::vector<Span>> fastest_cut(const std::vector<double>& room, Pin pin);

  std::optional<std::vector<Chunk>> balance_freely(const std::vector<double>& room, Pin pin);
  /// Another framework assigns layers to stages by its own rule, and all of them recompute alike.
  std::vector<Chunk> target_chunks(Recompute level);
  bool fits(const std::vector<Chunk>& chunks, const std::vector<double>& room);
  /// `all` recomputes every layer, and fits. The result recomputes just each chunk's first ones.
  std::vector<Chunk> with_fewest_recomputed(const std::vector<Chunk>& all,
                                            const std::vector<double>& room);

  const LayerKinds& layers_;
  const Graph& graph_;
  const Layout& layout_;
  LayerPrices prices_;
  Pin pinned_;
  const Target& target_;
  std::optional<std::vector<Span>> spans_;  // the latest cut
  std::vector<double> in_flight_;           // by stage
  std::vector<double> waiting_;  // likewise, the passes whose weight gradients are put off
};

}  // namespace tp_plan
