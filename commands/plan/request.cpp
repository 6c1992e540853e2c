#include "commands/plan/request.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "commands/common/local_cluster.hpp"
#include "commands/common/plans.hpp"
#include "commands/plan/command_line.hpp"
#include "commands/plan/dtypes.hpp"
#include "commands/plan/load_options.hpp"
#include "commands/plan/serving_options.hpp"
#include "commands/plan/target_offers.hpp"
#include "commands/plan/target_settings.hpp"
#include "core/arithmetic.hpp"
#include "cost/frameworks/targets.hpp"
#include "exports/export_plan.hpp"
#include "io/plain_text.hpp"
#include "models/base_weights.hpp"
#include "models/multi_token_prediction.hpp"
#include "planner/fast_settings.hpp"
#include "planner/search/pin_checks.hpp"
#include "planner/search/scopes.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

/// The defaults are large enough to keep a GPU busy, and small enough to keep a step on CPUs short.
Workload choose_workload(const PlanOptions& options, const Graph& graph, const Cluster& cluster) {
  const bool is_cpu = cluster.device.kind == DeviceKind::Cpu;
  const std::int64_t common_len = is_cpu ? 128 : 4096;
  const std::int64_t usual_len =
      std::min(graph.usual_seq_len > 0 ? graph.usual_seq_len : common_len, usable_positions(graph));
  const std::int64_t seq_len = graph.uses_dim(kSeqDim) ? options.seq_len.value_or(usual_len) : 1;
  Workload workload{seq_len,
                    options.global_batch.value_or(usual_batch(cluster, seq_len, options.pins))};
  workload.set_precision(chosen_dtype(options, graph, cluster.device));
  return workload;
}

void ignore_expert_flags(const PlanOptions& options, SearchRequest& request,
                         const Reporter& reporter) {
  note_inert_options(options, ActsOn::Experts, "a dense model", reporter);
  request.pins.ep = request.pins.expert_tp = std::nullopt;
  request.workload.expert_capacity.reset();
}

void check_base_weights(const PlanOptions& options, const Graph& graph) {
  const auto is_packed = [](const Tensor& tensor) { return tensor.quantised.has_value(); };
  if (options.base_weights && std::ranges::any_of(graph.tensors, is_packed) &&
      frozen_quantisation(graph).empty())
    throw InputError(
        fmt::format(
            "--base-weights {}: only frozen weights can stay quantised, and these are trained",
            *options.base_weights),
        "add --lora-rank 16, or leave the flag out");
}

void note_unpacked_weights(const Graph& graph, const Reporter& reporter) {
  for (const Tensor& tensor : graph.tensors) {
    if (!tensor.quantised || tensor.frozen) continue;
    reporter.note(
        fmt::format("weights that are trained cannot stay quantised by {}, and are planned in "
                    "--dtype; frozen ones stay as they are",
                    tensor.quantised->method));
    return;
  }
}

/// Micro-batches divide the global batch, so one with few divisors narrows the search.
void warn_of_awkward_batch(const SearchRequest& request, const Reporter& reporter) {
  const int batch = request.workload.global_batch;
  const int dp =
      request.pins.dp.value_or(request.cluster.devices / request.pins.tp.value_or(1) /
                               request.pins.pp.value_or(1) / request.pins.cp.value_or(1));
  const std::vector<int> sizes = divisors(batch);
  const auto least = std::ranges::lower_bound(sizes, dp);
  if (dp < 1 || least == sizes.end() || *least <= 2 * dp) return;
  reporter.note(
      fmt::format("micro-batches must divide --global-batch {}, which leaves dp={} only large "
                  "ones; {} gives more choice",
                  batch, dp, round_up(batch, dp)));
}

void refuse_fault(const std::optional<WorkloadFault>& fault) {
  if (!fault) return;
  throw InputError(fmt::format("--{}: {}", replace_all(fault->field, "_", "-"), fault->problem),
                   fault->remedy);
}

/// Why the request's GPUs cannot run its workload. Empty if they can.
std::string unfitness(const SearchRequest& request, bool has_target) {
  if (const auto fault = workload_fault(request.graph, request.cluster, request.workload))
    return fault->problem;
  if (!has_target) return "";
  if (const auto fault = platform_fault(request.graph, request.platform(), request.workload))
    return fault->problem;
  const auto obstacle =
      workload_obstacle(request.graph, request.workload, request.cluster, request.target);
  return obstacle ? obstacle->what() : "";
}

/// A mixed cluster supports only what all of its GPUs do, so one kind that lacks bf16, say, would
/// make the whole request fail. Such kinds are left out, and the reason is recorded.
void leave_out_unfit_gpus(SearchRequest& request, bool has_target) {
  if (!request.may_idle || request.cluster.groups.empty()) return;
  std::vector<int> able;
  std::string reason;
  for (const std::vector<int>& kind : gpu_kinds(request.cluster)) {
    const SearchRequest alone = on_groups(request, kind);
    if (const std::string why = unfitness(alone, has_target); why.empty()) {
      able.insert(able.end(), kind.begin(), kind.end());
    } else {
      reason = fmt::format("the {} cannot take this job, as {}", alone.cluster.device.name, why);
    }
  }
  if (able.empty() || reason.empty()) return;
  std::ranges::sort(able);
  const int devices = request.cluster.devices;
  request = on_groups(std::move(request), able);
  request.unfit_devices += devices - request.cluster.devices;
  request.unfit_reason = reason;
}

