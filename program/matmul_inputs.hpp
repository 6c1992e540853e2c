#pragma once

#include <variant>

#include "program/instruction.hpp"

namespace tp_plan {

/// Where a Matmul's optional inputs stand after a and b, or -1 for one that it lacks.
struct MatmulInputs {
  explicit MatmulInputs(const Kernel& kernel) {
    auto end = static_cast<int>(kernel.inputs.size());
    if (kernel.inputs[1].layout.dtype == DType::Fp8) scale = --end;
    if (std::get<MatmulOptions>(kernel.options).has_addend) addend = --end;
    if (end > 2) bias = 2;
  }

  int bias = -1;
  int addend = -1;
  int scale = -1;  // one fp32 factor for all values of a b that is stored in fp8
};

}  // namespace tp_plan
