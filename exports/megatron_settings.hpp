#pragma once

#include <string>

#include "exports/shell.hpp"
#include "models/transformer.hpp"
#include "planner/plan.hpp"

// The flags and the environment with which Megatron follows the settings that a plan was priced at.

namespace tp_plan {

/// The dispatcher, the fusions, tp's overlap, CUDA graphs, and the number format.
void add_megatron_settings(const Plan& plan, const TransformerSpec& spec, Script& script);

/// Transformer Engine, in a version that has what those settings need.
std::string transformer_engine_package(const Plan& plan);

}  // namespace tp_plan
