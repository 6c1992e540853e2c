#pragma once

#include <cstdint>

#include "core/dtype.hpp"

// How a GPU cuts up the grouped product of all of a rank's experts. The cost model prices this, and
// the backend follows it.

namespace tp_plan {

/// The part of an expert's result that one block computes.
struct ExpertTile {
  int rows;
  int columns;
  int depth_bytes;  // of each row of the operands, in one step
  int stages;       // the steps that fit into a block's shared memory
};

/// For the few rows of a decode step, where the time goes to reading the matrices.
constexpr ExpertTile kThinTile{16, 64, 128, 4};
constexpr ExpertTile kWideTile{128, 128, 64, 2};

/// `rows` are those of one expert's result. Without tensor cores, a wide tile would gain nothing.
constexpr bool takes_thin_tiles(std::int64_t rows, DType dtype) {
  return rows <= std::int64_t{2} * kThinTile.rows || dtype == DType::Fp32;
}

}  // namespace tp_plan
