#include "planner/search/shortfall.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "models/fine_tuning.hpp"

namespace tp_plan {
namespace {

constexpr int kMostDoublings = 8;
constexpr int kMostDevicesForAdapters = 8;
constexpr int kUsualRank = 16;
constexpr std::int64_t kShortestSequence = 64;

/// Adds the remedy if something fits under the changed request.
bool try_remedy(SearchRequest changed, const std::string& change, const Reporter& reporter,
                std::vector<Remedy>& remedies) {
  reporter.progress("nothing fits; trying " + change);
  changed.finalists = 1;
  changed.wants_front = false;
  SearchResult result;
  try {
    result = search(changed);
  } catch (const InputError&) {
    return false;  // the pins do not suit the change, so it is no remedy
  }
  if (result.ranked.empty()) return false;
  remedies.push_back({change, std::move(result.ranked[0])});
  return true;
}

void try_less_to_train(const SearchRequest& request, const Reporter& reporter,
                       std::vector<Remedy>& remedies) {
  SearchRequest rounder = request;
  int& batch = rounder.workload.global_batch;
  if (batch > request.cluster.devices && batch % request.cluster.devices != 0) {
    batch -= batch % request.cluster.devices;
    try_remedy(rounder, fmt::format("--global-batch {}", batch), reporter, remedies);
  }
  SearchRequest shorter = request;
  while (request.graph.uses_dim(kSeqDim) && (shorter.workload.seq_len /= 2) >= kShortestSequence &&
         !try_remedy(shorter, fmt::format("--seq-len {}", shorter.workload.seq_len), reporter,
                     remedies)) {
  }
}

/// For one node, which is where people fine-tune.
void try_adapters(const SearchRequest& request, const Reporter& reporter,
                  std::vector<Remedy>& remedies) {
  const Graph& graph = request.graph;
  if (request.cluster.devices > kMostDevicesForAdapters || !graph.document->contains("config") ||
      trained_parameter_count(graph) < parameter_count(graph) || !request.pins.strategies.empty() ||
      !request.pins.shardings.empty())
    return;
  SearchRequest adapted = request;
  adapted.graph = fine_tuned(graph, {.lora_rank = kUsualRank}, graph.name);
  try_remedy(std::move(adapted), fmt::format("--lora-rank {}", kUsualRank), reporter, remedies);
}

void try_less_to_serve(const SearchRequest& request, const Reporter& reporter,
                       std::vector<Remedy>& remedies) {
  SearchRequest fewer = request;
  while (!request.goal.searches_batch && (fewer.workload.global_batch /= 2) >= 1 &&
         !try_remedy(fewer, fmt::format("--batch {}", fewer.workload.global_batch), reporter,
                     remedies)) {
  }
  SearchRequest changed = request;
  Inference inference = inference_of(request.workload);
  const auto helps = [&](const std::string& change) {
    changed.workload.inference = inference;
    changed.workload.seq_len = inference.seq_len();
    return try_remedy(changed, change, reporter, remedies);
  };
  while ((inference.input_len /= 2) >= kShortestSequence &&
         !helps(fmt::format("--input-len {}", inference.input_len))) {
  }
  inference = inference_of(request.workload);
  if (request.cluster.device.kind == DeviceKind::Cpu) return;
  if (std::exchange(inference.kv_dtype, DType::Fp8) != DType::Fp8 && helps("--kv-dtype fp8"))
    return;
  changed.workload.set_precision(DType::Fp8);
  if (!request.workload.fp8 && request.cluster.device.peak_flops[ordinal(DType::Fp8)] > 0)
    helps("--dtype fp8");
}

}  // namespace

std::vector<Remedy> find_remedies(const SearchRequest& request, const Reporter& reporter) {
  std::vector<Remedy> remedies;
  SearchRequest unpinned = request;
  unpinned.pins = {};
  const bool pins_matter =
      request.pins.any() && try_remedy(unpinned, "no pins", reporter, remedies);

  if (request.workload.inference) {
    try_less_to_serve(request, reporter, remedies);
  } else {
    try_less_to_train(request, reporter, remedies);
    try_adapters(request, reporter, remedies);
  }
  // More ranks on one host would only share the same memory, and a mix has no next size.
  if (pins_matter || request.cluster.host_cores > 0 || !request.cluster.groups.empty() ||
      request.cluster.links.empty())
    return remedies;
  SearchRequest larger = std::move(unpinned);
  const int most_devices = larger.cluster.links.back().devices;
  for (int doubling = 0; doubling < kMostDoublings && (larger.cluster.devices *= 2) <= most_devices;
       ++doubling) {
    const std::string change =
        fmt::format("{} devices{}", larger.cluster.devices, request.pins.any() ? ", no pins" : "");
    if (try_remedy(larger, change, reporter, remedies)) break;
  }
  return remedies;
}

}  // namespace tp_plan
