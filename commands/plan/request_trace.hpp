#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "simulator/requests/load.hpp"

namespace tp_plan {

/// Reads a trace of requests, as docs/serving.md describes it: a table with a header, or JSON
/// Lines. The result is in the order of arrival, starts at time 0, and is never empty. With `most`,
/// only the file's first requests are read.
std::vector<ServedRequest> read_request_trace(const std::string& path, std::string_view text,
                                              std::optional<int> most = {});

}  // namespace tp_plan
