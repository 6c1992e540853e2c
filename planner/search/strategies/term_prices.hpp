#pragma once

#include <cstdint>
#include <map>
#include <memory_resource>
#include <unordered_map>

#include "planner/lowering/emitter.hpp"
#include "planner/lowering/gradient_flow.hpp"
#include "planner/lowering/route.hpp"
#include "planner/search/strategies/problem.hpp"

namespace tp_plan {

/// Prices the parts of a training step by lowering them and summing the prices of their
/// instructions. The parts of a plan add up to its Program.
class TermPrices final : private Emitter {
 public:
  /// A micro-batch of `pass` counts `runs` times.
  TermPrices(const Plan& plan, Pass pass, double runs);

  /// An operator's own instructions, forward and backward.
  Cost operation(int index, const Strategy& strategy);
  /// Resharding an operator's output to each of the tensor's shardings, and its gradient back.
  std::vector<Cost> production(const Operator& op, const Sharding& produced,
                               const std::vector<TensorSharding>& stored);
  /// Resharding a tensor from each of its shardings for one consumer, and its gradient back.
  std::vector<Cost> consumption(Use use, const Sharding& wanted,
                                const std::vector<TensorSharding>& stored);
  /// A parameter's state and optimizer steps, or a carried tensor's memory.
  Cost storage(int tensor, const Sharding& stored);
  /// The cost of summing the gradient norm, which every plan on this mesh has.
  Cost totals();

 private:
  /// The known costs of resharding tensors of one type and shape. Routes share most of their hops,
  /// so each hop is lowered once.
  struct Conversions {
    Conversions(const TensorLayout& layout, std::pmr::memory_resource* arena)
        : layout(layout), routes(arena), hops(arena) {}

    TensorLayout layout;  // without a sharding
    std::pmr::unordered_map<std::uint64_t, Cost> routes;
    std::pmr::unordered_map<std::uint64_t, Cost> hops;
    Conversions* plain = nullptr;  // of the same type and shape
  };
  Conversions& conversions_of(const TensorLayout& layout);
  Cost route_cost(Conversions& known, const Sharding& from, const Sharding& to);
  Cost hop_cost(Conversions& known, const Sharding& from, const Hop& hop);

  /// All that the price of an operator's output depends on. Many operators share it, within a layer
  /// and across kinds of layer.
  struct Output {
    TensorLayout value;     // as it is produced
    TensorLayout gradient;  // likewise
    Dims dims;
    bool has_gradient;
    bool is_kept;
    bool of_norm;
    bool kept_by_producer;

    friend auto operator<=>(const Output&, const Output&) = default;
  };
  /// The same for an input, in the sharding that the operator wants.
  struct Input {
    TensorLayout value;
    TensorLayout gradient;
    GradientPath path;
    bool returns_gradient;
    bool is_kept;

    friend auto operator<=>(const Input&, const Input&) = default;
  };
  template <class Edge>
  using Rows = std::map<std::pair<Edge, std::vector<TensorSharding>>, std::vector<Cost>>;

  /// For one layer and one run.
  Cost price(const Output& output, const TensorSharding& stored);
  Cost price(const Input& input, const TensorSharding& stored);
  template <class Edge>
  std::vector<Cost> row(const Edge& edge, const std::vector<TensorSharding>& stored, int block,
                        Rows<Edge>& known);

  Operand allocate(const TensorLayout& layout) override { return {{next_buffer_++}, layout}; }
  void emit(Action&& action) override;
  void convert(const Operand& from, const Operand& into) override;

  void keep(const TensorLayout& layout);
  /// Returns the summed cost and resets it. The sum counts once for each layer of `block`, and its
  /// times count `runs` times in each.
  Cost take(int block, double runs);
  [[nodiscard]] Cost in_all(const Cost& once, int block, double runs) const;
  [[nodiscard]] std::vector<Operand> allocate_state(const Operator& op, const Strategy& strategy);

  double runs_;
  std::vector<int> layers_;  // by block
  Cost sum_;
  int next_buffer_ = 0;
  std::pmr::monotonic_buffer_resource arena_;
  std::map<TensorLayout, Conversions> conversions_;
  Conversions* latest_ = nullptr;
  Rows<Output> productions_;
  Rows<Input> consumptions_;
};

}  // namespace tp_plan
