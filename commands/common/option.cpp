#include "commands/common/option.hpp"

#include <fmt/format.h>

namespace tp_plan {
std::string OptionEntry::key() const { return replace_all(replace_all(name, "--", ""), "-", "_"); }

OptionEntry required(OptionEntry entry) {
  entry.is_required = true;
  return entry;
}

OptionTable in_section(const char* section, OptionTable entries) {
  for (OptionEntry& entry : entries) entry.section = section;
  return entries;
}

void refuse_unknown_flag(const std::string& flag, const std::string& command,
                         const std::vector<std::string>& known) {
  const auto nearest = nearest_word(replace_all(flag, "_", "-"), known);
  throw InputError(fmt::format("{}: is no flag of {}", flag, command),
                   fmt::format("{}ee `tp-plan {} --help`",
                               nearest ? "did you mean '" + *nearest + "'? S" : "s", command));
}

}  // namespace tp_plan
