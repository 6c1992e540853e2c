#include "planner/target_rules.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "core/arithmetic.hpp"
#include "cost/frameworks/targets.hpp"
#include "cost/hardware/network.hpp"
#include "models/multi_token_prediction.hpp"
#include "planner/architecture_rules.hpp"
#include "planner/fast_settings.hpp"
#include "planner/lowering/schedules/overlap.hpp"
#include "planner/serving/engine.hpp"
#include "planner/target_features.hpp"
#include "planner/weight_storage.hpp"

namespace tp_plan {
namespace {

std::string width_obstacle(const Graph& graph, const LayoutRules& rules, int tp) {
  for (const Operator& op : graph.ops) {
    const Dims& dims = graph.tensors[op.output].dims;
    if (op.kind != OpKind::Activation || rules.uneven_widths || dims.size() != 3 ||
        graph.tensors[graph.blocks[op.block].output].dims.empty())
      continue;
    if (const std::int64_t width = graph.dims[dims.back()].size; width > 1 && width % tp != 0)
      return fmt::format("tp = {} does not divide the {} features of {}", tp, width,
                         graph.full_name(op.output));
  }
  return "";
}

std::string expert_rule_obstacle(const Graph& graph, const Layout& layout, bool serves) {
  for (const Operator& op : graph.ops) {
    if (op.kind != OpKind::Experts) continue;
    const Shape matrices = graph.shape_of(graph.tensors[op.inputs[kFirstExpertMatrix]].dims);
    if (!serves && matrices[0] % layout.ep != 0)
      return fmt::format("ep = {} does not divide the {} experts", layout.ep, matrices[0]);
    if (!serves && layout.expert_tp > 1 && ExpertInputs(graph, op).first_bias >= 0)
      return "experts with biases cannot be split";
    if (matrices[1] % layout.expert_tp != 0)
      return fmt::format("expert-tp = {} does not divide an expert's {} features", layout.expert_tp,
                         matrices[1]);
  }
  return "";
}

/// What SGLang and TensorRT-LLM ask of the experts' mesh.
std::string engine_mesh_obstacle(const Graph& graph, const Target& target, const Layout& layout) {
  const Engine engine = engine_of(target);
  if (engine == Engine::Vllm) return "";
  const int span = layout.ep * layout.expert_tp;
  if (span != layout.tp() && span != layout.stage_size())
    return "experts lie over the ranks of tp, or over all of a stage";
  if (engine == Engine::Trtllm && span > layout.tp() && layout.tp() > 1)
    return "its data-parallel attention has no tp within a rank";
  for (const Operator& op : graph.ops) {
    if (op.kind != OpKind::Experts) continue;
    if (const std::int64_t experts = graph.input_shape(op, kFirstExpertMatrix)[0];
        experts % layout.ep != 0)
      return fmt::format("ep = {} does not divide the {} experts", layout.ep, experts);
  }
  return "";
}

std::string vocabulary_obstacle(const Graph& graph, const Traits& traits, int tp) {
  if (traits.vocabulary_multiple == 1 || traits.pads_each_shard ||
      graph.loss().kind != OpKind::CrossEntropy)
    return "";
  const std::int64_t vocabulary =
      round_up(graph.shape_of(graph.tensors[graph.loss().inputs[0]].dims).back(),
               traits.vocabulary_multiple);
  return vocabulary % tp == 0
             ? ""
             : fmt::format("tp = {} does not divide the padded vocabulary of {}", tp, vocabulary);
}

std::string pipeline_obstacle(const Graph& graph, const LayoutRules& rules, const Layout& layout) {
  if (layout.pp == 1) return "";
  const auto is_tied = [](const Tensor& tensor) {
    return tensor.role == TensorRole::Parameter && tensor.block < 0;
  };
  if (!rules.tied_in_pipeline && std::ranges::any_of(graph.tensors, is_tied))
    return "a pipeline cannot have tied embeddings";
  if (layout.zero > rules.most_zero_in_pipeline)
    return fmt::format("a pipeline allows at most ZeRO {}", rules.most_zero_in_pipeline);
  if (!rules.short_pipelines && layout.micro_batches < layout.pp)
    return "a pipeline needs a micro-batch for each stage";
  if (!rules.empty_stages && layout.pp > total_layers(graph) - 2)
    return "a stage would hold nothing but the embedding or the head";
  return "";
}

std::string quantisation_obstacle(const Graph& graph, const LayoutRules& rules,
                                  const Layout& layout) {
  if (rules.unsplit_quantisations.empty()) return "";
  const std::string method = frozen_quantisation(graph);
  if (method.empty()) return "";
  if (layout.zero > rules.most_zero_with_quantised)
    return fmt::format("quantised weights allow at most ZeRO {}", rules.most_zero_with_quantised);
  if (std::max({layout.tp(), layout.ep, layout.expert_tp}) > 1 &&
      std::ranges::count(rules.unsplit_quantisations, method) > 0)
    return fmt::format("weights that {} has quantised cannot be split by tp or ep", method);
  return "";
}

std::string degree_obstacle(const Graph& graph, const Target& target, const Layout& layout,
                            bool serves) {
  for (const auto& [name, degree] :
       {std::pair{"tp", layout.tp()}, std::pair{"pp", layout.pp}, std::pair{"cp", layout.cp},
        std::pair{"ep", layout.ep}, std::pair{"expert-tp", layout.expert_tp}}) {
    if (degree > 1 && !target_allows(target, &LayoutRules::degrees, name))
      return fmt::format("it has no {}{}", name, target.aside);
  }
  if (target.rules.one_degree &&
      layout.tp() * layout.cp * layout.ep > std::max({layout.tp(), layout.cp, layout.ep}))
    return "only one of tp, cp and ep may be above 1";
  if (!serves && layout.tp() > 1 && graph.has_experts() &&
      !target_allows(target, &LayoutRules::sequence_parallel, "on"))
    return "experts beside tp need sequence parallelism, which it lacks";
  return "";
}

/// Empty if the choice does not matter, or the target has it.
std::string choice_obstacle(const Target& target, bool matters,
                            std::vector<std::string> LayoutRules::* list, const char* choice,
                            std::string_view word) {
  if (!matters || target_allows(target, list, word)) return "";
  return fmt::format("{} is {}, where it has only {}", choice, word, join(target.rules.*list));
}

std::string first_of(std::initializer_list<std::string> obstacles) {
  const auto* found = std::ranges::find_if_not(obstacles, &std::string::empty);
  return found == obstacles.end() ? "" : *found;
}

std::string server_obstacle(const Graph& graph, Platform platform, const Layout& layout) {
  const int host = host_size(platform.cluster);
  const int server = server_size(graph, layout);
  if (!platform.target.rules.whole_nodes || layout.devices() <= host || host % server == 0 ||
      server % host == 0)
    return "";
  return fmt::format("a server's {} GPUs neither share nor fill whole nodes of {}", server, host);
}

bool has_clean_chunks(const Graph& graph, const Target& target, int chunks) {
  // More chunks than layers are no matter of the target's.
  return target.traits.passes_shared_tensors || chunks == 1 || chunks > total_layers(graph) ||
         chunks <= most_clean_chunks(graph);
}

/// After attention residuals, the last layer before the head only takes their mean. Frameworks
/// count that as a part of the head.
bool ends_in_mean_of_sums(const Graph& graph) {
  if (length(graph.layers) < 2) return false;
  const Block& last = graph.blocks[graph.layers[graph.layers.size() - 2].block];
  return graph.ops[last.ops.back()].kind == OpKind::AttentionResidual;
}

constexpr const char* kOfAnotherProgram = "it is only for a pipeline or sequence parallelism";

/// The parameters that a layer multiplies by.
double matrix_elements(const Graph& graph, int block) {
  double elements = 0;
  for (const int index : graph.blocks[block].ops) {
    const Operator& op = graph.ops[index];
    if (op.kind == OpKind::Linear)
      elements +=
          static_cast<double>(element_count(graph.shape_of(graph.tensors[op.inputs[1]].dims)));
  }
  return elements;
}

/// Fills the chunks in order, by their layers' parameters. A chunk ends once it has passed its
/// share, or when the later chunks need all remaining layers.
std::vector<int> chunks_by_weight(const Graph& graph, int chunks) {
  std::vector<double> weights;
  for (const LayerRun& run : graph.layers)
    weights.insert(weights.end(), run.count, matrix_elements(graph, run.block));
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  std::vector<int> sizes(chunks);
  double passed = 0;
  for (int layer = 0, chunk = 0; layer < length(weights); ++layer) {
    ++sizes[chunk];
    passed += weights[layer];
    const int later = chunks - 1 - chunk;
    if (later > 0 &&
        (passed > total * (chunk + 1) / chunks || length(weights) - 1 - layer == later))
      ++chunk;
  }
  return sizes;
}

}  // namespace

bool target_allows(const Target& target, std::vector<std::string> LayoutRules::* list,
                   std::string_view word) {
  return target.rules.any_layout || std::ranges::count(target.rules.*list, word) > 0;
}

std::string target_obstacle(const Graph& graph, const Target& target, const Workload& workload,
                            const Layout& layout) {
  if (target.rules.any_layout) return "";
  const LayoutRules& rules = target.rules;
  const bool serves = workload.inference.has_value();
  if (std::string own = degree_obstacle(graph, target, layout, serves); !own.empty()) return own;
  if (!serves && workload.global_batch / layout.micro_batches % layout.dp != 0)
    return fmt::format("dp = {} does not divide the global batch of {}", layout.dp,
                       workload.global_batch);
  if (workload.has_reference && workload.global_batch / layout.micro_batches / layout.dp % 2 != 0)
    return "a micro-batch must hold whole pairs of a chosen and a rejected answer";
  if (layout.cp > 1 && workload.seq_len % (std::int64_t{2} * layout.cp) != 0)
    return fmt::format("the sequence is no multiple of twice cp = {}", layout.cp);
  if (graph.has_experts() && layout.zero > rules.most_zero_with_experts)
    return fmt::format("experts allow at most ZeRO {}", rules.most_zero_with_experts);
  if (!has_clean_chunks(graph, target, layout.pp))
    return fmt::format(
        "layers that share tensors must share a stage, which allows at most {} stages",
        most_clean_chunks(graph));
  if (!target_takes_chunks(graph, target, layout.pp))
    return fmt::format("pp = {} does not divide the layers", layout.pp);
  if (serves && layout.ep > 1 && layout.ep * layout.expert_tp != layout.stage_size() &&
      layout.ep * layout.expert_tp != layout.tp())
    return "experts lie over the ranks of tp, or over all of a stage";
  // A module whose widths tp does not divide is left whole there.
  if (target.traits.wraps_module) return "";
  const bool is_plain = layout.pp == 1 && layout.tp() == 1;
  return first_of({heads_obstacle(graph, rules, layout), width_obstacle(graph, rules, layout.tp()),
                   pipeline_obstacle(graph, rules, layout),
                   expert_rule_obstacle(graph, layout, serves),
                   vocabulary_obstacle(graph, target.traits, layout.tp()),
                   family_obstacle(graph, rules, layout), operator_obstacle(graph, rules, layout),
                   quantisation_obstacle(graph, rules, layout),
                   rules.pipeline_or_sequence_parallel && is_plain ? kOfAnotherProgram : ""});
}

std::string sequence_parallel_obstacle(const Graph& graph, const Workload& workload,
                                       const Layout& layout, bool on) {
  if (layout.tp() == 1) return "";
  if (!on) return graph.has_experts() ? "experts beside tp need sequence parallelism" : "";
  if (workload.seq_len / layout.cp % layout.tp() == 0) return "";
  return fmt::format("sequence parallelism needs tp = {} to divide a rank's {} tokens", layout.tp(),
                     workload.seq_len / layout.cp);
}

std::string mesh_obstacle(const Graph& graph, const Target& target, const Layout& layout) {
  if (target.rules.any_layout) return "";
  const LayoutRules& rules = target.rules;
  const int tp = layout.tp();
  if (rules.carves_from_zero && layout.zero_shards % layout.cp != 0)
    return fmt::format("weights are not shared out over the ranks of cp = {}", layout.cp);
  if (!graph.has_experts()) return "";
  if (rules.carves_from_zero && (layout.ep < tp || layout.zero_shards * tp % layout.ep != 0))
    return fmt::format("ep = {} must be at least tp = {}, and divide tp times ZeRO's {} shards",
                       layout.ep, tp, layout.zero_shards);
  const int span = layout.ep * layout.expert_tp;
  if (rules.one_expert_split &&
      (std::min(layout.ep, layout.expert_tp) > 1 || (span != tp && span != layout.stage_size())))
    return fmt::format("ep = {} and expert-tp = {}: one must be 1, and the other tp or tp × dp",
                       layout.ep, layout.expert_tp);
  return engine_mesh_obstacle(graph, target, layout);
}

std::string layout_obstacle(const Graph& graph, Platform platform, const Workload& workload,
                            const Layout& layout, bool sequence_parallel) {
  const Target& target = platform.target;
  if (target.rules.any_layout) return "";
  std::string obstacle = first_of(
      {target_obstacle(graph, target, workload, layout), mesh_obstacle(graph, target, layout)});
  if (!obstacle.empty()) return obstacle;
  if (workload.inference) return server_obstacle(graph, platform, layout);
  const LayoutRules& rules = target.rules;
  obstacle = first_of({choice_obstacle(target, layout.zero > 0, &LayoutRules::zero, "ZeRO's stage",
                                       std::to_string(layout.zero)),
                       offload_obstacle(target, workload, layout),
                       pinned_setting_obstacle(graph, platform, workload, layout),
                       choice_obstacle(target, layout.cp > 1, &LayoutRules::cp_exchanges,
                                       "cp's exchange", name_of(layout.cp_exchange)),
                       sequence_parallel_obstacle(graph, workload, layout, sequence_parallel),
                       choice_obstacle(target, layout.tp() > 1, &LayoutRules::sequence_parallel,
                                       "sequence parallelism", sequence_parallel ? "on" : "off"),
                       sharded_optimizer_obstacle(graph, target, workload, layout)});
  if (!obstacle.empty()) return obstacle;
  if (demands_expert_overlap(target)) {
    obstacle = expert_overlap_obstacle(graph, target, workload, layout);
    if (!obstacle.empty()) return obstacle;
  }
  if (!rules.hybrid_zero && layout.zero > 0 && layout.zero_shards != layout.replicas())
    return fmt::format("ZeRO shares state out over {} of the {} replicas, and not over all",
                       layout.zero_shards, layout.replicas());
  return rules.pipeline_or_sequence_parallel && layout.pp == 1 && !sequence_parallel
             ? kOfAnotherProgram
             : "";
}

std::string target_refusal(const Plan& plan) {
  const Target& target = plan.target;
  if (const std::string flag = missing_feature(target, plan.workload); !flag.empty())
    return "it has no " + flag;
  if (target.rules.any_layout) return "";
  const Layout& layout = plan.layout;
  const LayoutRules& rules = target.rules;
  const bool trains = !plan.workload.inference;
  std::vector<int> layers = decoder_layers(layout);
  if (ends_in_mean_of_sums(plan.graph) && --layers.back() < 0)
    return "a stage holds the head without the mean of the sums that it reads";
  const bool is_even =
      std::ranges::min(layers) == std::ranges::max(layers) || target.traits.ends_take_layer_slot;
  // Experts in mxfp4 are padded to whole blocks.
  const bool needs_blocks = rules.whole_scale_blocks && frozen_quantisation(plan.graph) != "mxfp4";
  return first_of(
      {layout_obstacle(plan.graph, plan.platform(), plan.workload, layout,
                       plan.sequence_parallel()),
       choice_obstacle(target, trains && layout.pp > 1, &LayoutRules::schedules, "the schedule",
                       name_of(layout.schedule)),
       trains ? schedule_obstacle(target, layout.schedule, layout.pp, layout.recompute()) : "",
       choice_obstacle(target, trains, &LayoutRules::recompute, "recomputation",
                       name_of(layout.recompute())),
       rules.uneven_stages || is_even ? "" : "the stages differ in length",
       rules.empty_stages || std::ranges::min(layers) > 0
           ? ""
           : "a stage holds nothing but the embedding or the head",
       target.traits.passes_shared_tensors ? "" : cut_obstacle(plan.graph, layout),
       needs_blocks ? cut_scale_block(plan) : ""});
}

SharedTarget program_for_layout(const SharedTarget& target, const Cluster& cluster,
                                bool has_pipeline_or_sequence_parallel) {
  if (!target->rules.pipeline_or_sequence_parallel || has_pipeline_or_sequence_parallel)
    return target;
  Software software = software_of(target);
  software.program = target->programs.back();
  return fitted_target(software, cluster);
}

bool recomputes_first_layers(const Graph& graph, const Target& target) {
  // Megatron would then keep the input of each branch of a compressed layer, and would skip the
  // layers of multi-token prediction.
  return target.rules.recomputes_first_layers && mtp_depth(graph) == 0 &&
         std::ranges::count(graph.ops, OpKind::CompressedAttention, &Operator::kind) == 0;
}

bool orders_pipelines_inside(const Target& target, const Layout& layout) {
  return target.traits.pipelines_inside && layout.pp > 1 && layout.dp > 1;
}

SelectiveKind selective_kind(const Graph& graph, const Traits& traits) {
  // Transformer Engine fuses each norm of a dense layer into the GEMM that follows it.
  const bool has_unfused_norms =
      graph.has_experts() ||
      std::ranges::count(graph.ops, OpKind::LatentAttention, &Operator::kind) > 0;
  const bool is_of_norms = traits.selective == SelectiveKind::UnfusedNorms ||
                           traits.selective == SelectiveKind::NormsAndExperts;
  return is_of_norms && !has_unfused_norms ? SelectiveKind::Attention : traits.selective;
}

std::string frozen_quantisation(const Graph& graph) {
  const auto found = std::ranges::find_if(
      graph.tensors, [](const Tensor& tensor) { return tensor.quantised && tensor.frozen; });
  return found == graph.tensors.end() ? "" : found->quantised->method;
}

int host_size(const Cluster& cluster) {
  // The GPUs of one host, where an NVLink domain spans several hosts.
  constexpr int kGpusInTray = 4;
  constexpr int kUsualHost = 8;
  if (cluster.device.kind == DeviceKind::Cpu || cluster.links.empty()) return kUsualHost;
  const Link& link = cluster.links[node_level(cluster)];
  if (link.devices <= kMostGpusInHost) return link.devices;
  return link.devices == kMaxDevices ? kUsualHost : kGpusInTray;
}

int ranks_on_host(const Cluster& cluster) { return std::min(cluster.devices, host_size(cluster)); }

int server_size(const Graph& graph, const Layout& layout) {
  const bool shares_experts = graph.has_experts() && layout.ep * layout.expert_tp > layout.tp();
  return shares_experts ? layout.devices() : layout.tp() * layout.pp;
}

std::vector<int> decoder_layers(const Layout& layout) {
  std::vector<int> counts;
  counts.reserve(layout.chunks.size());
  for (const Chunk& chunk : layout.chunks) counts.push_back(chunk.layers);
  --counts.front();
  --counts.back();
  return counts;
}

bool target_takes_chunks(const Graph& graph, const Target& target, int chunks) {
  if (!has_clean_chunks(graph, target, chunks)) return false;
  if (target.rules.any_layout || target.rules.uneven_stages || chunks == 1) return true;
  return (total_layers(graph) - (target.traits.ends_take_layer_slot ? 0 : 2)) % chunks == 0;
}

std::vector<int> conventional_mesh(const Graph& graph, const Target& target, int tp) {
  if (tp == 1) return {};
  if (target.traits.wraps_module) return {tp};
  const std::int64_t kv_heads = fewest_kv_heads(graph);
  const auto common = static_cast<int>(std::gcd(kv_heads, tp));
  const bool needs_two = common > 1 && common < tp && kv_heads < tp;
  return needs_two ? std::vector{common, tp / common} : std::vector{tp};
}

std::vector<int> conventional_chunks(const Graph& graph, int chunks, const Traits& traits) {
  if (traits.stage_rule == StageRule::ByWeight) return chunks_by_weight(graph, chunks);
  const int layers = total_layers(graph);
  // The embedding and the head go with their neighbours, unless they are dealt out as layers are.
  const int ends = traits.ends_take_layer_slot || layers - 2 < chunks ? 0 : 1;
  const int dealt = layers - (2 * ends);
  std::vector<int> sizes(chunks, dealt / chunks);
  for (int spare = 0; spare < dealt % chunks; ++spare)
    ++sizes[traits.stage_rule == StageRule::First ? spare : chunks - 2 - spare];
  sizes.front() += ends;
  sizes.back() += ends;
  return traits.passes_shared_tensors ? sizes : at_clean_cuts(graph, std::move(sizes));
}

}  // namespace tp_plan
