#pragma once

#include <vector>

#include "planner/layout.hpp"

namespace tp_plan {

/// A model's layers by their kind, so that a range of them is summed in time that does not grow
/// with how often the kinds alternate.
class LayerKinds {
 public:
  struct Kind {
    int block;
    bool is_repeated;  // a layer between the embedding and the head
    bool uses_shared = false;
    std::vector<int> before{0};  // how many of the first n layers are of this kind

    [[nodiscard]] int count(int first, int end) const { return before[end] - before[first]; }
  };

  /// The graph must outlive this.
  explicit LayerKinds(const Graph& graph);

  [[nodiscard]] const Graph& graph() const { return *graph_; }
  [[nodiscard]] int layers() const { return layers_; }
  /// By block.
  [[nodiscard]] const std::vector<Kind>& kinds() const { return kinds_; }
  /// The index of the graph's run of layers that holds this one.
  [[nodiscard]] int run_of(int layer) const { return runs_[layer]; }
  /// All layers as one chunk, without recomputation.
  [[nodiscard]] const std::vector<Segment>& whole() const { return whole_; }
  [[nodiscard]] const std::vector<int>& typical() const { return typical_; }

 private:
  const Graph* graph_;
  int layers_;
  std::vector<Kind> kinds_;
  std::vector<Segment> whole_;
  std::vector<int> runs_;
  std::vector<int> typical_;
};

/// The repeated block with the most layers, and then the others of about its size. Bounds that
/// count whole layers count those of these blocks, each at the cost of the cheapest.
std::vector<int> typical_blocks(const Graph& graph);

}  // namespace tp_plan
