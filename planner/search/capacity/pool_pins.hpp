#pragma once

#include <cstdint>
#include <optional>

namespace tp_plan {

/// What the user has chosen of an engine's limits.
struct EnginePins {
  std::optional<std::int64_t> batched_tokens{};
  std::optional<int> sequences{};
  std::optional<double> memory_share{};

  friend bool operator==(const EnginePins&, const EnginePins&) = default;
};

/// What the user has chosen of one pool. The degrees are those of one of its replicas.
struct PoolPins {
  std::optional<int> tp{};
  std::optional<int> pp{};
  std::optional<int> dp{};
  std::optional<int> ep{};
  std::optional<int> expert_tp{};
  std::optional<int> replicas{};
  EnginePins engine{};

  [[nodiscard]] bool any() const { return *this != PoolPins{}; }
  friend bool operator==(const PoolPins&, const PoolPins&) = default;
};

}  // namespace tp_plan
