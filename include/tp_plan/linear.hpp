#pragma once

#include <optional>
#include <string>

#include "tp_plan/coordinator.hpp"

namespace tp_plan {

/// y = x·Wᵀ + b, with W [out…, in…] and b [out…]. The coordinator must outlive it.
class TP_PLAN_API ParallelLinear {
 public:
  /// The input may lie in any way. The layer keeps it for `backward`.
  DistributedTensor forward(const DistributedTensor& input);
  /// Adds to the parameters' gradients, and returns that of the last `forward`'s input.
  DistributedTensor backward(const DistributedTensor& output_gradient);

  DistributedTensor& weight();
  DistributedTensor& weight_gradient();
  [[nodiscard]] bool has_bias() const;
  DistributedTensor& bias();
  DistributedTensor& bias_gradient();
  void zero_gradients();

  /// That of the last `forward`.
  [[nodiscard]] const Operation& operation() const;

 protected:
  ParallelLinear(Coordinator& coordinator, std::string name, Split split, const DenseTensor& weight,
                 const std::optional<DenseTensor>& bias, std::optional<Partitioning> output);

 private:
  void require_bias() const;

  Coordinator* coordinator_;
  std::string name_;
  Split split_;
  std::optional<Partitioning> output_;
  NamedTensors tensors_;
  NamedTensors gradients_;
  std::optional<Operation> operation_;
  std::string input_name_;
};

/// Each rank has some of the output features. By default the output stays split so.
class ColumnParallelLinear : public ParallelLinear {
 public:
  ColumnParallelLinear(Coordinator& coordinator, std::string name, const DenseTensor& weight,
                       const std::optional<DenseTensor>& bias = {},
                       std::optional<Partitioning> output = {})
      : ParallelLinear(coordinator, std::move(name), Split::Column, weight, bias,
                       std::move(output)) {}
};

/// Each rank has some of the input features, or of their `heads` or `kv_heads`. By default the
/// output is summed on every rank.
class RowParallelLinear : public ParallelLinear {
 public:
  RowParallelLinear(Coordinator& coordinator, std::string name, const DenseTensor& weight,
                    const std::optional<DenseTensor>& bias = {},
                    std::optional<Partitioning> output = {})
      : ParallelLinear(coordinator, std::move(name), Split::Row, weight, bias, std::move(output)) {}
};

}  // namespace tp_plan
