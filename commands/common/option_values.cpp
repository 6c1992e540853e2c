#include "commands/common/option_values.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <type_traits>

#include "core/error.hpp"
#include "core/numerals.hpp"
#include "core/units.hpp"
#include "planner/plan.hpp"

namespace tp_plan::takes {
namespace {

using Texts = std::vector<std::string>;

[[noreturn]] void refuse_value(const std::string& name, const std::string& given,
                               const std::string& remedy) {
  throw InputError(fmt::format("{}: cannot be '{}'", name, given), remedy);
}

/// Joins a value's three conversions to the variable that holds it.
template <class Value, class FromText, class FromJson, class ToText>
OptionValue single(Variable<Value> variable, std::string placeholder, FromText from_text,
                   FromJson from_json, ToText to_text) {
  return {std::move(placeholder), Arity::Single,
          [=](const std::string& name, const std::string& given) {
            variable.set(from_text(name, given));
          },
          [=](const JsonNode& node) { variable.set(from_json(node)); },
          [=] { return variable.get() == nullptr ? Texts{} : Texts{to_text(*variable.get())}; }};
}

/// Reads the whole text or nothing, so that "1.5" is never taken for 1.
template <class Number>
std::optional<Number> number_in(const std::string& given, Kilo kilo) {
  if constexpr (std::is_floating_point_v<Number>) {
    return parse_number(given);
  } else {
    Number digits{};  // A seed may need all 64 bits, which `parse_whole` does not have.
    const auto [rest, error] = std::from_chars(given.data(), given.data() + given.size(), digits);
    if (error == std::errc() && rest == given.data() + given.size()) return digits;
    const auto whole = parse_whole(given, kilo);
    if (!whole || !std::in_range<Number>(*whole)) return std::nullopt;
    return static_cast<Number>(*whole);
  }
}

template <class Number>
OptionValue number_within(Variable<Number> variable, Number least, Number most,
                          Kilo kilo = Kilo::Unclear) {
  constexpr bool kIsWhole = std::is_integral_v<Number>;
  const auto from_text = [=](const std::string& name, const std::string& given) {
    const std::optional<Number> number = number_in<Number>(given, kilo);
    if (number && *number >= least && *number <= most) return *number;
    const auto doubt = !number && kIsWhole ? doubt_about_whole(given) : std::nullopt;
    refuse_value(name, given,
                 doubt.value_or(fmt::format("give a {}number from {} to {}",
                                            kIsWhole ? "whole " : "", least, most)));
  };
  const auto from_json = [=](const JsonNode& node) {
    if constexpr (kIsWhole) {
      const auto limit =
          std::in_range<std::int64_t>(most) ? static_cast<std::int64_t>(most) : INT64_MAX;
      return static_cast<Number>(node.integer(static_cast<std::int64_t>(least), limit, kilo));
    } else {
      return node.number(least, most);
    }
  };
  return single(variable, kIsWhole ? "N" : "X", from_text, from_json,
                [](Number number) { return fmt::format("{}", number); });
}

std::string chosen_word(const Texts& choices, const std::string& name, const std::string& given) {
  if (std::ranges::count(choices, folded(given)) == 0)
    refuse_value(name, given, suggest(given, choices));
  return folded(given);
}

bool switch_in(const std::string& name, const std::string& given) {
  const std::string word = folded(given);
  if (std::ranges::count(split("on true yes enable t y +", ' '), word) > 0) return true;
  if (std::ranges::count(split("off false no disable f n -", ' '), word) > 0) return false;
  if (const auto number = parse_number(word)) return *number > 0;
  refuse_value(name, given, "give true or false");
}

bool switch_in_json(const JsonNode& node) {
  return node.is_text() ? node.one_of({"off", "on"}) == 1 : node.boolean();
}

Headroom headroom_in(const std::string& name, const std::string& given) {
  constexpr double kMostBytes = 1e15;
  const bool is_share = given.ends_with('%');
  std::optional<double> amount = is_share ? parse_number(given.substr(0, given.size() - 1))
                                          : parse_quantity(given, Unit::Bytes);
  if (parse_number(given) == 0.0) amount = 0;
  if (!(amount >= 0 && amount < (is_share ? 100 : kMostBytes)))
    refuse_value(name, given, "give a size with its unit, a share below 100%, or 0: 4GiB, 5%");
  return is_share ? Headroom{.share = *amount / 100} : Headroom{.bytes = std::llround(*amount)};
}

/// A lone text counts as a list of one.
std::vector<JsonNode> texts_in(const JsonNode& node) {
  return node.is_text() ? std::vector{node} : node.items();
}

Texts names_in_json(const JsonNode& node) {
  Texts list;
  for (const JsonNode& item : texts_in(node)) {
    for (const std::string& name : split(item.text(), ',')) list.emplace_back(trimmed(name));
  }
  return list;
}

/// `add` stores one more input, and `all` lists those that are stored.
OptionValue input_files(std::string placeholder, Arity arity, const std::function<void(Input)>& add,
                        const std::function<std::vector<Input*>()>& all) {
  OptionValue value(
      std::move(placeholder), arity,
      [add](const std::string&, const std::string& given) { add(given); },
      [add](const JsonNode& node) { add(node.text()); },
      [all] {
        Texts list;
        for (const Input* file : all()) list.push_back(file->name());
        return list;
      });
  value.read_input = add;
  value.inputs = all;
  return value;
}

/// Exact, and in GiB where that is a whole number.
std::string size_text(std::int64_t bytes) {
  constexpr std::int64_t kUnit = std::int64_t{1} << 30U;
  return bytes > 0 && bytes % kUnit == 0 ? fmt::format("{}GiB", bytes / kUnit)
                                         : fmt::format("{}B", bytes);
}

}  // namespace

OptionValue nothing(bool& is_on) {
  return {"", Arity::Switch,
          [&is_on](const std::string& name, const std::string& given) {
            is_on = switch_in(name, given);
          },
          [&is_on](const JsonNode& node) { is_on = switch_in_json(node); },
          [&is_on] { return is_on ? Texts{"on"} : Texts{}; }};
}

OptionValue on_or_off(Variable<bool> is_on) {
  return single(
      is_on, "on|off",
      [](const std::string& name, const std::string& given) {
        return chosen_word({"on", "off"}, name, given) == "on";
      },
      switch_in_json, [](bool value) { return std::string(value ? "on" : "off"); });
}

OptionValue whole_number(Variable<int> number, int least, int most) {
  return number_within(number, least, most);
}

OptionValue count(Variable<int> number) { return whole_number(number, 1, kMaxDevices); }

OptionValue tokens(Variable<std::int64_t> number) {
  return number_within<std::int64_t>(number, 1, kMaxSeqLen, Kilo::Binary);
}

OptionValue seed(std::uint64_t& number) {
  return number_within<std::uint64_t>(number, 0, UINT64_MAX);
}

OptionValue real_number(Variable<double> number, double least, double most) {
  return number_within(number, least, most);
}

OptionValue duration(Variable<double> seconds) {
  const auto from_text = [](const std::string& name, const std::string& given) {
    const double value = parse_quantity(given, Unit::Seconds).value_or(0);
    if (value < 1e-9 || value > 1e9)
      refuse_value(name, given, "give a time with its unit, such as 30ms or 2s");
    return value;
  };
  return single(
      seconds, "TIME", from_text, [](const JsonNode& node) { return node.quantity(Unit::Seconds); },
      [](double value) { return fmt::format("{}s", value); });
}

OptionValue size(std::optional<std::int64_t>& bytes) {
  const auto read = [&bytes](const std::string& name, const std::string& given) {
    const std::optional<double> amount = parse_quantity(given, Unit::Bytes);
    if (!(amount >= 1e6 && amount <= 1e15))
      refuse_value(name, given, "give a size with its unit, such as 128GiB");
    bytes = std::llround(*amount);
  };
  return {"SIZE", Arity::Single, read,
          [read](const JsonNode& node) { read(node.place(), node.text()); },
          [&bytes] {
            if (!bytes) return Texts{};
            return Texts{size_text(*bytes)};
          }};
}

OptionValue size_or_share(Headroom& headroom) {
  return {"SIZE", Arity::Single,
          [&headroom](const std::string& name, const std::string& given) {
            headroom = headroom_in(name, given);
          },
          [&headroom](const JsonNode& node) { headroom = headroom_in(node.place(), node.text()); },
          [&headroom] {
            if (headroom.bytes) return Texts{size_text(*headroom.bytes)};
            return headroom.share ? Texts{fmt::format("{:.12g}%", 100 * *headroom.share)} : Texts{};
          }};
}

OptionValue one_of(const Texts& choices, const std::function<void(const std::string&)>& set,
                   const std::function<std::string()>& get) {
  return {join(choices, "|"), Arity::Single,
          [=](const std::string& name, const std::string& given) {
            set(chosen_word(choices, name, given));
          },
          [=](const JsonNode& node) { set(choices[node.one_of(choices)]); },
          [=] { return get().empty() ? Texts{} : Texts{get()}; }};
}

OptionValue one_of(Variable<std::string> word, const Texts& choices) {
  return one_of(
      choices, [word](const std::string& chosen) { word.set(chosen); },
      [word] { return word.get() == nullptr ? std::string() : *word.get(); });
}

OptionValue text(Variable<std::string> words, std::string placeholder) {
  return single(
      words, std::move(placeholder),
      [](const std::string&, const std::string& given) { return given; },
      [](const JsonNode& node) { return node.text(); },
      [](const std::string& value) { return value; });
}

OptionValue names(Texts& list) {
  const auto from_text = [&list](const std::string&, const std::string& given) {
    Texts parts = split(given, ',');
    std::erase(parts, "");
    if (parts.empty()) parts = {given};  // The command then reports that this names nothing.
    list.insert(list.end(), parts.begin(), parts.end());
  };
  return {"NAME,...", Arity::Repeated, from_text,
          [&list](const JsonNode& node) { list = names_in_json(node); }, [&list] { return list; }};
}

OptionValue assignments(Texts& list, std::string placeholder) {
  const auto from_json = [&list](const JsonNode& node) {
    if (node.value().is_object()) {
      for (const auto& [name, words] : node.members())
        list.push_back(name + "=" + join(names_in_json(words), ","));
    } else {
      for (const JsonNode& item : texts_in(node)) list.push_back(item.text());
    }
  };
  return {std::move(placeholder), Arity::Repeated,
          [&list](const std::string&, const std::string& given) { list.push_back(given); },
          from_json, [&list] { return list; }};
}

OptionValue input(Variable<Input> file, std::string placeholder) {
  return input_files(
      std::move(placeholder), Arity::Single, [file](Input given) { file.set(std::move(given)); },
      [file] {
        Input* const given = file.get();
        return given == nullptr || given->empty() ? std::vector<Input*>{} : std::vector{given};
      });
}

OptionValue inputs(std::vector<Input>& files) {
  return input_files(
      "", Arity::Repeated, [&files](Input given) { files.push_back(std::move(given)); },
      [&files] {
        std::vector<Input*> all(files.size());
        std::ranges::transform(files, all.begin(), [](Input& file) { return &file; });
        return all;
      });
}

OptionValue output(std::optional<std::string>& path) {
  OptionValue value = text(path, "FILE");
  value.is_output = true;
  return value;
}

}  // namespace tp_plan::takes
