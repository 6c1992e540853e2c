#include "tests/cuda/doubles/machine/memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "tests/cuda/doubles/machine/violation.hpp"

namespace tp_plan::doubles {
namespace {

// Data starts this far into its pages, to have the promised alignment and no more.
constexpr std::int64_t kLeadBytes = 256;
constexpr std::int64_t kChunkBytes = 64 << 10;
constexpr int kLazyMapping = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

}  // namespace

DeviceMemory::~DeviceMemory() {
  for (const auto& [start, allocation] : allocations_) {
    munmap(allocation.data - kLeadBytes, allocation.bytes + kLeadBytes);
  }
}

void* DeviceMemory::allocate(int gpu, std::int64_t bytes) {
  void* pages = mmap(nullptr, bytes + kLeadBytes, PROT_READ | PROT_WRITE, kLazyMapping, -1, 0);
  if (pages == MAP_FAILED) return nullptr;
  std::byte* data = static_cast<std::byte*>(pages) + kLeadBytes;
  allocations_[std::bit_cast<std::uintptr_t>(data)] = {
      gpu, data, bytes, std::vector<bool>((bytes / kChunkBytes) + 1)};
  return data;
}

void* DeviceMemory::allocate_pinned(int gpu, std::int64_t bytes) {
  void* const data = allocate(gpu, bytes);
  if (data == nullptr) return nullptr;
  Allocation& allocation = allocations_.at(std::bit_cast<std::uintptr_t>(data));
  allocation.pinned = true;
  allocation.poisoned_chunks.flip();
  return std::memset(data, kPoisonByte, bytes);
}

int DeviceMemory::owner(const void* start) const {
  const auto found = allocations_.find(std::bit_cast<std::uintptr_t>(start));
  require(found != allocations_.end(), "the pointer is not the start of an allocation");
  require(found->second.live, "the allocation was freed already");
  return found->second.gpu;
}

void DeviceMemory::release(const void* start) {
  Allocation& allocation = allocations_.at(std::bit_cast<std::uintptr_t>(start));
  allocation.live = false;
  allocation.poisoned_chunks = std::vector<bool>();
  // Gives the pages back, and keeps their addresses.
  const void* pages = mmap(allocation.data - kLeadBytes, allocation.bytes + kLeadBytes, PROT_NONE,
                           kLazyMapping | MAP_FIXED, -1, 0);
  require(pages != MAP_FAILED, "the host could not release the pages");
}

std::uintptr_t DeviceMemory::start_around(std::uintptr_t address) const {
  const auto after = allocations_.upper_bound(address);
  if (after == allocations_.begin()) return 0;
  const auto& [start, allocation] = *std::prev(after);
  return address < start + allocation.bytes ? start : 0;
}

void DeviceMemory::admit(int gpu, const Access& access) {
  const ByteRange hull = access.hull();
  const std::uintptr_t start = start_around(hull.begin);
  require(start != 0, "{} is not in device memory", access.name);
  Allocation& allocation = allocations_.at(start);
  require(allocation.live, "{} is in memory that was freed", access.name);
  require(allocation.gpu == gpu, "{} is on GPU {}, but the work is on GPU {}", access.name,
          allocation.gpu, gpu);
  const std::int64_t first = hull.begin - start;
  const std::int64_t end = hull.end - start;
  require(end > first && end <= allocation.bytes,
          "{} runs past its allocation: bytes {} to {} of {}", access.name, first, end,
          allocation.bytes);

  if (access.use == Use::Scratch) return;
  for (std::int64_t chunk = first / kChunkBytes; chunk * kChunkBytes < end; ++chunk) {
    if (allocation.poisoned_chunks[chunk]) continue;
    allocation.poisoned_chunks[chunk] = true;
    const std::int64_t offset = chunk * kChunkBytes;
    std::memset(allocation.data + offset, kPoisonByte,
                std::min(kChunkBytes, allocation.bytes - offset));
  }
}

bool DeviceMemory::holds(const void* pointer) const {
  return start_around(std::bit_cast<std::uintptr_t>(pointer)) != 0;
}

bool DeviceMemory::is_pinned(const void* pointer) const {
  return is_pinned(std::bit_cast<std::uintptr_t>(pointer));
}

bool DeviceMemory::is_pinned(std::uintptr_t address) const {
  const std::uintptr_t start = start_around(address);
  return start != 0 && allocations_.at(start).pinned;
}

std::int64_t DeviceMemory::pinned_bytes() const {
  std::int64_t total = 0;
  for (const auto& [start, allocation] : allocations_) {
    if (allocation.live && allocation.pinned) total += allocation.bytes;
  }
  return total;
}

std::int64_t DeviceMemory::used_bytes(int gpu) const {
  std::int64_t total = 0;
  for (const auto& [start, allocation] : allocations_) {
    if (allocation.live && !allocation.pinned && allocation.gpu == gpu) total += allocation.bytes;
  }
  return total;
}

std::int64_t DeviceMemory::live_allocations() const {
  return std::ranges::count_if(allocations_, [](const auto& entry) { return entry.second.live; });
}

}  // namespace tp_plan::doubles
