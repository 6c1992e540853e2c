#include "planner/search/capacity/servers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/error.hpp"
#include "planner/obstacles.hpp"
#include "planner/search/layouts.hpp"
#include "planner/search/scopes.hpp"
#include "planner/search/serving/batches.hpp"
#include "planner/search/strategies/inner_search.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

/// Strategies are chosen for so many sequences, as a server under a load has many.
constexpr int kSequencesOfStrategies = 64;

[[noreturn]] void refuse_server(const ServerShape& shape, const std::string& obstacle) {
  throw InputError(fmt::format("no server can have tp={} pp={} dp={} ep={} expert-tp={}: {}",
                               shape.tp, shape.pp, shape.dp, shape.ep, shape.expert_tp, obstacle),
                   "change one of these degrees, or leave it to the search");
}

}  // namespace

ServerShape shape_of(const Layout& layout) {
  return {layout.tp(), layout.pp, layout.dp, layout.ep, layout.expert_tp};
}

PoolShape stated_pool(const PoolPins& pins, bool has_experts) {
  ServerShape server{.tp = pins.tp.value_or(1), .pp = pins.pp.value_or(1)};
  const int dp = pins.dp.value_or(1);
  if (has_experts) {
    server.ep = pins.ep.value_or(std::max(1, server.tp / pins.expert_tp.value_or(server.tp)));
    server.expert_tp = pins.expert_tp.value_or(std::max(1, server.tp / server.ep));
    const std::int64_t span = std::int64_t{server.ep} * server.expert_tp;
    if (span % server.tp != 0 || std::int64_t{server.tp} * dp % span != 0)
      throw InputError(
          fmt::format("ep × expert-tp is {}, where tp is {} and dp is {}", span, server.tp, dp),
          "it must be a multiple of tp, and divide tp × dp");
    server.dp = static_cast<int>(span / server.tp);
  }
  const std::int64_t replicas = std::int64_t{pins.replicas.value_or(1)} * (dp / server.dp);
  if (static_cast<double>(replicas) * server.tp * server.pp * server.dp > kMaxDevices)
    throw InputError(fmt::format("the pool has more than {} devices", kMaxDevices),
                     "lower its degrees or its replicas");
  return {server, static_cast<int>(replicas)};
}

EngineLimits with_pins(EngineLimits limits, const EnginePins& pins) {
  return {pins.batched_tokens.value_or(limits.batched_tokens),
          pins.sequences.value_or(limits.sequences),
          pins.memory_share.value_or(limits.memory_share)};
}

Layout ServerPlans::layout_of(const ServerShape& shape) const {
  Layout layout{shape.dp, conventional_mesh(request_.graph, request_.target, shape.tp)};
  layout.pp = layout.micro_batches = shape.pp;
  layout.ep = shape.ep;
  layout.expert_tp = shape.expert_tp;
  layout.pipelines_inside = orders_pipelines_inside(request_.target, layout);
  return layout;
}

std::string ServerPlans::obstacle(const ServerShape& shape) const {
  if (shape.devices() > request_.cluster.devices)
    return fmt::format("that takes more than the cluster's {} devices", request_.cluster.devices);
  if (shape.pp > total_layers(request_.graph)) return "there are more stages than layers";
  const Layout layout = layout_of(shape);
  const std::string own = serving_obstacle(request_.graph, layout);
  return own.empty() ? launch_rule_against(layout, false, request_) : own;
}

const Plan& ServerPlans::solved(const Layout& layout) {
  if (const auto known = solved_.find(layout.tp()); known != solved_.end()) return known->second;
  // One replica that holds all experts, so that the strategies do not depend on the other degrees.
  Layout alone{1, layout.tp_axes};
  if (request_.graph.has_experts()) alone.expert_tp = alone.tp();
  Workload workload = request_.workload;
  workload.global_batch = kSequencesOfStrategies;
  InnerSearch inner(
      request_,
      empty_plan(request_.graph, on_same_hosts(request_.cluster, alone.tp()), request_.target,
                 workload, batched(alone, workload, request_.target, workload.global_batch)));
  if (!inner.obstacle().empty()) refuse_server(shape_of(layout), inner.obstacle());
  const std::optional<Solution> fastest = inner.solver({}).fastest_within(INFINITY);
  if (!fastest) refuse_server(shape_of(layout), "its operators cannot be split so");
  return solved_.emplace(layout.tp(), inner.plan_for(*fastest)).first->second;
}

Plan ServerPlans::plan(const ServerShape& shape) {
  if (const std::string own = obstacle(shape); !own.empty()) refuse_server(shape, own);
  Layout layout = layout_of(shape);
  for (const int layers : conventional_chunks(request_.graph, shape.pp, request_.target->traits))
    layout.chunks.push_back({layers});
  Workload workload = request_.workload;
  workload.global_batch = shape.dp * shape.pp;
  workload.inference.value().is_under_load = true;
  Plan server = with_layout(solved(layout), on_same_hosts(request_.cluster, shape.devices()),
                            workload, batched(layout, workload, request_.target, shape.pp));
  if (const std::string rule = request_.pins.was_run ? "" : target_refusal(server); !rule.empty())
    refuse_server(shape, rule);
  return server;
}

}  // namespace tp_plan
