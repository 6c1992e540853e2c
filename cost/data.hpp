#pragma once

#include <string_view>

namespace tp_plan {

/// data/cluster_presets.json, compiled in.
std::string_view cluster_presets_json();

/// See hardware_reader.hpp.
std::string_view link_kinds_json();

/// By compute capability: the preset that lends its efficiencies, and the rates of one
/// multiprocessor, with sums in fp32. A word of a GPU's name may pick one of the `products`, whose
/// figures differ. The newer chips' datasheets assume a share of the top clock for tensor cores.
std::string_view gpu_generations_json();

/// See fits.hpp.
std::string_view kernel_fit_json();
std::string_view run_fit_json();

/// The files of data/targets, by name.
std::string_view targets_json();

}  // namespace tp_plan
