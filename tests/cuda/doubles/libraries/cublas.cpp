#include <cublas_v2.h>

#include "tests/cuda/doubles/libraries/blas_handle.hpp"
#include "tests/cuda/doubles/libraries/product.hpp"
#include "tests/cuda/doubles/machine/world.hpp"

namespace tp_plan::doubles {

cublasStatus_t blas_call(const Origin& origin, cublasHandle_t handle,
                         const std::function<void(World&, BlasHandle&)>& body) {
  const bool sound = enter(origin, [&](World& world) {
    const auto state = world.blas_handles.at(handle);
    world.require_current(state->gpu, "the cuBLAS handle");
    body(world, *state);
  });
  return sound ? CUBLAS_STATUS_SUCCESS : kStickyStatus;
}

DType dtype_of(cudaDataType type) {
  switch (type) {
    case CUDA_R_32F: return DType::Fp32;
    case CUDA_R_16BF: return DType::Bf16;
    case CUDA_R_16F: return DType::Fp16;
    case CUDA_R_8F_E4M3:
    case CUDA_R_8F_E5M2: return DType::Fp8;
    default: violate("the double lacks data type {}", static_cast<int>(type));
  }
}

float host_scalar(const World& world, const char* name, const void* pointer) {
  require(pointer != nullptr && !world.memory.holds(pointer), "{} is not in host memory", name);
  return *static_cast<const float*>(pointer);
}

namespace {

struct BlasOperand {
  const void* data;
  cudaDataType type;
  int leading;
  long long batch_stride;
  cublasOperation_t operation;

  /// `rows` and `columns` are those after the operation.
  [[nodiscard]] StoredMatrices stored(const char* name, int rows, int columns) const {
    require(operation == CUBLAS_OP_N || operation == CUBLAS_OP_T || operation == CUBLAS_OP_C,
            "unknown operation on {}", name);
    require(rows >= 0 && columns >= 0, "{} has a negative size", name);
    const bool transposed = operation != CUBLAS_OP_N;
    if (transposed) std::swap(rows, columns);
    auto* bytes = static_cast<std::byte*>(const_cast<void*>(data));
    return {name, bytes, dtype_of(type), transposed, rows, columns, leading, batch_stride};
  }
};

struct GemmCall {
  int m;
  int n;
  int k;
  int batches;
  BlasOperand a;
  BlasOperand b;
  BlasOperand c;
  const void* alpha;
  const void* beta;
  cublasComputeType_t compute;
  cublasGemmAlgo_t algorithm;
};

Product product_of(const World& world, const BlasHandle& handle, const GemmCall& call) {
  require(call.batches >= 0, "the batch count is negative");
  require(call.algorithm == CUBLAS_GEMM_DEFAULT || call.algorithm == CUBLAS_GEMM_DEFAULT_TENSOR_OP,
          "the double has only the default algorithm");
  const bool fp32 = call.a.type == CUDA_R_32F;
  const bool fast_tf32 = call.compute == CUBLAS_COMPUTE_32F_FAST_TF32 && fp32;
  const bool pedantic = call.compute == CUBLAS_COMPUTE_32F_PEDANTIC;
  require(call.compute == CUBLAS_COMPUTE_32F || pedantic || fast_tf32,
          "unsupported compute type {}", static_cast<int>(call.compute));
  require(dtype_of(call.a.type) != DType::Fp8 && call.a.type == call.b.type &&
              (call.c.type == call.a.type || call.c.type == CUDA_R_32F),
          "unsupported combination of types for A, B and C");
  require(call.a.type != CUDA_R_16BF || world.machine.major >= 8,
          "bf16 needs compute capability 8.0");
  return {call.a.stored("A", call.m, call.k),
          call.b.stored("B", call.k, call.n),
          call.c.stored("C", call.m, call.n),
          call.batches,
          host_scalar(world, "alpha", call.alpha),
          host_scalar(world, "beta", call.beta),
          fast_tf32 || (fp32 && handle.tf32 && !pedantic)};
}

cublasStatus_t gemm_call(const Origin& origin, cublasHandle_t handle, const GemmCall& call) {
  return blas_call(origin, handle, [&](World& world, BlasHandle& state) {
    const auto stream = world.stream_of(state.stream);
    Product product = product_of(world, state, call);
    std::vector accesses{product.a.access(Use::Read, call.batches),
                         product.b.access(Use::Read, call.batches),
                         product.c.access(Use::Write, call.batches)};
    if (accesses.back().ranges.empty()) return;
    const Nanoseconds duration =
        arithmetic_time(std::int64_t{2} * call.batches * call.m * call.n * call.k,
                        is_half(product.a.dtype) || product.tf32,
                        accesses[0].bytes() + accesses[1].bytes() + accesses[2].bytes());
    accesses.push_back(state.workspace.access());
    require_separate_results(accesses);

    // A smaller one keeps the reads inside the operand.
    if (world.machine.fault == Fault::WrongLeadingDimension) --product.a.leading;
    world.submit(*stream, origin, std::move(accesses), duration,
                 [product, workspace = state.workspace] {
                   workspace.scribble();
                   product.run();
                 });
    ++world.counts.products;
  });
}

}  // namespace
}  // namespace tp_plan::doubles

