#pragma once

#include <cstdint>

namespace tp_plan {

struct CacheOptions {
  bool decoding = false;   // each token belongs to a different sequence, unlike in prefill
  std::int64_t ratio = 1;  // only the last of every so many tokens has an entry
};

}  // namespace tp_plan
