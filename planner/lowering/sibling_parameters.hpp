#pragma once

#include <vector>

#include "planner/lowering/buckets.hpp"

// The weights of linear operators that read one input, such as Q, K and V, are siblings, and so are
// their biases. Where siblings lie back to back, one GEMM can take them all.

namespace tp_plan {

bool are_siblings(const Graph& graph, int parameter, int other);

/// Moves each member's siblings up behind it, and keeps the order otherwise.
void group_siblings(std::vector<BucketMember>& members, const Graph& graph);

}  // namespace tp_plan
