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
};

const std::vector<Setting>& all_settings() {
  static const std::vector<Setting> settings = {
      {"flash_attention"},
      {"fused_cross_entropy"},
      {"compiled"},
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
       {"all-to-all", "all-gather", "deepep"},
       {{"hybridep", "deepep"}, {"flex", "deepep"}}},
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
  for (const auto& [key, words, synonyms] : all_settings()) {
    const auto stated = node.find(key);
    if (!stated) continue;
    software.settings[key] = words.empty() ? fmt::format("{}", stated->boolean())
                                           : read_spelling(*stated, words, synonyms);
  }
  if (const auto program = node.find("program"))
    software.program = read_program(*program, software);
  // Runs of other trainers may state how they shard too, but there the layout says it all.
  if (const auto sharding = node.find("sharding");
      sharding && !prior_target(software).setting("sharding").empty())
    software.program = read_program(*sharding, software);
}

Json settings_json(const Target& target) {
  Json all = Json::object();
  for (const auto& [key, word] : target.stated)
    all[key] = word == "true" || word == "false" ? Json(word == "true") : Json(word);
  return all;
}

}  // namespace tp_plan
