#include "commands/compare/run_reader.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <set>

#include "commands/compare/run_keys.hpp"
#include "commands/compare/served_run_reader.hpp"
#include "commands/plan/dtypes.hpp"
#include "commands/plan/options.hpp"
#include "cost/frameworks/target.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "cost/hardware/cluster_presets.hpp"
#include "cost/hardware/network.hpp"
#include "io/spelling.hpp"
#include "models/base_weights.hpp"
#include "models/fine_tuning.hpp"
#include "models/huggingface/config_reader.hpp"
#include "models/inference.hpp"
#include "models/load_model.hpp"
#include "models/multi_token_prediction.hpp"
#include "planner/fast_settings.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

constexpr double kGiB = 1 << 30;

/// Rewrites an error that names a flag of `plan`, so that it names the run and its key instead.
template <class Action>
auto as_keys_of(const JsonNode& run, const Action& action) {
  try {
    return action();
  } catch (const InputError& error) {
    const std::string text = replace_all(error.what(), "--lora-", "lora_");
    throw InputError(fmt::format("{}: {}", run.place(), replace_all(text, "--", "")));
  }
}

/// Reads the keys that are options of `plan`. Those that cannot act on this run are left unread.
PlanOptions read_run_options(const JsonNode& run, const Graph& graph) {
  PlanOptions options;
  // The table lists --task before every option that depends on it.
  for (const SearchOption& option : search_options(options)) {
    if (!option.is_key_of_runs() || !option.suits_task(options) ||
        (option.scope.acts_on == ActsOn::Experts && !graph.has_experts()))
      continue;
    if (const auto stated = find_flag(run, option.entry.key()))
      option.entry.value.read_json(*stated);
  }
  return options;
}

/// Links that were measured, or described in more detail, stay as they are.
void read_network(const JsonNode& node, Cluster& cluster) {
  constexpr double kGbit = 1e9 / 8;
  if (cluster.links.size() != 2 || cluster.links[1].basis == Basis::Measured) return;
  std::optional<std::string> kind;
  if (const auto stated = node.find("network"))
    kind =
        read_spelling(*stated, network_kind_names(), {{"ib", "infiniband"}, {"opa", "omnipath"}});
  std::optional<double> rate;
  if (const auto stated = node.find("node_network_gbit")) rate = stated->number(1e-3, 1e7) * kGbit;
  const auto per_node = node.find("gpus_per_node");
  const int usual = std::min(cluster.links[0].devices, kMostGpusInHost);
  const int gpus = per_node ? per_node->count(1, kMaxDevices) : usual;
  // A run on part of one node says nothing of the node's size.
  set_network(cluster, kind, rate, gpus >= cluster.devices ? std::max(gpus, usual) : gpus);
}

void read_nvlink_domain(const JsonNode& node, Cluster& cluster) {
  const auto stated = node.find("nvlink_domain");
  if (!stated) return;
  if (!has_nvlink(cluster))
    stated->fail(fmt::format("the {} has no NVLink", cluster.device.name), "leave it out");
  // A job that does not fill whole racks takes a round number of GPUs from each.
  const int size = stated->count(1, kMaxDevices);
  const bool is_whole = cluster.devices <= size || cluster.devices % size == 0;
  cluster.links[0].devices =
      is_whole ? size : static_cast<int>(std::bit_floor(static_cast<unsigned>(size)));
}

Cluster read_run_cluster(const JsonNode& node, const std::optional<Cluster>& own, RunCase& run) {
  if (node.is_text()) {
    Cluster named = load_cluster(node.text());
    if (!own) return named;
    Cluster resized = *own;
    resized.devices = named.devices;
    return resized;
  }
  const int gpus = node["gpus"].count(1, kMaxDevices);
  const std::string gpu = preset_named(node["gpu"].text()).value_or(node["gpu"].word());
  const bool is_preset = std::ranges::count(cluster_preset_names(), gpu) > 0;
  if (!is_preset && !own)
    node["gpu"].fail(fmt::format("'{}' is no preset", gpu),
                     unknown_gpu_remedy(gpu) + ", and name that with --cluster");
  Cluster cluster = is_preset ? load_cluster(fmt::format("{}:{}", gpu, gpus)) : *own;
  if (own && own->device.name != cluster.device.name)
    node["gpu"].fail(
        fmt::format("is {}, but the cluster has {}", cluster.device.name, own->device.name),
        "name the cluster that it ran on");
  if (own) cluster = *own;
  cluster.devices = gpus;
  if (!own) run.gpu = gpu;
  read_network(node, cluster);
  read_nvlink_domain(node, cluster);
  if (gpus > 1 && (cluster.links.empty() || !cluster.spans_all(cluster.links.back())))
    node["gpus"].fail("is more than the cluster's links join", "add a network to the cluster");
  return cluster;
}

