#pragma once

#include <string>

namespace tp_plan {

/// An error or a note in 100 columns. What a user would paste stays on one line: a quoted span, a
/// flag with its value, the path that the message begins with, and a line indented as a command.
std::string wrapped_message(const std::string& message);

}  // namespace tp_plan
