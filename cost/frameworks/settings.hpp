#pragma once

#include <map>
#include <string>
#include <vector>

#include "cost/frameworks/targets.hpp"

// A target's settings, which a measured run states under `software`, and `plan` takes with `--set`.

namespace tp_plan {

/// Every setting that any target has.
std::vector<std::string> setting_keys();

/// Reads the settings among an object's keys, and the program that it names.
void read_settings(const JsonNode& node, Software& software);

/// Settings and their words, as `read_settings` takes them.
Json settings_json(const std::map<std::string, std::string>& settings);

}  // namespace tp_plan
