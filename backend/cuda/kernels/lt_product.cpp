#include <cublasLt.h>
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <memory>
#include <type_traits>

#include "backend/cuda/checks.hpp"
#include "backend/cuda/kernels/product.hpp"

// cuBLASLt is column-major, and so is asked for cᵀ = bᵀ·aᵀ: its A is our b. The descriptors live on
// the host, and the library keeps its choices of kernels, so a call can be captured in a graph.

namespace tp_plan::cuda {
namespace {

struct LtRelease {
  void operator()(cublasLtMatmulDesc_t operation) const { cublasLtMatmulDescDestroy(operation); }
  void operator()(cublasLtMatrixLayout_t layout) const { cublasLtMatrixLayoutDestroy(layout); }
  void operator()(cublasLtMatmulPreference_t wishes) const {
    cublasLtMatmulPreferenceDestroy(wishes);
  }
};

template <class Handle>
using LtOwner = std::unique_ptr<std::remove_pointer_t<Handle>, LtRelease>;

/// `rows` and `columns` are those after any transposition.
LtOwner<cublasLtMatrixLayout_t> lt_layout(const Matrices& matrix, std::int64_t rows,
                                          std::int64_t columns, bool is_gradient = false) {
  cudaDataType_t type = is_gradient ? CUDA_R_8F_E5M2 : CUDA_R_8F_E4M3;
  if (matrix.dtype != DType::Fp8) type = blas_type(matrix);
  cublasLtMatrixLayout_t layout = nullptr;
  check(cublasLtMatrixLayoutCreate(&layout, type, matrix.transposed ? rows : columns,
                                   matrix.transposed ? columns : rows, matrix.row_stride),
        "cublasLtMatrixLayoutCreate");
  return LtOwner<cublasLtMatrixLayout_t>(layout);
}

LtOwner<cublasLtMatmulDesc_t> lt_operation(const Product& product) {
  cublasLtMatmulDesc_t created = nullptr;
  check(cublasLtMatmulDescCreate(&created, CUBLAS_COMPUTE_32F, CUDA_R_32F),
        "cublasLtMatmulDescCreate");
  LtOwner<cublasLtMatmulDesc_t> operation(created);
  const auto set = [&]<class Value>(cublasLtMatmulDescAttributes_t attribute, Value value) {
    check(cublasLtMatmulDescSetAttribute(created, attribute, static_cast<const void*>(&value),
                                         sizeof(Value)),
          "cublasLtMatmulDescSetAttribute");
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, blas_operation(product.b));
  set(CUBLASLT_MATMUL_DESC_TRANSB, blas_operation(product.a));
  if (product.bias.data != nullptr) {
    ensure(product.bias.dtype == product.c.dtype, "a bias has the type of its result");
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias.data);
  }
  if (product.a.dtype == DType::Fp8) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, product.b_scale);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, product.a_scale);
  }
  return operation;
}

/// The library sees no pointers while it chooses, and would assume the most that it can use.
std::uint32_t alignment_of(const Matrices& matrix) {
  constexpr std::uintptr_t kMostUseful = 256;
  return 1U << std::countr_zero(reinterpret_cast<std::uintptr_t>(matrix.data) | kMostUseful);
}

LtOwner<cublasLtMatmulPreference_t> lt_wishes(const Queue& queue, const Product& product,
                                              const Matrices& addend) {
  cublasLtMatmulPreference_t created = nullptr;
  check(cublasLtMatmulPreferenceCreate(&created), "cublasLtMatmulPreferenceCreate");
  LtOwner<cublasLtMatmulPreference_t> wishes(created);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(created, attribute, &value, sizeof value),
          "cublasLtMatmulPreferenceSetAttribute");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
      static_cast<std::uint64_t>(queue.blas_workspace.size));
  // The other schemes of split-k keep their partial sums in the result's type.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(product.b));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(product.a));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(addend));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(product.c));
  return wishes;
}

}  // namespace

void lt_product(const Queue& queue, const Product& product) {
  const auto [batch, m, n, k] = product.size;
  ensure(batch == 1, "only plain products come in batches");
  if (m == 0 || n == 0) return;
  const bool adds = product.addend.data != nullptr;
  const Matrices& addend = adds ? product.addend : product.c;
  const auto operation = lt_operation(product);
  const auto first = lt_layout(product.b, k, n, product.gradient_input == 1);
  const auto second = lt_layout(product.a, m, k, product.gradient_input == 0);
  const auto added = lt_layout(addend, m, n);
  const auto result = lt_layout(product.c, m, n);
  // A handle of cuBLAS is documented to serve as one of cuBLASLt.
  auto* const handle = reinterpret_cast<cublasLtHandle_t>(queue.blas);
  cublasLtMatmulHeuristicResult_t choice{};
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle, operation.get(), first.get(), second.get(), added.get(), result.get(),
      lt_wishes(queue, product, addend).get(), 1, &choice, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "cublasLtMatmulAlgoGetHeuristic");
  if (found == 0) {
    fail("cublasLtMatmulAlgoGetHeuristic",
         fmt::format("this GPU has no kernel for a product of {} x {} by {} x {} in {}", m, k, k, n,
                     name_of(product.a.dtype)));
  }
  const float kept = adds ? 1 : 0;
  check(cublasLtMatmul(handle, operation.get(), &product.scale, product.b.data, first.get(),
                       product.a.data, second.get(), &kept, addend.data, added.get(),
                       product.c.data, result.get(), &choice.algo, queue.blas_workspace.data,
                       queue.blas_workspace.size, queue.stream),
        "cublasLtMatmul");
}

}  // namespace tp_plan::cuda
