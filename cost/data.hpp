#pragma once

#include <string_view>

namespace tp_plan {

/// data/cluster_presets.json, compiled in.
std::string_view cluster_presets_json();

/// See hardware_reader.hpp.
std::string_view link_kinds_json();

/// By compute capability: the preset that lends its efficiencies, and the rates of one
/// multiprocessor.
std::string_view gpu_generations_json();

/// See fits.hpp.
std::string_view kernel_fit_json();
std::string_view run_fit_json();

/// The files of data/targets, by name.
std::string_view targets_json();

}  // namespace tp_plan
