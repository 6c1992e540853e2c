#include "planner/lowering/schedules/overlap.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace tp_plan {
namespace {

bool has_message_overlap(const Target& target, Schedule schedule) {
  return target.traits.overlaps_messages &&
         std::ranges::count(target.rules.schedules_with_overlap, name_of(schedule)) > 0;
}

bool has_experts_alone(const Graph& graph, const Block& block) {
  const auto has = [&](const auto& accepts) {
    return std::ranges::any_of(block.ops, [&](int op) { return accepts(graph.ops[op]); });
  };
  return has([](const Operator& op) { return op.kind == OpKind::Experts; }) &&
         !has([](const Operator& op) { return op.reads_other_tokens(); });
}

}  // namespace

std::string_view expert_overlap_obstacle(const Graph& graph, const Target& target,
                                         const Workload& workload) {
  if (!target.traits.overlaps_experts || workload.inference) return "expert_overlap is off";
  if (!graph.has_experts()) return "expert_overlap needs a model with experts";
  if (workload.dtype == DType::Fp32) return "expert_overlap needs bf16 or fp16";
  if (target.setting("moe_dispatcher") == "all-gather")
    return "expert_overlap needs a dispatcher other than all-gather";
  const auto is_unfit = [&](const Operator& op) {
    return std::ranges::count(target.rules.operators_without_expert_overlap,
                              info_of(op.kind).name) > 0;
  };
  const auto is_lone = [&](const Block& block) { return has_experts_alone(graph, block); };
  if (std::ranges::any_of(graph.ops, is_unfit) || std::ranges::any_of(graph.blocks, is_lone))
    return "expert_overlap needs plain layers of attention and experts";
  return {};
}

std::string_view expert_overlap_obstacle(const Graph& graph, const Target& target,
                                         const Workload& workload, const Layout& layout) {
  if (const std::string_view own = expert_overlap_obstacle(graph, target, workload); !own.empty())
    return own;
  if (layout.ep == 1) return "expert_overlap needs ep above 1";
  if (layout.micro_batches == 1) return "expert_overlap needs several micro-batches";
  if (layout.zero > 1) return "expert_overlap allows at most ZeRO 1";
  if (layout.recompute() == Recompute::Full) return "expert_overlap allows no full recomputation";
  return {};
}

Overlap overlap_of(const Graph& graph, const Target& target, const Workload& workload,
                   const Layout& layout) {
  Overlap overlap;
  if (layout.pp > 1 && !workload.inference) {
    if (target.traits.batches_messages) overlap.messaging = Messaging::Batched;
    if (has_message_overlap(target, layout.schedule)) overlap.messaging = Messaging::Overlapped;
  }
  overlap.pairs_passes = (layout.pp == 1 ? layout.schedule == Schedule::OneFOneB
                                         : info_of(layout.schedule).pairs_passes) &&
                         expert_overlap_obstacle(graph, target, workload, layout).empty();
  return overlap;
}

bool demands_expert_overlap(const Target& target) {
  return target.traits.overlaps_experts && target.stated.contains("expert_overlap");
}

std::string schedule_obstacle(const Target& target, Schedule schedule, int stages,
                              Recompute recompute) {
  if (stages == 1) return "";
  const ScheduleInfo& info = info_of(schedule);
  if (info.splits_backward && target.traits.retains_graph && recompute != Recompute::None)
    return fmt::format(
        "the schedule {} allows no recomputation, which it would repeat for each weight",
        info.name);
  if (!info.pairs_passes && demands_expert_overlap(target))
    return fmt::format("expert_overlap does not work under the schedule {}", info.name);
  if (has_message_overlap(target, schedule)) return "";
  if (target.traits.overlaps_messages && target.stated.contains("pipeline_overlap"))
    return fmt::format("pipeline_overlap does not work under the schedule {}", info.name);
  if (info.interleaves && stages < target.rules.least_blocking_interleaved_pp)
    return fmt::format("interleaving without pipeline_overlap needs at least {} stages",
                       target.rules.least_blocking_interleaved_pp);
  return "";
}

}  // namespace tp_plan
