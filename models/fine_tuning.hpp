#pragma once

#include <map>

#include "models/graph.hpp"

namespace tp_plan {

/// Names are as `inspect` shows them, with or without the block, and may hold `*`.
struct FineTuning {
  std::vector<std::string> frozen{};  // parameters, their operators or their blocks
  std::optional<int> lora_rank{};
  std::optional<double> lora_alpha{};  // by default the rank, which leaves adapters unscaled
  /// By default every linear operator but routers and the head. "all" adds the routed experts.
  std::vector<std::string> lora_on{};
};

/// The graph with those parameters frozen. With LoRA, only its new adapters are trained.
Graph fine_tuned(const Graph& graph, const FineTuning& tuning, const std::string& source);

/// The operators as the graph's file states them, but without what LoRA adds. Each is keyed by its
/// full name and its field, so two graphs that compute the same compare equal in any order.
std::map<std::string, Json> base_operators(const Graph& graph);

}  // namespace tp_plan
