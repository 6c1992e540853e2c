#include "commands/plan/smaller_training.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

constexpr int kUsualRank = 16;

Change costing(Change change, std::string cost) {
  change.cost = std::move(cost);
  return change;
}

Change with_half_state(Change change) {
  change.options.settings.emplace_back("master_weights=false");
  change.words.emplace_back("--set master_weights=false");
  return change;
}

/// 8-bit and paged Adam rule out sharding and offload, which may save more than they do. Muon rules
/// out offload.
std::vector<Change> with_plain_adamw(Change change, const SearchRequest& request) {
  const Optimizer own = request.workload.optimizer;
  const std::size_t stated = change.words.size();
  if (own == Optimizer::Adam8Bit || own == Optimizer::Muon)
    change = change.with(&PlanOptions::optimizer, Optimizer::AdamW);
  if (own == Optimizer::Muon) change.cost = "gives up Muon";
  if (request.target->is_on("paged_optimizer")) {
    change.options.settings.emplace_back("paged_optimizer=false");
    change.words.emplace_back("--set paged_optimizer=false");
  }
  if (change.words.size() == stated) return {};
  return {change};
}

}  // namespace

std::optional<Change> with_adapters(const Change& given, const SearchRequest& request) {
  const Graph& graph = request.graph;
  if (request.workload.inference || !graph.document->contains("config") ||
      trained_parameter_count(graph) < parameter_count(graph))
    return std::nullopt;
  Change adapted = given;
  adapted.options.fine_tuning.lora_rank = kUsualRank;
  adapted.words.push_back(join(flag_words({.fine_tuning = {.lora_rank = kUsualRank}}), " "));
  return costing(adapted, "trains only adapters");
}

std::vector<Change> native_savings(const Change& given, const SearchRequest& request) {
  const Pins& pins = request.pins;
  if (!request.target->traits.own_backend || request.cluster.device.kind != DeviceKind::Gpu ||
      pins.offload || pins.offload_activations || pins.chunked_loss)
    return {};
  std::vector<Change> changes;
  for (const Pins& own :
       {Pins{.chunked_loss = true}, Pins{.offload = Offload::Optimizer, .chunked_loss = true},
        Pins{.offload = Offload::All, .offload_activations = true, .chunked_loss = true}}) {
    Change& change = changes.emplace_back(given);
    change.options.pins.offload = own.offload;
    change.options.pins.offload_activations = own.offload_activations;
    change.options.pins.chunked_loss = own.chunked_loss;
    change.words.push_back(join(flag_words({.pins = own}), " "));
  }
  return changes;
}

std::vector<std::vector<Change>> smaller_trainings(const Change& given,
                                                   const SearchRequest& request) {
  const Graph& graph = request.graph;
  if (!graph.document->contains("config")) return {native_savings(given, request)};
  // Only transformers launches most of them, and it offloads too.
  const bool is_other = request.target->name != "transformers";
  const Change base =
      is_other ? given.with(&PlanOptions::target, std::string("transformers")) : given;
  std::vector<std::vector<Change>> ways;
  if (is_other) ways.insert(ways.end(), {{base}, native_savings(given, request)});
  if (!is_other) ways.push_back(with_plain_adamw(given, request));
  const std::optional<Change> adapted = with_adapters(base, request);
  if (adapted) {
    const bool has_adamw = request.workload.optimizer == Optimizer::AdamW;
    const Change small_moments = base.with(&PlanOptions::optimizer, Optimizer::Adam8Bit);
    if (has_adamw) ways.push_back({costing(small_moments, "rounds Adam's moments to 8 bits")});
    if (request.target->traits.master_weights) {
      const char* const cost = "loses small updates to 16-bit weights";
      std::vector<Change>& halves = ways.emplace_back(1, costing(with_half_state(base), cost));
      if (has_adamw) halves.push_back(costing(with_half_state(small_moments), cost));
    }
    ways.push_back({*adapted});
    if (is_other) ways.back().insert(ways.back().begin(), with_adapters(given, request).value());
  }
  const bool is_frozen = std::ranges::any_of(graph.tensors, &Tensor::is_adapter);
  if ((!adapted && !is_frozen) || given.options.base_weights == "nf4") return ways;
  const auto quantised = [&](const char* word, const char* bits) {
    return costing(adapted.value_or(base).with(&PlanOptions::base_weights, std::string(word)),
                   std::string(adapted ? "trains only adapters, on" : "has") +
                       " frozen weights of " + bits + " bits");
  };
  if (frozen_quantisation(graph).empty()) ways.push_back({quantised("int8", "8")});
  ways.push_back({quantised("nf4", "4")});
  return ways;
}

}  // namespace tp_plan
