#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "commands/common/option.hpp"
#include "core/headroom.hpp"
#include "core/names.hpp"

// The kinds of value that an option can take. Each checks its value, and has its own error message.

namespace tp_plan::takes {

/// Refers to a variable that either has a default or is optional.
template <class Value>
class Variable {
 public:
  Variable(Value& with_default) : with_default_(&with_default) {}
  Variable(std::optional<Value>& optional) : optional_(&optional) {}

  void set(Value value) const {
    if (optional_ != nullptr) {
      *optional_ = std::move(value);
    } else {
      *with_default_ = std::move(value);
    }
  }
  /// Null if it has no value.
  [[nodiscard]] Value* get() const {
    return optional_ != nullptr && *optional_ ? &**optional_ : with_default_;
  }

 private:
  Value* with_default_ = nullptr;
  std::optional<Value>* optional_ = nullptr;
};

/// A switch such as --why. C++ and Python give it true or false.
OptionValue nothing(bool& is_on);
OptionValue on_or_off(Variable<bool> is_on);

OptionValue whole_number(Variable<int> number, int least, int most);
/// From 1 to the largest number of devices.
OptionValue count(Variable<int> number);
/// A sequence length, where 8k means 8,192.
OptionValue tokens(Variable<std::int64_t> number);
OptionValue seed(std::uint64_t& number);
OptionValue real_number(Variable<double> number, double least, double most);
/// A time with its unit, such as 30ms.
OptionValue duration(Variable<double> seconds);
/// A size with its unit, such as 128GiB.
OptionValue size(std::optional<std::int64_t>& bytes);
/// A size with its unit, a percentage or 0.
OptionValue size_or_share(Headroom& headroom);

/// One of `choices`, in any letter case. `get` returns an empty text if none has been chosen.
OptionValue one_of(const std::vector<std::string>& choices,
                   const std::function<void(const std::string&)>& set,
                   const std::function<std::string()>& get);
OptionValue one_of(Variable<std::string> word, const std::vector<std::string>& choices);
template <class Enum>
  requires std::is_enum_v<Enum>
OptionValue one_of(std::optional<Enum>& value,
                   const std::vector<std::string>& choices = names_of<Enum>()) {
  return one_of(
      choices, [&value](const std::string& word) { value = enum_from<Enum>(word); },
      [&value] { return value ? std::string(name_of(*value)) : std::string(); });
}

/// Any text. The command checks it later, when it has loaded the model or the cluster.
OptionValue text(Variable<std::string> words, std::string placeholder);
/// Names between commas. The flag may be repeated.
OptionValue names(std::vector<std::string>& list);
/// NAME=VALUE, once for each flag. A file of runs may also give them as an object.
OptionValue assignments(std::vector<std::string>& list, std::string placeholder);

OptionValue input(Variable<Input> file, std::string placeholder = "");
OptionValue inputs(std::vector<Input>& files);
OptionValue output(std::optional<std::string>& path);

}  // namespace tp_plan::takes
