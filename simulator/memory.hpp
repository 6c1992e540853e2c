#pragma once

#include <array>
#include <cstdint>

#include "core/program.hpp"

namespace tp_plan {

using BytesByKind = std::array<std::int64_t, kEnumSize<MemoryKind>>;

/// The peak of a role's fullest device.
struct StageMemory {
  std::int64_t allocated_bytes = 0;  // live tensors
  std::int64_t reserved_bytes = 0;   // the arena
  std::int64_t device_bytes = 0;     // with the context and the communicators
  BytesByKind by_kind{};             // adds up to `allocated_bytes`
  std::int64_t capacity_bytes = 0;   // of the smallest device that has the role

  /// Negative if it does not fit.
  [[nodiscard]] std::int64_t spare_bytes() const { return capacity_bytes - device_bytes; }
};

}  // namespace tp_plan
