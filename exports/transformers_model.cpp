#include "exports/transformers_model.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "exports/plan_facts.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

/// The size of DeepSpeed's buckets and prefetches. Its defaults would hold several gigabytes.
constexpr int kBucketElements = 50'000'000;

constexpr std::int64_t kLargestFlashHead = 256;

}  // namespace

void check_transformers_model(const ModelFacts& model, const Workload& workload) {
  const TransformerSpec& spec = model.spec;
  check_no_mtp(spec, "transformers leaves out");
  if (spec.residual_span > 0 || (spec.recurrent && spec.recurrent->has_full_gate))
    throw Obstacle("transformers has no model with the layers of Kimi K3");
  if (spec.has_local_sinks)
    throw Obstacle(
        "transformers has no fused attention for sinks beside values that are narrower than keys");
  if (spec.indexer || spec.compressed)
    throw Obstacle(
        "transformers computes sparse attention by masking the scores of all pairs of tokens, "
        "which is not what is priced");
  if (model.type == "llama4_text")
    throw Obstacle(
        "transformers sends each token through all of Llama 4's experts, which is not what is "
        "priced");
  if (workload.expert_capacity) throw Obstacle("experts drop tokens past a capacity");
}

std::string attention_implementation(const ModelFacts& model, const Workload& workload,
                                     const DeviceSpec& device) {
  const TransformerSpec& spec = model.spec;
  if (spec.scores.contains("alibi")) return "eager";
  if (spec.has_sinks || spec.head_size > kLargestFlashHead) return "flex_attention";
  const bool has_window =
      std::ranges::any_of(spec.layers, &LayerKind::is_local) &&
      spec.local_scores.value("window", workload.seq_len + 1) <= workload.seq_len;
  const bool sdpa_falls_short =
      has_window || spec.scores.contains("soft_cap") || model.type == "gptj";
  return sdpa_falls_short && !is_before_ampere(device) ? "flash_attention_2" : "sdpa";
}

std::vector<std::string> recurrence_kernels(const TransformerSpec& spec) {
  std::vector<std::string> packages;
  if (spec.convolution.taps > 0) packages.emplace_back("causal-conv1d");
  if (spec.recurrent)
    packages.emplace_back(spec.recurrent->kind == Recurrence::Mamba2 ? "mamba-ssm"
                                                                     : "flash-linear-attention");
  return packages;
}

Json zero_optimization(int stage) {
  Json zero = {{"stage", stage}};
  if (stage > 1) zero["overlap_comm"] = true;
  if (stage > 0) zero["reduce_bucket_size"] = kBucketElements;
  if (stage == 3) {
    zero.update({{"stage3_prefetch_bucket_size", kBucketElements},
                 {"stage3_max_live_parameters", 2 * kBucketElements},
                 {"stage3_max_reuse_distance", 0},
                 {"sub_group_size", kBucketElements}});
  }
  return zero;
}

}  // namespace tp_plan
