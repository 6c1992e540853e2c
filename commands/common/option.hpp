#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "commands/common/input.hpp"
#include "io/files.hpp"
#include "tp_plan/export.hpp"

// Each command lists its options in one table. The command line, the C++ and Python functions and
// files of measured runs are all read through that table, so they take the same options and values.

namespace tp_plan {

enum class Arity : std::uint8_t {
  Switch,    // The flag stands alone, as in --why.
  Single,    // It takes a value, once.
  Repeated,  // It takes a value, and may be given again.
};

/// Reads and writes the variable behind an option. option_values.hpp has one for each kind of
/// value.
struct OptionValue {
  /// `name` is the option's, for the error message.
  using ReadText = std::function<void(const std::string& name, const std::string& text)>;
  using ReadJson = std::function<void(const JsonNode&)>;
  using Write = std::function<std::vector<std::string>()>;

  OptionValue(std::string in_help, Arity times, ReadText from_text, ReadJson from_json,
              Write to_text)
      : placeholder(std::move(in_help)),
        arity(times),
        read_text(std::move(from_text)),
        read_json(std::move(from_json)),
        write(std::move(to_text)) {}

  std::string placeholder;  // Stands for the value in --help, such as N or FILE.
  Arity arity;
  ReadText read_text;  // From the command line, C++ or Python.
  ReadJson read_json;  // From a file of measured runs.
  Write write;         // The texts that would give the variable its value. Empty if it has none.

  // Only options that name files have these.
  std::function<void(Input)> read_input;
  std::function<std::vector<Input*>()> inputs;
  bool is_output = false;
};

struct OptionEntry {
  OptionEntry(std::string flag_or_argument, OptionValue variable, std::string description)
      : name(std::move(flag_or_argument)),
        value(std::move(variable)),
        help(std::move(description)) {}

  [[nodiscard]] bool is_flag() const { return name.starts_with('-'); }
  /// The name in C++, in Python and in files of runs: seq_len for --seq-len.
  [[nodiscard]] std::string key() const;
  void read(const std::string& text) const { value.read_text(name, text); }

  std::string name;  // A flag such as "--seq-len", or a positional argument such as "PLAN".
  OptionValue value;
  std::string help;
  std::string short_name;    // Such as "-o".
  std::string section;       // Its heading in --help, if it has its own.
  std::string excludes;      // An earlier flag that cannot be given together with this one.
  bool is_required = false;  // On the command line. A function's signature says what it requires.
};

/// In the order of --help. Entries refer to their variables, so a table must not outlive them.
using OptionTable = std::vector<OptionEntry>;

OptionEntry required(OptionEntry entry);
/// Puts the entries under one heading of --help.
OptionTable in_section(const char* section, OptionTable entries);

/// Throws an InputError that suggests the nearest of `known`.
[[noreturn]] TP_PLAN_API void refuse_unknown_flag(const std::string& flag,
                                                  const std::string& command,
                                                  const std::vector<std::string>& known);

}  // namespace tp_plan
