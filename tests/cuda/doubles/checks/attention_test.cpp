#include <cuda_fp16.h>

#include <cmath>
#include <numeric>

#include "backend/cuda/fused_attention.hpp"
#include "core/error.hpp"
#include "tests/cuda/doubles/checks/rig.hpp"

namespace tp_plan::doubles {
namespace {

using cuda::Direction;

constexpr std::int64_t kKeyElements = 32;  // 2 positions of 2 samples, with one head of 8
constexpr std::int64_t kQueryElements = 2 * kKeyElements;

Floats wave(std::int64_t size, float frequency) {
  Floats values(size);
  for (std::int64_t i = 0; i < size; ++i) values[i] = std::round(8 * std::sin(frequency * i)) / 8;
  return values;
}

template <class T>
std::byte* bytes_in(Span<T> span) {
  return reinterpret_cast<std::byte*>(span.data);
}

struct AttentionRig {
  Floats forward() {
    operands.query = bytes_in(rig.upload<__half>(query));
    operands.key = bytes_in(rig.upload<__half>(key));
    operands.value = bytes_in(rig.upload<__half>(value));
    attention->prepare(shape, Direction::Forward);
    attention->run(shape, Direction::Forward, operands);
    return rig.download(out);
  }

  Rig rig;
  std::unique_ptr<cuda::FusedAttention> attention = cuda::make_fused_attention(rig.stream);
  cuda::FusedShape shape{DType::Fp16, 2, 2, 2, 1, 8, true, true, 0.5F};
  Floats query = wave(kQueryElements, 1);
  Floats key = wave(kKeyElements, 2);
  Floats value = wave(kKeyElements, 5);
  Span<__half> out = Rig::allocate<__half>(kQueryElements);
  Span<float> log_sums = Rig::allocate(8);
  cuda::FusedOperands operands{.out = bytes_in(out),
                               .log_sums = bytes_in(log_sums),
                               .workspace = bytes_in(Rig::allocate(256))};
};

}  // namespace

TEST_CASE("equal scores average the values that a query sees") {
  reset({});
  AttentionRig test;
  test.query.assign(kQueryElements, 0);
  std::iota(test.value.begin(), test.value.end(), 0);
  Floats expected;
  SUBCASE("[seq, batch]") { expected = {0, 8, 8, 16}; }
  SUBCASE("[batch, seq]") {
    test.shape.seq_first = false;
    expected = {0, 4, 16, 20};
  }
  const Floats out = test.forward();
  CHECK(Floats{out[8], out[24], out[40], out[56]} == expected);
  const Floats log_sums = test.rig.download(test.log_sums);
  for (int i = 0; i < 8; ++i) CHECK(log_sums[i] == doctest::Approx(std::log(1 + (i % 2))));
}

TEST_CASE("attention's gradients agree with finite differences") {
  reset({});
  AttentionRig test;
  const Floats weights = wave(kQueryElements, 7);
  const auto loss = [&] {
    return std::inner_product(weights.begin(), weights.end(), test.forward().begin(), 0.0F);
  };
  const std::vector gradients{Rig::allocate<__half>(kQueryElements),
                              Rig::allocate<__half>(kKeyElements),
                              Rig::allocate<__half>(kKeyElements)};
  test.forward();
  test.operands.out_gradient = bytes_in(test.rig.upload<__half>(weights));
  test.operands.query_gradient = bytes_in(gradients[0]);
  test.operands.key_gradient = bytes_in(gradients[1]);
  test.operands.value_gradient = bytes_in(gradients[2]);
  test.attention->prepare(test.shape, Direction::Backward);
  test.attention->run(test.shape, Direction::Backward, test.operands);

  const std::vector inputs{&test.query, &test.key, &test.value};
  for (std::size_t which = 0; which < inputs.size(); ++which) {
    const Floats gradient = test.rig.download(gradients[which]);
    for (std::size_t i = 0; i < gradient.size(); ++i) {
      float& input = (*inputs[which])[i];
      input += 0.125F;
      const float above = loss();
      input -= 0.25F;
      const float below = loss();
      input += 0.125F;
      CHECK(gradient[i] == doctest::Approx((above - below) * 4).epsilon(0.01));
    }
  }
}

TEST_CASE("misuse of fused attention is a violation") {
  reset({});
  AttentionRig test;
  test.forward();
  SUBCASE("unprepared") {
    CHECK_THROWS_AS(test.attention->run(test.shape, Direction::Backward, test.operands), RunError);
    check_violation("not prepared");
  }
  SUBCASE("misaligned") {
    test.operands.out += 8;
    CHECK_THROWS_AS(test.forward(), RunError);
    check_violation("not aligned to 16");
  }
  SUBCASE("no workspace") {
    test.operands.workspace = nullptr;
    CHECK_THROWS_AS(test.forward(), RunError);
    check_violation("workspace is not in device memory");
  }
}

TEST_CASE("fused attention can be wrong or missing") {
  reset({});
  const Floats right = AttentionRig().forward();
  reset_with(Fault::WrongFusedAttention);
  CHECK(AttentionRig().forward() != right);
  reset_with(Fault::NoFusedAttention);
  CHECK_THROWS_AS(cuda::make_fused_attention(Rig().stream), RunError);
  CHECK(violation().empty());
}

}  // namespace tp_plan::doubles
