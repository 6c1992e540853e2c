#include "planner/plan_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <nlohmann/json.hpp>

#include "core/arithmetic.hpp"
#include "core/random.hpp"
#include "cost/frameworks/settings.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "models/graph_reader.hpp"
#include "models/inference.hpp"
#include "planner/obstacles.hpp"
#include "planner/search/scopes.hpp"
#include "planner/serving/serving_file.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

/// Version 1 lacks the keys of pipelines, ZeRO and recomputation, and version 2 those of context
/// parallelism, experts, optimizers and overlap.
constexpr int kFormatVersion = 3;  // of plans that are not for serving, which version 4 adds
constexpr const char* kPlanAgain = "run `plan` again with the flags that you want";

Json words_json(const Sharding& sharding, const std::vector<std::string>& labels) {
  Json words = Json::array();
  for (const Placement placement : sharding) words.push_back(placement_word(placement, labels));
  return words;
}

/// Strategies and shardings, with a word for each mesh axis.
void write_choices(const Plan& plan, Json& document) {
  const Graph& graph = plan.graph;
  for (int op = 0; op < length(graph.ops); ++op) {
    document["strategies"][graph.full_name(graph.ops[op].output)] =
        words_json(plan.strategies[op], graph.factor_labels(graph.ops[op]));
  }
  Json regathered = Json::array();
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (!tensor.has_sharding()) continue;
    document["shardings"][graph.full_name(index)] =
        words_json(plan.tensor_shardings[index].sharding, graph.labels(tensor.dims));
    if (plan.tensor_shardings[index].regather) regathered.push_back(graph.full_name(index));
  }
  document["regathered"] = regathered;
}

DType read_dtype(const JsonNode& node) {
  const std::vector<std::string> names = plannable_dtype_names();
  return enum_from<DType>(names[node.one_of(names)]).value();
}

Workload read_workload(const JsonNode& node, const Graph& graph, Platform platform) {
  const bool serves = node["task"].one_of({"train", "infer", "serve"}) > 0;
  const Workload fullest{.inference = serves ? std::optional(Inference{}) : std::nullopt,
                         .has_reference = true,
                         .mean_len = 1};
  std::vector<std::string> keys = JsonNode(workload_json(fullest, platform.target), "").keys();
  keys.emplace_back("settings");
  node.allow_keys(keys);
  Workload workload;
  workload.global_batch = node[serves ? "batch" : "global_batch"].count(1, kMaxGlobalBatch);
  workload.set_precision(read_dtype(node["dtype"]));
  if (serves)
    workload.inference = {node["input_len"].integer(1, kMaxSeqLen, Kilo::Binary),
                          node["output_len"].integer(1, kMaxSeqLen, Kilo::Binary),
                          read_dtype(node["kv_dtype"])};
  workload.seq_len = workload.inference ? workload.inference->seq_len()
                                        : node["seq_len"].integer(1, kMaxSeqLen, Kilo::Binary);
  if (const auto optimizer = node.find("optimizer"))
    workload.optimizer = optimizer->choice<Optimizer>();
  if (const auto overlap = node.find("tp_overlap")) workload.tp_overlap = overlap->boolean();
  if (const auto load = node.find("expert_imbalance"))
    workload.expert_imbalance = load->number(1, kMaxExpertLoad);
  if (const auto load = node.find("expert_capacity"))
    workload.expert_capacity = load->number(1 / kMaxExpertLoad, kMaxExpertLoad);
  if (const auto reference = node.find("reference_model"))
    workload.has_reference = reference->boolean();
  if (const auto mean = node.find("mean_len"))
    workload.mean_len = mean->integer(1, kMaxSeqLen, Kilo::Binary);
  if (const auto packing = node.find("packing")) workload.packing = packing->boolean();
  if (const auto fault = workload_fault(graph, platform.cluster, workload)) {
    node[fault->field].fail(fault->problem, fault->remedy);
  }
  return workload;
}

/// The file lists these under `layout`, as the search chooses them.
void read_savings(const JsonNode& layout, Workload& workload) {
  if (workload.inference) return;
  if (const auto offload = layout.find("offload")) workload.offload = offload->choice<Offload>();
  if (const auto stated = layout.find("offload_activations"))
    workload.offload_activations = stated->boolean();
  if (const auto stated = layout.find("chunked_loss")) workload.chunked_loss = stated->boolean();
}

