#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda_fp8.h>

#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "backend/kernel_math/fp8_scaling.hpp"
#include "tests/cuda/doubles/checks/rig.hpp"

namespace tp_plan::doubles {
namespace {

/// D = Aᵀ·B + C + bias, for a depth of 16 and a D of 4 x 1. A holds ones and B twos.
struct LtGemm {
  LtGemm() { ok(cublasCreate(&handle)); }

  void use_fp8() {
    a = rig.upload<__nv_fp8_e4m3>(Floats(64, 1)).data;
    b = rig.upload<__nv_fp8_e5m2>(Floats(16, 2)).data;
    a_type = CUDA_R_8F_E4M3;
    b_type = CUDA_R_8F_E5M2;
    scale = rig.upload({0.25F, 0}).data;
    bias = nullptr;
  }

  [[nodiscard]] cublasStatus_t call() const {
    cublasLtMatmulDesc_t operation = nullptr;
    cublasLtMatmulPreference_t wishes = nullptr;
    std::array<cublasLtMatrixLayout_t, 3> layouts{};
    cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatmulPreferenceCreate(&wishes);
    const int a_rows = transpose == CUBLAS_OP_T ? depth : 4;
    cublasLtMatrixLayoutCreate(layouts.data(), a_type, a_rows, 4 + depth - a_rows, a_rows);
    cublasLtMatrixLayoutCreate(&layouts[1], b_type, depth, 1, depth);
    cublasLtMatrixLayoutCreate(&layouts[2], CUDA_R_32F, 4, 1, 4);
    const auto set = [&]<class Value>(cublasLtMatmulDescAttributes_t attribute, Value value) {
      cublasLtMatmulDescSetAttribute(operation, attribute, static_cast<void*>(&value),
                                     sizeof(Value));
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, transpose);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, scale);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    if (bias != nullptr) set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    cublasLtMatmulPreferenceSetAttribute(wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                         &reductions, sizeof reductions);
    auto* const light = reinterpret_cast<cublasLtHandle_t>(handle);
    cublasLtMatmulHeuristicResult_t choice{};
    int found = 0;
    cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(light, operation, layouts[0], layouts[1], layouts[2],
                                       layouts[2], wishes, 1, &choice, &found);
    const float one = 1;
    if (status == CUBLAS_STATUS_SUCCESS)
      status = cublasLtMatmul(light, operation, &one, a, layouts[0], b, layouts[1], &one, c,
                              layouts[2], d.data, layouts[2], &choice.algo, nullptr, 0, rig.stream);
    for (cublasLtMatrixLayout_t layout : layouts) cublasLtMatrixLayoutDestroy(layout);
    cublasLtMatmulPreferenceDestroy(wishes);
    cublasLtMatmulDescDestroy(operation);
    return status;
  }

  Rig rig;
  cublasHandle_t handle = nullptr;
  void* a = rig.upload(Floats(65, 1)).data;
  void* b = rig.upload(Floats(16, 2)).data;
  float* c = rig.upload({1, 2, 3, 4}).data;
  Span<float> d = Rig::allocate(4);
  float* bias = rig.upload({100, 200, 300, 400}).data;
  float* scale = nullptr;
  cudaDataType a_type = CUDA_R_32F;
  cudaDataType b_type = CUDA_R_32F;
  cublasOperation_t transpose = CUBLAS_OP_T;
  int depth = 16;
  std::uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
};

}  // namespace

TEST_CASE("cuBLASLt adds C and a bias for each row, and scales fp8") {
  reset({});
  LtGemm gemm;
  ok(gemm.call());
  CHECK(gemm.rig.download(gemm.d) == Floats{133, 234, 335, 436});
  gemm.use_fp8();
  ok(gemm.call());
  CHECK(gemm.rig.download(gemm.d) == Floats{9, 10, 11, 12});
}

TEST_CASE("cuBLASLt has no kernel for fp8 on Ampere") {
  Machine machine;
  machine.major = 8;
  reset(machine);
  LtGemm gemm;
  gemm.use_fp8();
  CHECK(gemm.call() == CUBLAS_STATUS_NOT_SUPPORTED);
  CHECK(violation().empty());
}

TEST_CASE("cuBLASLt's rules are enforced") {
  reset({});
  LtGemm gemm;
  std::string expected;
  SUBCASE("less aligned than stated") {
    gemm.a = static_cast<float*>(gemm.a) + 1;
    expected = "A is not aligned to 256";
  }
  SUBCASE("partial sums in the result's type") {
    gemm.reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
    expected = "partial sums";
  }
  SUBCASE("a scale without fp8") {
    gemm.scale = gemm.c;
    expected = "only fp8 takes scales";
  }
  SUBCASE("the bias in the result") {
    gemm.bias = gemm.d.data;
    expected = "D overlaps the bias";
  }
  SUBCASE("fp8 in another order") {
    gemm.use_fp8();
    gemm.transpose = CUBLAS_OP_N;
    expected = "A must be transposed";
  }
  SUBCASE("fp8 of a ragged depth") {
    gemm.use_fp8();
    gemm.depth = 8;
    expected = "multiples of 16 bytes";
  }
  SUBCASE("e5m2 twice") {
    gemm.use_fp8();
    gemm.a_type = CUDA_R_8F_E5M2;
    expected = "combination of types";
  }
  SUBCASE("a misaligned scale") {
    gemm.use_fp8();
    ++gemm.scale;
    expected = "a scale is not aligned";
  }
  CHECK(gemm.call() != CUBLAS_STATUS_SUCCESS);
  check_violation(expected);
}

TEST_CASE("CPU ranks round to fp8 as CUDA does") {
  for (const auto& [format, kind] : {std::pair{kE4m3, __NV_E4M3}, std::pair{kE5m2, __NV_E5M2}}) {
    int wrong = 0;
    // Every finite value of bf16, which has all the ties of both formats.
    for (std::uint32_t bits = 0; bits < 0x10000U; ++bits) {
      const auto value = std::bit_cast<float>(bits << 16U);
      if (!std::isfinite(value)) continue;
      const std::uint8_t cast = __nv_cvt_float_to_fp8(value, __NV_SATFINITE, kind);
      const float back = __half(__nv_cvt_fp8_to_halfraw(cast, kind));
      if (to_fp8(value, format) != cast || from_fp8(cast, format) != back) ++wrong;
    }
    CHECK(wrong == 0);
  }
  CHECK(fp8_scale(3, kE4m3) == 64);
  CHECK(std::isfinite(fp8_scale(0, kE5m2)));
  CHECK(std::isnan(fp8_scale(INFINITY, kE4m3)));
}

}  // namespace tp_plan::doubles
