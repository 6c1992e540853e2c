#pragma once

#include <map>
#include <string>

#include "fuzz/targets.hpp"

namespace tp_plan::fuzz {

/// Inputs by a name that says where each is from.
using Samples = std::map<std::string, std::string>;

/// Sound inputs. A file whose name ends in .lines or .jsonl has one on each line.
Samples seeds_of(const FuzzTarget& target);

/// Inputs that once crashed, overflowed or hung.
Samples findings_of(const FuzzTarget& target);

}  // namespace tp_plan::fuzz
