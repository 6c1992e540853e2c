#pragma once

#include <array>
#include <map>
#include <vector>

#include "planner/search/search.hpp"

namespace tp_plan {

/// The bytes of a model's weights, gradients and optimizer state, before any sharding.
class ModelState {
 public:
  explicit ModelState(const SearchRequest& request);

  /// Those of one layer's experts, or of its other parameters.
  struct Bytes {
    std::array<double, 3> resident{};  // by the stage of ZeRO that shards them, from 1 on
    // The whole copies that ZeRO makes while the layer runs.
    double weights = 0;
    double gradients = 0;
    double gathered = 0;  // the weights, once for each pass that fetches them
  };
  [[nodiscard]] const Bytes& of(int block, bool of_experts) const {
    return blocks_[block + 1][of_experts ? 1 : 0];
  }
  [[nodiscard]] double host_bytes() const { return host_bytes_; }

  /// A lower bound on a rank's state if one stage had the whole model, with as much ZeRO as the
  /// pins allow.
  [[nodiscard]] double least_bytes(const Layout& layout) const { return all_.of_rank(layout); }
  /// The same for the layers that can be recomputed.
  [[nodiscard]] double least_layer_bytes(const Layout& layout) const {
    return of_layers_.of_rank(layout);
  }

 private:
  /// The bytes that the pins allow to be sharded over replicas, and those that every replica must
  /// hold.
  struct Sum {
    double shared_out = 0;
    double replicated = 0;

    [[nodiscard]] double of_rank(const Layout& layout) const {
      return (replicated + (shared_out / layout.replicas())) / layout.tp();
    }
  };

  void add(int index, const SearchRequest& request);

  std::vector<std::array<Bytes, 2>> blocks_;  // first the parameters that are in no block
  double host_bytes_ = 0;                     // the offloaded state of the whole model
  Sum all_;
  Sum of_layers_;
};

/// Lower bounds on what the repeated layers' parameters cost a rank under one form of ZeRO, for any
/// strategies.
struct StateDemand {
  double bytes = 0;      // of all those layers
  double traffic_s = 0;  // of a micro-batch in all of them
  // These two are for one layer of the typical blocks.
  double layer_bytes = 0;
  double gathered_bytes = 0;
  // The parts of `bytes` and `layer_bytes` that are outside the experts.
  double dense_bytes = 0;
  double dense_layer_bytes = 0;
  bool allows_pairs = true;  // of passes
};

/// A stage of ZeRO, the size of its groups, and an order of the ranks.
struct ZeroChoice {
  int zero;
  int shards;
  bool pipelines_inside;
  StateDemand demand;

  void apply_to(Layout& layout) const {
    layout.zero = zero;
    layout.zero_shards = shards;
    layout.pipelines_inside = pipelines_inside;
  }
};

/// The forms of ZeRO that each grid allows.
class ZeroChoices {
 public:
  /// All arguments must outlive it. Without `has_floors`, the traffic is not counted.
  ZeroChoices(const SearchRequest& request, const ModelState& state, const Cluster& cluster,
              bool has_floors);

  struct Known {
    std::vector<ZeroChoice> all;
    std::vector<StateDemand> best;  // those that no other beats in every respect
  };
  const Known& of(const Layout& layout, int ep, int expert_tp);

 private:
  [[nodiscard]] StateDemand demand_of(const Layout& layout) const;
  [[nodiscard]] double traffic_seconds(CommKind kind, RankStride group, double bytes) const;

  const SearchRequest& request_;
  const ModelState& state_;
  const Cluster& cluster_;
  bool counts_traffic_;
  bool has_one_order_;
  std::vector<int> layers_;  // by block, those that can be recomputed
  std::vector<int> typical_;
  std::map<std::array<int, 7>, Known> known_;
};

}  // namespace tp_plan
