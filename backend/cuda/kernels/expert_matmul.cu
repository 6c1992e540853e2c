#include <cuda_pipeline_primitives.h>

#include "backend/cuda/kernels/expert_pieces.cuh"
#include "backend/cuda/kernels/fragments.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "program/expert_tiles.hpp"

// The products of all of a rank's experts in one launch, for which the host need not know the row
// counts. cuBLAS's grouped product takes its sizes on the host, and cuDNN 9.19's has no gradient of
// the matrices.

namespace tp_plan::cuda {
namespace {

constexpr int kTileWarps = 4;
constexpr int kTileThreads = kTileWarps * kWarp;

enum class ExpertForm : std::uint8_t {
  Project,      // rows · the expert's matrix, transposed
  ProjectBack,  // rows · the expert's matrix
  Outer,        // rows, transposed · other rows, which gives a matrix for each expert
};

struct GroupedProduct {
  HeldExperts experts;
  int left_width;  // of the first operand's rows
  int out_width;   // of the result's
  float scale;
};

/// The part of a row-major matrix that starts at one of its elements.
template <class T>
struct Corner {
  Span<const T> all;
  std::int64_t first;
  int stride;
  int rows;
  int columns;

  [[nodiscard]] __device__ __forceinline__ Corner moved(int down, int right) const {
    return {all, first + (std::int64_t{down} * stride) + right, stride, rows - down,
            columns - right};
  }
};

/// Starts to fill the panel, with zeros past the matrix's edges. Only aligned rows can be copied
/// asynchronously.
template <class T, int kRows, int kColumns>
__device__ __forceinline__ void fetch_panel(Panel<T, kRows, kColumns>& panel,
                                            const Corner<T>& from) {
  constexpr int kEach = sizeof(uint4) / sizeof(T);
  constexpr int kAcross = kColumns / kEach;
  constexpr int kDown = kTileThreads / kAcross;
  static_assert(kRows % kDown == 0);
  const int thread = static_cast<int>(threadIdx.x);
  const int column = thread % kAcross * kEach;
  const auto place = [&](int row) {
    return from.first + (std::int64_t{row} * from.stride) + column;
  };
  if (from.stride % kEach == 0 && is_aligned(from.all.data)) {
#pragma unroll
    for (int pass = 0; pass < kRows / kDown; ++pass) {
      const int row = (pass * kDown) + (thread / kAcross);
      if (row < from.rows && column < from.columns) {
        __pipeline_memcpy_async(panel.at(row, column), from.all.part(place(row), kEach).data,
                                sizeof(uint4));
      } else {
        *reinterpret_cast<uint4*>(panel.at(row, column)) = {};
      }
    }
    return;
  }
#pragma unroll 1
  for (int row = thread / kAcross; row < kRows; row += kDown) {
    T* const into = panel.at(row, column);
    *reinterpret_cast<uint4*>(into) = {};
#pragma unroll 1
    for (int i = 0; row < from.rows && i < kEach && column + i < from.columns; ++i)
      into[i] = from.all[place(row) + i];
  }
}

/// One block's tile of a result. Thin tiles put their warps side by side, and wide ones in a
/// square.
template <class T, bool kIsThin, ExpertForm kForm>
class TileProduct {
 public:
  static constexpr int kRows = kIsThin ? kThinTile.rows : kWideTile.rows;
  static constexpr int kColumns = kIsThin ? kThinTile.columns : kWideTile.columns;

  /// Each corner is that of the operand as it is stored.
  __device__ __forceinline__ TileProduct(const Corner<T>& left, const Corner<T>& right)
      : left_(left),
        right_(right),
        rows_(kLeftTransposed ? left.columns : left.rows),
        columns_(kRightTransposed ? right.rows : right.columns),
        depth_(kLeftTransposed ? left.rows : left.columns) {}

  /// Calls `emit(row, column, count, sums)` for each run of the tile.
  template <class Emit>
  __device__ __forceinline__ void compute(const Emit& emit) {
    __shared__ Shared shared;
    for_each_fragment([&](int down, int across) { sums_[down][across].clear(); });
    // Later steps' operands are on their way while one step is multiplied.
    for (int step = 0; step < kStages - 1; ++step) fetch(shared, step);
    for (int step = 0; step * kDepth < depth_; ++step) {
      __pipeline_wait_prior(kStages - 2);
      __syncthreads();
      fetch(shared, step + kStages - 1);
      if (has_work()) multiply(shared.stages[step % kStages], depth_ - (step * kDepth));
    }
    __syncthreads();
#pragma unroll
    for (int down = 0; down < kFragmentsDown; ++down) {
      if (down * kFragment < rows_) hand_out(shared.results, down, emit);
    }
  }

