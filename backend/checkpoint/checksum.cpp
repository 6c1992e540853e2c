#include "backend/checkpoint/checksum.hpp"

#include <algorithm>
#include <cstring>

#include "core/caller.hpp"
#include "core/random.hpp"
#include "io/files.hpp"

namespace tp_plan {

std::uint64_t checksum_of(std::string_view bytes, std::int64_t offset) {
  constexpr std::int64_t kWordBytes = 4;
  std::uint64_t sum = 0;
  const auto take = [&](std::int64_t count) {
    std::uint32_t word = 0;
    std::memcpy(reinterpret_cast<char*>(&word) + (offset % kWordBytes), bytes.data(), count);
    sum += word * (random_bits(0, offset / kWordBytes) | 1U);
    bytes.remove_prefix(count);
    offset += count;
  };
  if (!bytes.empty()) take(std::min(std::ssize(bytes), kWordBytes - (offset % kWordBytes)));
  while (std::ssize(bytes) >= kWordBytes) take(kWordBytes);
  if (!bytes.empty()) take(std::ssize(bytes));
  return sum;
}

std::uint64_t file_checksum(const std::string& path, ProcessWorld& world) {
  constexpr std::int64_t kPieceBytes = 4 << 20;
  std::uint64_t own = 0;
  world.together("to read " + path, [&] {
    const MappedFile file(path);
    const std::string_view bytes = file.bytes();
    for (std::int64_t at = kPieceBytes * world.index(); at < std::ssize(bytes);
         at += kPieceBytes * world.count()) {
      check_interrupt();
      own += checksum_of(bytes.substr(at, kPieceBytes), at);
      MappedFile::release(bytes);
    }
  });
  return world.sum(own, "to check " + path);
}

}  // namespace tp_plan
