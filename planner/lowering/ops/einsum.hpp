#pragma once

#include <optional>

#include "planner/lowering/emitter.hpp"

namespace tp_plan {

/// An operand of a GEMM, with the factor behind each of its dimensions.
struct Factored {
  Operand operand;
  Dims factors;
};

struct JointGemm {
  float share = 1;
  int factor = -1;  // the factor along which the fused GEMMs are concatenated
};

struct GemmLoweringOptions {
  double scale = 1;
  std::optional<DType> quantised{};
  std::optional<Operand> bias{};
  JointGemm joint{};
  bool a_is_gradient = false;
};

/// Lowers any einsum of two tensors to one batched GEMM. An operand whose order of dimensions BLAS
/// cannot read is permuted first.
void lower_gemm(Factored a, Factored b, const Factored& result, const GemmLoweringOptions& options,
                Emitter& emitter);

}  // namespace tp_plan
