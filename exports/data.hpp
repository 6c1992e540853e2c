#pragma once

#include <string_view>

namespace tp_plan {

std::string_view frozen_indexers_py();
std::string_view torchtitan_flavours_json();
std::string_view trl_script_py();

}  // namespace tp_plan
