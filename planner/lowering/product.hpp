#pragma once

#include <optional>

#include "planner/lowering/sink.hpp"

namespace tp_plan {

/// An operand of a product, with the factor behind each of its dimensions.
struct Factored {
  Operand operand;
  Dims factors;
};

/// Any product of two tensors as one batched matrix product. An operand whose dimensions BLAS
/// cannot read as they lie is permuted first.
void lower_product(Factored a, Factored b, const Factored& result,
                   const std::optional<Operand>& bias, double scale, Sink& sink);

}  // namespace tp_plan
