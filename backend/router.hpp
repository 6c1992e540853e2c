#pragma once

#include <cmath>

#include "core/kernel.hpp"

// The router's arithmetic for one token, which all devices share. `logit(e)` is expert e's, and
// `experts`, `weights` and their gradients have a place for each of the token's choices.
namespace tp_plan {

template <class Logit>
constexpr float softmax_total(const Logit& logit, int count, float highest) {
  float total = 0;
  for (int expert = 0; expert < count; ++expert) total += expf(logit(expert) - highest);
  return total;
}

/// Highest first; a tie goes to the earlier expert. Logits of NaN still give distinct experts.
template <class Logit, class Experts, class Weights>
constexpr void choose_experts(const RouteOptions& options, const Logit& logit, int count,
                              const Experts& experts, const Weights& weights) {
  const auto rank_of = [&](int expert) {
    const float value = logit(expert);
    return value > -INFINITY ? value : -INFINITY;
  };
  const auto precedes = [&](int one, int other) {
    return rank_of(one) > rank_of(other) || (rank_of(one) == rank_of(other) && one < other);
  };
  float total = 0;
  for (int choice = 0; choice < options.top_k; ++choice) {
    int best = -1;
    for (int expert = 0; expert < count; ++expert) {
      const bool is_free = choice == 0 || precedes(experts[choice - 1], expert);
      if (is_free && (best < 0 || precedes(expert, best))) best = expert;
    }
    experts[choice] = best;
    weights[choice] = expf(logit(best) - logit(experts[0]));
    total += weights[choice];
  }
  if (!options.normalised) total = softmax_total(logit, count, logit(experts[0]));
  for (int choice = 0; choice < options.top_k; ++choice) weights[choice] /= total;
}

/// Calls `emit(e, gradient)` for each expert's logit.
template <class Logit, class Experts, class Weights, class Emit>
constexpr void logit_gradients(const RouteOptions& options, const Logit& logit, int count,
                               const Experts& experts, const Weights& weights,
                               const Weights& weight_gradients, const Emit& emit) {
  float mean = 0;
  for (int choice = 0; choice < options.top_k; ++choice)
    mean += weights[choice] * weight_gradients[choice];
  for (int expert = 0; expert < count; ++expert) {
    float gradient =
        options.normalised ? 0 : -mean * weights[0] * expf(logit(expert) - logit(experts[0]));
    for (int choice = 0; choice < options.top_k; ++choice) {
      if (experts[choice] == expert) gradient = weights[choice] * (weight_gradients[choice] - mean);
    }
    emit(expert, gradient);
  }
}

}  // namespace tp_plan