SharedTarget read_target(const JsonNode& document, const Cluster& cluster) {
  const JsonNode workload = document["workload"];
  Software software =
      parse_software(workload["target"].text(), document.source() + ": workload.target");
  const auto program = workload.find("program");
  if (program) software.program = read_program(*program, software);
  if (const auto settings = workload.find("settings")) {
    settings->allow_keys(setting_keys());
    read_settings(*settings, software);
  }
  SharedTarget target = fitted_target(software, cluster);
  if (program) return target;
  // Plan files of earlier releases name no program. Those releases chose it from the layout at
  // export, so do the same here.
  const auto pp = document["layout"].find("pp");
  const auto by_token = document["layout"].find("sequence_parallel");
  return program_for_layout(
      target, cluster, (pp && pp->count(1, kMaxDevices) > 1) || (by_token && by_token->boolean()));
}

void read_search_terms(const JsonNode& document, Plan& plan) {
  if (const auto headroom = document.find("headroom")) {
    headroom->allow_keys({"bytes", "share"});
    if (const auto bytes = headroom->find("bytes"))
      plan.headroom.bytes = bytes->integer(0, std::int64_t{1} << 60U);
    if (const auto share = headroom->find("share")) plan.headroom.share = share->number(0, 1);
  }
  if (const auto goal = document.find("goal"); goal && goal->has("max_token_s"))
    plan.max_token_s = (*goal)["max_token_s"].number(1e-12, 1e12);
  if (const auto offered = document.find("offered_devices"))
    plan.offered_devices = offered->count(plan.cluster.devices, largest_size(plan.cluster));
}

void read_chunks(const JsonNode& node, const Graph& graph, Layout& layout) {
  const int layers = total_layers(graph);
  std::int64_t taken = 0;
  for (const JsonNode& item : node.items()) {
    item.allow_keys({"layers", "full", "selective"});
    const int count = item["layers"].count(1, layers);
    layout.chunks.push_back(
        {count, item["full"].count(0, count), item["selective"].count(0, count)});
    taken += count;
  }
  if (taken != layers)
    node.fail(
        fmt::format("have {} layers, but the model has {}, the embedding and the head counted",
                    taken, layers),
        kPlanAgain);
  if (length(layout.chunks) % layout.pp != 0 || (layout.pp == 1 && layout.virtual_stages() > 1) ||
      !info_of(layout.schedule).suits(layout.pipeline_shape())) {
    node.fail(fmt::format("are {}, which does not suit pp = {}, the schedule and the micro-batches",
                          layout.chunks.size(), layout.pp),
              kPlanAgain);
  }
}

void read_stages_and_zero(const JsonNode& node, const Graph& graph, Layout& layout) {
  layout.pp = node["pp"].count(1, total_layers(graph));
  layout.schedule = node["schedule"].choice<Schedule>();
  layout.pipelines_inside = node["pipelines_inside"].boolean();
  read_chunks(node["chunks"], graph, layout);
  layout.zero = node["zero"].count(0, 3);
  layout.zero_shards =
      node["zero_shards"].count(layout.zero > 0 ? 2 : 1, layout.zero > 0 ? kMaxDevices : 1);
  if (std::int64_t{layout.dp} * layout.cp % layout.zero_shards != 0)
    node["zero_shards"].fail(fmt::format("does not divide dp × cp, {} × {}", layout.dp, layout.cp),
                             kPlanAgain);
}

