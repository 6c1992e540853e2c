#include "commands/compare/launched_run.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "commands/compare/plan_as_facts.hpp"
#include "cost/hardware/cluster_presets.hpp"
#include "exports/export_plan.hpp"
#include "io/plain_text.hpp"
#include "planner/fast_settings.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

[[noreturn]] void refuse_other_job(const TrainingRecord& record,
                                   const std::vector<std::string>& differences) {
  throw InputError(
      fmt::format("{}: is {}, but of another job than the plan's: {}", record.path, record.title,
                  join(differences, "; ")),
      record.arguments.empty()
          ? "name the plan that was launched, or make it with `tp-plan plan` and those values"
          : "name the plan that was launched; or leave the plan out and name the cluster, as this "
            "log states its own model and layout");
}

/// The product without its variant, such as "A100". Empty for a GPU that has no preset.
std::string product_of(const std::string& gpu) {
  const std::optional<std::string> preset = canonical_preset(gpu);
  if (!preset) return "";
  const std::string name = preset_cluster(*preset, 1).device.name;
  return name.starts_with("RTX") ? name : name.substr(0, name.find(' '));
}

/// A rate alone fits any batch. With the time stamps, it gives the size of a step.
void state_size_by_clock(TrainingRecord& record) {
  if (!record.steps || !record.steps->units_by_clock) return;
  const double units = *record.steps->units_by_clock;
  // The clock also runs while the trainer's own timer stands, as it loads data.
  constexpr double kUntimed = 1.25;
  constexpr double kNoise = 1.05;
  if (!record.job.contains(JobFact::GlobalBatch))
    record.state(record.unit == PaceUnit::Sample ? JobFact::GlobalBatch : JobFact::GpuTokens,
                 JobValue::about(units, units / kUntimed, units * kNoise));
}

double units_in_step(const JobFacts& planned, PaceUnit unit) {
  if (unit == PaceUnit::Step) return 1;
  return planned.at(unit == PaceUnit::Sample ? JobFact::GlobalBatch : JobFact::GpuTokens).most;
}

void add_trace_differences(const Plan& plan, const TracedWork& work,
                           std::vector<std::string>& differences) {
  const auto attends = [](const Operator& op) { return op.kind == OpKind::Attention; };
  if (work.is_convolutional) {
    differences.emplace_back(
        "its kernels are the convolutions and batch norms of a convolutional network");
  } else if (work.is_whole_step && std::ranges::any_of(plan.graph.ops, attends) &&
             !work.seconds.contains("attention") && !work.seconds.contains("softmax")) {
    differences.emplace_back("it has no kernel of attention");
  }
  if (work.exchanges_experts && plan.layout.ep * plan.layout.expert_tp == 1)
    differences.emplace_back("it sends tokens to other ranks' experts, and the plan does not");
}

/// A record may say nothing of its model, but no GPU is faster than its peak.
void check_speed_is_possible(const Plan& plan, const TrainingRecord& record, double step_s) {
  const double peak = std::ranges::max(plan.cluster.device.peak_flops);
  const double least_s = plan.flops_per_step() / (peak * plan.layout.devices());
  if (plan.workload.is_padded() || step_s >= least_s) return;
  refuse_other_job(record, {fmt::format("a step took {}, and the plan's takes {} at the GPUs' peak",
                                        format_seconds(step_s), format_seconds(least_s))});
}

/// GEMMs are the best known of all kernels, so their time tells the amount of work.
void check_traced_gemms(const Plan& plan, const TrainingRecord& record, const TracedWork& work) {
  const std::vector<TimeShare> shares = evaluate(plan).prediction.shares;
  const auto predicted = std::ranges::find(shares, "matmul", &TimeShare::name);
  if (predicted == shares.end() || plan.workload.is_padded()) return;
  const double traced_s = work.seconds.contains("matmul") ? work.seconds.at("matmul") : 0;
  constexpr double kMostOff = 3;
  if (traced_s < kMostOff * predicted->seconds && predicted->seconds < kMostOff * traced_s) return;
  refuse_other_job(record,
                   {fmt::format("its GEMMs take {} in a step, and the plan's {}",
                                format_seconds(traced_s), format_seconds(predicted->seconds))});
}

/// `export --to` launches a plan on other software than its own target. `generic` stands for any
/// trainer, whatever its log looks like.
Plan under_recorded_target(Plan plan, TrainingRecord& record) {
  const std::string own = plan.target->name;
  if (record.targets.empty() && plan.target->traits.own_backend)
    record.caveats.emplace_back("The plan is for native, whose kernels are not PyTorch's.");
  if (record.targets.empty() || own == "generic" || std::ranges::count(record.targets, own) > 0)
    return plan;
  const std::string& target = record.targets.front();
  try {
    Plan moved = launched_plan(plan, target);
    record.caveats.push_back(
        fmt::format("The plan is for {}, so it is predicted again as `export --to {}` launches it.",
                    own, target));
    return moved;
  } catch (const Obstacle& obstacle) {
    refuse_other_job(record, {fmt::format("the plan is for {}, and {} cannot run it: {}", own,
                                          target, obstacle.what())});
  }
}

