#include "planner/lowering/muon_step.hpp"

#include "core/error.hpp"

namespace tp_plan {

void lower_muon_update(const ParameterBucket&, const Operand&, Emitter&) {
  throw InputError("--optimizer muon: its update cannot be lowered yet", "use adamw");
}

}  // namespace tp_plan