Layout read_layout(const JsonNode& node, const Graph& graph, const Workload& workload, int devices,
                   int version) {
  node.refuse_slips({"dp", "pp", "cp", "ep", "cp_exchange", "expert_tp", "tp_axes", "micro_batch",
                     "micro_batches", "schedule", "pipelines_inside", "chunks", "zero",
                     "zero_shards", "prefill_batch"});
  Layout layout{
      node["dp"].count(1, devices), {}, node["micro_batches"].count(1, workload.global_batch)};
  if (version > 2) {
    layout.cp = node["cp"].count(1, devices);
    layout.cp_exchange = node["cp_exchange"].choice<ContextExchange>();
    layout.ep = node["ep"].count(1, devices);
    layout.expert_tp = node["expert_tp"].count(1, devices);
  }
  if (version > 1) read_stages_and_zero(node, graph, layout);
  double ranks = static_cast<double>(layout.dp) * layout.cp * layout.pp;
  for (const JsonNode& size : node["tp_axes"].items()) {
    layout.tp_axes.push_back(size.count(2, kMaxDevices));
    ranks *= layout.tp_axes.back();
  }
  if (ranks != devices || length(layout.tp_axes) + layout.first_tp_axis() > kMaxAxes) {
    node.fail(fmt::format(
                  "dp, cp, pp and tp_axes make {:.0f} ranks on {} axes, but cluster.devices is {}",
                  ranks, length(layout.tp_axes) + layout.first_tp_axis(), devices),
              kPlanAgain);
  }
  if (workload.inference) {
    const auto own = static_cast<int>(ceil_div(workload.global_batch, layout.dp));
    layout.micro_batches = node["micro_batches"].count(1, own);
    layout.prefill_batch = node["prefill_batch"].count(1, own);
  } else if (workload.global_batch % layout.micro_batches != 0) {
    node["micro_batches"].fail(
        fmt::format("does not divide workload.global_batch, {}", workload.global_batch),
        kPlanAgain);
  }
  return layout;
}

Sharding read_sharding(const JsonNode& node, const Plan& plan, const Dims& dims,
                       const std::vector<Placement>& legal) {
  const Mesh mesh = plan.layout.mesh();
  const std::vector<std::string> labels = plan.graph.labels(dims);
  const std::vector<JsonNode> items = node.items();
  if (length(items) != mesh.axis_count()) {
    node.fail(fmt::format("has {} entries", items.size()),
              fmt::format("give one for each mesh axis: {}", mesh.describe(mesh.all_axes())));
  }
  Sharding sharding;
  for (const JsonNode& item : items) {
    const bool is_fixed = sharding.size() < plan.layout.first_tp_axis();
    const std::vector<Placement> allowed =
        is_fixed ? std::vector{data_placements(plan.layout, dims)[sharding.size()]} : legal;
    std::vector<std::string> words;
    words.reserve(allowed.size());
    for (const Placement placement : allowed) words.push_back(placement_word(placement, labels));
    sharding.push_back(allowed[item.one_of(words)]);
  }
  if (has_empty_shards(plan.graph.shape_of(dims), sharding, mesh)) {
    node.fail("cuts a dimension into more shards than it has elements", kPlanAgain);
  }
  return sharding;
}

void read_choices(const JsonNode& document, Plan& plan) {
  const Graph& graph = plan.graph;
  std::vector<std::string> all_names;
  all_names.reserve(graph.tensors.size());
  for (int index = 0; index < length(graph.tensors); ++index)
    all_names.push_back(graph.full_name(index));
  for (const char* key : {"strategies", "shardings"}) document[key].allow_keys(all_names);
  for (const Operator& op : graph.ops) {
    plan.strategies.push_back(read_sharding(document["strategies"][graph.full_name(op.output)],
                                            plan, factor_dims(op.rule), legal_placements(op.rule)));
  }
  plan.tensor_shardings.resize(graph.tensors.size());
  const std::vector<int> representatives = boundary_representatives(graph);
  std::vector<std::string> names;
  std::vector<int> regatherable;
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (!tensor.has_sharding()) continue;
    const JsonNode node = document["shardings"][graph.full_name(index)];
    plan.tensor_shardings[index].sharding =
        read_sharding(node, plan, tensor.dims, legal_tensor_placements(tensor));
    if (plan.tensor_shardings[index].sharding !=
        plan.tensor_shardings[representatives[index]].sharding) {
      node.fail("differs from " + graph.full_name(representatives[index]),
                "a layer's output and the next layer's input are one tensor");
    }
    if (graph.can_regather(index)) {
      names.push_back(graph.full_name(index));
      regatherable.push_back(index);
    }
  }
  for (const JsonNode& name : document["regathered"].items()) {
    plan.tensor_shardings[regatherable[name.one_of(names)]].regather = true;
  }
}

