#include "cost/frameworks/settings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/spelling.hpp"

namespace tp_plan {
namespace {

struct Setting {
  std::string key;
  std::vector<std::string> words{};  // none for one that is true or false
  std::map<std::string, std::string> synonyms{};
  bool may_be_described = false;  // its word may stand in a phrase, as in "float8 rowwise"
};

std::string read_word(const JsonNode& node, const Setting& setting) {
  if (setting.words.empty()) return fmt::format("{}", node.boolean());
  if (setting.may_be_described) {
    const std::string phrase = node.word();
    const auto is_named = [&](const std::string& word) {
      return phrase.find(word) != std::string::npos;
    };
    if (std::ranges::count_if(setting.words, is_named) == 1)
      return *std::ranges::find_if(setting.words, is_named);
  }
  return read_spelling(node, setting.words, setting.synonyms);
}

const std::vector<Setting>& all_settings() {
  static const std::vector<Setting> settings = {
      {"flash_attention"},
      {"fused_cross_entropy"},
      {"fused_permutation"},
      {"recompute_experts"},
      {"compiled"},
      {"cuda_graphs"},
      {"tp_overlap"},
      {"fp8_weights"},
      {"ends_take_layer_slot"},
      {"pipeline_overlap"},
      {"expert_overlap"},
      {"master_weights"},
      {"autocast"},
      {"kbit_upcast"},
      {"paged_optimizer"},
      {"grad_dtype",
       {"fp32", "bf16", "fp16"},
       {{"float32", "fp32"}, {"bfloat16", "bf16"}, {"float16", "fp16"}}},
      {"fsdp_precision", {"default", "pure", "full"}},
      {"moe_dispatcher",
       {"all-to-all", "all-gather", "deepep", "hybridep"},
       {{"flex", "deepep"}, {"a2a", "all-to-all"}, {"alltoallseq", "all-to-all"}}},
      {"fp8_recipe",
       {"delayed", "tensorwise", "rowwise", "blockwise", "mxfp8"},
       {{"current", "tensorwise"},
        {"currentscaling", "tensorwise"},
        {"pertensor", "tensorwise"},
        {"cs", "tensorwise"},
        {"fp8cs", "tensorwise"},
        {"ds", "delayed"},
        {"fp8ds", "delayed"},
        {"mx", "mxfp8"},
        {"fp8mx", "mxfp8"},
        {"fp8sc", "blockwise"},
        {"subchannel", "blockwise"}},
       true},
      {"attention", {"sdpa", "flash_attention_2"}, {{"flash", "flash_attention_2"}}},
      {"kernels",
       {"none", "liger", "foak", "foak+liger-linear-loss"},
       {{"foaklinearloss", "foak+liger-linear-loss"},
        {"foakliger", "foak+liger-linear-loss"},
        {"linearloss", "liger"},
        {"ligerlinearloss", "liger"}}},
  };
  return settings;
}

}  // namespace

std::vector<std::string> setting_keys() {
  std::vector<std::string> keys = {"program", "sharding"};
  for (const Setting& setting : all_settings()) keys.push_back(setting.key);
  return keys;
}

void read_settings(const JsonNode& node, Software& software) {
  for (const Setting& setting : all_settings()) {
    if (const auto stated = node.find(setting.key))
      software.settings[setting.key] = read_word(*stated, setting);
  }
  if (const auto program = node.find("program"))
    software.program = read_program(*program, software);
  // Runs of other trainers may state how they shard too, but there the layout says it all.
  if (const auto sharding = node.find("sharding");
      sharding && !prior_target(software).setting("sharding").empty())
    software.program = read_program(*sharding, software);
}

Json settings_json(const std::map<std::string, std::string>& settings) {
  Json all = Json::object();
  for (const auto& [key, word] : settings)
    all[key] = word == "true" || word == "false" ? Json(word == "true") : Json(word);
  return all;
}

}  // namespace tp_plan
