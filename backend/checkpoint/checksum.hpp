#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "backend/launch/world.hpp"

namespace tp_plan {

/// What the bytes at `offset` add to their file's checksum. That is the sum, modulo 2^64, of each
/// 32-bit word times an odd number that is drawn from its position. Unlike a CRC, ranks can add it
/// up from scattered shards in any order, and a change to one word always shows.
std::uint64_t checksum_of(std::string_view bytes, std::int64_t offset = 0);

/// All processes call this, and each reads a part of the file.
std::uint64_t file_checksum(const std::string& path, ProcessWorld& world);

}  // namespace tp_plan
