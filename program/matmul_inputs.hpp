#pragma once

#include <cstdint>
#include <variant>

#include "program/instruction.hpp"

namespace tp_plan {

/// Where a Matmul's optional inputs stand after a and b, or -1 for one that it lacks.
struct MatmulInputs {
  explicit MatmulInputs(const Kernel& kernel) {
    auto end = static_cast<int>(kernel.inputs.size());
    if (kernel.inputs[1].layout.dtype == DType::Byte) scale = --end;
    if (std::get<MatmulOptions>(kernel.options).has_addend) addend = --end;
    if (end > 2) bias = 2;
  }

  int bias = -1;
  int addend = -1;
  int scale = -1;  // one fp32 factor for all values of a b whose bytes are in e4m3
};

/// The fast GEMM kernels want each side, and each row's start, in multiples of this many elements.
constexpr std::int64_t kAlignedSide = 8;

/// The side of a Matmul along which the rows of its result, or else those of a, have a token
/// stride. Null if both are dense.
inline std::int64_t MatmulSize::* padded_side(const Kernel& kernel) {
  if (kernel.outputs[0].layout.token_stride > 0) return &MatmulSize::n;
  if (kernel.inputs[0].layout.token_stride == 0) return nullptr;
  return std::get<MatmulOptions>(kernel.options).transpose_a ? &MatmulSize::m : &MatmulSize::k;
}

/// The end of a padded side that a second product takes, so that the first is aligned; or 0. It is
/// never a single column, which would make that product one of a matrix and a vector.
constexpr std::int64_t tail_of(std::int64_t side) {
  return side % kAlignedSide == 0 || side < 2 * kAlignedSide ? 0
                                                             : kAlignedSide + (side % kAlignedSide);
}

}  // namespace tp_plan
