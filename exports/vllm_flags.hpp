#pragma once

#include "exports/exporters.hpp"
#include "exports/shell.hpp"

namespace tp_plan {

/// Adds what a vLLM server of `dp` replicas needs whatever its limits: its packages, its degrees,
/// its number formats, and the flags of its family.
void add_vllm_server(const Export& request, int dp, Script& script);

}  // namespace tp_plan
