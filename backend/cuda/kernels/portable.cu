#include "backend/cuda/kernels/gemm.hpp"
#include "backend/cuda/kernels/launch.cuh"
#include "backend/portable/kernels.hpp"

// A GPU as a device of backend/portable/device.hpp. A team is a block.

namespace tp_plan::cuda {
namespace {

using portable::kMostOperands;
using portable::MatrixBatch;
using portable::Memory;
using Inputs = std::array<Input, kMostOperands>;
using Outputs = std::array<Output, kMostOperands>;

struct TypedReader {
  const Input& operand;

  __device__ __forceinline__ float operator[](std::int64_t index) const {
    if (operand.dtype == DType::Bf16)
      return static_cast<float>(operand.as<const __nv_bfloat16>()[index]);
    if (operand.dtype == DType::Fp16) return static_cast<float>(operand.as<const __half>()[index]);
    return operand.as<const float>()[index];
  }
  [[nodiscard]] __device__ __forceinline__ std::int32_t id(std::int64_t index) const {
    return operand.as<const std::int32_t>()[index];
  }
};

struct TypedWriter {
  const Output& operand;

  template <class T>
  __device__ __forceinline__ void put_as(std::int64_t index, float value) const {
    T& place = operand.as<T>()[index];
    place = static_cast<T>(operand.accumulate ? static_cast<float>(place) + value : value);
  }
  __device__ __forceinline__ void put(std::int64_t index, float value) const {
    if (operand.dtype == DType::Bf16) {
      put_as<__nv_bfloat16>(index, value);
    } else if (operand.dtype == DType::Fp16) {
      put_as<__half>(index, value);
    } else {
      put_as<float>(index, value);
    }
  }
  __device__ __forceinline__ void put_id(std::int64_t index, std::int32_t id) const {
    operand.as<std::int32_t>()[index] = id;
  }
};

struct BlockTeam {
  [[nodiscard]] __device__ TypedReader in(int index) const { return {inputs[index]}; }
  [[nodiscard]] __device__ TypedWriter out(int index) const { return {outputs[index]}; }
  [[nodiscard]] __device__ float* floats(int index, std::int64_t first, std::int64_t count) const {
    return outputs[index].as<float>().part(first, count).data;
  }

  template <class Visit>
  __device__ __forceinline__ void finish(std::int64_t count, const Visit& visit) const {
    for (std::int64_t i = threadIdx.x; i < count; i += blockDim.x) visit(i);
  }
  template <class Visit>
  __device__ __forceinline__ void each(std::int64_t count, const Visit& visit) const {
    finish(count, visit);
    __syncthreads();
  }
  template <class Combine, class Term>
  [[nodiscard]] __device__ __forceinline__ float reduce(std::int64_t count,
                                                        const Term& term) const {
    float own = Combine::kNeutral;
    for (std::int64_t i = threadIdx.x; i < count; i += blockDim.x) own = Combine()(own, term(i));
    return block_reduce<Combine>(own);
  }
  template <class Term>
  [[nodiscard]] __device__ __forceinline__ float sum(std::int64_t count, const Term& term) const {
    return reduce<Plus>(count, term);
  }
  template <class Term>
  [[nodiscard]] __device__ __forceinline__ float max(std::int64_t count, const Term& term) const {
    return reduce<Greater>(count, term);
  }

  const Inputs& inputs;
  const Outputs& outputs;
};

template <class Work>
__global__ void __launch_bounds__(kBlock, 1)
    team_kernel(const __grid_constant__ Work work, std::int64_t items,
                const __grid_constant__ Inputs inputs, const __grid_constant__ Outputs outputs) {
  rows_across_blocks(items, [&](std::int64_t item) { work(BlockTeam{inputs, outputs}, item); });
}

struct PortableGpu {
  [[nodiscard]] static Memory memory(const Shard& shard) {
    return {shard.data, shard.box.size(), shard.dtype(), shard.accumulate};
  }

  template <class Work>
  void run(const Work& work, std::int64_t items, std::int64_t width,
           const std::vector<Memory>& inputs, const std::vector<Memory>& outputs) const {
    const auto typed = [](const Memory& each) {
      return Output{{{each.data, each.count * bytes_per_element(each.dtype)}, each.dtype},
                    each.accumulate};
    };
    Inputs in{};
    Outputs out{};
    for (std::size_t i = 0; i < inputs.size(); ++i) in.at(i) = input(typed(inputs[i]));
    for (std::size_t i = 0; i < outputs.size(); ++i) out.at(i) = typed(outputs[i]);
    launch(queue, {grid_of_rows(items, width).blocks, threads_for(width)}, team_kernel<Work>, work,
           items, in, out);
  }

  void gemm(const MatmulSize& size, float scale, const MatrixBatch& a, const MatrixBatch& b,
            const MatrixBatch& c) const {
    const auto typed = [](const MatrixBatch& all) {
      return Matrices{all.memory.data, all.memory.dtype, all.row_stride, all.item_stride,
                      all.transposed};
    };
    cuda::gemm(queue, size, scale, typed(a), typed(b), typed(c), c.memory.accumulate);
  }

  const Queue& queue;
};

}  // namespace

void portable_kernel(const Queue& queue, const KernelCall& call) {
  portable::compute(PortableGpu{queue}, call);
}

}  // namespace tp_plan::cuda
