#pragma once

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <charconv>

#include "core/cluster.hpp"
#include "core/error.hpp"
#include "core/names.hpp"

// Kinds of flag, each with its own message for a bad value.
namespace tp_plan {

constexpr const char* kModelHelp =
    "A preset, a config.json, a folder that holds one, or a graph file";
constexpr const char* kClusterHelp =
    "GPU:COUNT (h100:8, h100:8+a100:8), cpu:RANKS, local, or a cluster file";

/// Reads a number in full and within bounds, so that "1.5", "010" or "nan" is never misread.
template <class Number, class Target>
CLI::Option* add_number(CLI::App& command, const std::string& flag, Target& target, Number least,
                        Number most, const std::string& help) {
  const auto read = [&target, flag, least, most](const std::string& text) {
    Number value{};
    const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || rest != text.data() + text.size() ||
        !(value >= least && value <= most)) {
      throw InputError(fmt::format("{}: cannot be '{}'", flag, text),
                       fmt::format("give a {}number from {} to {}",
                                   std::is_integral_v<Number> ? "whole " : "", least, most));
    }
    target = value;
  };
  return command.add_option_function<std::string>(flag, read, help)
      ->type_name(std::is_integral_v<Number> ? "N" : "X");
}

template <class Target>
CLI::Option* add_count(CLI::App& command, const std::string& flag, Target& target,
                       const std::string& help) {
  return add_number(command, flag, target, 1, kMaxDevices, help);
}

inline CLI::Option* add_choice(CLI::App& command, const std::string& flag,
                               const std::vector<std::string>& choices,
                               const std::function<void(const std::string&)>& take,
                               const std::string& help) {
  const auto read = [=](const std::string& text) {
    if (std::ranges::count(choices, lower_case(text)) == 0) {
      throw InputError(fmt::format("{}: cannot be '{}'", flag, text), suggest(text, choices));
    }
    take(lower_case(text));
  };
  return command.add_option_function<std::string>(flag, read, help)->type_name(join(choices, "|"));
}

template <class Target>
auto into(Target& target) {
  return [&target](const std::string& text) { target = text; };
}

template <class Target>
CLI::Option* add_path(CLI::App& command, const std::string& flag, Target& target,
                      const std::string& help) {
  return command.add_option_function<std::string>(flag, into(target), help)->type_name("FILE");
}

}  // namespace tp_plan
