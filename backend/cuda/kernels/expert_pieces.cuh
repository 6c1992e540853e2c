#pragma once

#include "backend/cuda/kernels/threads.cuh"
#include "backend/kernel_math/held_experts.hpp"

// How a block finds its share of the experts' rows, whose counts the host does not know.

namespace tp_plan::cuda {

/// Consecutive rows of one expert.
struct ExpertPiece {
  int expert;
  int first_row;
  int rows;
  int pieces;  // of all experts. If the piece's index is not below this, the other fields are void
};

/// As the length of a piece: each expert is one piece, even if it has no rows.
constexpr int kWholeExpert = 0;

/// Cuts each expert's rows into pieces of `length`, and gives all threads of the block the piece of
/// this index.
__device__ __forceinline__ ExpertPiece find_piece(const HeldExperts& experts,
                                                  Span<const std::int32_t> counts, int length,
                                                  int index) {
  __shared__ ExpertPiece found;
  if (warp() == 0) {
    const auto pieces_of = [&](int rows) {
      return length == kWholeExpert ? 1 : (rows + length - 1) / length;
    };
    const int each = (experts.count + kWarp - 1) / kWarp;
    const int end = std::min((lane() + 1) * each, experts.count);
    int own_rows = 0;
    int own_pieces = 0;
    for (int expert = lane() * each; expert < end; ++expert) {
      const int rows = experts.rows_of(expert, counts);
      own_rows += rows;
      own_pieces += pieces_of(rows);
    }
    int first_row = warp_prefix(own_rows).before;
    const Prefix pieces = warp_prefix(own_pieces);
    if (lane() == 0) found.pieces = pieces.total;
    int nth = index - pieces.before;
    for (int expert = lane() * each; expert < end && nth >= 0; ++expert) {
      const int rows = experts.rows_of(expert, counts);
      if (nth < pieces_of(rows)) {
        found.expert = expert;
        found.first_row = first_row + (nth * length);
        found.rows = length == kWholeExpert ? rows : std::min(length, rows - (nth * length));
      }
      nth -= pieces_of(rows);
      first_row += rows;
    }
  }
  __syncthreads();
  const ExpertPiece piece = found;
  __syncthreads();  // The next call must not overwrite it while it is being read.
  return piece;
}

}  // namespace tp_plan::cuda
