#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace tp_plan::fuzz {

struct FuzzTarget {
  std::string name;
  /// Gives the bytes to each of the target's parsers, and returns how many took them. An InputError
  /// is a refusal; any other exception gets out, and is a finding. It may write in `scratch`.
  int (*read)(std::string_view bytes, const std::filesystem::path& scratch);
  /// Patterns of the repository's files that it starts from, besides seeds/NAME and findings/NAME.
  std::vector<std::string> samples{};
};

/// Between them, these reach every parser of the project.
const std::vector<FuzzTarget>& fuzz_targets();

}  // namespace tp_plan::fuzz
