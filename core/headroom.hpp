#pragma once

#include <cstdint>
#include <optional>

namespace tp_plan {

/// The memory that a plan is to leave free on each device. With neither, it is what the prediction
/// may be off by.
struct Headroom {
  std::optional<std::int64_t> bytes{};
  std::optional<double> share{};  // of the device's memory

  [[nodiscard]] bool is_stated() const { return bytes || share; }
  /// 0 unless it is stated.
  [[nodiscard]] std::int64_t of(std::int64_t capacity_bytes) const {
    return bytes.value_or(
        static_cast<std::int64_t>(share.value_or(0) * static_cast<double>(capacity_bytes)));
  }
};

}  // namespace tp_plan
