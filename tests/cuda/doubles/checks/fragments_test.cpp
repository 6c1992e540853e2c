#include <cuda_pipeline_primitives.h>
#include <mma.h>

#include <array>
#include <cmath>

#include "backend/cuda/enqueue.cuh"
#include "tests/cuda/doubles/checks/rig.hpp"

namespace tp_plan::doubles {
namespace {

namespace wmma = nvcuda::wmma;

enum class Misuse : std::uint8_t { None, Corner, Stride, OwnCorner, HalfWarp };

/// Multiplies a matrix by its own transpose.
__global__ void square_fragment(Span<const __half> matrix, Span<float> out, Misuse misuse) {
  if (misuse == Misuse::HalfWarp && threadIdx.x >= 16) return;
  const __half* corner = matrix.data + (misuse == Misuse::Corner ? 8 : 0);
  if (misuse == Misuse::OwnCorner) corner += std::size_t{16} * (threadIdx.x % 2);
  wmma::fragment<wmma::matrix_a, 16, 16, 16, __half, wmma::row_major> left;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, __half, wmma::col_major> right;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums;
  wmma::fill_fragment(sums, 0.5F);
  wmma::load_matrix_sync(left, corner, misuse == Misuse::Stride ? 12 : 16);
  wmma::load_matrix_sync(right, corner, 16);
  wmma::mma_sync(sums, left, right, sums);
  wmma::store_matrix_sync(out.data, sums, 16, wmma::mem_row_major);
}

/// Copies two values in a batch each, and looks at both while the later is on its way.
__global__ void copy_in_batches(Span<const float> in, Span<float> out, bool waits_for_all) {
  __shared__ std::array<float, 2> held;
  for (int i = 0; i < 2; ++i) {
    __pipeline_memcpy_async(&held[i], &in[i], sizeof(float));
    __pipeline_commit();
  }
  __pipeline_wait_prior(1);
  out[0] = held[0];
  out[1] = held[1];
  if (waits_for_all) __pipeline_wait_prior(0);
  out[2] = held[1];
}

}  // namespace

TEST_CASE("a warp multiplies fragments, if it keeps CUDA's rules for them") {
  const auto run = [](Misuse misuse) {
    reset({});
    const Rig rig;
    Floats values(512);
    values[1] = 2;             // row 0, column 1
    values[(3 * 16) + 1] = 5;  // row 3, column 1
    const auto out = Rig::allocate(256);
    static_cast<void>(cuda::enqueue(square_fragment, 1, 32, rig.stream,
                                    rig.upload<__half>(values).read_only(), out, misuse));
    return rig.finish() == cudaSuccess ? rig.download(out) : Floats{};
  };
  Floats expected(256, 0.5F);
  expected[0] = 4.5F;
  expected[3] = expected[48] = 10.5F;
  expected[51] = 25.5F;
  CHECK(run(Misuse::None) == expected);
  for (const auto& [misuse, words] :
       {std::pair{Misuse::Corner, "32 bytes"}, std::pair{Misuse::Stride, "16 bytes apart"},
        std::pair{Misuse::OwnCorner, "different matrices"},
        std::pair{Misuse::HalfWarp, "takes no part"}}) {
    CHECK(run(misuse).empty());
    check_violation(words);
  }
}

TEST_CASE("an asynchronous copy arrives only when its batch is waited for") {
  reset({});
  const Rig rig;
  const auto in = rig.upload({3, 4}).read_only();
  const auto out = Rig::allocate(3);
  ok(cuda::enqueue(copy_in_batches, 1, 1, rig.stream, in, out, true));
  const Floats seen = rig.download(out);
  CHECK(seen[0] == 3);
  CHECK(std::isnan(seen[1]));
  CHECK(seen[2] == 4);
  static_cast<void>(cuda::enqueue(copy_in_batches, 1, 1, rig.stream, in, out, false));
  CHECK(rig.finish() != cudaSuccess);
  check_violation("without waiting");
}

}  // namespace tp_plan::doubles
