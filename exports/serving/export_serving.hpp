#pragma once

#include "exports/exporters.hpp"

namespace tp_plan {

/// The script of a deployment for a plan of one static batch. Its benchmark sends that batch at
/// once.
Launch batch_launch(const Export& request);

}  // namespace tp_plan
