#include "exports/python_source.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <sstream>

#include "io/json.hpp"

namespace tp_plan {
namespace {

std::string item_lines(const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) text += indented(item + ",", 4);
  return text;
}

}  // namespace

std::string python_string(const std::string& text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string python_value(const Json& value) {
  if (value.is_null()) return "None";
  if (value.is_boolean()) return value.get<bool>() ? "True" : "False";
  if (value.is_string()) return python_string(value.get<std::string>());
  if (!value.is_structured() || value.empty()) return value.dump();
  std::vector<std::string> items;
  for (const auto& [key, member] : value.items()) {
    items.push_back(value.is_array()
                        ? python_value(member)
                        : fmt::format("{}: {}", python_string(key), python_value(member)));
  }
  return value.is_array() ? python_list(items) : fmt::format("{{\n{}}}", item_lines(items));
}

std::string python_call(const std::string& callee, const std::vector<std::string>& arguments) {
  return fmt::format("{}(\n{})", callee, item_lines(arguments));
}

std::string python_list(const std::vector<std::string>& items) {
  return fmt::format("[\n{}]", item_lines(items));
}

std::string filled_template(std::string_view source, const std::map<std::string, bool>& conditions,
                            const std::map<std::string, std::string>& constants) {
  constexpr std::string_view kIf = "#: if ";
  std::istringstream lines{std::string(source.substr(source.find("\nimport ") + 1))};
  std::string text;
  bool is_kept = true;
  for (std::string line; std::getline(lines, line);) {
    const auto constant = constants.find(line.substr(0, line.find_first_of(": ")));
    if (const std::size_t start = line.find(kIf); start != std::string::npos) {
      is_kept = conditions.at(line.substr(start + kIf.size()));
    } else if (line.ends_with("#: end")) {
      is_kept = true;
    } else if (is_kept && constant != constants.end()) {
      text += fmt::format("{} = {}\n", line.substr(0, line.find(" = ")), constant->second);
    } else if (is_kept) {
      text += fmt::format("{}\n", line);
    }
  }
  return text;
}

std::string PythonFunction::use(const std::string& module, const std::string& name) {
  imports_[module].insert(name);
  return name;
}

std::string PythonFunction::text(const std::string& signature) const {
  std::string text;
  for (const auto& [module, names] : imports_)
    text += fmt::format("from {} import {}\n", module, fmt::join(names, ", "));
  return fmt::format("{}\n\ndef {}:\n{}", text, signature, indented(body_, 4));
}

}  // namespace tp_plan
