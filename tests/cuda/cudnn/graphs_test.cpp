#include <doctest/doctest.h>

#include <array>

#include "backend/cuda/cudnn/cudnn_attention.hpp"
#include "core/error.hpp"

namespace tp_plan::cuda {
namespace {

using Sizes = std::vector<std::int64_t>;

constexpr FusedShape kGrouped{.batch = 3, .seq = 10, .heads = 4, .kv_heads = 2, .head_size = 64};

/// Distinct addresses, which nothing reads.
FusedOperands operands() {
  static std::array<std::byte, 10> bytes;
  std::byte* first = bytes.data();
  return {first,     first + 1, first + 2, first + 3, first + 4,
          first + 5, first + 6, first + 7, first + 8, first + 9};
}

std::string refusal(const FusedShape& shape, Direction direction, int compute_capability) {
  try {
    validate_cudnn_attention(shape, direction, operands(), compute_capability);
  } catch (const RunError& error) {
    return error.what();
  }
  return "";
}

void check_tensors(const FusedShape& shape, const Sizes& query_strides, const Sizes& kv_strides) {
  const FusedOperands data = operands();
  const auto per_query = [&](std::byte* at) {
    return CudnnTensor{shape.dtype, {3, 4, 10, 64}, query_strides, at};
  };
  const auto per_key = [&](std::byte* at) {
    return CudnnTensor{shape.dtype, {3, 2, 10, 64}, kv_strides, at};
  };
  std::map<std::string, CudnnTensor> expected{
      {"query", per_query(data.query)},
      {"key", per_key(data.key)},
      {"value", per_key(data.value)},
      {"out", per_query(data.out)},
      {"log_sums", {DType::Fp32, {3, 4, 10, 1}, {40, 10, 1, 1}, data.log_sums}}};
  CHECK(validate_cudnn_attention(shape, Direction::Forward, data, 90) == expected);

  expected.insert({{"out_gradient", per_query(data.out_gradient)},
                   {"query_gradient", per_query(data.query_gradient)},
                   {"key_gradient", per_key(data.key_gradient)},
                   {"value_gradient", per_key(data.value_gradient)}});
  CHECK(validate_cudnn_attention(shape, Direction::Backward, data, 90) == expected);
}

TEST_CASE("cuDNN sees tokens in the order [seq, batch]") {
  check_tensors(kGrouped, {256, 64, 768, 1}, {128, 64, 384, 1});
}

TEST_CASE("cuDNN sees tokens in the order [batch, seq]") {
  FusedShape shape = kGrouped;
  shape.seq_first = false;
  shape.dtype = DType::Fp16;
  check_tensors(shape, {2560, 64, 256, 1}, {1280, 64, 128, 1});
}

TEST_CASE("cuDNN sees the token stride of each operand that has one") {
  FusedShape shape = kGrouped;
  shape.query_stride = shape.key_gradient_stride = 512;
  shape.value_stride = 640;
  const auto tensors = validate_cudnn_attention(shape, Direction::Backward, operands(), 90);
  const auto is = [&](const char* name, std::byte* data, std::int64_t heads, std::int64_t token) {
    return tensors.at(name) ==
           CudnnTensor{shape.dtype, {3, heads, 10, 64}, {token, 64, 3 * token, 1}, data};
  };
  CHECK(is("query", operands().query, 4, 512));
  CHECK(is("key", operands().key, 2, 128));
  CHECK(is("value", operands().value, 2, 640));
  CHECK(is("query_gradient", operands().query_gradient, 4, 256));
  CHECK(is("key_gradient", operands().key_gradient, 2, 512));
}

TEST_CASE("the frontend accepts every variant on Ampere, Hopper and Blackwell") {
  for (int variant = 0; variant < 16; ++variant) {
    const FusedShape shape{.dtype = (variant & 1) != 0 ? DType::Bf16 : DType::Fp16,
                           .batch = 2,
                           .seq = 8192,
                           .heads = 32,
                           .kv_heads = (variant & 2) != 0 ? 8 : 32,
                           .head_size = 128,
                           .seq_first = (variant & 4) != 0,
                           .causal = (variant & 8) != 0};
    CAPTURE(variant);
    for (const int compute_capability : {80, 90, 100}) {
      CHECK(refusal(shape, Direction::Forward, compute_capability) == "");
      CHECK(refusal(shape, Direction::Backward, compute_capability) == "");
    }
  }
}

TEST_CASE("a shape that cuDNN cannot compute is refused with the reason") {
  FusedShape shape = kGrouped;
  std::string reason;
  SUBCASE("fp32") {
    shape.dtype = DType::Fp32;
    reason = "bf16 or fp16";
  }
  SUBCASE("no KV heads") {
    shape.kv_heads = 0;
    reason = "at least 1";
  }
  SUBCASE("uneven groups") {
    shape.kv_heads = 3;
    reason = "4 heads of size 64 and 3 KV heads";
  }
  SUBCASE("an unaligned head") {
    shape.head_size = 12;
    reason = "multiple of 8";
  }
  for (const Direction direction : {Direction::Forward, Direction::Backward}) {
    const std::string message = refusal(shape, direction, 90);
    CAPTURE(message);
    CHECK(message.find(reason) != std::string::npos);
  }
}

TEST_CASE("the largest head for the backward pass depends on the GPU") {
  FusedShape shape = kGrouped;
  shape.head_size = 256;
  CHECK(refusal(shape, Direction::Backward, 90) == "");
  CHECK(refusal(shape, Direction::Backward, 80).find("128") != std::string::npos);
}

}  // namespace
}  // namespace tp_plan::cuda
