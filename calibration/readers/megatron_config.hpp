#pragma once

#include "calibration/readers/megatron_arguments.hpp"
#include "io/json.hpp"

namespace tp_plan {

/// The config.json of the family that has the same matrices as the arguments' model. It refuses a
/// model that no family matches.
Json megatron_model_config(const MegatronArguments& arguments);

}  // namespace tp_plan