/// Unlike `plan`, a run has no default lengths or batch: they are facts of what was measured.
Workload run_workload(const JsonNode& run, const PlanOptions& options,
                      const SearchRequest& request) {
  const auto stated = [&](const auto& value, const char* key) {
    if (!value) static_cast<void>(run["workload"][key]);  // This throws, and names the missing key.
    return value.value();
  };
  Workload workload;
  workload.set_precision(precision_under(
      request.target, chosen_dtype(options, request.graph, request.cluster.device)));
  workload.tp_overlap = usually_overlaps_tp(request.platform());
  // Benchmarks force their routers to balance, but a server has the checkpoint's own.
  if (!options.has_load()) workload.expert_imbalance = 1;
  if (options.generates()) {
    workload.inference = {
        stated(options.input_len, "input_len"), stated(options.output_len, "output_len"),
        chosen_kv_dtype(options, request.graph, request.cluster.device, workload)};
    workload.seq_len = workload.inference->seq_len();
    workload.global_batch = options.has_load() ? 1 : stated(options.batch, "batch");
  } else {
    workload.seq_len = stated(options.seq_len, "seq_len");
    workload.global_batch = stated(options.global_batch, "global_batch");
  }
  return workload;
}

/// Logs often state the count of micro-batches, and not their size.
void read_micro_batches(const JsonNode& run, int global_batch, Pins& pins) {
  const auto stated = find_flag(run, "micro_batches");
  if (!stated || pins.micro_batch) return;
  const std::int64_t in_all = stated->integer(1, kMaxGlobalBatch) * pins.dp.value_or(0);
  if (in_all == 0 || global_batch % in_all != 0)
    stated->fail("does not give the size of a micro-batch", "state micro_batch, or dp too");
  pins.micro_batch = static_cast<int>(global_batch / in_all);
}

void complete_pins(const JsonNode& run, const PlanOptions& options, SearchRequest& request) {
  Pins& pins = request.pins;
  pins.was_run = true;
  read_micro_batches(run, request.workload.global_batch, pins);
  if (pins.tp != 1) {
    as_keys_of(run, [&] {
      for (const std::string& pin : options.strategies) pin_strategy(pin, request.graph, pins);
      for (const std::string& pin : options.shardings) pin_sharding(pin, request.graph, pins);
    });
  }
  if (request.workload.inference) return;
  // A run that does not name its exchange used its framework's default, which is listed first.
  if (const LayoutRules& rules = request.target->rules;
      !pins.cp_exchange && !rules.cp_exchanges.empty())
    pins.cp_exchange = enum_from<ContextExchange>(rules.cp_exchanges[0]);
  // Interleaving is 1F1B with several chunks, and runs name it either way.
  const bool alternates =
      pins.schedule == Schedule::OneFOneB || pins.schedule == Schedule::Interleaved;
  if (alternates && pins.virtual_stages)
    pins.schedule = pins.virtual_stages > 1 ? Schedule::Interleaved : Schedule::OneFOneB;
}

/// How a run of transformers was sharded, if it does not say.
std::string usual_sharding(const SearchRequest& request) {
  const int zero = request.pins.zero.value_or(request.cluster.devices > 1 ? 3 : 0);
  const Offload offload = request.workload.offload;
  if (zero == 1 || zero == 2 || offload == Offload::Optimizer) return "deepspeed";
  return zero == 3 || offload == Offload::All ? "fsdp" : "ddp";
}

Observed read_observed(const JsonNode& node, bool has_load) {
  Observed observed;
  const auto status = node.find("status");
  observed.fitted = !status || status->one_of({"ok", "oom"}) == 0;
  for (const auto& [key, time] :
       {std::pair{"step_time_s", &observed.time_s}, std::pair{"total_s", &observed.time_s},
        std::pair{"first_token_s", &observed.first_token_s}}) {
    if (const auto stated = node.find(key)) *time = stated->number(1e-9, 1e9);
  }
  if (has_load) {
    if (const auto stated = node.find("token_s")) observed.token_s = stated->number(1e-9, 1e9);
    if (const auto stated = node.find("tokens_per_s"))
      observed.tokens_per_s = stated->number(1e-9, 1e15);
    observed.time_s.reset();
    return observed;
  }
  if (const auto memory = node.find("memory"); memory && memory->has("gib")) {
    const auto stage = memory->find("stage");
    observed.memory = {(*memory)["gib"].number(1e-9, 1e6) * kGiB,
                       (*memory)["counter"].choice<MemoryCounter>(),
                       stage ? stage->choice<StageChoice>() : StageChoice::Max};
  }
  return observed;
}

