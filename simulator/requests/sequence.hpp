#pragma once

#include <cstdint>
#include <vector>

#include "simulator/requests/serve.hpp"

namespace tp_plan {

/// A request on its way through a deployment.
struct Sequence : RequestRecord {
  std::int64_t shared = 0;     // the tokens of its prompt that are in every cache already
  std::int64_t cached = 0;     // its tokens in the cache; while it decodes, as of when it began to
  std::int64_t generated = 0;  // likewise
  std::int64_t to_generate = 0;  // before it leaves its present pool
  std::int64_t admission = 0;    // its place in the order in which its scheduler last admitted it
  double transfer_s = 0;
  bool has_cache = false;  // a prefill pool has sent it
  bool has_waited_for_cache = false;
  bool has_waited_for_cap = false;

  // These belong to the DecodingSet.
  std::int64_t joined_at = 0;
  int membership = 0;  // it changes whenever the sequence leaves

  /// The tokens that must be in the cache before it yields its next one.
  [[nodiscard]] std::int64_t prompt() const { return request.input_len + generated; }
};

/// By their place in the order of arrival.
using Sequences = std::vector<Sequence>;

}  // namespace tp_plan
