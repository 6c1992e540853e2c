#pragma once

#include <string_view>

namespace tp_plan::testing {

/// Reports the running case as skipped. The case must then return.
void skip_for_lack_of(std::string_view needed);

}  // namespace tp_plan::testing
