#include "models/config/quantisation.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <nlohmann/json.hpp>

#include "models/graph.hpp"

namespace tp_plan {
namespace {

/// A scale for each whole row weighs next to nothing, and is left out.
Quantisation in_groups(const std::string& method, int bits, std::int64_t group,
                       int bits_for_each_group) {
  if (group <= 0) return {method, static_cast<double>(bits)};
  return {method, bits + (bits_for_each_group / static_cast<double>(group)), 1, group};
}

Quantisation in_fp8(const std::string& method, const std::optional<JsonNode>& block,
                    bool fp8_products) {
  if (!block) return {method, 8, 1, 1, fp8_products};
  const std::vector<JsonNode> sides = block->items();
  if (sides.size() != 2)
    block->fail("is no block", "give its rows and its columns, as in [128, 128]");
  const std::int64_t rows = sides[0].integer(1, kMaxWidth);
  const std::int64_t columns = sides[1].integer(1, kMaxWidth);
  return {method, std::min(32.0, 8 + (32 / static_cast<double>(rows * columns))), rows, columns,
          fp8_products};
}

std::int64_t integer_or(const JsonNode& node, std::string_view key, std::int64_t usual,
                        std::int64_t least, std::int64_t most) {
  return node.has(key) ? node[key].integer(least, most) : usual;
}

bool is_on(const JsonNode& node, std::string_view key) {
  return node.has(key) && node[key].boolean();
}

std::optional<Quantisation> read_compressed_tensors(const std::string& method,
                                                    const JsonNode& config) {
  const auto groups = config.members_of("config_groups");
  if (groups.size() != 1 || !groups[0].second.has("weights")) return std::nullopt;
  const JsonNode weights = groups[0].second["weights"];
  const auto bits = static_cast<int>(integer_or(weights, "num_bits", 8, 1, 16));
  const bool is_float = weights.has("type") && weights["type"].word() == "float";
  if (bits == 8 && is_float)
    return in_fp8(method, weights.find("block_structure"),
                  groups[0].second.has("input_activations"));
  const int zero_point = weights.has("symmetric") && !weights["symmetric"].boolean() ? bits : 0;
  return in_groups(method, bits, integer_or(weights, "group_size", -1, -1, kMaxWidth),
                   is_float ? 8 : 16 + zero_point);
}

std::optional<Quantisation> read_scheme(const std::string& method, const JsonNode& config) {
  if (method == "fp8") {
    const bool states_block = config.value().contains("weight_block_size");
    return in_fp8(
        method,
        states_block ? config.find("weight_block_size") : JsonNode(Json::array({128, 128}), ""),
        true);
  }
  if (method == "fbgemm_fp8") return in_fp8(method, std::nullopt, true);
  if (method == "mxfp4") return in_groups(method, 4, 32, 8);
  if (method == "compressed-tensors") return read_compressed_tensors(method, config);
  if (method == "awq" || method == "gptq") {
    const auto bits = static_cast<int>(integer_or(config, "bits", 4, 1, 8));
    return in_groups(method, bits, integer_or(config, "group_size", 128, -1, kMaxWidth), 16 + bits);
  }
  if (method != "bitsandbytes") return std::nullopt;
  if (!is_on(config, "load_in_4bit")) return Quantisation{method, 8};
  return Quantisation{method, 4 + ((is_on(config, "bnb_4bit_use_double_quant") ? 8 : 32) / 64.0)};
}

/// Of the modules that stay as they are, as patterns for fnmatch.
std::vector<std::string> exempt_patterns(const JsonNode& config) {
  std::vector<std::string> patterns;
  for (const char* key :
       {"modules_to_not_convert", "ignore", "ignored_layers", "llm_int8_skip_modules"}) {
    for (const JsonNode& item : config.has(key) ? config[key].items() : std::vector<JsonNode>{}) {
      std::string name = item.text();
      if (name.starts_with("re:")) {
        name = replace_all(name.substr(3), ".*", "*");
        std::erase_if(name,
                      [](char letter) { return letter == '^' || letter == '$' || letter == '\\'; });
      }
      patterns.push_back("*" + name + ".*");
    }
  }
  return patterns;
}

/// Layers of a kind are alike, so a matrix is exempt only if it is in all of them.
bool is_exempt(const std::string& stored, const std::string& block, const Json& runs,
               const std::vector<std::string>& patterns) {
  for (const Json& run : runs) {
    for (int i = 0; run["block"] == block && i < run.value("repeat", 1); ++i) {
      const std::string name =
          CheckpointView{stored, {}, 0, {}}.name_at(run.value("first_layer", 0) + i) + ".";
      if (std::ranges::none_of(patterns, [&](const std::string& pattern) {
            return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
          }))
        return false;
    }
  }
  return true;
}

}  // namespace

void mark_quantised(Json& document, const JsonNode& config, Settings& settings) {
  const bool is_old_bitsandbytes = !config.has("quant_method") &&
                                   (is_on(config, "load_in_4bit") || is_on(config, "load_in_8bit"));
  const std::string method = is_old_bitsandbytes ? "bitsandbytes" : config["quant_method"].word();
  const std::optional<Quantisation> scheme = read_scheme(method, config);
  if (!scheme) {
    settings.note(fmt::format(
        "this {} quantisation is not known, so weights are planned at full size", method));
    return;
  }
  const Json packed = {{"method", method},
                       {"bits", scheme->bits},
                       {"block_rows", scheme->block_rows},
                       {"block_columns", scheme->block_columns},
                       {"fp8_products", scheme->fp8_products}};
  const std::vector<std::string> exempt = exempt_patterns(config);
  for (const auto& [block, content] : document["blocks"].items()) {
    if (!block.ends_with("decoder")) continue;
    for (const auto& [name, parameter] : content["parameters"].items()) {
      const bool is_matrix =
          name.ends_with(".weight") && parameter["dims"].size() > 1 && name != "router.weight";
      if (is_matrix && (method != "mxfp4" || name.starts_with("expert_")) &&
          !is_exempt(parameter["checkpoint"]["name"].get<std::string>(), block, document["layers"],
                     exempt))
        parameter["quantised"] = packed;
    }
  }
}

}  // namespace tp_plan
