#pragma once

#include <optional>

#include "planner/lowering/sink.hpp"

namespace tp_plan {

/// An operand of a product, with the factor behind each of its dimensions.
struct Factored {
  Operand operand;
  Dims factors;
};

struct JointProduct {
  float share = 1;
  int factor = -1;  // along which the parts lie
};

struct ProductOptions {
  double scale = 1;
  bool in_fp8 = false;
  std::optional<Operand> bias{};
  JointProduct joint{};
};

/// Any product of two tensors as one batched matrix product. An operand whose dimensions BLAS
/// cannot read as they lie is permuted first.
void lower_product(Factored a, Factored b, const Factored& result, const ProductOptions& options,
                   Sink& sink);

}  // namespace tp_plan
