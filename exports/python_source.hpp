#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "io/json.hpp"

namespace tp_plan {

/// A string literal, whatever the text holds.
std::string python_string(const std::string& text);

/// A literal, with a line for each member of an object.
std::string python_value(const Json& value);

/// `callee(...)` with an argument on each line.
std::string python_call(const std::string& callee, const std::vector<std::string>& arguments);
std::string python_list(const std::vector<std::string>& items);

/// A template from its first import on. The lines from `#: if NAME` to `#: end` stay only where
/// that condition holds, and each assignment to a constant gets the code of that name.
std::string filled_template(std::string_view source, const std::map<std::string, bool>& conditions,
                            const std::map<std::string, std::string>& constants);

/// The body of one function, and the imports that it needs.
class PythonFunction {
 public:
  /// Imports `name` from `module`, and returns the name.
  std::string use(const std::string& module, const std::string& name);
  void add(const std::string& statement) { body_ += statement + "\n"; }

  [[nodiscard]] std::string text(const std::string& signature) const;

 private:
  std::map<std::string, std::set<std::string>> imports_;
  std::string body_;
};

}  // namespace tp_plan
