#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace tp_plan {

struct Option {
  Option(std::string key, bool on) : name(std::move(key)), value(on) {}
  template <std::integral Integer>
  Option(std::string key, Integer number)
      : name(std::move(key)), value(static_cast<std::int64_t>(number)) {}
  Option(std::string key, double number) : name(std::move(key)), value(number) {}
  Option(std::string key, std::string text) : name(std::move(key)), value(std::move(text)) {}
  Option(std::string key, const char* text) : Option(std::move(key), std::string(text)) {}

  std::string name;
  std::variant<bool, std::int64_t, double, std::string> value;
};

/// Such as {{"seq_len", 8192}, {"target", "megatron"}}.
using Options = std::vector<Option>;

}  // namespace tp_plan
