#pragma once

#include <array>
#include <cstdint>

#include "core/headroom.hpp"
#include "program/program.hpp"

namespace tp_plan {

using BytesByKind = std::array<std::int64_t, kEnumSize<MemoryKind>>;

/// The peak of a stage's fullest device.
struct StageMemory {
  std::int64_t allocated_bytes = 0;  // live tensors
  std::int64_t reserved_bytes = 0;   // the arena, or what a target's allocator holds
  std::int64_t device_bytes = 0;     // with the context and the communicators
  BytesByKind by_kind{};             // adds up to `allocated_bytes`
  std::int64_t capacity_bytes = 0;   // of the smallest device that has the stage

  /// The part of `reserved_bytes` that a caching allocator gives back when memory runs short.
  std::int64_t cached_bytes = 0;
  /// Memory that must also stay free, or a caching allocator finds no room for its large blocks.
  std::int64_t headroom_bytes = 0;

  // What the rank offloads, and its share of the host's memory.
  std::int64_t host_bytes = 0;
  std::int64_t host_capacity_bytes = 0;

  [[nodiscard]] std::int64_t needed_bytes() const {
    return device_bytes - cached_bytes + headroom_bytes;
  }
  /// Negative if it does not fit.
  [[nodiscard]] std::int64_t spare_bytes() const { return capacity_bytes - needed_bytes(); }
  [[nodiscard]] bool fits_host() const { return host_bytes <= host_capacity_bytes; }
  [[nodiscard]] bool fits() const { return spare_bytes() >= 0 && fits_host(); }
};

}  // namespace tp_plan
