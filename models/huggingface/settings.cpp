#include "models/huggingface/settings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.hpp"
#include "io/plain_text.hpp"
#include "models/data.hpp"
#include "models/unknown_architecture.hpp"

namespace tp_plan {
namespace {

const JsonNode& all_families() {
  static const JsonNode families = JsonNode::parse(families_json(), "the model families");
  return families;
}

std::vector<JsonNode> items_of(const JsonNode& node, std::string_view key) {
  return node.has(key) ? node[key].items() : std::vector<JsonNode>{};
}

std::optional<JsonNode> at_path(std::optional<JsonNode> node, const std::string& path) {
  for (const std::string& part : split(path, '.')) {
    if (node) node = node->find(part);
  }
  return node && node->value() == Json::object() ? std::nullopt : node;
}

bool scaling_replaces_parameters(const JsonNode& config) {
  return at_path(config, "rope_scaling") && at_path(config, "rope_parameters") &&
         !at_path(config, "rope_parameters.full_attention");
}

bool is_set(const std::optional<JsonNode>& node) {
  return node && node->value() != false && node->value() != 0 && node->value() != Json::array();
}

[[noreturn]] void refuse_type(const JsonNode& type, const JsonNode& file, const JsonNode& data) {
  const std::string problem =
      fmt::format("'{}' models are not supported", shortened(type.text(), 60));
  // No similar spelling is suggested: programs write this name, so it is no typo, and a similar
  // name is a different network.
  const std::string remedy =
      "describe the network as a graph (docs/graph-format.md). Configs are read for " +
      join(data["families"].keys());
  if (const auto known = data["others"].find(type.word()))
    type.fail(problem + ": " + known->text(), remedy);
  throw UnknownArchitecture(type.place() + ": " + problem, remedy, file);
}

}  // namespace

Json entry_called(const std::string& name, const JsonNode& table) {
  const JsonNode own = table[name];
  if (!own.has("like")) return own.value();
  Json merged = entry_called(own["like"].text(), table);
  merged.merge_patch(own.value());
  return merged;
}

Settings::Settings(const JsonNode& file) : data_(all_families()), config_(file), family_(data_) {
  if (data_["others"].has(file["model_type"].word())) refuse_type(file["model_type"], file, data_);
  const bool is_wrapper =
      data_["multimodal"].has(file["model_type"].word()) || file.has("text_config");
  const std::string type = is_wrapper ? file["model_type"].word() : family_of(file);
  if (data_["families"].has(type)) {
    family_ = {entry_called(type, data_["families"]), data_.source()};
  } else {
    open_text_model(file);
  }
  for (const JsonNode& variant : items_of(family_, "variants")) {
    const bool applies = std::ranges::all_of(variant["when"].members(), [&](const auto& condition) {
      const auto& [setting, wanted] = condition;
      if (wanted.value().is_boolean()) return flag(setting) == wanted.boolean();
      const auto stated = find(setting);
      if (!stated) return false;
      if (wanted.is_text()) return stated->is_text() && stated->word() == wanted.text();
      return stated->integer(0, kMaxWidth) == wanted.integer(0, kMaxWidth);
    });
    if (applies) patch(variant["then"].value());
  }
  check_unread_keys();
  check_fixed_keys(family_);
}

/// The family of a config that states a type. A model that brings its own code may give itself a
/// new type, though its class is that of a known family.
std::string Settings::family_of(const JsonNode& config) {
  std::string type = config["model_type"].word();
  if (const auto alias = data_["aliases"].find(type)) return alias->text();
  if (data_["families"].has(type) || data_["others"].has(type) || !config.has("auto_map"))
    return type;
  for (const JsonNode& architecture : items_of(config, "architectures")) {
    const auto family = data_["architectures"].find(architecture.text());
    if (!family) continue;
    note(fmt::format("{} is read as {}, since its architecture is {}. Its own code is not read",
                     shortened(type, 60), family->text(), architecture.text()));
    return family->text();
  }
  return type;
}

/// Opens the text model of a multimodal config. The outer model_type gives the text model's default
/// type, and the module under which checkpoints store it.
void Settings::open_text_model(const JsonNode& file) {
  const auto wrapper = data_["multimodal"].find(file["model_type"].word());
  const auto text = file.find("text_config");
  const auto stated_type = text ? text->find("model_type") : std::nullopt;
  std::string type = stated_type ? family_of(*text) : "";
  if (wrapper && (!stated_type || type.starts_with(file["model_type"].word())))
    type = (*wrapper)["text"].text();
  if (!data_["families"].has(type))
    refuse_type(wrapper && stated_type ? *stated_type : file["model_type"], file, data_);
  if (text) {
    config_ = *text;
  } else if (wrapper->has("needs_text_config")) {
    config_ = {Json::object(), file.source() + ": text_config"};
    note(fmt::format(
        "the config has no text_config, so as in transformers the text model is the default one, "
        "and any sizes beside model_type are ignored. To use those, set model_type to {}",
        type));
  }
  family_ = {entry_called(type, data_["families"]), data_.source()};
  patch({{"checkpoint",
          {{"outer_module", wrapper && wrapper->has("module") ? (*wrapper)["module"].text()
                                                              : "language_model."}}}});
  if (wrapper && wrapper->has("then")) patch((*wrapper)["then"].value());
  // For some multimodal wrappers only the outer config decides whether embeddings are tied. For the
  // others, either config can turn tying on.
  const auto tied = file.find("tie_word_embeddings");
  const auto usually_tied = wrapper ? wrapper->find("ties") : std::nullopt;
  const bool is_tied = tied ? tied->boolean()
                            : usually_tied && usually_tied->boolean() &&
                                  !file.value().contains("tie_word_embeddings");
  if (usually_tied || is_tied) {
    patch({{"settings", {{"tied", {{"keys", nullptr}, {"default", is_tied}}}}}});
    if (!tied) assumptions_.push_back({"tied", "tie_word_embeddings", is_tied ? "true" : "false"});
  }
  towers_.emplace();
  for (const JsonNode& tower : wrapper ? items_of(*wrapper, "towers") : std::vector<JsonNode>{})
    towers_->push_back(tower.text());
}

void Settings::patch(const Json& changes) {
  Json patched = family_.value();
  patched.merge_patch(changes);
  family_ = {std::move(patched), data_.source()};
}

void Settings::check_unread_keys() {
  for (const JsonNode& key : items_of(family_, "unsupported")) {
    if (const auto stated = at_path(config_, key.text()); is_set(stated))
      stated->fail("is not supported", "remove it to plan the model without it");
  }
  if (const auto table = at_path(config_, "per_layer_config"); table && !knows("layer_table"))
    table->fail("is not supported in this family",
                "describe the network as a graph (docs/graph-format.md)");
  if (const auto causal = config_.find("is_causal"); causal && !causal->boolean())
    causal->fail("is false, but only decoders are read from a config",
                 "describe the network as a graph (docs/graph-format.md)");
  if (scaling_replaces_parameters(config_))
    note(
        "rope_parameters is ignored: as in transformers, rope_scaling replaces all of it, "
        "rope_theta too");
  for (const auto& [key, meaning] : data_["ignored"].members()) {
    if (key == "num_nextn_predict_layers" && knows("mtp_layers")) continue;
    if (is_set(config_.find(key))) note(fmt::format("{} is ignored: {}", key, meaning.text()));
  }
}

void Settings::check_fixed_keys(const JsonNode& owner) const {
  for (const auto& [key, allowed] : owner.members_of("fixed")) {
    const auto stated = at_path(config_, key);
    const auto is_stated = [&](const Json& value) {
      return stated->value() == value || (value.is_number() && stated->value() == value.dump());
    };
    if (!stated || std::ranges::any_of(allowed.value(), is_stated)) continue;
    stated->fail(fmt::format("is {}, but this family is modelled only with {}",
                             shortened(stated->value().dump(), 60), allowed.value()[0].dump()),
                 "describe the network as a graph (docs/graph-format.md)");
  }
}

std::optional<JsonNode> Settings::find(std::string_view setting) {
  const auto entry = family_["settings"].find(setting);
  if (!entry) return std::nullopt;
  for (const JsonNode& key : items_of(*entry, "keys")) {
    if (key.text().starts_with("rope_parameters") && scaling_replaces_parameters(config_)) continue;
    if (auto stated = at_path(config_, key.text())) return stated;
    if (entry->has("may_be_empty") && config_.has(key.text())) return config_[key.text()];
    // For most settings null means "use the default", but for a nullable one it means "none".
    if (entry->has("nullable") && config_.value().contains(key.text())) return std::nullopt;
  }
  auto fallback = entry->find("default");
  if (fallback) assume(setting, fallback->value().dump());
  return fallback;
}

JsonNode Settings::get(std::string_view setting) {
  auto found = find(setting);
  if (!found) fail(setting, "is missing", "transformers has no default for it either, so state it");
  return *std::move(found);
}

std::int64_t Settings::width_or(std::string_view setting, std::int64_t derived) {
  if (const auto stated = find(setting)) return stated->integer(1, kMaxWidth);
  assume(setting, std::to_string(derived), /*is_derived=*/true);
  return derived;
}

bool Settings::flag(std::string_view setting) {
  const auto stated = find(setting);
  return stated && stated->boolean();
}

std::int64_t Settings::count(std::string_view setting) {
  const auto stated = find(setting);
  return stated ? stated->integer(0, kMaxWidth) : 0;
}

double Settings::number(std::string_view setting, double most) {
  const auto stated = find(setting);
  return stated ? stated->number(0, most) : 0;
}

Json Settings::activation() {
  const JsonNode known = data_["activations"];
  const JsonNode stated = get("activation");
  if (!family_["settings"]["activation"].has("keys") && !stated.is_text()) return stated.value();
  return {{"function", known.members()[stated.one_of(known.keys())].second.text()}};
}

void Settings::fail(std::string_view setting, const std::string& problem,
                    const std::string& remedy) const {
  std::string key;
  const auto entry = family_["settings"].find(setting);
  for (const JsonNode& candidate : entry ? items_of(*entry, "keys") : std::vector<JsonNode>{}) {
    if (key.empty() || !config_.has(key)) key = candidate.text();
  }
  config_.fail(fmt::format("{}: {}", key.empty() ? setting : key, problem), remedy);
}

void Settings::note(const std::string& text) {
  if (std::ranges::count(notes_, text) == 0) notes_.push_back(text);
}

void Settings::assume(std::string_view setting, const std::string& value, bool is_derived) {
  const auto entry = family_["settings"].find(setting);
  // The setting is fixed by the family, and no config states it.
  if (!entry || !entry->has("keys")) return;
  Assumption assumed{std::string(setting), (*entry)["keys"].items().back().text(), value,
                     is_derived};
  if (std::ranges::count(assumptions_, assumed.setting, &Assumption::setting) == 0)
    assumptions_.push_back(std::move(assumed));
}

std::vector<std::string> Settings::assumptions() const {
  std::vector<std::string> lines;
  for (const Assumption& assumed : assumptions_) {
    std::string line = assumed.key + " = " + assumed.value;
    if (std::ranges::count(lines, line) == 0) lines.push_back(std::move(line));
  }
  return lines;
}

std::vector<std::string> Settings::notes() const {
  std::vector<std::string> all = notes_;
  std::ranges::move(size_notes(assumptions_, config_, family_, data_["sizes"]),
                    std::back_inserter(all));
  return all;
}

}  // namespace tp_plan
