#include "commands/plan/options.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "commands/common/command.hpp"
#include "commands/common/option_values.hpp"
#include "commands/plan/load_options.hpp"
#include "cost/frameworks/targets.hpp"
#include "io/spelling.hpp"
#include "models/base_weights.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

using SearchOptions = std::vector<SearchOption>;

void set_host_memory(std::int64_t bytes, Cluster& cluster) {
  cluster.device.host.memory_bytes = bytes / ranks_on_host(cluster);
  for (NodeGroup& group : cluster.groups)
    group.device.host.memory_bytes = cluster.device.host.memory_bytes;
}

/// The schedules in a V are also known by the names of their papers and of PyTorch.
std::optional<Schedule> schedule_known_as(const std::string& given) {
  const std::string word = replace_all(replace_all(folded(given), "-", ""), "_", "");
  if (word == "zbv" || word == "zerobubblev" || word == "zbvzerobubble")
    return Schedule::ZeroBubbleV;
  if (word == "dualpipev") return Schedule::DualPipeV;
  return std::nullopt;
}

OptionValue schedule_value(std::optional<Schedule>& schedule) {
  OptionValue value = takes::one_of(schedule);
  value.read_text = [&schedule, by_name = value.read_text](const std::string& name,
                                                           const std::string& given) {
    schedule = schedule_known_as(given);
    if (!schedule) by_name(name, given);
  };
  value.read_json = [&schedule, by_name = value.read_json](const JsonNode& node) {
    schedule = schedule_known_as(node.text());
    if (!schedule) by_name(node);
  };
  return value;
}

OptionValue planning_dtype(std::optional<DType>& dtype, bool& is_any_fp4) {
  std::vector<std::string> names = plannable_dtype_names();
  names.emplace_back("fp4");
  return takes::one_of(
      names,
      [&](const std::string& word) {
        is_any_fp4 = word == "fp4";
        dtype = is_any_fp4 ? DType::Nvfp4 : enum_from<DType>(word);
      },
      [&]() -> std::string {
        if (!dtype) return "";
        return is_any_fp4 && dtype == DType::Nvfp4 ? "fp4" : std::string(name_of(*dtype));
      });
}

/// A run may also use Megatron's names. Its all-gather moves the same keys and values as a ring.
OptionValue context_exchange(std::optional<ContextExchange>& exchange) {
  OptionValue value = takes::one_of(exchange);
  value.read_json = [&exchange](const JsonNode& node) {
    const std::string name = read_spelling(node, {"all-to-all", "ring", "all-gather"},
                                           {{"a2a", "all-to-all"}, {"p2p", "ring"}});
    exchange = name == "all-to-all" ? ContextExchange::AllToAll : ContextExchange::Ring;
  };
  return value;
}

SearchOptions general_options(PlanOptions& options) {
  SearchOption model(
      "MODEL", takes::input(options.model), ActsOn::Search,
      std::string(kModelHelp) + ". A plan file stands for its model, cluster, target and workload");
  model.entry.is_required = true;
  return {
      model,
      {"--cluster", takes::input(options.cluster, "CLUSTER"), ActsOn::Search, kClusterHelp},
      {"--task", takes::one_of(options.task, {"train", "infer", "serve"}), ActsOn::Everything,
       "By default train. infer is one static batch, and serve is continuous batching under a "
       "load"},
      {"--target", takes::text(options.target, "NAME"), ActsOn::Search,
       fmt::format("The software that will run it: {}. NAME@YEAR is an older generation",
                   join(target_names()))},
      {"--set", takes::assignments(options.settings, "KEY=VALUE"), ActsOn::Search,
       "One of the target's settings, such as sharding=fsdp or max_sequences=128"},
      {"--seq-len", takes::tokens(options.seq_len), ActsOn::Training,
       "Tokens in a sequence; 8k is 8192"},
      {"--global-batch", takes::whole_number(options.global_batch, 1, kMaxGlobalBatch),
       ActsOn::Training, "Sequences in a step"},
      {"--dtype", planning_dtype(options.dtype, options.is_any_fp4), ActsOn::Everything,
       "By default bf16, or fp16 on GPUs without it, and fp32 on CPUs"},
      {"--tp-overlap",
       takes::on_or_off(options.tp_overlap),
       {ActsOn::Training, {"off"}},
       "Run tp's collectives in pieces beside their GEMMs, where that pays (as the target does)",
       [&](SearchRequest& request) { request.workload.tp_overlap = *options.tp_overlap; }},
      {"--expert-imbalance", takes::real_number(options.expert_imbalance, 1, kMaxExpertLoad),
       ActsOn::Experts,
       fmt::format("The tokens of the busiest rank's experts, over the mean ({})",
                   Workload{}.expert_imbalance),
       [&](SearchRequest& request) {
         request.workload.expert_imbalance = *options.expert_imbalance;
       }},
      {"--expert-capacity",
       takes::real_number(options.expert_capacity, 1 / kMaxExpertLoad, kMaxExpertLoad),
       ActsOn::Experts,
       "Drop what an expert gets from a rank beyond this multiple of an even share",
       [&](SearchRequest& request) { request.workload.expert_capacity = options.expert_capacity; }},
      {"--host-memory", takes::size(options.host_memory), ActsOn::Training,
       "The RAM of one machine, for offload, such as 128GiB (what is usual for these GPUs)",
       [&](SearchRequest& request) {
         set_host_memory(options.host_memory.value(), request.cluster);
         request.has_stated_host = true;
       }},
      {"--headroom", takes::size_or_share(options.headroom), ActsOn::Search,
       "Memory to keep free on each device: 4GiB, 5% or 0 (what the prediction may be off by)",
       [&](SearchRequest& request) { request.headroom = options.headroom; }},
  };
}

