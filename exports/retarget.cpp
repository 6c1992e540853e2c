#include "exports/retarget.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cost/targets.hpp"
#include "exports/launch.hpp"
#include "exports/plan_facts.hpp"
#include "models/graph_reader.hpp"
#include "models/inference.hpp"
#include "planner/obstacles.hpp"
#include "planner/search/search.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

void require_choices(const Plan& plan) {
  const Layout& layout = plan.layout;
  const Cluster& cluster = plan.cluster;
  const auto require = [&](bool matters, std::vector<std::string> LayoutRules::* list,
                           const char* choice, std::string_view word) {
    if (!matters || target_allows(cluster, list, word)) return;
    throw Obstacle(fmt::format("{} is {}, where it has only {}", choice, word,
                               join(cluster.target->rules.*list)));
  };
  require(layout.pp > 1, &LayoutRules::schedules, "the schedule", name_of(layout.schedule));
  require(layout.zero > 0, &LayoutRules::zero, "ZeRO's stage", std::to_string(layout.zero));
  require(true, &LayoutRules::recompute, "recomputation", name_of(layout.recompute()));
  require(layout.cp > 1, &LayoutRules::cp_exchanges, "cp's exchange", name_of(layout.cp_exchange));
  const LayoutRules& rules = cluster.target->rules;
  if (!rules.hybrid_zero && layout.zero > 0 && layout.zero_shards != layout.replicas())
    throw Obstacle(fmt::format("ZeRO shares state out over {} of the {} replicas, and not over all",
                               layout.zero_shards, layout.replicas()));
  if (const auto fault =
          sequence_parallel_obstacle(plan.graph, plan.workload, layout, plan.sequence_parallel());
      !fault.empty())
    throw Obstacle(fault);
}

/// The target's own strategies on the plan's mesh.
Plan usual_splits(const Plan& plan) {
  const Layout& layout = plan.layout;
  // Without the padding of another target's vocabulary.
  Graph graph = read_graph({*plan.graph.document, plan.graph.name});
  SearchRequest request{
      plan.workload.inference ? for_inference(std::move(graph), "the plan") : std::move(graph),
      plan.cluster,
      plan.workload,
      {.dp = layout.dp, .tp = layout.tp(), .pp = layout.pp},
      1};
  Pins& pins = request.pins;
  if (plan.graph.has_experts()) {
    pins.ep = layout.ep;
    pins.expert_tp = layout.expert_tp;
  }
  if (!plan.workload.inference) {
    pins.cp = layout.cp;
    pins.cp_exchange = layout.cp_exchange;
    pins.micro_batch = plan.micro_batch();
    pins.sequence_parallel = plan.sequence_parallel();
    pins.zero = layout.zero;
    pins.recompute = layout.recompute();
    pins.schedule = layout.schedule;
    pins.virtual_stages = layout.virtual_stages();
  }
  try {
    SearchResult found = search(request);
    return found.ranked.empty() ? smallest_plan(request).plan : std::move(found.ranked[0].plan);
  } catch (const InputError& error) {
    throw Obstacle(problem_of(error));
  }
}

}  // namespace

void require_target_rules(const Plan& plan) {
  for (const std::string& fault :
       {target_obstacle(plan.graph, plan.cluster, plan.workload, plan.layout),
        mesh_obstacle(plan.graph, plan.cluster, plan.layout)}) {
    if (!fault.empty()) throw Obstacle(fault);
  }
  if (!plan.workload.inference) require_choices(plan);
  require_column_then_row(plan);
}

Plan retargeted(const Plan& plan, const std::string& target) {
  Plan moved = plan;
  moved.cluster = running(plan.cluster, {.name = target});
  require_target_rules(moved);
  if (plan.cluster.device.kind == DeviceKind::Cpu) return moved;
  Plan usual = usual_splits(moved);
  Layout layout = plan.layout;
  layout.tp_axes = usual.layout.tp_axes;
  moved = with_layout(std::move(usual), moved.cluster, plan.workload, std::move(layout));
  if (const std::string fault = plan_obstacle(moved); !fault.empty()) throw Obstacle(fault);
  return moved;
}

}  // namespace tp_plan
