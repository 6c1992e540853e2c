#include "exports/retarget.hpp"

#include <nlohmann/json.hpp>

#include "exports/launch.hpp"
#include "exports/plan_facts.hpp"
#include "models/graph_reader.hpp"
#include "models/inference.hpp"
#include "planner/measured_plans.hpp"
#include "planner/obstacles.hpp"
#include "planner/search/search.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {

Plan usual_splits(const Plan& plan, bool sequence_parallel) {
  // Read the graph again, to undo the previous target's padding of the vocabulary.
  Graph graph = read_graph({*plan.graph.document, plan.graph.name});
  if (plan.workload.inference) graph = for_inference(std::move(graph), "the plan");
  SearchRequest request = pinned_to(measured_layout_of(plan).launch,
                                    {std::move(graph), plan.cluster, plan.target, plan.workload});
  if (request.pins.sequence_parallel) request.pins.sequence_parallel = sequence_parallel;
  try {
    SearchResult found = search(request);
    return found.ranked.empty() ? smallest_plan(request).plan : std::move(found.ranked[0].plan);
  } catch (const InputError& error) {
    throw Obstacle(problem_of(error));
  }
}

void require_target_rules(const Plan& plan) {
  if (const std::string fault = target_refusal(plan); !fault.empty()) throw Obstacle(fault);
  require_column_then_row(plan);
}

Plan retargeted(const Plan& plan, const SharedTarget& target) {
  Plan moved = plan;
  moved.target = target;
  if (!target->rules.either_order)
    moved.layout.pipelines_inside = orders_pipelines_inside(target, plan.layout);
  require_target_rules(moved);
  if (plan.cluster.device.kind == DeviceKind::Cpu) return moved;
  Plan usual = usual_splits(moved, plan.sequence_parallel());
  Layout layout = plan.layout;
  layout.tp_axes = usual.layout.tp_axes;
  moved = with_layout(std::move(usual), moved.cluster, plan.workload, std::move(layout));
  if (const std::string fault = plan_obstacle(moved); !fault.empty()) throw Obstacle(fault);
  return moved;
}

}  // namespace tp_plan