SearchOptions inference_options(PlanOptions& options) {
  return {
      {"--input-len",
       takes::tokens(options.input_len),
       {ActsOn::Inference, {"1"}},
       "Tokens in a prompt; under a load, their mean"},
      {"--output-len",
       takes::tokens(options.output_len),
       {ActsOn::Inference, {"1"}},
       "Tokens to generate for each"},
      {"--batch",
       takes::whole_number(options.batch, 1, kMaxGlobalBatch),
       {ActsOn::OneBatch, {"1"}},
       "Sequences that all replicas serve at once; else it is searched"},
      {"--objective", takes::one_of(options.objective), ActsOn::OneBatch,
       "By default latency, or throughput if there is a limit"},
      {"--max-first-token", takes::duration(options.max_first_token_s), ActsOn::Inference,
       "A limit on the time to the first token, such as 2s"},
      {"--max-token-time", takes::duration(options.max_token_s), ActsOn::Inference,
       "A limit on the time for each later token, such as 30ms"},
      {"--kv-dtype", planning_dtype(options.kv_dtype, options.is_any_fp4_cache), ActsOn::Inference,
       "Of the KV cache; by default as the checkpoint says, fp8 beside fp8, or in 16 bits"},
  };
}

SearchOptions fine_tuning_options(PlanOptions& options) {
  FineTuning& tuning = options.fine_tuning;
  return {
      {"--optimizer",
       takes::one_of(options.optimizer),
       {ActsOn::Training, {"adamw"}},
       "By default adamw; muon leaves all but the layers' matrices to adamw",
       [&](SearchRequest& request) { request.workload.optimizer = *options.optimizer; }},
      {"--base-weights", takes::one_of(options.base_weights, base_weight_names()),
       ActsOn::Everything, "How the layers' frozen matrices are stored, whatever the config says"},
      {"--reference-model", takes::nothing(options.reference_model), ActsOn::Training,
       "Also run a frozen model on each batch, as DPO does; a pair is two sequences",
       [&](SearchRequest& request) { request.workload.has_reference = true; }},
      {"--mean-len", takes::tokens(options.mean_len), ActsOn::Training,
       "The mean tokens of a sample, if samples are shorter than --seq-len",
       [&](SearchRequest& request) {
         request.workload.mean_len = options.mean_len;
         request.workload.packing = !options.reference_model;
       }},
      {"--packing",
       takes::on_or_off(options.packing),
       {ActsOn::Training, {"on"}},
       "Pack such samples into sequences (on, but for DPO), or pad them to a micro-batch's longest",
       [&](SearchRequest& request) {
         request.workload.packing = *options.packing || !options.mean_len;
       }},
      {"--mtp", takes::count(options.mtp), ActsOn::Everything,
       "Also train or run so many of the config's layers of multi-token prediction"},
      {"--freeze", takes::names(tuning.frozen), ActsOn::Training,
       "Parameters, operators or blocks that are not trained"},
      {"--lora-rank", takes::count(tuning.lora_rank), ActsOn::Everything,
       "Freeze the model, and train adapters of this rank"},
      {"--lora-alpha", takes::real_number(tuning.lora_alpha, 1e-2, 1e6), ActsOn::Everything,
       "Scale adapters by this over the rank (the rank)"},
      {"--lora-on", takes::names(tuning.lora_on), ActsOn::Everything,
       "Operators that get adapters (all linear ones but routers and the head); all adds experts"},
  };
}

