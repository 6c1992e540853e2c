#include "planner/search/layer_profile.hpp"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <ranges>
#include <utility>

#include "core/arithmetic.hpp"
#include "planner/lowering/boundaries.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/lowering/schedules/overlap.hpp"
#include "simulator/liveness.hpp"
#include "simulator/paired_passes.hpp"
#include "simulator/timeline.hpp"

namespace tp_plan {
namespace {

/// Adds the loop's buffers in activation slots to `work`. Each counts for the layer that reads it
/// last.
void add_slot_bytes(const Loop& loop, Phase phase, const StageProgram& stage_program,
                    std::vector<bool>& counted, LayerWork& work) {
  for (const Instruction& instruction : loop.instructions) {
    for_each_buffer(instruction.action, [&](const BufferRef& ref, bool reads, bool) {
      const Buffer& buffer = stage_program.buffers[ref.buffer];
      if (buffer.region != Region::ActivationSlot || !reads) return;
      // A shared activation serves many layers, so it counts for none. The simulation later
      // corrects the memory budget for it.
      if (buffer.indexing == Indexing::None) return;
      const std::vector<int>& users = stage_program.activation_slots[buffer.activation_slot].tasks;
      if (stage_program.tasks[users.back()].phase != phase || counted[ref.buffer]) return;
      counted[ref.buffer] = true;
      const bool from_forward = stage_program.tasks[users.front()].phase == Phase::Forward;
      double& for_weights = from_forward ? work.until_weights : work.from_backward;
      (phase == Phase::Backward ? work.until_backward : for_weights) +=
          static_cast<double>(buffer.bytes);
    });
  }
}

/// The time of those of a forward pass's instructions on which nothing that it saves depends.
/// Recomputation repeats all the others.
double unrepeated_seconds(const Loop& forward, const StageProgram& stage_program,
                          const std::vector<bool>& is_saved, const Mesh& mesh, Platform platform) {
  const Overheads overheads(platform, false);
  std::vector<bool> is_needed(stage_program.buffers.size());
  double seconds = 0;
  for (const Instruction& instruction : forward.instructions | std::views::reverse) {
    const Action& action = instruction.action;
    bool is_repeated = false;
    for_each_buffer(action, [&](const BufferRef& ref, bool, bool writes) {
      is_repeated = is_repeated || (writes && (is_saved[ref.buffer] || is_needed[ref.buffer]));
    });
    if (!is_repeated) {
      seconds += overheads.seconds(action, signature_of(action, mesh, platform));
      continue;
    }
    for_each_buffer(action, [&](const BufferRef& ref, bool reads, bool) {
      if (reads) is_needed[ref.buffer] = true;
    });
  }
  return seconds;
}

/// The buffers that the layer's own backward pass reads.
std::vector<bool> read_by(const Loop& backward, const StageProgram& stage_program) {
  std::vector<bool> is_read(stage_program.buffers.size());
  for (const Instruction& instruction : backward.instructions) {
    for_each_buffer(instruction.action, [&](const BufferRef& ref, bool reads, bool) {
      if (reads) is_read[ref.buffer] = true;
    });
  }
  return is_read;
}

/// A pass through a layer with experts, and its time alone.
struct ExchangingPass {
  const Loop* loop;
  LayerWork* work;
  double seconds;
};

void add_hidden_times(const std::vector<ExchangingPass>& forwards,
                      const std::vector<ExchangingPass>& backwards, const Mesh& mesh,
                      Platform platform) {
  for (const ExchangingPass& forward : forwards) {
    for (const ExchangingPass& backward : backwards) {
      const double saved_s = forward.seconds + backward.seconds -
                             paired_round_seconds(*forward.loop, *backward.loop, mesh, platform);
      for (LayerWork* work : {forward.work, backward.work})
        work->hidden_s = std::max(work->hidden_s, saved_s);
    }
  }
}

/// The work of each block that the Program has.
std::vector<LayerWork> read_layers(const Program& program, const Graph& graph, Platform platform,
                                   Recompute recompute, bool may_pair) {
  const StageProgram& stage_program = program.stage_programs[0];
  std::vector<LayerWork> known(graph.blocks.size());
  std::vector<bool> counted(stage_program.buffers.size());
  std::vector<const Loop*> forwards(graph.blocks.size());
  std::array<std::vector<ExchangingPass>, kEnumSize<Phase>> exchanging;
  for (const Task& task : stage_program.tasks) {
    if (task.phase == Phase::Prepare || task.phase >= Phase::Reduce) continue;
    for (const Loop& loop : task.loops) {
      if (loop.block.empty()) continue;  // a target's stall, which belongs to no layer
      const auto block =
          std::ranges::find(graph.blocks, loop.block, &Block::name) - graph.blocks.begin();
      LayerWork& work = known[block];
      const RoundTimes times = round_times(loop, program.mesh, platform);
      double& gradients_s = task.phase == Phase::Backward ? work.backward_s : work.weights_s;
      (task.phase == Phase::Forward ? work.forward_s : gradients_s) = times.seconds;
      work.communication_s += times.seconds - times.compute_s;
      work.host_wait_s = std::max(work.host_wait_s, times.host_wait_s);
      work.all_host_waits_s += times.host_wait_s;
      work.scratch =
          std::max(work.scratch, static_cast<double>(scratch_extent(stage_program, loop)));
      add_slot_bytes(loop, task.phase, stage_program, counted, work);
      if (task.phase == Phase::Forward) {
        forwards[block] = &loop;
        work.repeated_s = times.seconds - times.host_wait_s;
      } else if (task.phase == Phase::Backward) {
        work.repeated_s = recompute != Recompute::None || work.repeated_s == 0
                              ? 0
                              : std::max(0.0, work.repeated_s - unrepeated_seconds(
                                                                    *forwards[block], stage_program,
                                                                    read_by(loop, stage_program),
                                                                    program.mesh, platform));
      }
      if (exchanges_tokens(loop))
        exchanging[ordinal(task.phase)].push_back({&loop, &work, times.seconds});
    }
  }
  if (may_pair)
    add_hidden_times(exchanging[ordinal(Phase::Forward)], exchanging[ordinal(Phase::Backward)],
                     program.mesh, platform);
  return known;
}

}  // namespace

Specimen::Specimen(Plan solved, std::vector<const Cluster*> kinds)
    : runs(solved.graph.layers), plan(std::move(solved)), kinds(std::move(kinds)) {
  plan.graph.keep_one_of_each_block();
  has_experts.resize(plan.graph.blocks.size());
  for (const Operator& op : plan.graph.ops) {
    if (op.kind == OpKind::Experts) has_experts[op.block] = true;
  }
}

std::vector<const Cluster*> Specimen::priced_with(const Cluster& wanted) const {
  constexpr std::size_t kMostKinds = 4;  // with more, many would be priced in vain
  std::vector<const Cluster*> clusters = {&wanted};
  if (kinds.size() <= kMostKinds && std::ranges::count(kinds, &wanted) > 0)
    std::ranges::remove_copy(kinds, std::back_inserter(clusters), &wanted);
  return clusters;
}

Strategies::Strategies(const Plan& solved, std::shared_ptr<Specimen> own)
    : layout(solved.layout),
      micro_batch(solved.micro_batch()),
      sequence_parallel(solved.sequence_parallel()),
      of_operators(solved.strategies),
      of_tensors(solved.tensor_shardings),
      specimen(std::move(own)) {
  const Graph& graph = solved.graph;
  for (int block = 0; block < length(graph.blocks); ++block) {
    Specimen::BlockChoice choice{block, micro_batch, sequence_parallel};
    const auto add = [&](TensorSharding each) {
      const int axes = each.sharding.size();
      each.sharding = each.sharding.slice(std::min(axes, layout.first_tp_axis()), axes);
      choice.shardings.push_back(each);
    };
    for (const int op : graph.blocks[block].ops) {
      add({of_operators[op]});
      add(of_tensors[graph.ops[op].output]);
      for (const int input : graph.ops[op].inputs) add(of_tensors[input]);
    }
    known.push_back(&specimen->known[std::move(choice)]);
  }
}

Plan Strategies::applied_to(Plan plan, Cluster cluster, const Workload& workload,
                            Layout other) const {
  plan.layout = layout;
  plan.strategies = of_operators;
  plan.tensor_shardings = of_tensors;
  return with_layout(std::move(plan), std::move(cluster), workload, std::move(other));
}

WorkProfile::WorkProfile(std::shared_ptr<const Strategies> strategies, Layout layout,
                         const Cluster& cluster)
    : strategies_(std::move(strategies)), layout_(std::move(layout)), cluster_(&cluster) {}

WorkProfile::WorkProfile(const Plan& solved, Layout layout, const Cluster& cluster)
    : WorkProfile(std::make_shared<const Strategies>(solved, std::make_shared<Specimen>(solved)),
                  std::move(layout), cluster) {}

WorkProfile::~WorkProfile() {
  if (strategies_->specimen->user == this) strategies_->specimen->user = nullptr;
}

Plan& WorkProfile::plan() {
  Specimen& specimen = *strategies_->specimen;
  Plan& plan = specimen.plan;
  if (std::exchange(specimen.user, this) == this) return plan;
  const int expert_ranks = layout_.ep * layout_.expert_tp;
  const int dp = expert_ranks / std::gcd(expert_ranks, layout_.cp * layout_.tp());
  Workload workload = plan.workload;
  workload.global_batch = dp * strategies_->micro_batch;
  workload.offload = Offload::None;  // what that moves is in the state's profile
  Cluster cluster = std::move(plan.cluster);
  plan = strategies_->applied_to(std::move(plan), std::move(cluster), workload,
                                 layout_.plain_stage(dp));
  return plan;
}

std::int64_t WorkProfile::output_bytes(int block) {
  if (!output_bytes_.empty()) return output_bytes_[block];
  const Plan& own = plan();
  for (const Block& each : own.graph.blocks) {
    const Tensor& output = own.graph.tensors[each.output];
    output_bytes_.push_back(message_bytes(
        own, {own.workload.dtype, own.graph.shape_of(output.dims),
              output.has_sharding() ? own.tensor_shardings[each.output].sharding : Sharding{}}));
  }
  return output_bytes_[block];
}

Specimen::Setting WorkProfile::setting_of(int block, Recompute recompute, bool splits_backward,
                                          const Cluster* cluster) const {
  const bool has_experts = strategies_->specimen->has_experts[block];
  return {cluster,
          layout_.cp,
          layout_.cp_exchange,
          has_experts ? std::array{layout_.ep, layout_.expert_tp} : std::array{1, 1},
          recompute,
          splits_backward};
}

const LayerWork& WorkProfile::layer(int block, Recompute recompute, bool splits_backward) {
  const Graph& graph = strategies_->specimen->plan.graph;
  constexpr std::size_t kEach = 2 * kEnumSize<Recompute>;
  known_.resize(kEach * graph.blocks.size());
  const LayerWork*& work =
      known_[(kEach * block) + (2 * ordinal(recompute)) + (splits_backward ? 1 : 0)];
  if (work != nullptr) return *work;
  if (!can_recompute(graph, block)) recompute = Recompute::None;
  const Specimen::Setting setting = setting_of(block, recompute, splits_backward, cluster_);
  const Specimen::Known& known = *strategies_->known[block];
  if (!known.contains(setting)) measure(block, recompute, splits_backward);
  work = &known.at(setting);
  return *work;
}

/// Without recomputation all blocks will be asked for, so those that are missing are lowered at
/// once. So are all with experts, whose passes may be paired with each other.
void WorkProfile::measure(int wanted, Recompute recompute, bool splits_backward) {
  const std::vector<Specimen::Known*>& known = strategies_->known;
  const std::vector<bool>& has_experts = strategies_->specimen->has_experts;
  std::vector<bool> missing(known.size());
  for (int block = 0; block < length(missing); ++block) {
    missing[block] =
        (recompute == Recompute::None || block == wanted ||
         (has_experts[block] && has_experts[wanted])) &&
        !known[block]->contains(setting_of(block, recompute, splits_backward, cluster_));
  }
  const Program program = lowered(missing, recompute, splits_backward);
  const Plan& own = plan();
  const bool may_pair = recompute != Recompute::Full &&
                        expert_overlap_obstacle(own.graph, own.target, own.workload).empty();
  for (const Cluster* cluster : strategies_->specimen->priced_with(*cluster_)) {
    const std::vector<LayerWork> work =
        read_layers(program, own.graph, {*cluster, own.target}, recompute, may_pair);
    for (int block = 0; block < length(work); ++block) {
      if (missing[block])
        known[block]->try_emplace(setting_of(block, recompute, splits_backward, cluster),
                                  work[block]);
    }
  }
}

Program WorkProfile::lowered(const std::vector<bool>& blocks, Recompute recompute,
                             bool splits_backward) {
  Plan& own = plan();
  const int count = length(own.graph.layers);
  own.layout.schedule = splits_backward ? Schedule::ZeroBubble : Schedule::OneFOneB;
  own.layout.chunks = {{count, recompute == Recompute::Full ? count : 0,
                        recompute == Recompute::Selective ? count : 0}};
  return lower(
      own, {.reduce_in_backward = false, .labels_operators = false, .profiled_blocks = &blocks});
}

double WorkProfile::live_scratch(int block, Recompute recompute) {
  std::vector<bool> alone(plan().graph.blocks.size());
  alone[block] = true;
  const Program program = lowered(alone, recompute, false);
  const StageProgram& stage_program = program.stage_programs[0];
  return static_cast<double>(scratch_peak(stage_program, stage_program.task(Phase::Backward)));
}

const LayerWork& WorkProfile::total() {
  if (total_) return *total_;
  LayerWork sum;
  for (const LayerRun& run : runs()) {
    const LayerWork& work = layer(run.block);
    sum.forward_s += run.count * work.forward_s;
    sum.backward_s += run.count * work.backward_s;
    sum.communication_s += run.count * work.communication_s;
    sum.all_host_waits_s += run.count * work.all_host_waits_s;
    sum.hidden_s += run.count * work.hidden_s;
    sum.until_backward += run.count * work.until_backward;
    if (can_recompute(strategies_->specimen->plan.graph, run.block))
      sum.repeated_s += run.count * work.repeated_s;
  }
  return total_.emplace(sum);
}

}  // namespace tp_plan
