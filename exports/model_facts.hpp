#pragma once

#include <optional>
#include <string>
#include <vector>

#include "models/transformer.hpp"

namespace tp_plan {

enum class RopeKind : std::uint8_t { Plain, Linear, Llama3, Yarn, Dynamic, LongRope };
constexpr auto enum_names(RopeKind) {
  return name_list("plain", "linear", "llama3", "yarn", "dynamic", "longrope");
}

/// Rotary positions as a config states them, where a graph holds only their outcome.
struct Rope {
  RopeKind kind = RopeKind::Plain;
  double theta = 0;
  double factor = 1;
  std::int64_t original_length = 0;
  Json stated = Json::object();  // the config's `rope_scaling`

  [[nodiscard]] double stated_or(const char* key, double usual) const;
  [[nodiscard]] bool truncates() const;
};

struct Adapters {
  std::int64_t rank = 0;
  double alpha = 0;
  std::vector<std::string> operators;          // such as "q"
  std::vector<std::string> modules;            // as the checkpoint calls them, such as "q_proj"
  std::vector<std::string> module_paths;       // with their parents, such as "self_attn.q_proj"
  std::vector<std::string> expert_parameters;  // in transformers, such as "experts.down_proj"
  bool adapts_head = false;
};

/// A plan's model, in the terms that other frameworks use.
struct ModelFacts {
  TransformerSpec spec;
  std::string type;        // of the text model
  std::string outer_type;  // of the whole config, which may wrap the text model's
  std::string location;    // its folder, or its name on the Hugging Face hub, or else its name
  bool is_multimodal = false;
  bool is_quantised = false;
  bool has_own_code = false;    // its checkpoint comes with Python files, as an `auto_map` says
  double balancing_weight = 0;  // of the routers' auxiliary loss; 0 if the config states none
  std::int64_t parameters = 0;  // without adapters and multi-token prediction
  std::optional<Rope> rope{};
  std::optional<Adapters> adapters{};
  bool is_partly_frozen = false;  // some parameters are frozen, and there are no adapters

  [[nodiscard]] bool has_experts() const;
  [[nodiscard]] std::string activation() const;
};

/// The checkpoint's folder or Hub id, if the graph's config states it or is a preset's. With
/// `ignores_quantisation`, a preset is found even if its weights have been quantised since.
std::optional<std::string> known_location(const Graph& graph, bool ignores_quantisation = false);

/// Throws an Obstacle if the graph was not made from a config.json, or has been edited since.
ModelFacts model_facts(const Graph& planned);

}  // namespace tp_plan
