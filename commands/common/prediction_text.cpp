#include "commands/common/prediction_text.hpp"

#include <fmt/format.h>

#include <map>

#include "commands/common/table.hpp"
#include "planner/confidence.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

/// The breakdown of prefill or of a decode step. Communication is listed in full, even where it
/// overlaps with compute.
std::string pass_text(const std::string& title, double seconds,
                      const std::vector<TimeShare>& shares, const char* rest) {
  if (shares.empty()) return "";
  Table table("<>><");
  double left_s = seconds;
  const auto add = [&](const std::string& name, double part_s) {
    table.add({name, format_seconds(part_s), percent(part_s / seconds), bar(part_s / seconds)});
  };
  for (const TimeShare& share : shares) {
    add(share.name, share.seconds);
    left_s -= share.seconds;
  }
  if (left_s > seconds * 1e-6) add(rest, left_s);
  return fmt::format("\n{}: {}\n{}", title, format_seconds(seconds), table.text());
}

std::string passes_text(const GenerationTimes& times, bool has_stages) {
  const char* const rest = has_stages ? "waiting for other stages" : "waiting for other ranks";
  return pass_text("Time to the batch's first tokens", times.first_token_s, times.prefill_shares,
                   rest) +
         pass_text("Time for each later token", times.token_s, times.token_shares, rest);
}

std::string stage_gpus(const Plan& plan, int stage) {
  const auto [stages, stride] = plan.layout.stages();
  const int last_rank = plan.cluster.devices - ((stages - 1 - stage) * stride) - 1;
  return part_of(plan.cluster, stage * stride, last_rank).device.name;
}

std::string levels_text(const std::map<Recompute, int>& of_level) {
  std::vector<std::string> levels;
  levels.reserve(of_level.size());
  for (const auto& [level, count] : of_level)
    levels.push_back(fmt::format("{} {}", count, name_of(level)));
  return levels.empty() ? "-" : join(levels);
}

}  // namespace

std::string time_text(const Plan& plan, const Prediction& prediction) {
  if (prediction.generation)
    return passes_text(*prediction.generation, prediction.stages.size() > 1);
  Table table("<>><");
  const auto add = [&](const std::string& name, double seconds) {
    const double share = seconds / prediction.step_time_s;
    if (seconds > 0) table.add({name, format_seconds(seconds), percent(share), bar(share)});
  };
  for (const TimeShare& share : prediction.shares) {
    if (!share.communicates) add(share.name, share.seconds);
  }
  add(prediction.stages.size() > 1 ? "pipeline bubble" : "waiting for other ranks",
      prediction.bubble_s);
  add("exposed communication", prediction.exposed_communication_s);
  for (const TimeShare& share : prediction.shares) {
    if (!share.communicates) continue;
    table.add({"  " + share.name, format_seconds(share.seconds), "",
               fmt::format("{}for {} in {}", plan.target->traits.static_arena ? "in all, " : "",
                           format_bytes(static_cast<std::int64_t>(share.wire_bytes)),
                           counted(share.calls, "call"))});
  }
  if (!plan.target->traits.static_arena && prediction.exposed_communication_s > 0)
    table.add_line("  Some of what the target hides is left out of these.");
  return fmt::format("\nTime: {} a step\n{}", format_seconds(prediction.step_time_s), table.text());
}

