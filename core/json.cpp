#include "core/json.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.hpp"
#include "core/files.hpp"

namespace tp_plan {
namespace {

constexpr int kMaxDepth = 64;
constexpr std::size_t kLineWidth = 100;

std::string one_line(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string excerpt(const Json& value) {
  if (value.is_structured()) return value.is_array() ? "a list" : "an object";
  const std::string text = one_line(value);
  return text.size() > 40 ? text.substr(0, 40) + "..." : text;
}

void append_indented(const Json& value, std::size_t indent, std::string& text) {
  const std::string line = one_line(value);
  if (!value.is_structured() || value.empty() || indent + line.size() <= kLineWidth) {
    text += line;
    return;
  }
  text += value.is_array() ? '[' : '{';
  for (auto item = value.begin(); item != value.end(); ++item) {
    text += (item == value.begin() ? "\n" : ",\n") + std::string(indent + 2, ' ');
    if (value.is_object()) text += one_line(item.key()) + ": ";
    append_indented(*item, indent + 2, text);
  }
  text += "\n" + std::string(indent, ' ') + (value.is_array() ? ']' : '}');
}

}  // namespace

JsonNode::JsonNode(Json document, std::string source)
    : document_(std::make_shared<const Json>(std::move(document))),
      value_(document_.get()),
      source_(std::move(source)) {}

JsonNode JsonNode::parse(std::string_view text, const std::string& source) {
  std::vector<std::set<std::string>> open_objects;
  const auto watch = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth > kMaxDepth) {
      throw InputError(fmt::format("{}: is nested more than {} deep", source, kMaxDepth),
                       "check that this is the right file");
    }
    if (event == Json::parse_event_t::object_start) open_objects.emplace_back();
    if (event == Json::parse_event_t::object_end) open_objects.pop_back();
    if (event == Json::parse_event_t::key &&
        !open_objects.back().insert(parsed.get<std::string>()).second) {
      throw InputError(fmt::format("{}: the key {} stands twice", source, excerpt(parsed)),
                       "keep the one that you mean");
    }
    return true;
  };
  try {
    return {Json::parse(text, watch, true, /*ignore_comments=*/true), source};
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    throw InputError(
        fmt::format("{}: is not valid JSON: {}", source, what.substr(what.find("] ") + 2, 200)),
        "mend the text there; a file that ends early may have been cut off while copying");
  }
}

JsonNode JsonNode::load(const std::filesystem::path& path) {
  return parse(read_text(path), path.string());
}

JsonNode JsonNode::child(const Json& value, const std::string& step) const {
  JsonNode node = *this;
  node.value_ = &value;
  node.path_ += step;
  return node;
}

JsonNode JsonNode::member(const Json& value, std::string_view key) const {
  return child(value, fmt::format("{}{}", path_.empty() ? "" : ".", key));
}

void JsonNode::fail(const std::string& problem, const std::string& remedy) const {
  throw InputError(fmt::format("{}: {}{}{}", source_, path_, path_.empty() ? "" : ": ", problem),
                   remedy);
}

void JsonNode::expect(bool holds, const std::string& wanted) const {
  if (!holds) fail("cannot be " + excerpt(*value_), "give " + wanted);
}

std::optional<JsonNode> JsonNode::find(std::string_view key) const {
  expect(value_->is_object(), "an object, in braces");
  const auto found = value_->find(std::string(key));
  if (found == value_->end() || found->is_null()) return std::nullopt;
  return member(*found, key);
}

JsonNode JsonNode::operator[](std::string_view key) const {
  if (auto found = find(key)) return *std::move(found);
  member(*value_, key).fail("is missing", fmt::format("add \"{}\"", key));
}

std::vector<JsonNode> JsonNode::items() const {
  expect(value_->is_array(), "a list, in brackets");
  std::vector<JsonNode> nodes;
  for (const Json& item : *value_) nodes.push_back(child(item, fmt::format("[{}]", nodes.size())));
  return nodes;
}

std::vector<std::pair<std::string, JsonNode>> JsonNode::members() const {
  expect(value_->is_object(), "an object, in braces");
  std::vector<std::pair<std::string, JsonNode>> nodes;
  for (auto item = value_->begin(); item != value_->end(); ++item) {
    nodes.emplace_back(item.key(), member(*item, item.key()));
  }
  return nodes;
}

std::vector<std::pair<std::string, JsonNode>> JsonNode::members_of(std::string_view key) const {
  if (const auto object = find(key)) return object->members();
  return {};
}

std::vector<std::string> JsonNode::keys() const {
  std::vector<std::string> names;
  for (const auto& [key, node] : members()) names.push_back(key);
  return names;
}

bool JsonNode::is_text() const { return value_->is_string(); }

std::string JsonNode::text() const {
  expect(is_text(), "text, in quotes");
  return value_->get<std::string>();
}

bool JsonNode::boolean() const {
  expect(value_->is_boolean(), "true or false, without quotes");
  return value_->get<bool>();
}

std::int64_t JsonNode::integer(std::int64_t least, std::int64_t most) const {
  const double size = value_->is_number() ? value_->get<double>() : std::nan("");
  if (size != std::floor(size) || size < static_cast<double>(least) ||
      size > static_cast<double>(most)) {
    expect(false, fmt::format("a whole number from {} to {}", least, most));
  }
  return value_->get<std::int64_t>();
}

double JsonNode::number(double least, double most) const {
  if (!value_->is_number() || value_->get<double>() < least || value_->get<double>() > most) {
    expect(false, fmt::format("a number from {:g} to {:g}", least, most));
  }
  return value_->get<double>();
}

double JsonNode::quantity(Unit unit) const {
  if (const auto amount = is_text() ? parse_quantity(text(), unit) : std::nullopt) return *amount;
  fail("cannot be " + excerpt(*value_),
       fmt::format("give a number with its unit, such as {}", example_of(unit)));
}

int JsonNode::one_of(const std::vector<std::string>& known) const {
  const auto found = std::ranges::find(known, text());
  if (found == known.end()) fail(excerpt(*value_) + " is not known", suggest(text(), known));
  return static_cast<int>(found - known.begin());
}

void JsonNode::allow_keys(const std::vector<std::string>& known) const {
  for (const auto& [key, node] : members()) {
    if (key != "comment" && key != "$schema" && std::ranges::find(known, key) == known.end()) {
      node.fail("is not a known key", suggest(key, known));
    }
  }
}

void JsonNode::check_format(std::string_view format, int newest_version) const {
  if (const auto stated = find("format"); stated && lower_case(stated->text()) != format) {
    const std::vector<std::string> formats = {"graph", "cluster", "plan", "stats"};
    static_cast<void>(stated->one_of(formats));
    stated->fail(fmt::format("says that this is a {} file, not a {} file", stated->text(), format),
                 "check the order of the arguments");
  }
  const auto version = find("format_version");
  if (version && version->count(1, 1'000'000) > newest_version) {
    version->fail(fmt::format("is newer than {}, the last that this release reads", newest_version),
                  "upgrade tp-plan");
  }
}

std::string json_text(const Json& document) {
  std::string text;
  append_indented(document, 0, text);
  return text + "\n";
}

}  // namespace tp_plan