/// Whether two values are equal, however their numbers and names are spelled.
bool says_the_same(const JsonNode& stated, const JsonNode& actual) {
  if (actual.is_text()) return stated.word() == actual.text();
  if (actual.value().is_boolean()) return stated.boolean() == actual.boolean();
  if (actual.value().is_number()) return stated.count(0, INT_MAX) == actual.count(0, INT_MAX);
  if (actual.value().is_array())
    return std::ranges::equal(stated.items(), actual.items(), says_the_same);
  return std::ranges::all_of(actual.members(), [&](const auto& member) {
    return says_the_same(stated[member.first], member.second);
  });
}

/// Refuses a layout summary that contradicts the rest of the file. The summary is derived, so an
/// edit to it would otherwise be ignored silently.
void check_summary(const JsonNode& node, const Plan& plan, int version) {
  const JsonNode actual(layout_json(plan), "");
  node.allow_keys(actual.keys());
  for (const auto& [key, member] : actual.members()) {
    const bool is_optional = key.starts_with("offload") || key == "chunked_loss";
    if (((version >= kFormatVersion && !is_optional) || node.has(key)) &&
        !says_the_same(node[key], member)) {
      node[key].fail(
          "contradicts the plan's mesh, chunks and strategies, which give " + member.value().dump(),
          kPlanAgain);
    }
  }
}

}  // namespace

Json layout_json(const Plan& plan) {
  const Layout& layout = plan.layout;
  Json chunks = Json::array();
  for (const auto& [layers, full, selective] : layout.chunks)
    chunks.push_back({{"layers", layers}, {"full", full}, {"selective", selective}});
  Json all = {{"dp", layout.dp},
              {"tp", layout.tp()},
              {"pp", layout.pp},
              {"cp", layout.cp},
              {"ep", layout.ep},
              {"virtual_stages", layout.virtual_stages()},
              {"micro_batch", plan.micro_batch()},
              {"zero", layout.zero},
              {"sequence_parallel", plan.sequence_parallel()},
              {"recompute", name_of(layout.recompute())},
              {"schedule", name_of(layout.schedule)},
              {"cp_exchange", name_of(layout.cp_exchange)},
              {"expert_tp", layout.expert_tp},
              {"tp_axes", layout.tp_axes},
              {"micro_batches", layout.micro_batches},
              {"zero_shards", layout.zero_shards},
              {"pipelines_inside", layout.pipelines_inside},
              {"chunks", chunks}};
  if (const Workload& workload = plan.workload; workload.inference) {
    all["prefill_batch"] = layout.prefill_batch;
  } else {
    all.update({{"offload", name_of(workload.offload)},
                {"offload_activations", workload.offload_activations},
                {"chunked_loss", workload.chunked_loss}});
  }
  return all;
}

Json workload_json(const Workload& workload, const Target& target) {
  Json all = {{"task", workload.inference ? "infer" : "train"}, {"target", target.title}};
  if (!target.program.empty()) all["program"] = target.program;
  if (!target.stated.empty()) all["settings"] = settings_json(target.stated);
  const std::string_view dtype = name_of(workload.precision());
  if (const auto& inference = workload.inference) {
    all.update({{"input_len", inference->input_len},
                {"output_len", inference->output_len},
                {"batch", workload.global_batch},
                {"dtype", dtype},
                {"kv_dtype", name_of(inference->kv_dtype)}});
  } else {
    all.update({{"seq_len", workload.seq_len},
                {"global_batch", workload.global_batch},
                {"dtype", dtype},
                {"optimizer", name_of(workload.optimizer)},
                {"tp_overlap", workload.tp_overlap}});
    if (workload.has_reference) all["reference_model"] = true;
    if (workload.mean_len)
      all.update({{"mean_len", *workload.mean_len}, {"packing", workload.packing}});
  }
  all.update(
      {{"expert_imbalance", workload.expert_imbalance},
       {"expert_capacity", workload.expert_capacity ? Json(*workload.expert_capacity) : Json()}});
  return all;
}

