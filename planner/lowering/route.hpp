#pragma once

#include <optional>

#include "program/instruction.hpp"

namespace tp_plan {

/// One move from a sharding toward another.
struct Hop {
  std::optional<CommKind> communication;  // none: a local copy
  AxisSet axes = 0;
  Sharding result;
};

/// Moves that shrink the data come first, and moves that grow it last. Both shardings are as
/// stored.
///
///   [seq, hidden] partial(tp)  ->  [seq:tp, hidden]   one reduce-scatter
///   [seq:a×b, hidden]          ->  [seq:b, hidden]    an all-gather over a×b, then a slice
Hop next_hop(const Sharding& from, const Sharding& to, const Mesh& mesh);

}  // namespace tp_plan
