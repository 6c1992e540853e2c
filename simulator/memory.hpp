#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "core/program.hpp"

namespace tp_plan {

using BytesByKind = std::array<std::int64_t, kEnumSize<MemoryKind>>;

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

/// The peak of a role's fullest device.
struct StageMemory {
  std::int64_t allocated_bytes = 0;  // live tensors
  std::int64_t reserved_bytes = 0;   // the arena, or what a target's allocator holds
  std::int64_t device_bytes = 0;     // with the context and the communicators
  BytesByKind by_kind{};             // adds up to `allocated_bytes`
  std::int64_t capacity_bytes = 0;   // of the smallest device that has the role

  /// Of the reserved ones: what a target's allocator gives back when memory runs short.
  std::int64_t cached_bytes = 0;
  /// What must stay free besides, or that allocator finds no room for its large blocks.
  std::int64_t headroom_bytes = 0;

  [[nodiscard]] std::int64_t needed_bytes() const {
    return device_bytes - cached_bytes + headroom_bytes;
  }
  /// Negative if it does not fit.
  [[nodiscard]] std::int64_t spare_bytes() const { return capacity_bytes - needed_bytes(); }
};

}  // namespace tp_plan