 private:
  static constexpr bool kLeftTransposed = kForm == ExpertForm::Outer;
  static constexpr bool kRightTransposed = kForm == ExpertForm::Project;
  static constexpr int kDepth =
      (kIsThin ? kThinTile.depth_bytes : kWideTile.depth_bytes) / static_cast<int>(sizeof(T));
  // The padding of a thin transposed panel takes the room of a stage.
  static constexpr int kStages =
      kIsThin ? kThinTile.stages - (kLeftTransposed ? 1 : 0) : kWideTile.stages;
  static constexpr int kWarpsDown = kIsThin ? 1 : 2;
  static constexpr int kWarpsAcross = kTileWarps / kWarpsDown;
  static constexpr int kFragmentsDown = kRows / kWarpsDown / kFragment;
  static constexpr int kFragmentsAcross = kColumns / kWarpsAcross / kFragment;

  struct Stage {
    std::conditional_t<kLeftTransposed, Panel<T, kDepth, kRows>, Panel<T, kRows, kDepth>> left;
    std::conditional_t<kRightTransposed, Panel<T, kColumns, kDepth>, Panel<T, kDepth, kColumns>>
        right;
  };
  using Results = Panel<float, kWarpsDown * kFragment, kColumns>;
  union Shared {
    std::array<Stage, kStages> stages;
    Results results;
  };

  template <class Visit>
  __device__ __forceinline__ static void for_each_fragment(const Visit& visit) {
#pragma unroll
    for (int index = 0; index < kFragmentsDown * kFragmentsAcross; ++index)
      visit(index / kFragmentsAcross, index % kFragmentsAcross);
  }
  __device__ __forceinline__ static int row_of(int down) {
    return ((warp() / kWarpsAcross * kFragmentsDown) + down) * kFragment;
  }
  __device__ __forceinline__ static int column_of(int across) {
    return ((warp() % kWarpsAcross * kFragmentsAcross) + across) * kFragment;
  }
  [[nodiscard]] __device__ __forceinline__ bool has_work() const {
    return row_of(0) < rows_ && column_of(0) < columns_;
  }

  __device__ __forceinline__ void fetch(Shared& shared, int step) const {
    const int depth = step * kDepth;
    if (depth < depth_) {
      Stage& stage = shared.stages[step % kStages];
      fetch_panel(stage.left, kLeftTransposed ? left_.moved(depth, 0) : left_.moved(0, depth));
      fetch_panel(stage.right, kRightTransposed ? right_.moved(0, depth) : right_.moved(depth, 0));
    }
    __pipeline_commit();
  }

  __device__ __forceinline__ void multiply(Stage& stage, int depth_left) {
#pragma unroll
    for (int depth = 0; depth < kDepth; depth += kFragment) {
      // In a wide tile, a branch would keep the loads of fragments from running ahead.
      if (kIsThin && depth >= depth_left) break;
      std::array<Factor<RightSide, T, kRightTransposed>, kFragmentsAcross> rights;
      Factor<LeftSide, T, kLeftTransposed> left;
      for_each_fragment([&](int down, int across) {
        if (down == 0) rights[across].take(stage.right, depth, column_of(across));
        if (across == 0) left.take(stage.left, row_of(down), depth);
        sums_[down][across].add(left, rights[across]);
      });
    }
  }

  /// Which lane has which sum is not documented, so each warp's nth row of fragments passes through
  /// shared memory.
  template <class Emit>
  __device__ __forceinline__ void hand_out(Results& results, int nth, const Emit& emit) const {
#pragma unroll
    for (int across = 0; across < kFragmentsAcross; ++across) {
      if (has_work())
        sums_[nth][across].put(results, warp() / kWarpsAcross * kFragment, column_of(across));
    }
    __syncthreads();
#pragma unroll 1
    for (int at = static_cast<int>(threadIdx.x) * kRun; at < kWarpsDown * kFragment * kColumns;
         at += kTileThreads * kRun) {
      const int held = at / kColumns;
      const int column = at % kColumns;
      const int row =
          (((held / kFragment * kFragmentsDown) + nth) * kFragment) + (held % kFragment);
      if (row < rows_ && column < columns_)
        emit(row, column, run_length(columns_ - column), results.run_at(held, column));
    }
    __syncthreads();
  }