std::string memory_text(const Plan& plan, const Prediction& prediction) {
  const StageMemory& stage = prediction.fullest_stage();
  Table table("<>><");
  const auto add = [&](std::string_view name, std::int64_t bytes) {
    const double share = static_cast<double>(bytes) / static_cast<double>(stage.needed_bytes());
    if (bytes > 0) table.add({std::string(name), format_bytes(bytes), percent(share), bar(share)});
  };
  for (std::size_t kind = 0; kind < stage.by_kind.size(); ++kind)
    add(replace_all(names_of<MemoryKind>()[kind], "kv_", "KV "), stage.by_kind[kind]);
  add(plan.target->traits.static_arena ? "idle in the arena" : "allocator's fragments",
      stage.reserved_bytes - stage.cached_bytes + stage.headroom_bytes - stage.allocated_bytes);
  add("context, communicators", stage.device_bytes - stage.reserved_bytes);
  if (stage.device_bytes > stage.needed_bytes())
    table.add_line(fmt::format("{} may show {}, with blocks that the allocator frees on demand.",
                               plan.cluster.device.is_amd() ? "rocm-smi" : "nvidia-smi",
                               format_bytes(stage.device_bytes)));
  if (const StageMemory& most =
          *std::ranges::max_element(prediction.stages, {}, &StageMemory::host_bytes);
      most.host_bytes > 0 && plan.cluster.device.kind == DeviceKind::Gpu) {
    const int ranks = ranks_on_host(plan.cluster);
    table.add_line(fmt::format(
        "On the host: {} of the {} of a machine's RAM that a job may use; see --host-memory.",
        format_bytes(most.host_bytes * ranks), format_bytes(most.host_capacity_bytes * ranks)));
  }
  if (is_near_limit(plan, prediction)) {
    table.add_line(fmt::format("Near the limit: {} is spare, where {} should be.",
                               format_bytes(stage.spare_bytes()),
                               format_bytes(headroom_bytes(plan, prediction, stage))));
  }
  return fmt::format("\nMemory: {} of {} on the fullest device\n{}",
                     format_bytes(stage.needed_bytes()), format_bytes(prediction.capacity_bytes),
                     table.text());
}

std::string stages_text(const Plan& plan, const Prediction& prediction) {
  const Layout& layout = plan.layout;
  if (layout.pp == 1) return "";
  const std::vector<std::vector<Segment>> chunks = segments_of(plan.graph, layout.chunks);
  const std::vector<std::vector<int>> chunks_by_stage = layout.chunks_by_stage();
  const bool is_mixed = !plan.cluster.groups.empty();
  Table table("><<<>");
  table.add({"stage", is_mixed ? "GPU" : "", "layers", plan.workload.inference ? "" : "recomputed",
             "memory"});
  for (int stage = 0; stage < layout.pp; ++stage) {
    std::map<int, int> of_block;
    std::map<Recompute, int> of_level;
    for (const int chunk : chunks_by_stage[stage]) {
      for (const auto& [run, recompute] : chunks[chunk]) {
        of_block[run.block] += run.count;
        if (recompute != Recompute::None) of_level[recompute] += run.count;
      }
    }
    std::vector<std::string> layers;
    for (const int block : plan.graph.blocks_in_order()) {
      const std::string& name = plan.graph.blocks[block].name;
      if (of_block.contains(block))
        layers.push_back(plan.graph.layer_count(block) == 1
                             ? name
                             : fmt::format("{} × {}", of_block[block], name));
    }
    table.add({std::to_string(stage), is_mixed ? stage_gpus(plan, stage) : "", join(layers),
               plan.workload.inference ? "" : levels_text(of_level),
               format_bytes(prediction.stages[stage].needed_bytes())});
  }
  const char* const order = layout.pipelines_inside ? "each pipeline's ranks are consecutive"
                                                    : "each stage's ranks are consecutive";
  return fmt::format("\nPipeline: {}, micro-batches: {}; {}\n{}",
                     plan.workload.inference ? "decoding" : schedule_text(layout),
                     layout.micro_batches, order, table.text());
}

std::string overflow_text(const Prediction& prediction) {
  const std::int64_t excess = -prediction.fullest_stage().spare_bytes();
  if (excess <= 0) return "more of the host's memory than there is";
  // After a run has failed for lack of memory, the capacity is set to one byte below what that plan
  // needed.
  return excess == 1 ? "as much as a plan that ran out of memory"
                     : format_bytes(excess) + " too much on each device";
}

}  // namespace tp_plan
