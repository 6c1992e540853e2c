#pragma once

#include <cstdint>
#include <string_view>

#include "core/arithmetic.hpp"
#include "core/dtype.hpp"
#include "program/kernel_kind.hpp"

namespace tp_plan {

enum class Optimizer : std::uint8_t { AdamW, Sgd, Adam8Bit, Muon };

struct OptimizerInfo {
  std::string_view name;
  KernelKind kernel;
  /// The arrays of state that it keeps for a parameter, besides the fp32 master weights.
  int moments;
  DType moment_dtype;
  /// The elements of a quantised moment that share an fp32 scale; 0 if it is not quantised.
  int block_size;
  /// The optimizer that `verify` runs in its place. If that differs, this one can only be priced.
  Optimizer runs_as;

  /// The length of one moment's array, with its scales, for so many parameters.
  [[nodiscard]] std::int64_t moment_length(std::int64_t parameters) const {
    const std::int64_t scale_length = sizeof(float) / bytes_per_element(moment_dtype);
    return parameters + (block_size > 0 ? scale_length * ceil_div(parameters, block_size) : 0);
  }
};

constexpr OptimizerInfo table_row(Optimizer optimizer) {
  using enum Optimizer;
  switch (optimizer) {
    case AdamW: return {"adamw", KernelKind::AdamW, 2, DType::Fp32, 0, AdamW};
    case Sgd: return {"sgd", KernelKind::Sgd, 0, DType::Fp32, 0, Sgd};
    case Adam8Bit: return {"adam8bit", KernelKind::AdamW, 2, DType::Byte, 256, AdamW};
    // Only the layers' matrices take Muon, which has no kernel of its own. The rest take AdamW.
    case Muon: return {"muon", KernelKind::Sgd, 1, DType::Fp32, 0, Muon};
  }
  return {};
}

}  // namespace tp_plan
