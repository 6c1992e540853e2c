#pragma once

#include <memory>
#include <string>

#include "cli/arguments.hpp"

namespace tp_plan {

/// What a command has to say, in both forms.
struct Answer {
  bool is_yes = true;
  std::shared_ptr<const Json> document;
  std::string text;
  std::shared_ptr<const Json> file{};  // for -o
};

/// Whether the command runs ranks or looks for them, and so joins a launcher's other processes.
bool uses_ranks(const Arguments& arguments);

/// Writes the files that the arguments name, and prints nothing.
Answer execute(Arguments arguments, const Reporter& reporter, Job& job);

}  // namespace tp_plan
