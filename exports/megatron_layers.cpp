#include "exports/megatron_layers.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "core/arithmetic.hpp"
#include "exports/megatron_obstacles.hpp"
#include "exports/plan_facts.hpp"

namespace tp_plan {
namespace {

// The only pools that Megatron has.
constexpr std::int64_t kSparsePool = 4;
constexpr std::int64_t kDensePool = 128;

constexpr double kIndexKeyEpsilon = 1e-6;  // in transformers, whatever that of the other norms

void add_recurrence(const TransformerSpec& spec, const RecurrentSpec& recurrent, Flags& flags) {
  if (recurrent.kind == Recurrence::Mamba2) {
    flags.add("--mamba-num-heads", recurrent.value_heads);
    flags.add("--mamba-head-dim", recurrent.value_size);
    flags.add("--mamba-num-groups", recurrent.key_heads);
    flags.add("--mamba-state-dim", recurrent.key_size);
    return;
  }
  flags.add("--experimental-attention-variant", "gdn");
  flags.add("--linear-attention-freq", layer_pattern(spec, [](const LayerKind& kind) {
              return kind.mixer == Mixer::Recurrent;
            }));
  flags.add("--linear-num-key-heads", recurrent.key_heads);
  flags.add("--linear-num-value-heads", recurrent.value_heads);
  flags.add("--linear-key-head-dim", recurrent.key_size);
  flags.add("--linear-value-head-dim", recurrent.value_size);
  flags.add("--linear-conv-kernel-dim", spec.convolution.taps);
}

/// Megatron gives an indexer to the first few layers, and then to one in every so many.
void add_shared_choices(const std::vector<LayerKind>& layers, Flags& flags) {
  const auto takes = [](const LayerKind& kind) { return kind.sharing == Sharing::Takes; };
  const auto first = std::ranges::find_if(layers, takes);
  if (first == layers.end()) return;
  const auto leading = first - layers.begin();
  const auto period = std::find_if_not(first, layers.end(), takes) - first + 1;
  for (auto layer = first; layer != layers.end(); ++layer)
    refuse_any({{takes(*layer) != ((layer - first + 1) % period != 0),
                 "indexers at uneven distances after its first layers"}});
  flags.add("--dsa-indexer-skip-topk-offset", leading);
  flags.add("--dsa-indexer-topk-freq", period);
}

void add_indexer(const TransformerSpec& spec, const IndexerSpec& indexer, Flags& flags) {
  flags.add("--dsa-indexer-n-heads", indexer.heads);
  flags.add("--dsa-indexer-head-dim", indexer.size);
  flags.add("--dsa-indexer-topk", indexer.top_k);
  flags.add("--dsa-kernel-backend", "cudnn");
  if (spec.compressed) return;
  // Without a loss, Megatron freezes the indexer of latent attention, as the plan does.
  flags.add("--experimental-attention-variant", "dsa");
  // A Hadamard rotation of queries and keys changes no score, and needs a package of its own.
  flags.add("--no-dsa-indexer-rotate-activation");
  flags.add("--dsa-indexer-k-norm-epsilon", kIndexKeyEpsilon);
  flags.add_if(indexer.rotation.contains("interleaved"), "--dsa-indexer-rope-interleaved");
  add_shared_choices(spec.layers, flags);
}

void add_compression(const TransformerSpec& spec, const CompressedSpec& compressed, Flags& flags) {
  refuse_any({{compressed.sparse_pool != kSparsePool || compressed.dense_pool != kDensePool,
               "pools of other than 4 and 128 tokens"}});
  flags.add("--multi-latent-attention");
  flags.add("--q-lora-rank", compressed.query_size);
  flags.add("--v-head-dim", spec.head_size);
  flags.add("--qk-layernorm");
  flags.add("--output-projection-groups", compressed.groups);
  flags.add("--output-projection-lora-rank", compressed.group_rank);
  flags.add("--csa-window-size", spec.local_scores["window"].get<int>());
}

void add_streams(const StreamsSpec& streams, Flags& flags) {
  flags.add("--enable-mhc-connections");
  flags.add("--mhc-num-residual-streams", streams.count);
  flags.add("--mhc-sinkhorn-iterations", streams.attributes["rounds"].get<int>());
  flags.add("--use-fused-mhc");
}

void add_token_routing(const std::vector<LayerKind>& layers, Flags& flags) {
  refuse_any({{!std::ranges::is_partitioned(layers, &LayerKind::routes_by_token),
               "routing by token id after layers with a router"}});
  const auto count = std::ranges::count_if(layers, &LayerKind::routes_by_token);
  flags.add_if(count > 0, "--moe-num-hash-layers", count);
}

/// A letter for each branch of the layer.
std::string hybrid_symbols(const TransformerSpec& spec, const LayerKind& kind) {
  std::string symbols;
  if (kind.mixer == Mixer::Recurrent) symbols = "M";
  if (kind.attends()) symbols = "*";
  if (spec.compressed) symbols = kind.is_sparse ? "C" : "H";
  if (spec.compressed && kind.is_local) symbols = "W";
  if (kind.has_feed_forward) symbols += kind.has_experts ? 'E' : '-';
  return symbols;
}

/// Such as "MEM*|EME/*E", where a bar ends a chunk and a slash starts a depth of multi-token
/// prediction.
std::string hybrid_pattern(const std::vector<int>& counts, const TransformerSpec& spec) {
  std::vector<std::string> chunks;
  int layer = 0;
  for (const int count : counts) {
    std::string& chunk = chunks.emplace_back();
    for (const int end = layer + count; layer < end; ++layer)
      chunk += hybrid_symbols(spec, spec.layers[layer]);
  }
  const LayerKind mtp{.has_experts = std::ranges::any_of(spec.layers, &LayerKind::has_experts)};
  for (int depth = 0; depth < spec.mtp_depth; ++depth)
    chunks.back() += "/" + hybrid_symbols(spec, mtp);
  return join(chunks, "|");
}

/// Such as "Et*3|t*4|t*3mL", where each m is a depth of multi-token prediction.
std::string pipeline_layout(const std::vector<int>& counts, int mtp_depth) {
  std::vector<std::string> chunks;
  chunks.reserve(counts.size());
  for (const int layers : counts) chunks.push_back(layers == 0 ? "" : fmt::format("t*{}", layers));
  return "E" + join(chunks, "|") + std::string(mtp_depth, 'm') + "L";
}

}  // namespace

bool is_megatron_hybrid(const TransformerSpec& spec) {
  // The GPT model has compressed attention too, but ends its streams in a plain mean.
  return spec.compressed || std::ranges::any_of(spec.layers, has_one_branch);
}

int megatron_layers_in_each(const TransformerSpec& spec) { return spec.compressed ? 2 : 1; }

std::string layer_pattern(const TransformerSpec& spec,
                          const std::function<bool(const LayerKind&)>& holds) {
  std::vector<int> each;
  std::vector<std::string> runs;
  for (int first = 0, end = 0; first < length(spec.layers); first = end) {
    const bool value = holds(spec.layers[first]);
    for (; end < length(spec.layers) && holds(spec.layers[end]) == value; ++end)
      each.push_back(value ? 1 : 0);
    runs.push_back(fmt::format("[{}]*{}", each.back(), end - first));
  }
  return std::min(fmt::format("[{}]", fmt::join(each, ",")), "(" + join(runs, "+") + ")",
                  [](const std::string& a, const std::string& b) { return a.size() < b.size(); });
}

void add_megatron_mixers(const TransformerSpec& spec, Flags& flags) {
  if (spec.recurrent) add_recurrence(spec, *spec.recurrent, flags);
  if (spec.compressed) add_compression(spec, *spec.compressed, flags);
  if (spec.indexer) add_indexer(spec, *spec.indexer, flags);
  if (spec.streams) add_streams(*spec.streams, flags);
  add_token_routing(spec.layers, flags);
}

std::string megatron_kernel_package(const TransformerSpec& spec) {
  // No flag turns off the Hadamard rotation in the indexer of compressed attention.
  if (spec.indexer && spec.compressed)
    return "FlashMLA, nvidia-cudnn-frontend[cutedsl], and fast-hadamard-transform";
  if (spec.indexer || spec.compressed) return "FlashMLA, and nvidia-cudnn-frontend[cutedsl]";
  if (!spec.recurrent) return "";
  return spec.recurrent->kind == Recurrence::Mamba2 ? "mamba-ssm and causal-conv1d"
                                                    : "flash-linear-attention";
}

void add_megatron_chunks(const Layout& layout, const TransformerSpec& spec, Flags& flags) {
  const std::vector<int> counts = config_layers(layout, spec);
  if (is_megatron_hybrid(spec)) {
    flags.add("--hybrid-layer-pattern", hybrid_pattern(counts, spec));
  } else if (std::ranges::count(counts, counts[0]) < length(counts)) {
    flags.add("--pipeline-model-parallel-layout", pipeline_layout(counts, spec.mtp_depth));
  } else if (layout.virtual_stages() > 1) {
    flags.add("--num-layers-per-virtual-pipeline-stage", counts[0]);
  }
}

}  // namespace tp_plan