void check_training_options(const PlanOptions& options, const Graph& graph,
                            const Reporter& reporter) {
  for (const ActsOn absent : {ActsOn::Inference, ActsOn::OneBatch, ActsOn::Load})
    note_inert_options(options, absent,
                       absent == ActsOn::Load ? "training; use --task serve" : "training",
                       reporter);
  check_base_weights(options, graph);
  if (options.packing == false && !options.mean_len && !options.reference_model)
    throw InputError("--packing off: the time of padded samples depends on their length",
                     "add --mean-len with the mean tokens of a sample");
  note_unpacked_weights(graph, reporter);
}

}  // namespace

PlanOptions changed(PlanOptions options, const RequestChange& change) {
  // The binding names every member, so a new one does not compile until it is handled here.
  const auto& [dtype, kv_dtype, seq_len, input_len, output_len, optimizer, tp_overlap, tp, pp, cp,
               recompute, strategies] = change;
  const auto set = [](auto& option, const auto& value) {
    if (value) option = value;
  };
  set(options.dtype, dtype);
  set(options.kv_dtype, kv_dtype);
  options.is_any_fp4 = options.is_any_fp4 && !dtype;
  options.is_any_fp4_cache = options.is_any_fp4_cache && !kv_dtype;
  set(options.seq_len, seq_len);
  set(options.input_len, input_len);
  set(options.output_len, output_len);
  set(options.optimizer, optimizer);
  set(options.tp_overlap, tp_overlap);
  set(options.pins.tp, tp);
  set(options.pins.pp, pp);
  set(options.pins.cp, cp);
  set(options.pins.recompute, recompute);
  for (const std::string& pin : strategies) {
    if (std::ranges::count(options.strategies, pin) == 0) options.strategies.push_back(pin);
  }
  return options;
}

int usual_batch(const Cluster& cluster, std::int64_t seq_len, const Pins& pins) {
  // Llama 3.1 405B was trained with 16M tokens a step, and few runs have more.
  constexpr std::int64_t kMostTokens = std::int64_t{1} << 24U;
  constexpr std::int64_t kMostSequences = 16384;
  const std::int64_t most = std::clamp<std::int64_t>(kMostTokens / seq_len, 1, kMostSequences);
  std::int64_t batch =
      std::int64_t{cluster.devices} * (cluster.device.kind == DeviceKind::Cpu ? 2 : 8);
  while (batch > most && batch % 2 == 0) batch /= 2;
  batch = std::min(batch, most);
  // The batch must also give each stage of each replica a micro-batch, which pins can make larger.
  const std::int64_t dp =
      pins.dp.value_or(std::clamp<std::int64_t>(cluster.devices / pinned_devices(pins), 1, batch));
  const std::int64_t least = dp * pins.micro_batch.value_or(1) * pins.pp.value_or(1);
  return static_cast<int>(std::min<std::int64_t>(round_up(batch, least), kMaxGlobalBatch));
}

void plan_for_target(SearchRequest& request, const std::string& title,
                     const std::vector<std::string>& settings) {
  const Software software = with_settings(parse_software(title, "--target"), settings);
  request.target = target_on(request.cluster, software, "--target");
  check_target_task(request);
  // The native backend's search is far wider than a framework's, and each saving would multiply it.
  request.searches_savings = !request.workload.inference && !request.target->rules.any_layout;
  // TRL's DPO trainer always chunks its loss.
  if (request.workload.has_reference && !request.pins.chunked_loss)
    request.pins.chunked_loss = request.workload.chunked_loss = true;
  if (!request.workload.inference) {
    request.workload.set_precision(precision_under(request.target, request.workload.precision()));
    refuse_fault(workload_fault(request.graph, request.cluster, request.workload));
  }
  if (request.has_usual_tp_overlap) request.workload.tp_overlap = false;
  leave_out_unfit_gpus(request, true);
  refuse_fault(setting_fault(request.platform(), request.workload));
  refuse_fault(platform_fault(request.graph, request.platform(), request.workload));
  if (const auto obstacle =
          workload_obstacle(request.graph, request.workload, request.cluster, request.target)) {
    const char* const other = request.workload.inference ? "" : "; generic prices any trainer";
    std::string remedy =
        obstacle->fix().empty()
            ? fmt::format("use another --target{}", other)
            : fmt::format("use {}, or another --target{}",
                          shell_line(flag_words(changed({}, obstacle->fix()))), other);
    // Only the native backend drafts, and it does not run on AMD's GPUs.
    if (request.workload.inference && mtp_depth(request.graph) > 0)
      remedy = request.cluster.device.is_amd() ? "leave --mtp out"
                                               : "leave --mtp out, or use --target native";
    throw InputError(
        fmt::format("{} cannot launch this job: {}", request.target->title, obstacle->what()),
        remedy);
  }
  keep_pinned_graphs(request);
  keep_recomputed_experts(request);
  request.programs = programs_for(request.graph, request.workload, request.cluster, request.target);
  keep_stated_program(software, request);
  keep_programs_with_settings(software, request);
  if (!request.has_usual_tp_overlap && software.settings.contains("tp_overlap") &&
      request.workload.tp_overlap != request.target->is_on("tp_overlap"))
    throw InputError("--tp-overlap contradicts --set tp_overlap", "leave one of them out");
  if (request.has_usual_tp_overlap)
    request.workload.tp_overlap =
        std::ranges::all_of(request.programs, [&](const SharedTarget& program) {
          return usually_overlaps_tp({request.cluster, program});
        });
}

