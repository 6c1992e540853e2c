#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "planner/plan.hpp"

// What `tp_plan.parallelize` can do to a module on its one axis of tp. It runs the module's own
// code, so it acts only on parameters and on the products that they enter:
//
// - A split or replicated parameter makes its product a *part*, and so all that is computed from
// it.
// - A part becomes whole only in a linear or an embedding, by an all-gather or an all-reduce.
// - A whole tensor that meets parts has its gradient summed over tp once in each layer.

namespace tp_plan {

/// How a stored tensor lies on tp as a DTensor: `dim` is cut into periods, and each period into tp
/// equal shares.
struct StoredSplit {
  int dim = 0;
  std::int64_t period = 0;
  bool is_periodic = true;  // if not, the piece can only be cut out of a whole copy

  friend auto operator<=>(const StoredSplit&, const StoredSplit&) = default;
};

/// The indices of one dimension of a stored tensor that a parameter covers.
struct StoredRange {
  int dim = 0;
  std::int64_t start = 0;
  std::int64_t size = 0;
};

/// A strategy or a sharding, whose key must be the same as those of the others in its list.
struct Agreement {
  bool is_tensor = false;
  int index = 0;
  std::function<std::int64_t(Placement)> key;
};

class ModuleRules {
 public:
  ModuleRules(const Graph& graph, int tp);

  [[nodiscard]] bool allows(const Operator& op, Placement strategy) const;
  [[nodiscard]] bool may_store(int tensor, Placement stored) const;
  [[nodiscard]] bool may_produce(const Operator& op, Placement strategy, Placement stored) const;
  [[nodiscard]] bool may_consume(Use use, Placement strategy, Placement stored) const;
  /// One call in the module serves all pieces of a fused weight, and a parameter is read one way.
  [[nodiscard]] std::vector<std::vector<Agreement>> agreements() const;

  /// The parameters that are pieces of one stored tensor, for each such tensor.
  [[nodiscard]] const std::vector<std::vector<int>>& stored_tensors() const { return stored_; }
  [[nodiscard]] std::optional<StoredSplit> split_of(int parameter, int dim) const;
  /// Nothing if the piece is interleaved with others.
  [[nodiscard]] std::optional<StoredRange> range_of(int parameter) const;

 private:
  [[nodiscard]] bool is_fused(int parameter) const;
  /// Whether it is one term of a product whose input was joined from several tensors.
  [[nodiscard]] bool is_term(int tensor) const;
  [[nodiscard]] bool adds_terms(const Operator& op) const;
  [[nodiscard]] int leading_input(const Operator& op, Placement strategy) const;

  const Graph& graph_;
  int tp_;
  std::vector<int> makers_;     // by tensor; -1 if no operator makes it
  std::vector<int> stored_of_;  // by tensor
  std::vector<std::vector<int>> stored_;
};

/// What an operator wants of an input. A bias that is added after the all-reduce stays whole.
Placement wanted_placement(const Graph& graph, Use use, Placement strategy);

/// Whether a parameter is in FSDP's unit for all that belongs to no layer of the module.
inline bool is_of_root(const Graph& graph, const Tensor& parameter) {
  return parameter.block < 0 || graph.blocks[parameter.block].module.empty();
}

/// Why FSDP cannot shard the plan's parameters as tp has split them; empty if it can.
std::string fsdp_obstacle(const Plan& plan);
/// Why `parallelize` cannot apply the plan's strategies; empty if it can.
std::string module_obstacle(const Plan& plan);

}  // namespace tp_plan
