#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/arithmetic.hpp"

namespace tp_plan {

/// Layers whose cache grows alike. A sequence takes `blocks` blocks for each page of its tokens.
struct CacheGroup {
  std::int64_t page_tokens = 16;
  std::int64_t blocks = 1;
  /// A sliding window holds at most so many pages, and a recurrent state one. 0 is no limit.
  std::int64_t most_pages = 0;

  [[nodiscard]] std::int64_t pages(std::int64_t tokens) const {
    const std::int64_t all = ceil_div(tokens, page_tokens);
    return most_pages > 0 ? std::min(all, most_pages) : all;
  }
};

/// The paged cache of one scheduler: equal blocks, which all groups draw on.
struct BlockPool {
  std::int64_t blocks = 0;  // those that sequences can use
  std::vector<CacheGroup> groups{CacheGroup{}};
  std::int64_t block_bytes = 0;  // on one rank of the stage that has the largest blocks

  [[nodiscard]] std::int64_t blocks_for(std::int64_t tokens) const {
    std::int64_t sum = 0;
    for (const CacheGroup& group : groups) sum += group.blocks * group.pages(tokens);
    return sum;
  }
};

}  // namespace tp_plan
