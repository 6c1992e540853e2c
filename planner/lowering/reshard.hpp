#pragma once

#include "planner/lowering/emitter.hpp"
#include "planner/lowering/route.hpp"

namespace tp_plan {

/// Returns `from` if it is already stored with the sharding `to`, or else a resharded copy.
Operand reshard(const Operand& from, const Sharding& to, Emitter& emitter);

/// Emits one hop of a route. `into` has the sharding that results from it.
void lower_hop(const Hop& hop, const Operand& from, const Operand& into, Emitter& emitter);

/// Emits the instructions that reshard `from` into `into`, whose sharding differs.
void lower_reshard(const Operand& from, const Operand& into, Emitter& emitter);

/// Emits a flat all-reduce, or a two-level one (within and then across nodes) where that is priced
/// lower. `from` and `into` may be the same buffer.
void lower_all_reduce(const Operand& from, const Operand& into, const Group& group,
                      Reduction reduction, Emitter& emitter, const Usage& usage = {});

}  // namespace tp_plan
