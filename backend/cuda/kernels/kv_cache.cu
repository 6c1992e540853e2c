#include "backend/cuda/kernels/cache_runs.cuh"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/kernel_math/slots.hpp"

namespace tp_plan::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kBlock)
    cache_write_kernel(CacheRows cache, Rows size, TokenPlaces places, Span<const T> rows,
                       Span<const std::int32_t> lengths, Output out) {
  const std::int64_t width = size.width;
  rows_across_blocks(size.count, [&](std::int64_t row) {
    const std::int64_t place = cache.place_of(row, lengths);
    runs_across_block(place < 0 ? 0 : width, 0, [&](std::int64_t column, int count) {
      const Values values = widen(load(rows, places(row * width) + column, count));
      if (out.dtype == DType::Fp8) {
        store(out.as<CachedFp8>(), (place * width) + column, count, values);
      } else {
        store(out, (place * width) + column, count, values);
      }
    });
  });
}

}  // namespace

void cache_write(const Queue& queue, const KernelCall& call) {
  const Rows rows(call.inputs[0]);
  Output cache = output(call, 0);
  cache.accumulate = false;
  with_type(call.inputs[0].dtype(), [&]<class T>(T) {
    launch(queue, grid_of_rows(rows.count, rows.width), cache_write_kernel<T>, CacheRows(call),
           rows, TokenPlaces(call.inputs[0]), read<T>(call, 0), read<std::int32_t>(call, 1), cache);
  });
}

}  // namespace tp_plan::cuda
