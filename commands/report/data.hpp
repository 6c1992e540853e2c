#pragma once

#include <string_view>

namespace tp_plan {

std::string_view page_html();
std::string_view style_css();

// In the order in which the page runs them.
std::string_view elements_js();
std::string_view summary_js();
std::string_view launch_js();
std::string_view candidates_js();
std::string_view timeline_js();
std::string_view memory_js();
std::string_view blocks_js();
std::string_view measured_js();

/// Takes the place of all sections but the launch, for a plan under a load.
std::string_view deployment_js();

}  // namespace tp_plan