  Corner<T> left_;
  Corner<T> right_;
  int rows_;
  int columns_;
  int depth_;
  std::array<std::array<FragmentSum<T>, kFragmentsAcross>, kFragmentsDown> sums_;
};

/// A piece is a tile's rows of one expert, or for an outer product all of that expert's rows.
template <class T, bool kIsThin, ExpertForm kForm>
__global__ void __launch_bounds__(kTileThreads, 2)
    expert_matmul_kernel(GroupedProduct product, int tiles_of_piece, Span<const T> lefts,
                         Span<const T> rights, Span<const std::int32_t> counts,
                         Span<const T> biases, Output out) {
  using Tile = TileProduct<T, kIsThin, kForm>;
  constexpr bool kIsOuter = kForm == ExpertForm::Outer;
  const int width = product.left_width;
  const int n = product.out_width;
  const int tiles_across = (n + Tile::kColumns - 1) / Tile::kColumns;
  int pieces = 1 + (static_cast<int>(blockIdx.x) / tiles_of_piece);
  for (int tile = static_cast<int>(blockIdx.x); tile / tiles_of_piece < pieces;
       tile += static_cast<int>(gridDim.x)) {
    const ExpertPiece piece = find_piece(
        product.experts, counts, kIsOuter ? kWholeExpert : Tile::kRows, tile / tiles_of_piece);
    pieces = piece.pieces;
    if (tile / tiles_of_piece >= pieces || (piece.rows == 0 && out.accumulate)) continue;
    const int down = tile % tiles_of_piece / tiles_across * Tile::kRows;
    const int across = tile % tiles_across * Tile::kColumns;
    const std::int64_t first_row = piece.first_row;
    const std::int64_t matrix = std::int64_t{piece.expert} * width * n;
    const Corner<T> left{lefts, first_row * width, width, piece.rows, width};
    Corner<T> right{rights, matrix, n, width, n};
    if (kIsOuter) right = {rights, first_row * n, n, piece.rows, n};
    if (kForm == ExpertForm::Project) right = {rights, matrix, width, n, width};
    const std::int64_t first =
        (kIsOuter ? matrix + (std::int64_t{down} * n) : first_row * n) + across;
    Tile(left.moved(0, down),
         kForm == ExpertForm::Project ? right.moved(across, 0) : right.moved(0, across))
        .compute([&](int row, int column, int count, const Values& sums) {
          const Run<T> bias =
              kForm == ExpertForm::Project && biases.size > 0
                  ? load(biases, (std::int64_t{piece.expert} * n) + across + column, count)
                  : Run<T>{};
          store(out, first + (std::int64_t{row} * n) + column, count,
                values_of([&](int i) { return (product.scale * sums[i]) + bias[i]; }));
        });
  }
}

template <class T, bool kIsThin, ExpertForm kForm>
void launch_tiles(const Queue& queue, const KernelCall& call, const GroupedProduct& product) {
  using Tile = TileProduct<T, kIsThin, kForm>;
  std::int64_t tiles_of_piece = ceil_div(product.out_width, Tile::kColumns);
  std::int64_t pieces = product.experts.count;
  if (kForm == ExpertForm::Outer) {
    tiles_of_piece *= ceil_div(product.left_width, Tile::kRows);
  } else {
    // Blocks take further tiles if more rows arrive than were expected.
    const std::int64_t rows = std::max<std::int64_t>(1, call.kernel->routing->expected_rows);
    pieces = std::min(rows, pieces + (rows / Tile::kRows));
  }
  launch(queue, {pieces * tiles_of_piece, kTileThreads}, expert_matmul_kernel<T, kIsThin, kForm>,
         product, static_cast<int>(tiles_of_piece), read<T>(call, 0), read<T>(call, 1),
         read<std::int32_t>(call, 2), read<T>(call, 3), output(call, 0));
}

template <ExpertForm kForm>
void launch_form(const Queue& queue, const KernelCall& call) {
  constexpr bool kIsOuter = kForm == ExpertForm::Outer;
  const GroupedProduct product{{call, kIsOuter ? call.outputs[0] : call.inputs[1]},
                               static_cast<int>(call.inputs[0].box.extent.back()),
                               static_cast<int>(call.outputs[0].box.extent.back()),
                               static_cast<float>(options_of<MatmulOptions>(call).scale)};
  if (product.experts.count == 0) return;
  const DType dtype = call.inputs[0].dtype();
  const std::int64_t rows =
      kIsOuter ? product.left_width
               : ceil_div(call.kernel->routing->expected_rows, product.experts.count);
  with_type(dtype, [&]<class T>(T) {
    if (takes_thin_tiles(rows, dtype)) {
      launch_tiles<T, true, kForm>(queue, call, product);
    } else if constexpr (!std::is_same_v<T, float>) {
      launch_tiles<T, false, kForm>(queue, call, product);
    }
  });
}

}  // namespace

void expert_matmul(const Queue& queue, const KernelCall& call) {
  const auto& options = options_of<MatmulOptions>(call);
  if (options.transpose_a) {
    launch_form<ExpertForm::Outer>(queue, call);
  } else if (options.transpose_b) {
    launch_form<ExpertForm::Project>(queue, call);
  } else {
    launch_form<ExpertForm::ProjectBack>(queue, call);
  }
}

}  // namespace tp_plan::cuda