using namespace tp_plan::doubles;

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  cublasStatus_t status = CUBLAS_STATUS_NOT_INITIALIZED;
  const bool sound = enter({"cublasCreate"}, [&](World& world) {
    if (!world.machine.has_driver || world.machine.gpus == 0) return;
    auto state = std::make_shared<BlasHandle>();
    state->gpu = host_thread().gpu;
    answer(handle) = world.blas_handles.add(state);
    status = CUBLAS_STATUS_SUCCESS;
  });
  return sound ? status : kStickyStatus;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  const auto body = [&](World& world) {
    world.require_current(world.blas_handles.remove(handle)->gpu, "the cuBLAS handle");
  };
  return enter({"cublasDestroy"}, body, AfterViolation::Run) ? CUBLAS_STATUS_SUCCESS
                                                             : kStickyStatus;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId) {
  return blas_call({"cublasSetStream"}, handle, [&](World& world, BlasHandle& state) {
    world.require_current(world.stream_of(streamId)->gpu, "the stream");
    state.stream = streamId;
    state.workspace = {};  // as documented, it goes back to cuBLAS's own pool
  });
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace,
                                  size_t workspaceSizeInBytes) {
  return blas_call({"cublasSetWorkspace"}, handle, [&](World& world, BlasHandle& state) {
    state.workspace = {workspace, static_cast<std::int64_t>(workspaceSizeInBytes)};
    if (workspaceSizeInBytes > 0) world.memory.admit(state.gpu, state.workspace.access());
  });
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return blas_call({__func__}, handle, [&](World&, BlasHandle& state) {
    const int base = mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    state.tf32 = base == CUBLAS_TF32_TENSOR_OP_MATH;
    require(state.tf32 || base == CUBLAS_DEFAULT_MATH || base == CUBLAS_PEDANTIC_MATH,
            "the double lacks math mode {}", base);
  });
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa,
                            cublasOperation_t transb, int m, int n, int k, const void* alpha,
                            const void* A, cudaDataType Atype, int lda, const void* B,
                            cudaDataType Btype, int ldb, const void* beta, void* C,
                            cudaDataType Ctype, int ldc, cublasComputeType_t computeType,
                            cublasGemmAlgo_t algo) {
  const BlasOperand a{A, Atype, lda, 0, transa};
  const BlasOperand b{B, Btype, ldb, 0, transb};
  const BlasOperand c{C, Ctype, ldc, 0, CUBLAS_OP_N};
  return gemm_call({__func__}, handle, {m, n, k, 1, a, b, c, alpha, beta, computeType, algo});
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t transa,
                                          cublasOperation_t transb, int m, int n, int k,
                                          const void* alpha, const void* A, cudaDataType Atype,
                                          int lda, long long strideA, const void* B,
                                          cudaDataType Btype, int ldb, long long strideB,
                                          const void* beta, void* C, cudaDataType Ctype, int ldc,
                                          long long strideC, int batchCount,
                                          cublasComputeType_t computeType, cublasGemmAlgo_t algo) {
  const BlasOperand a{A, Atype, lda, strideA, transa};
  const BlasOperand b{B, Btype, ldb, strideB, transb};
  const BlasOperand c{C, Ctype, ldc, strideC, CUBLAS_OP_N};
  return gemm_call({__func__}, handle,
                   {m, n, k, batchCount, a, b, c, alpha, beta, computeType, algo});
}

const char* cublasGetStatusName(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS: return "CUBLAS_STATUS_SUCCESS";
    case CUBLAS_STATUS_NOT_INITIALIZED: return "CUBLAS_STATUS_NOT_INITIALIZED";
    case CUBLAS_STATUS_EXECUTION_FAILED: return "CUBLAS_STATUS_EXECUTION_FAILED";
    default: return "a status that the double never returns";
  }
}

const char* cublasGetStatusString(cublasStatus_t status) {
  const std::string broken = status == kStickyStatus ? violation() : "";
  return broken.empty() ? cublasGetStatusName(status) : lasting_text(broken);
}
