#pragma once

#include "models/graph.hpp"
#include "models/unknown_architecture.hpp"

namespace tp_plan {

/// Has the Python package build the config's model without weights, and trace it. The interpreter
/// is that of TP_PLAN_PYTHON, or else python3. If that fails, the refusal is thrown with the cause.
Graph traced_model(const UnknownArchitecture& refusal);

}  // namespace tp_plan
