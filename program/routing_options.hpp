#pragma once

#include <cstdint>

#include "core/mesh.hpp"
#include "core/names.hpp"

namespace tp_plan {

enum class Scoring : std::uint8_t { Softmax, Sigmoid, SqrtSoftplus };
constexpr auto enum_names(Scoring) { return name_list("softmax", "sigmoid", "sqrt_softplus"); }

constexpr int kMaxExpertGroups = 64;

/// A token takes the experts of its highest scores, which are also their weights.
struct RouteOptions {
  int top_k = 1;
  bool normalised = true;     // the weights of a token's experts add up to `scale`
  std::int64_t capacity = 0;  // rows for one expert; later tokens are dropped, and get row -1
  Scoring scoring = Scoring::Softmax;
  float scale = 1;
  // Only experts of the `top_groups` best groups are chosen. A group is as good as the sum of its
  // `group_leaders` best scores.
  int groups = 1;
  int top_groups = 1;
  int group_leaders = 1;
  /// Ranks that see the same tokens and divide the experts among them. Each rank assigns rows only
  /// to tokens that chose one of its own experts, and numbers those experts from 0.
  RankStride holders{};
  // Only the balancing loss uses these.
  int batch_dim = 0;  // tells a token's sequence
  float balancing_weight = 0;
};

/// The choices that a GPU's block reads at a time, as it numbers those of one expert.
constexpr int kChoicesAtOnce = 2048;

/// The rows that a Dispatch or a Combine is priced for, when most rows of its buffer go unused.
struct ExpectedRows {
  std::int64_t rows = 0;
};

}  // namespace tp_plan