std::int64_t usable_positions(const Graph& graph) {
  std::int64_t positions = graph.trained_seq_len > 0 ? graph.trained_seq_len : kMaxSeqLen;
  for (int index = 0; index < length(graph.tensors); ++index) {
    if (graph.tensors[index].input_kind == InputKind::Positions)
      positions = std::min(positions, graph.id_range(index));
  }
  return positions;
}

SearchRequest make_request(const PlanOptions& options, const Reporter& reporter,
                           ProcessWorld& world) {
  Cluster cluster = find_cluster(options.cluster, world, reporter);
  if (options.offered_devices > 0) cluster = on_same_hosts(cluster, options.offered_devices);
  return make_request(options, std::move(cluster), reporter);
}

SearchRequest make_request(const PlanOptions& options, Cluster cluster, const Reporter& reporter) {
  const Graph model =
      with_base_weights(with_mtp(options.model.model(), options.mtp), options.base_weights);
  SearchRequest request{fine_tuned(model, options.fine_tuning, options.model.name()),
                        std::move(cluster),
                        {},
                        {},
                        options.pins,
                        options.candidates};
  request.has_usual_dtype = !options.dtype;
  request.has_usual_tp_overlap = !options.tp_overlap;
  // CPU ranks are there to try a layout out, so all of them are used.
  request.may_idle = request.cluster.device.kind == DeviceKind::Gpu;
  const Graph& graph = request.graph;
  for (const std::string& note : graph.notes) reporter.note(note);
  request.workload = choose_workload(options, graph, request.cluster);
  const bool serves = options.generates();
  if (serves) {
    ask_for_inference(options, request, reporter);
  } else {
    check_training_options(options, graph, reporter);
  }
  apply_options(options, request);
  leave_out_unfit_gpus(request, false);
  refuse_fault(workload_fault(graph, request.cluster, request.workload));
  if (graph.trained_seq_len > 0 && request.workload.seq_len > graph.trained_seq_len) {
    reporter.note(fmt::format("{} {} is longer than the {} tokens that {} was trained on",
                              serves ? "a sequence of" : "--seq-len", request.workload.seq_len,
                              graph.trained_seq_len, graph.name));
  }
  const FineTuning& tuning = options.fine_tuning;
  if (tuning.lora_rank && !tuning.frozen.empty())
    reporter.note("--freeze has nothing to act on, as --lora-rank freezes all but the adapters");
  if (tuning.lora_rank && tuning.lora_on.empty() && graph.has_experts())
    reporter.note("routed experts get no adapters; --lora-on all gives them some");
  if (!graph.has_experts()) ignore_expert_flags(options, request, reporter);
  Pins& pins = request.pins;
  for (const std::string& pin : options.strategies) pin_strategy(pin, graph, pins);
  for (const std::string& pin : options.shardings) pin_sharding(pin, graph, pins);
  const bool has_tp =
      request.cluster.devices > 1 && pins.tp != 1 &&
      std::int64_t{pins.dp.value_or(1)} * pins.pp.value_or(1) * pins.cp.value_or(1) !=
          request.cluster.devices;
  if (!has_tp && !(pins.strategies.empty() && pins.shardings.empty())) {
    reporter.note("--strategy and --sharding have nothing to act on at tp = 1");
    pins.strategies.clear();
    pins.shardings.clear();
  }
  const auto norms_tokens = [](const Operator& op) {
    return op.is_norm() && factor_dims(op.rule).contains(kSeqDim);
  };
  if (std::ranges::none_of(graph.ops, norms_tokens)) pins.sequence_parallel.reset();
  if (options.seq_len && !graph.uses_dim(kSeqDim))
    reporter.note("--seq-len has nothing to act on, as the model has no seq");
  const bool needs_engine = options.has_load() && request.cluster.device.kind == DeviceKind::Gpu;
  const std::optional<std::string> target =
      needs_engine ? options.target.value_or("vllm") : options.target;
  plan_for_target(request, target ? *target : usual_target(request, reporter),
                  target_settings_of(options));
  if (request.target->traits.wraps_module && request.cluster.device.kind == DeviceKind::Cpu)
    reporter.note("PyTorch can run this plan on CPUs, but its times there are not modelled");
  if (!serves && (pins.dp || !request.may_idle)) warn_of_awkward_batch(request, reporter);
  return request;
}

}  // namespace tp_plan
