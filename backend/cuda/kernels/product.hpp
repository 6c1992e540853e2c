#pragma once

#include <cstddef>

#include "backend/cuda/kernels/gemm.hpp"

namespace tp_plan::cuda {

/// c = scale·a·b + bias + addend, as one launch. It is no batch.
struct Product {
  MatmulSize size{};
  float scale = 1;
  Matrices a;
  Matrices b;
  Matrices c;
  Matrices bias{};    // one row, if it has data
  Matrices addend{};  // if it has data. It may be c itself.
  // In fp8: the factors on the GPU that restore the operands' values, and which operand is in e5m2.
  const std::byte* a_scale = nullptr;
  const std::byte* b_scale = nullptr;
  int gradient_input = -1;
};

/// Runs the product on cuBLASLt, which adds the bias and the addend before it rounds.
void lt_product(const Queue& queue, const Product& product);

/// Casts the operands to fp8, unless b is stored so, and multiplies them.
void fp8_product(const Queue& queue, const Product& product, const Shard& workspace);

}  // namespace tp_plan::cuda
