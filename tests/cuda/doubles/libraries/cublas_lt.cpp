#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <vector>

#include "tests/cuda/doubles/libraries/blas_handle.hpp"
#include "tests/cuda/doubles/libraries/product.hpp"

// Column-major products without batches, with the bias as the only epilogue. Of the kernels that
// the real library may choose, the double always takes the most demanding.

namespace tp_plan::doubles {
namespace {

struct LtLayout {
  cudaDataType type;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t leading;
};

struct LtOperation {
  std::array<std::int32_t, 2> transposes{CUBLAS_OP_N, CUBLAS_OP_N};
  std::uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const std::byte* bias = nullptr;
  std::array<const float*, 2> scales{};
};

/// It also serves as the algorithm, which relies on all that was stated here.
struct LtWishes {
  std::uint64_t workspace_bytes = 0;
  std::uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<std::uint32_t, 4> alignments{256, 256, 256, 256};  // of A, B, C and D
};

using LtLayouts = std::array<cublasLtMatrixLayout_t, 4>;
constexpr std::array kLtNames = {"A", "B", "C", "D"};

template <class Object, class Handle>
Object& lt_object(Handle handle) {
  require(handle != nullptr, "a descriptor is null");
  return *reinterpret_cast<Object*>(handle);
}

cublasStatus_t lt_host_call(const char* call, const std::function<void()>& body) {
  return enter({call}, [&](World&) { body(); }) ? CUBLAS_STATUS_SUCCESS : kStickyStatus;
}

/// AddressSanitizer reports a descriptor that is never destroyed, or is used afterwards.
template <class Handle, class Object>
void lt_create(Handle* handle, const Object& object) {
  Handle& result = answer(handle);
  result = reinterpret_cast<Handle>(std::make_unique<Object>(object).release());
}

template <class Object, class Handle>
cublasStatus_t lt_destroy(Handle handle) {
  const std::unique_ptr<Object> owned(reinterpret_cast<Object*>(handle));
  return CUBLAS_STATUS_SUCCESS;
}

template <class Value>
void lt_set(Value& attribute, const void* value, std::size_t bytes) {
  require(value != nullptr && bytes == sizeof(Value), "an attribute of {} bytes was given {}",
          sizeof(Value), bytes);
  std::memcpy(static_cast<void*>(&attribute), value, bytes);
}

void require_fp8_rules(const LtOperation& operation, const LtLayouts& layouts) {
  const auto& a = lt_object<LtLayout>(layouts[0]);
  const auto& b = lt_object<LtLayout>(layouts[1]);
  const auto& d = lt_object<LtLayout>(layouts[3]);
  require(dtype_of(b.type) == DType::Fp8 && dtype_of(d.type) != DType::Fp8 &&
              (a.type == CUDA_R_8F_E4M3 || b.type == CUDA_R_8F_E4M3),
          "unsupported combination of types for A, B and D");
  require(operation.transposes[0] == CUBLAS_OP_T && operation.transposes[1] == CUBLAS_OP_N,
          "in fp8, A must be transposed and B must not");
  require(operation.bias == nullptr || d.type != CUDA_R_32F,
          "beside an fp32 result of fp8, the bias has another type, which the double lacks");
  for (std::size_t i = 0; i < layouts.size(); ++i) {
    const auto& own = lt_object<LtLayout>(layouts[i]);
    const std::int64_t element = bytes_per_element(dtype_of(own.type));
    require(own.rows * element % 16 == 0 && own.leading * element % 16 == 0,
            "in fp8, the columns of {} must be multiples of 16 bytes", kLtNames[i]);
  }
}

/// The product that the descriptors state, without its data.
Product lt_described(const World& world, const LtOperation& operation, const LtLayouts& layouts) {
  std::array<StoredMatrices, 4> stored;
  for (std::size_t i = 0; i < stored.size(); ++i) {
    const auto& own = lt_object<LtLayout>(layouts[i]);
    stored[i] = {kLtNames[i],
                 nullptr,
                 dtype_of(own.type),
                 i < 2 && operation.transposes[i] != CUBLAS_OP_N,
                 own.rows,
                 own.columns,
                 own.leading,
                 0,
                 own.type == CUDA_R_8F_E5M2};
  }
  const auto& [a, b, c, d] = stored;
  Product product{.a = a, .b = b, .c = d, .addend = c, .scales = operation.scales};
  require((a.transposed ? a.columns : a.rows) == d.rows &&
              (b.transposed ? b.rows : b.columns) == d.columns &&
              (b.transposed ? b.columns : b.rows) == product.depth(),
          "the sizes of A, B and D do not fit");
  require(c.dtype == d.dtype && c.rows == d.rows && c.columns == d.columns,
          "C and D differ in more than their leading dimension");
  if (a.dtype == DType::Fp8) {
    require_fp8_rules(operation, layouts);
  } else {
    require(a.dtype == b.dtype && (d.dtype == a.dtype || d.dtype == DType::Fp32),
            "unsupported combination of types for A, B and D");
    require(operation.scales[0] == nullptr && operation.scales[1] == nullptr,
            "only fp8 takes scales");
    require(a.dtype != DType::Bf16 || world.machine.major >= 8,
            "bf16 needs compute capability 8.0");
  }
  if (operation.epilogue == CUBLASLT_EPILOGUE_DEFAULT) return product;
  require(operation.epilogue == CUBLASLT_EPILOGUE_BIAS, "the double lacks epilogue {}",
          operation.epilogue);
  require(operation.bias != nullptr, "the epilogue has no bias");
  product.bias = operation.bias;
  return product;
}

std::vector<Access> lt_accesses(const Product& product, const StoredMatrices& addend) {
  const StoredMatrices& d = product.c;
  std::vector accesses{product.a.access(Use::Read, 1), product.b.access(Use::Read, 1),
                       d.access(Use::Write, 1)};
  if (addend.data == d.data) {
    require(addend.leading == d.leading, "in place, C and D must have one layout");
  } else if (product.beta != 0) {
    accesses.push_back(addend.access(Use::Read, 1));
  }
  const std::int64_t element = bytes_per_element(d.dtype);
  if (product.bias != nullptr)
    accesses.push_back(dense_access("the bias", Use::Read, product.bias, d.rows * element,
                                    product.a.dtype == DType::Fp8 ? 16 : element));
  for (const float* scale : product.scales) {
    if (scale != nullptr)
      accesses.push_back(dense_access("a scale", Use::Read, scale, sizeof(float), 16));
  }
  return accesses;
}

}  // namespace
}  // namespace tp_plan::doubles

