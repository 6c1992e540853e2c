#include "planner/serving/serving_file.hpp"

#include <fmt/format.h>

#include <limits>
#include <nlohmann/json.hpp>

#include "core/arithmetic.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "planner/plan_file.hpp"

namespace tp_plan {
namespace {

constexpr double kLongestTime = 1e12;
constexpr const char* kPlanServingAgain =
    "run `plan --task serve` again with the flags that you want";

Json load_json(const Load& load) {
  Json all = {{"arrivals", name_of(load.arrivals)}};
  if (load.arrivals == Arrivals::Closed) all["concurrency"] = load.users;
  if (load.is_open()) all["request_rate"] = load.rate;
  if (load.requests > 0) all["requests"] = load.requests;
  all.update({{"length_spread", load.length_spread},
              {"shared_prefix", load.shared_prefix},
              {"seed", load.seed}});
  if (load.arrivals != Arrivals::Trace) return all;
  for (const auto& [arrival_s, input_len, output_len] : *load.trace)
    all["trace"].push_back({arrival_s, input_len, output_len});
  return all;
}

Json latency_limits_json(const LatencyLimits& limits) {
  Json all = Json::object();
  if (limits.first_token_s) all["first_token_s"] = *limits.first_token_s;
  if (limits.token_s) all["token_s"] = *limits.token_s;
  if (limits.percentile) all["percentile"] = *limits.percentile;
  return all;
}

Json pool_json(const Pool& pool) {
  return {{"replicas", pool.replicas},
          {"max_batched_tokens", pool.limits.batched_tokens},
          {"max_sequences", pool.limits.sequences},
          {"memory_share", pool.limits.memory_share}};
}

std::shared_ptr<const std::vector<ServedRequest>> read_trace_rows(const JsonNode& node) {
  const std::vector<JsonNode> rows = node.items();
  if (rows.empty() || length(rows) > kMaxRequests)
    node.fail(fmt::format("has {} requests", rows.size()),
              fmt::format("give between 1 and {}", kMaxRequests));
  std::vector<ServedRequest> trace;
  trace.reserve(rows.size());
  for (const JsonNode& row : rows) {
    const std::vector<JsonNode> cells = row.items();
    if (cells.size() != 3)
      row.fail("is no request", "write [arrival in seconds, input length, output length]");
    const double arrival_s = cells[0].number(0, kLongestTime);
    if (!trace.empty() && arrival_s < trace.back().arrival_s)
      row.fail("arrives before the request above it", "sort the requests by their arrival");
    trace.push_back({arrival_s, cells[1].integer(1, kMaxSeqLen), cells[2].integer(1, kMaxSeqLen)});
  }
  return std::make_shared<const std::vector<ServedRequest>>(std::move(trace));
}

Load read_load(const JsonNode& node, const Inference& lengths) {
  node.refuse_slips({"arrivals"});
  Load load{.arrivals = node["arrivals"].choice<Arrivals>(),
            .input_len = lengths.input_len,
            .output_len = lengths.output_len};
  std::vector<std::string> keys = {"arrivals", "requests", "length_spread", "shared_prefix",
                                   "seed"};
  if (load.arrivals == Arrivals::Closed) keys.emplace_back("concurrency");
  if (load.is_open()) keys.emplace_back("request_rate");
  if (load.arrivals == Arrivals::Trace) keys.emplace_back("trace");
  node.allow_keys(keys);
  if (load.arrivals == Arrivals::Closed) load.users = node["concurrency"].count(1, kMaxRequests);
  if (load.is_open()) load.rate = node["request_rate"].number(1 / kLongestTime, kMaxRequestRate);
  if (load.arrivals == Arrivals::Trace) load.trace = read_trace_rows(node["trace"]);
  if (load.arrivals == Arrivals::Burst || node.has("requests"))
    load.requests = node["requests"].integer(1, load.trace ? length(*load.trace) : kMaxRequests);
  if (const auto spread = node.find("length_spread")) load.length_spread = spread->number(0, 1);
  if (const auto prefix = node.find("shared_prefix")) load.shared_prefix = prefix->number(0, 1);
  if (const auto seed = node.find("seed")) {
    load.seed = seed->value().is_number_unsigned()
                    ? seed->value().get<std::uint64_t>()
                    : seed->integer(0, std::numeric_limits<std::int64_t>::max());
  }
  return load;
}

Speculation read_speculation(const JsonNode& node) {
  node.allow_keys({"draft_tokens", "acceptance"});
  return {node["draft_tokens"].count(0, kMaxDraftTokens), node["acceptance"].number(0, 1)};
}

LatencyLimits read_latency_limits(const JsonNode& node) {
  node.allow_keys({"first_token_s", "token_s", "percentile"});
  LatencyLimits limits;
  if (const auto limit = node.find("first_token_s"))
    limits.first_token_s = limit->number(1 / kLongestTime, kLongestTime);
  if (const auto limit = node.find("token_s"))
    limits.token_s = limit->number(1 / kLongestTime, kLongestTime);
  if (const auto percentile = node.find("percentile"))
    limits.percentile = percentile->number(0, 100);
  return limits;
}

Pool read_pool(const JsonNode& node, Plan server) {
  server.workload.inference.value().is_under_load = true;
  const int most = kMaxDevices / server.layout.devices();
  return {std::move(server),
          node["replicas"].count(1, most),
          {node["max_batched_tokens"].integer(1, kMaxSeqLen, Kilo::Binary),
           node["max_sequences"].count(1, kMaxGlobalBatch), node["memory_share"].number(1e-3, 1)}};
}

Pool read_prefill_pool(const JsonNode& node, const JsonNode& model, const Plan& decoding) {
  node.allow_keys({"replicas", "max_batched_tokens", "max_sequences", "memory_share", "server"});
  const JsonNode own = node["server"];
  own.allow_keys({"layout", "workload", "strategies", "shardings", "regathered", "cluster",
                  "headroom", "offered_devices"});
  Plan server = read_plan_of(own, model, kNewestPlanVersion);
  const Workload& workload = server.workload;
  if (!workload.inference || server.target->title != decoding.target->title ||
      workload.precision() != decoding.workload.precision() ||
      workload.inference->kv_dtype != inference_of(decoding.workload).kv_dtype)
    own["workload"].fail("differs from that of the decoding pool in its task, target or types",
                         kPlanServingAgain);
  return read_pool(node, std::move(server));
}

}  // namespace

Json serving_plan_json(const ServingPlan& plan) {
  Json serving = {{"load", load_json(plan.load)}, {"limits", latency_limits_json(plan.limits)}};
  if (plan.speculation.draft_tokens > 0)
    serving["speculation"] = {{"draft_tokens", plan.speculation.draft_tokens},
                              {"acceptance", plan.speculation.acceptance}};
  serving["decode"] = pool_json(plan.decode);
  if (plan.prefill) {
    Json server = plan_json(plan.prefill->server);
    for (const char* key : {"format", "format_version", "model"}) server.erase(key);
    server["workload"]["task"] = "serve";
    serving["prefill"] = pool_json(*plan.prefill);
    serving["prefill"]["server"] = std::move(server);
  }
  serving["cluster"] = cluster_json(plan.cluster);

  Json own = plan_json(plan.decode.server);
  own["format_version"] = kNewestPlanVersion;
  own["workload"].update({{"task", "serve"},
                          {"input_len", plan.load.input_len},
                          {"output_len", plan.load.output_len}});
  // What a reader looks for comes before the long lists.
  Json document;
  for (const auto& [key, value] : own.items()) {
    document[key] = std::move(value);
    if (key == "workload") document["serving"] = serving;
  }
  return document;
}

bool is_serving_plan(const JsonNode& document) {
  const Json::json_pointer task("/workload/task");
  const Json& value = document.value();
  return value.contains(task) && value[task].is_string() &&
         document["workload"]["task"].word() == "serve";
}

ServingPlan read_serving_plan(const JsonNode& document) {
  Plan server = read_plan(document);
  if (!is_serving_plan(document))
    document["workload"]["task"].fail("is not serve", "make the plan with `plan --task serve`");
  const JsonNode node = document["serving"];
  node.allow_keys({"load", "limits", "speculation", "decode", "prefill", "cluster"});
  node["decode"].allow_keys({"replicas", "max_batched_tokens", "max_sequences", "memory_share"});
  const Load load = read_load(node["load"], inference_of(server.workload));
  ServingPlan plan{.decode = read_pool(node["decode"], std::move(server)),
                   .cluster = read_cluster(node["cluster"]),
                   .load = load};
  if (const auto prefill = node.find("prefill"))
    plan.prefill = read_prefill_pool(*prefill, document["model"], plan.decode.server);
  if (const auto speculation = node.find("speculation"))
    plan.speculation = read_speculation(*speculation);
  if (const auto limits = node.find("limits")) plan.limits = read_latency_limits(*limits);
  if (plan.devices() > plan.cluster.devices)
    node["decode"]["replicas"].fail(
        fmt::format("makes the pools take {} GPUs, but serving.cluster has {}", plan.devices(),
                    plan.cluster.devices),
        kPlanServingAgain);
  return plan;
}

}  // namespace tp_plan