/// Each key gets one note, since a script that wrote the file repeats it in every line.
void note_ignored_keys(const std::vector<RunLine>& lines, const Reporter& reporter) {
  std::set<std::string> noted;
  for (const RunLine& line : lines) {
    if (!line.node) continue;
    for (const auto& [key, name, meant] : ignored_keys(*line.node)) {
      if (!noted.insert(name).second) continue;
      reporter.note(fmt::format("{}: is not a known key, and is ignored; {}", key.place(),
                                meant.empty() ? "runs that have it are priced as if they did not"
                                              : "did you mean '" + meant + "'?"));
    }
  }
}

}  // namespace

std::vector<RunLine> read_run_lines(const std::string& path, std::string_view text,
                                    const Reporter& reporter) {
  std::vector<RunLine> lines = split_run_lines(path, text);
  check_run_lines(path, lines, reporter);
  return lines;
}

void check_run_lines(const std::string& path, const std::vector<RunLine>& lines,
                     const Reporter& reporter) {
  note_ignored_keys(lines, reporter);
  require_some_run(path, lines);
}

Cluster cluster_of_run(const RunLine& line, const Cluster& own) {
  RunCase run;
  return read_run_cluster(line.node.value()["cluster"], own, run);
}

RunCase read_run(const RunLine& line, const std::optional<Cluster>& own) {
  if (!line.node) throw InputError(line.fault);
  const JsonNode& node = *line.node;
  static_cast<void>(node["workload"]);  // A line that is no run is reported by this key.
  const JsonNode model = node["model"];
  const Graph graph =
      model.is_text() ? load_model(model.text()) : read_config(model, model["model_type"].text());
  // Members are set one by one, because GCC 12 destroys those of a nested aggregate twice if a
  // later one throws.
  RunCase run;
  run.software = read_software(node["software"]);
  const PlanOptions options = read_run_options(node, graph);
  SearchRequest& request = run.request;
  request.graph = as_keys_of(node, [&] {
    return fine_tuned(with_base_weights(with_mtp(graph, options.mtp), options.base_weights),
                      options.fine_tuning, graph.name);
  });
  request.cluster = read_run_cluster(node["cluster"], own, run);
  request.target = fitted_target(run.software, request.cluster);
  request.workload = run_workload(node, options, request);
  request.pins = options.pins;
  const bool serves = request.workload.inference.has_value();
  if (!target_allows(request.target, &LayoutRules::tasks, serves ? "infer" : "train"))
    node["software"]["target"].fail(serves ? "does not serve models" : "does not train models",
                                    "correct it, or workload.task");
  if (serves && options.mtp && !request.target->traits.own_backend)
    node["workload"].fail("mtp: an engine also checks and accepts drafts, and that is not priced",
                          "use a run without speculative decoding");
  if (serves) {
    request.graph = for_inference(std::move(request.graph), node.place());
    request.goal = serving_goal(options);  // It chooses among the layouts that the run leaves open.
  }
  apply_options(options, request);
  if (const auto fault = workload_fault(request.graph, request.cluster, request.workload))
    node["workload"].fail(fault->field + ": " + fault->problem, fault->remedy);
  complete_pins(node, options, request);
  // Liger's kernels come with its loss, which never holds the logits whole.
  if (!serves && !options.pins.chunked_loss)
    request.workload.chunked_loss =
        request.target->setting("kernels").find("liger") != std::string::npos;
  if (run.software.program.empty() && !request.target->setting("sharding").empty()) {
    run.software.program = usual_sharding(request);
    request.target = fitted_target(run.software, request.cluster);
  } else if (run.software.program.empty()) {
    request.target =
        program_for_layout(request.target, request.cluster,
                           request.pins.pp > 1 || request.pins.sequence_parallel == true);
    run.software.program = software_of(request.target).program;
  }
  // A preset's host is only the usual one, and says nothing of the machine that a run had.
  if (!own && !options.host_memory && !request.target->rules.features.empty())
    request.cluster.device.host.memory_bytes = std::int64_t{1} << 50U;
  request.candidates = 1;
  if (const auto measured = node.find("measured"))
    run.observed = read_observed(*measured, options.has_load());
  if (options.has_load())
    run.served = std::make_shared<const ServingPlan>(
        as_keys_of(node, [&] { return read_served_run(node, options, request); }));
  return run;
}

}  // namespace tp_plan
