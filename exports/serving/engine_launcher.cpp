#include "exports/serving/engine_launcher.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string_view>

namespace tp_plan {
namespace {

/// Their checkpoints have a layer of multi-token prediction, unless the config says otherwise.
constexpr std::array<std::string_view, 9> kTypesWithDrafts = {
    "deepseek_v3", "deepseek_v32", "deepseek_v4",  "glm4_moe",        "glm4_moe_lite",
    "glm_moe_dsa", "qwen3_next",   "qwen3_5_text", "qwen3_5_moe_text"};

}  // namespace

bool ServerRequest::has_own_drafts() const {
  const Json& whole = plan.graph.document->at("config");
  const Json& config = whole.contains("text_config") ? whole["text_config"] : whole;
  for (const char* key : {"num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers"}) {
    if (config.contains(key) && config[key].is_number()) return config[key] > 0;
  }
  return std::ranges::count(kTypesWithDrafts, model.type) > 0 &&
         !model.outer_type.starts_with("kimi_");
}

std::string file_writer(const std::string& name, const std::vector<std::string>& lines) {
  return fmt::format("printf '%s\\n' \\\n  {} \\\n  >\"$work/{}\"\n", join(lines, " \\\n  "), name);
}

bool has_prefill_pool(const std::vector<ServerAddress>& servers) {
  return std::ranges::any_of(
      servers, [](const ServerAddress& server) { return server.place.of_prefill_pool; });
}

std::string router_urls(const std::vector<ServerAddress>& servers, int bootstrap_port) {
  const bool has_pools = has_prefill_pool(servers);
  std::string text = has_pools ? "" : "--worker-urls \\\n  ";
  for (const auto& [place, address] : servers) {
    if (has_pools) text += place.of_prefill_pool ? "--prefill " : "--decode ";
    text += fmt::format("\"http://{}\" ", address);
    if (place.of_prefill_pool && bootstrap_port > 0)
      text += fmt::format("{} ", bootstrap_port + place.first_gpu);
    text += "\\\n  ";
  }
  return text;
}

}  // namespace tp_plan
