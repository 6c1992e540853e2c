#include "exports/plan_facts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/arithmetic.hpp"
#include "exports/launch.hpp"
#include "planner/fast_settings.hpp"
#include "planner/search/strategies/strategy_names.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

/// Megatron's split of the operator, "row" or "column"; empty if it may be split in any way.
std::string_view usual_split(const Graph& graph, const Operator& op) {
  const std::string& name = graph.tensors[op.output].name;
  if (op.kind != OpKind::Linear) return "";
  if (name == "attention_out" || name == "down") return "row";
  return name == "q" || name == "k" || name == "v" || name == "gate" || name == "up" ? "column"
                                                                                     : "";
}

}  // namespace

std::vector<int> config_layers(const Layout& layout, const TransformerSpec& spec) {
  std::vector<int> counts = decoder_layers(layout);
  int left = length(spec.layers);
  for (int& count : counts) {
    count = std::min(count, left);
    left -= count;
  }
  return counts;
}

Recompute uniform_recompute(const Plan& plan) {
  const Recompute most = plan.layout.recompute();
  for (const auto& chunk : segments_of(plan.graph, plan.layout.chunks)) {
    for (const Segment& segment : chunk) {
      if (segment.recompute == most || !can_recompute(plan.graph, segment.run.block)) continue;
      throw Obstacle(fmt::format("recompute={} treats some layers otherwise than the rest",
                                 recompute_text(plan.graph, plan.layout)),
                     {.recompute = most});
    }
  }
  return most;
}

std::string workload_step(const Plan& plan) {
  const Workload& workload = plan.workload;
  if (workload.inference)
    return fmt::format("The plan is for {}, with {} sequences of {} tokens on a replica.",
                       name_of(workload.precision()), plan.replica_batch(), workload.seq_len + 1);
  return fmt::format("The plan is for {} in {}, with micro-batches of {} × {} tokens.",
                     name_of(workload.optimizer), name_of(workload.precision()), plan.micro_batch(),
                     workload.seq_len);
}

bool has_pipelines_inside(const Layout& layout) {
  return layout.pipelines_inside && layout.pp > 1 && layout.replicas() > 1;
}

void require_column_then_row(const Plan& plan) {
  const Graph& graph = plan.graph;
  for (int index = 0; plan.layout.tp() > 1 && index < length(graph.ops); ++index) {
    const Operator& op = graph.ops[index];
    const std::string_view usual = usual_split(graph, op);
    const std::string own = strategy_name(plan, index);
    // Where tp is above the KV heads, a second axis repeats the keys and values.
    if (usual.empty() || own == usual) continue;
    const std::string& name = graph.tensors[op.output].name;
    if ((name == "k" || name == "v") &&
        graph.shape_of(graph.tensors[op.inputs[1]].dims)[0] < plan.layout.tp())
      continue;
    throw Obstacle(fmt::format("{} has the strategy {}, where only {} can be had",
                               graph.full_name(op.output), own, usual));
  }
}

std::vector<std::string> column_then_row_pins(const Graph& graph) {
  std::vector<std::string> pins;
  std::set<std::string> named;
  for (const Operator& op : graph.ops) {
    const std::string& name = graph.tensors[op.output].name;
    const std::string_view usual = usual_split(graph, op);
    if (!usual.empty() && named.insert(name).second)
      pins.push_back(fmt::format("{}={}", name, usual));
  }
  return pins;
}

void check_no_mtp(const TransformerSpec& spec, std::string_view why) {
  if (spec.mtp_depth > 0)
    throw Obstacle(fmt::format(
        "the model has layers of multi-token prediction, which {}; plan it without --mtp", why));
}

void check_pinned_settings(Platform platform, const Workload& workload) {
  if (const auto fault = setting_fault(platform, workload)) throw Obstacle(fault->problem);
}

void check_no_tp_overlap_on_amd(const Workload& workload, const DeviceSpec& device) {
  if (workload.tp_overlap && device.is_amd())
    throw Obstacle("its overlap of tp's collectives is written for NVLink, and the GPU is AMD's",
                   {.tp_overlap = false});
}

}  // namespace tp_plan