SearchOptions pin_options(PlanOptions& options) {
  Pins& pins = options.pins;
  return {
      {"--dp", takes::count(pins.dp), ActsOn::Everything, "Data-parallel replicas"},
      {"--tp", takes::count(pins.tp), ActsOn::Everything, "Ways that the weights are split"},
      {"--pp", takes::count(pins.pp), ActsOn::Everything, "Pipeline stages"},
      {"--cp",
       takes::count(pins.cp),
       {ActsOn::Training, {"1"}},
       "Ways that each sequence is split"},
      {"--cp-exchange",
       context_exchange(pins.cp_exchange),
       {ActsOn::Training, names_of<ContextExchange>()},
       "How attention sees the other parts"},
      {"--ep",
       takes::count(pins.ep),
       {ActsOn::Experts, {"1"}},
       "Ranks of a stage that share out the experts"},
      {"--expert-tp",
       takes::count(pins.expert_tp),
       {ActsOn::Experts, {"1"}},
       "Ways that each expert is split"},
      {"--schedule",
       schedule_value(pins.schedule),
       {ActsOn::Training, {"1f1b"}},
       "Of the pipeline"},
      {"--virtual-stages",
       takes::count(pins.virtual_stages),
       {ActsOn::Training, {"1"}},
       "Chunks of each stage, when interleaved"},
      {"--zero",
       takes::whole_number(pins.zero, 0, 3),
       {ActsOn::Training, {"0"}},
       "Shard optimizer state (1), gradients (2) and weights (3) over the replicas"},
      {"--zero-group", takes::count(pins.zero_group), ActsOn::Training,
       "Shard that state over so many replicas, and repeat it beyond them"},
      {"--recompute",
       takes::one_of(pins.recompute),
       {ActsOn::Training, {"none"}},
       "In every layer; else in as few as memory demands"},
      {"--offload",
       takes::one_of(pins.offload),
       {ActsOn::Training, {"none"}},
       "Keep the optimizer's state, or all state, in the host's memory",
       [&](SearchRequest& request) { request.workload.offload = *pins.offload; }},
      {"--offload-activations",
       takes::on_or_off(pins.offload_activations),
       {ActsOn::Training, {"off"}},
       "Keep the inputs of fully recomputed layers there",
       [&](SearchRequest& request) {
         request.workload.offload_activations = *pins.offload_activations;
       }},
      {"--chunked-loss",
       takes::on_or_off(pins.chunked_loss),
       {ActsOn::Training, {"off"}},
       "Make the logits piece by piece, and never hold them whole",
       [&](SearchRequest& request) { request.workload.chunked_loss = *pins.chunked_loss; }},
      {"--micro-batch", takes::count(pins.micro_batch), ActsOn::Everything,
       "Sequences that a replica works on at once"},
      {"--sequence-parallel",
       takes::on_or_off(pins.sequence_parallel),
       {ActsOn::Training, {"off"}},
       "Split tokens over tp at the norms"},
      {"--strategy", takes::assignments(options.strategies, "OP=WORD"), ActsOn::Everything,
       "An operator's strategy, such as down=row or up=2d"},
      {"--sharding", takes::assignments(options.shardings, "TENSOR=WORD"), ActsOn::Everything,
       "A tensor's sharding, such as mlp_norm=seq"},
  };
}

}  // namespace

bool SearchOption::suits_task(const PlanOptions& options) const {
  switch (scope.acts_on) {
    case ActsOn::Training: return !options.generates();
    case ActsOn::Inference: return options.generates();
    case ActsOn::OneBatch: return options.generates() && !options.has_load();
    case ActsOn::Load: return options.has_load();
    case ActsOn::Everything:
    case ActsOn::Experts:
    case ActsOn::Search: break;
  }
  return true;
}

std::vector<SearchOption> search_options(PlanOptions& options) {
  SearchOptions table = general_options(options);
  const auto add_section = [&](const char* title, SearchOptions section) {
    for (SearchOption& option : section)
      table.emplace_back(std::move(option)).entry.section = title;
  };
  add_section("Inference (--task infer or serve)", inference_options(options));
  add_section("The load (--task serve)", load_options(options));
  add_section("Fine-tuning", fine_tuning_options(options));
  add_section("Pins (the rest is searched)", pin_options(options));
  return table;
}

OptionTable search_entries(PlanOptions& options) {
  OptionTable table;
  for (SearchOption& option : search_options(options)) table.push_back(std::move(option.entry));
  return table;
}

void apply_options(PlanOptions options, SearchRequest& request) {
  for (const SearchOption& option : search_options(options)) {
    if (option.apply && option.suits_task(options) && !option.entry.value.write().empty())
      option.apply(request);
  }
}

void note_inert_options(PlanOptions options, ActsOn absent, const std::string& present,
                        const Reporter& reporter) {
  for (const auto& [entry, scope, apply] : search_options(options)) {
    const std::vector<std::string> given = entry.value.write();
    if (scope.acts_on == absent && !given.empty() &&
        std::ranges::count(scope.neutral, given[0]) == 0)
      reporter.note(fmt::format("{} has nothing to act on in {}", entry.name, present));
  }
}

ServingGoal serving_goal(const PlanOptions& options) {
  const bool has_limits = options.max_first_token_s || options.max_token_s;
  return {options.objective.value_or(has_limits ? Objective::Throughput : Objective::Latency),
          !options.batch, options.max_first_token_s, options.max_token_s};
}

}  // namespace tp_plan