Json plan_json(const Plan& plan) {
  Json document = {{"format", "plan"},
                   {"format_version", kFormatVersion},
                   {"layout", layout_json(plan)},
                   {"workload", workload_json(plan.workload, plan.target)}};
  write_choices(plan, document);
  if (plan.headroom.bytes) document["headroom"]["bytes"] = *plan.headroom.bytes;
  if (plan.headroom.share) document["headroom"]["share"] = *plan.headroom.share;
  if (plan.offered_devices > 0) document["offered_devices"] = plan.offered_devices;
  document["cluster"] = cluster_json(plan.cluster);
  document["model"] = *plan.graph.document;
  return document;
}

Plan read_plan_of(const JsonNode& node, const JsonNode& model, int version) {
  node["workload"].refuse_slips({"task", "target"});
  Graph graph = read_graph(model);
  Cluster cluster = read_cluster(node["cluster"]);
  SharedTarget target = read_target(node, cluster);
  Workload workload = read_workload(node["workload"], graph, {cluster, target});
  read_savings(node["layout"], workload);
  if (workload.inference)
    graph = for_inference(std::move(graph), node.source() + ": workload.task");
  Layout layout = read_layout(node["layout"], graph, workload, cluster.devices, version);
  Plan plan = empty_plan(std::move(graph), std::move(cluster), std::move(target), workload,
                         std::move(layout));
  read_choices(node, plan);
  read_search_terms(node, plan);
  if (const std::string obstacle = plan_obstacle(plan); !obstacle.empty())
    node["layout"].fail("is impossible: " + obstacle, kPlanAgain);
  check_summary(node["layout"], plan, version);
  return plan;
}

Plan read_plan(const JsonNode& document) {
  if (!document.has("format") && !document.has("layout")) {
    document.fail("layout: is missing, so this is no plan file",
                  "write one with `tp-plan plan MODEL --cluster CLUSTER -o FILE`");
  }
  document.check_format("plan", kNewestPlanVersion);
  std::vector<std::string> keys = {"format",     "format_version", "layout",     "workload",
                                   "strategies", "shardings",      "regathered", "cluster",
                                   "model",      "goal",           "headroom",   "offered_devices"};
  if (is_serving_plan(document)) keys.emplace_back("serving");
  document.allow_keys(keys);
  return read_plan_of(document, document["model"],
                      document["format_version"].count(1, kNewestPlanVersion));
}

std::string plan_fingerprint(const Plan& plan) {
  // Stats files hold the result, so what goes in here for a given plan can never change.
  Json facts = {{"mesh", Json::array({plan.layout.dp, plan.layout.tp_axes})},
                {"micro_batches", plan.layout.micro_batches}};
  for (const Dimension& dim : plan.graph.dims) facts["dims"][dim.name] = dim.size;
  for (const LayerRun& run : plan.graph.layers) facts["layers"].push_back(run.count);
  write_choices(plan, facts);
  const Layout& layout = plan.layout;
  if (layout.pp > 1 || layout.zero > 0 || layout.recompute() != Recompute::None) {
    const Json all = layout_json(plan);
    for (const char* key : {"pp", "schedule", "chunks", "pipelines_inside", "zero", "zero_shards"})
      facts[key] = all[key];
  }
  if (layout.cp > 1) facts["cp"] = context_text(layout);
  if (plan.graph.has_experts())
    facts["experts"] = {layout.ep, layout.expert_tp, plan.workload.expert_capacity.value_or(0)};
  if (plan.workload.optimizer != Optimizer::AdamW)
    facts["optimizer"] = name_of(plan.workload.optimizer);
  if (const auto& inference = plan.workload.inference)
    facts["inference"] = {inference->input_len, inference->output_len, plan.workload.global_batch,
                          layout.prefill_batch};
  if (plan.workload.tp_overlap) facts["tp_overlap"] = true;
  if (plan.workload.offload != Offload::None) facts["offload"] = name_of(plan.workload.offload);
  if (plan.workload.offload_activations) facts["offload_activations"] = true;
  if (plan.workload.chunked_loss) facts["chunked_loss"] = true;
  for (const Tensor& tensor : plan.graph.tensors) {
    if (tensor.frozen) facts["frozen"].push_back(tensor.name);
  }
  // nlohmann::json sorts its keys, so the order in which a file lists them does not matter.
  return fmt::format("{:016x}", named_key(0, nlohmann::json(facts).dump()));
}

}  // namespace tp_plan