void note_other_settings(const Plan& plan, TrainingRecord& record) {
  // A setting that can be pinned may not act on this layout, and then does not matter.
  std::map<std::string, std::string> planned = settings_in_effect(plan);
  for (const auto& [key, word] : plan.target->settings) {
    if (std::ranges::count(plan.target->rules.settable, key) == 0) planned.emplace(key, word);
  }
  std::vector<std::string> others;
  for (const auto& [key, word] : record.settings) {
    if (planned.contains(key) && planned[key] != word)
      others.push_back(fmt::format("{}={}", key, word));
  }
  if (!others.empty())
    record.caveats.push_back(fmt::format("It ran with {}, unlike the plan.", join(others)));
}

MemoryReading reading_of(const LoggedMemory& memory, const Layout& layout) {
  MemoryReading reading{memory.bytes,
                        memory.is_reserved ? MemoryCounter::Reserved : MemoryCounter::Allocated};
  if (memory.ranks.empty() || layout.pipelines_inside) return reading;
  // One node's output may have only the ranks of one stage.
  const auto [lowest, highest] = std::ranges::minmax(memory.ranks);
  if (highest < layout.stage_size()) reading.stage = StageChoice::First;
  if (lowest >= layout.devices() - layout.stage_size()) reading.stage = StageChoice::Last;
  return reading;
}

}  // namespace

void check_recorded_gpus(const Cluster& cluster, TrainingRecord& record) {
  const DeviceSpec& device = cluster.device;
  const std::string theirs = record.gpu.empty() ? "" : product_of(record.gpu);
  const std::string ours = product_of(device.name);
  if (device.kind != DeviceKind::Gpu || (!theirs.empty() && !ours.empty() && theirs != ours))
    throw InputError(fmt::format("{}: ran on {}, but {} has {}", record.path,
                                 record.gpu.empty() ? "GPUs" : shortened(record.gpu, 60),
                                 cluster.name, device.name),
                     "plan for the GPUs that it ran on, or give them to `compare` as --cluster");
  constexpr double kSameMemory = 0.1;
  if (record.gpu_bytes > 0 &&
      std::abs((record.gpu_bytes / static_cast<double>(device.memory_bytes)) - 1) > kSameMemory)
    record.caveats.push_back(fmt::format("Its GPU has {}, but the {} has {}.",
                                         format_bytes(std::llround(record.gpu_bytes)), device.name,
                                         format_bytes(device.memory_bytes)));
  const auto gpus = record.job.find(JobFact::Gpus);
  if (record.gpus_per_node == 0 || gpus == record.job.end()) return;
  const int in_host = host_size(cluster);
  if (record.gpus_per_node != std::min<double>(in_host, gpus->second.most))
    record.caveats.push_back(
        fmt::format("It ran with {} GPUs in a node, but the prediction is for {}. A cluster file "
                    "can state the nodes' size.",
                    record.gpus_per_node, in_host));
}

LaunchedRun launched_run(Plan plan, TrainingRecord& record) {
  if (plan.workload.inference)
    refuse_other_job(record, {"it trains, and the plan is for inference"});
  state_size_by_clock(record);
  const JobFacts planned = facts_of_plan(plan);
  std::vector<std::string> differences;
  std::vector<std::string> checked;
  if (record.work) add_trace_differences(plan, *record.work, differences);
  for (const auto& [fact, value] : record.job) {
    const auto own = planned.find(fact);
    if (own == planned.end()) continue;
    checked.emplace_back(name_of(fact));
    if (value.agrees_with(own->second)) continue;
    differences.push_back(fmt::format("{} {}{}, not {}", name_of(fact),
                                      value.least < value.most ? "about " : "", value.text,
                                      own->second.text));
  }
  if (!differences.empty()) refuse_other_job(record, differences);
  check_recorded_gpus(plan.cluster, record);
  LaunchedRun run{under_recorded_target(std::move(plan), record),
                  {.fitted = !record.ran_out_of_memory()},
                  std::move(checked)};
  note_other_settings(run.plan, record);
  if (record.memory) run.observed.memory = reading_of(*record.memory, run.plan.layout);
  if (!record.steps || (record.work && !record.work->is_whole_step)) return run;
  const double step_s = record.steps->unit_s * units_in_step(planned, record.unit);
  run.observed.time_s = step_s;
  check_speed_is_possible(run.plan, record, step_s);
  if (record.work) check_traced_gemms(run.plan, record, *record.work);
  return run;
}

}  // namespace tp_plan