using namespace tp_plan::doubles;

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* matLayout, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t ld) {
  return lt_host_call(__func__, [&] {
    lt_create(matLayout,
              LtLayout{type, static_cast<std::int64_t>(rows), static_cast<std::int64_t>(cols), ld});
  });
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout) {
  return lt_destroy<LtLayout>(matLayout);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* matmulDesc,
                                        cublasComputeType_t computeType, cudaDataType_t scaleType) {
  return lt_host_call(__func__, [&] {
    require(computeType == CUBLAS_COMPUTE_32F && scaleType == CUDA_R_32F,
            "the double computes and scales only in fp32");
    lt_create(matmulDesc, LtOperation{});
  });
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) {
  return lt_destroy<LtOperation>(matmulDesc);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void* buf,
                                              size_t sizeInBytes) {
  return lt_host_call(__func__, [&] {
    auto& operation = lt_object<LtOperation>(matmulDesc);
    const auto set = [&](auto& attribute) { lt_set(attribute, buf, sizeInBytes); };
    switch (attr) {
      case CUBLASLT_MATMUL_DESC_TRANSA: set(operation.transposes[0]); break;
      case CUBLASLT_MATMUL_DESC_TRANSB: set(operation.transposes[1]); break;
      case CUBLASLT_MATMUL_DESC_EPILOGUE: set(operation.epilogue); break;
      case CUBLASLT_MATMUL_DESC_BIAS_POINTER: set(operation.bias); break;
      case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER: set(operation.scales[0]); break;
      case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER: set(operation.scales[1]); break;
      default: violate("the double lacks attribute {}", static_cast<int>(attr));
    }
  });
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* pref) {
  return lt_host_call(__func__, [&] { lt_create(pref, LtWishes{}); });
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) {
  return lt_destroy<LtWishes>(pref);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void* buf, size_t sizeInBytes) {
  return lt_host_call(__func__, [&] {
    auto& wishes = lt_object<LtWishes>(pref);
    const auto set = [&](auto& attribute) { lt_set(attribute, buf, sizeInBytes); };
    switch (attr) {
      case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: set(wishes.workspace_bytes); break;
      case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: set(wishes.reductions); break;
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: set(wishes.alignments[0]); break;
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: set(wishes.alignments[1]); break;
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: set(wishes.alignments[2]); break;
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: set(wishes.alignments[3]); break;
      default: violate("the double lacks preference {}", static_cast<int>(attr));
    }
  });
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc, cublasLtMatrixLayout_t Adesc,
    cublasLtMatrixLayout_t Bdesc, cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
    cublasLtMatmulPreference_t preference, int requestedAlgoCount,
    cublasLtMatmulHeuristicResult_t* heuristicResultsArray, int* returnAlgoCount) {
  bool has_kernel = false;
  const auto body = [&](World& world, BlasHandle&) {
    require(requestedAlgoCount > 0, "no algorithm was asked for");
    const Product product =
        lt_described(world, lt_object<LtOperation>(operationDesc), {Adesc, Bdesc, Cdesc, Ddesc});
    const auto& wishes = lt_object<LtWishes>(preference);
    require((wishes.reductions & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) == 0,
            "split-k may round its partial sums");
    has_kernel = product.a.dtype != tp_plan::DType::Fp8 ||
                 (world.machine.major >= 9 && std::ranges::min(wishes.alignments) >= 16);
    answer(returnAlgoCount) = has_kernel ? 1 : 0;
    auto& result = answer(heuristicResultsArray) = {};
    result.workspaceSize = wishes.workspace_bytes;
    static_assert(sizeof wishes <= sizeof result.algo);
    std::memcpy(&result.algo, &wishes, sizeof wishes);
  };
  const cublasStatus_t status =
      blas_call({__func__}, reinterpret_cast<cublasHandle_t>(lightHandle), body);
  return status == CUBLAS_STATUS_SUCCESS && !has_kernel ? CUBLAS_STATUS_NOT_SUPPORTED : status;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc,
                              const void* alpha, const void* A, cublasLtMatrixLayout_t Adesc,
                              const void* B, cublasLtMatrixLayout_t Bdesc, const void* beta,
                              const void* C, cublasLtMatrixLayout_t Cdesc, void* D,
                              cublasLtMatrixLayout_t Ddesc, const cublasLtMatmulAlgo_t* algo,
                              void* workspace, size_t workspaceSizeInBytes, cudaStream_t stream) {
  const Origin origin{__func__};
  const auto body = [&](World& world, BlasHandle&) {
    const auto queue = world.stream_of(stream);
    world.require_current(queue->gpu, "the stream");
    require(algo != nullptr, "the double runs only an algorithm that it has chosen");
    LtWishes wishes;
    std::memcpy(static_cast<void*>(&wishes), algo, sizeof wishes);
    require(workspaceSizeInBytes >= wishes.workspace_bytes,
            "the workspace is smaller than the algorithm needs");
    Product product =
        lt_described(world, lt_object<LtOperation>(computeDesc), {Adesc, Bdesc, Cdesc, Ddesc});
    StoredMatrices& addend = product.addend.value();
    const std::array matrices = {&product.a, &product.b, &addend, &product.c};
    const std::array<const void*, 4> pointers = {A, B, C, D};
    for (std::size_t i = 0; i < matrices.size(); ++i) {
      require_aligned(kLtNames[i], pointers[i], wishes.alignments[i]);
      matrices[i]->data = static_cast<std::byte*>(const_cast<void*>(pointers[i]));
    }
    product.alpha = host_scalar(world, "alpha", alpha);
    product.beta = host_scalar(world, "beta", beta);
    std::vector<Access> accesses = lt_accesses(product, addend);
    const Nanoseconds duration =
        arithmetic_time(2 * product.c.rows * product.c.columns * product.depth(),
                        product.a.dtype != tp_plan::DType::Fp32,
                        accesses[0].bytes() + accesses[1].bytes() + accesses[2].bytes());
    const Workspace lent{workspace, static_cast<std::int64_t>(workspaceSizeInBytes)};
    accesses.push_back(lent.access());
    require_separate_results(accesses);
    if (world.machine.fault == Fault::WrongLeadingDimension) --product.a.leading;
    world.submit(*queue, origin, std::move(accesses), duration, [product, lent] {
      lent.scribble();
      product.run();
    });
    ++world.counts.products;
  };
  return blas_call(origin, reinterpret_cast<cublasHandle_t>(lightHandle), body);
}
