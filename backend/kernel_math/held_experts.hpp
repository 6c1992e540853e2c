#pragma once

#include <cstdint>

#include "backend/runtime/kernel_call.hpp"

namespace tp_plan {

/// The experts of one rank, for a kernel that reads their counts itself. Their rows lie back to
/// back, in the order of the experts.
struct HeldExperts {
  /// `per_expert` is any operand that has one part for each of them.
  HeldExperts(const KernelCall& call, const Shard& per_expert)
      : members(call.kernel->routing->group.size()),
        all(call.kernel->routing->experts),
        first(
            call.kernel->routing->first_expert_of(call.kernel->routing->group.position(call.rank))),
        count(static_cast<int>(per_expert.box.extent[0])) {}

  /// What all members of the group have sent to the rank's nth expert.
  template <class Counts>
  [[nodiscard]] constexpr int rows_of(int nth, const Counts& counts) const {
    int rows = 0;
    for (int member = 0; member < members; ++member) rows += counts[(member * all) + first + nth];
    return rows;
  }

  int members;
  int all;
  int first;
  int count;
};

}  // namespace tp_plan
