#pragma once

#include <cmath>
#include <cstdint>

#include "backend/kernel_math/nonlinearity.hpp"
#include "backend/kernel_math/slots.hpp"

namespace tp_plan {

/// Draws a token as the one whose logit, with Gumbel noise, is highest. The noise depends only on
/// the seed, the sequence, the position and the token, so every layout draws alike.
class TokenDraw {
 public:
  explicit TokenDraw(const KernelCall& call)
      : slots_(call, Rows(call.inputs[0]).count),
        key_(named_key(call.context->seed, "sampling")),
        first_sequence_(call.context->first_sequence),
        sharpness_(static_cast<float>(1 / call.context->sampling.temperature)),
        top_k_(static_cast<float>(call.context->sampling.top_k)),
        top_p_(static_cast<float>(call.context->sampling.top_p)) {}

  template <class Lengths>
  [[nodiscard]] constexpr std::uint64_t key_of(std::int64_t row, const Lengths& lengths) const {
    return random_bits(random_bits(key_, first_sequence_ + slots_.first + row),
                       lengths[slots_.length_at(row, kCachedLength)]);
  }

  [[nodiscard]] TP_PLAN_ON_ANY_DEVICE float score(std::uint64_t key, std::int64_t id, float logit,
                                                  float most) const {
    const float uniform = (static_cast<float>(random_bits(key, id) >> 41U) + 0.5F) * 0x1p-23F;
    return ((logit - most) * sharpness_) - logf(-logf(uniform));
  }

  /// The least logit that top-k and then top-p keep. `sum(term)` adds up `term(logit)` over the
  /// row.
  template <class Sum>
  [[nodiscard]] TP_PLAN_ON_ANY_DEVICE float floor(float least, float most, const Sum& sum) const {
    if (top_k_ > 0) least = highest_floor(least, most, top_k_, sum, [](float) { return 1.0F; });
    if (top_p_ >= 1) return least;
    const auto weight = [&](float logit) { return expf((logit - most) * sharpness_); };
    const float kept = sum([&](float logit) { return logit >= least ? weight(logit) : 0; });
    return highest_floor(least, most, top_p_ * kept, sum, weight);
  }

 private:
  /// Bisects for the highest floor above which the weights still add up to `wanted`. That needs no
  /// sorting, and so no memory.
  template <class Sum, class Weight>
  TP_PLAN_ON_ANY_DEVICE static float highest_floor(float low, float high, float wanted,
                                                   const Sum& sum, const Weight& weight) {
    constexpr int kHalvings = 30;
    for (int halving = 0; halving < kHalvings; ++halving) {
      const float middle = (low + high) / 2;
      const float kept = sum([&](float logit) { return logit >= middle ? weight(logit) : 0; });
      (kept >= wanted ? low : high) = middle;
    }
    return low;
  }

  Slots slots_;
  std::uint64_t key_;
  std::int64_t first_sequence_;
  float sharpness_;
  float top_k_;
  float top_p_;
};

}  // namespace tp_plan
