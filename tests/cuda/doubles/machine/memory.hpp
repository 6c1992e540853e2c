#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "tests/cuda/doubles/machine/access.hpp"

namespace tp_plan::doubles {

/// A NaN in fp32, bf16 and fp16 alike.
inline constexpr int kPoisonByte = 0xff;

/// The allocations of all GPUs. No address is used twice, so a stale pointer always shows.
class DeviceMemory {
 public:
  DeviceMemory() = default;
  DeviceMemory(const DeviceMemory&) = delete;
  DeviceMemory& operator=(const DeviceMemory&) = delete;
  ~DeviceMemory();

  /// Null if the host has no room.
  void* allocate(int gpu, std::int64_t bytes);
  /// Pinned memory of the host, for the work of one GPU. The host may use it at once.
  void* allocate_pinned(int gpu, std::int64_t bytes);
  /// The GPU of the live allocation that starts here.
  [[nodiscard]] int owner(const void* start) const;
  void release(const void* start);

  /// Checks that an access lies in one allocation of `gpu`, and poisons what was never touched.
  void admit(int gpu, const Access& access);

  [[nodiscard]] bool holds(const void* pointer) const;
  [[nodiscard]] bool is_pinned(const void* pointer) const;
  [[nodiscard]] bool is_pinned(std::uintptr_t address) const;
  [[nodiscard]] std::int64_t used_bytes(int gpu) const;
  [[nodiscard]] std::int64_t pinned_bytes() const;
  [[nodiscard]] std::int64_t live_allocations() const;

 private:
  struct Allocation {
    int gpu = 0;
    std::byte* data = nullptr;
    std::int64_t bytes = 0;
    std::vector<bool> poisoned_chunks;
    bool live = true;
    bool pinned = false;
  };

  /// The start of the allocation around an address, or 0.
  [[nodiscard]] std::uintptr_t start_around(std::uintptr_t address) const;

  std::map<std::uintptr_t, Allocation> allocations_;
};

}  // namespace tp_plan::doubles
