#include "planner/search/layer_profile.hpp"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.hpp"
#include "cost/frameworks/overheads.hpp"
#include "planner/lowering/boundaries.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/lowering/optimizer_step.hpp"
#include "planner/lowering/passes/assign_streams.hpp"
#include "planner/lowering/schedules/overlap.hpp"
#include "planner/lowering/stage_state.hpp"
#include "planner/weight_storage.hpp"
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
    for_each_buffer(instruction.action, [&](const BufferRef& ref, bool reads) {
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

/// The share of the loop's communication that is copies to and from the host.
double host_copy_share(const Loop& loop, const Mesh& mesh, Platform platform) {
  const auto is_copy = [](const Instruction& instruction) {
    const auto* collective = std::get_if<Collective>(&instruction.action);
    return collective != nullptr && collective->kind == CommKind::HostCopy;
  };
  if (std::ranges::none_of(loop.instructions, is_copy)) return 0;
  Loop rest = loop;
  std::erase_if(rest.instructions, is_copy);
  return 1 - (round_times(rest, mesh, platform).communication_s /
              round_times(loop, mesh, platform).communication_s);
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

struct ExchangeLoops {
  Loop& gather;
  Loop& scatter;
};

/// Records a layer's traffic of weights and of gradients. Returns the bytes of their whole copies.
double lower_exchanges(const std::vector<ParameterBucket>& buckets, const StageState& state,
                       ExchangeLoops loops, ProgramRecorder& emitter) {
  double bytes = 0;
  for (const ParameterBucket& bucket : buckets) {
    const auto whole = [&](DType dtype) {
      bytes += static_cast<double>(bucket.elements * bytes_per_element(dtype));
      return emitter.allocate(bucket.whole(dtype));
    };
    emitter.record_into(loops.gather);
    if (bucket.zero == 3) lower_weight_gather(bucket, whole(bucket.weight.layout.dtype), emitter);
    emitter.record_into(loops.scatter);
    if (!bucket.trained) continue;
    if (bucket.zero >= 2) {
      const Operand gradient = whole(emitter.parameter_gradient_dtype());
      emitter.kernel(KernelKind::Zero, {}, {gradient});
      lower_gradient_scatter(bucket, gradient, emitter);
    } else if (state.reduces_in_backward()) {
      lower_gradient_reduction(bucket, emitter);
    }
  }
  return bytes;
}

}  // namespace

Specimen::Specimen(Plan solved) : runs(solved.graph.layers), plan(std::move(solved)) {
  plan.graph.keep_one_of_each_block();
  has_experts.resize(plan.graph.blocks.size());
  for (const Operator& op : plan.graph.ops) {
    if (op.kind == OpKind::Experts) has_experts[op.block] = true;
  }
}

WorkProfile::WorkProfile(std::shared_ptr<Specimen> specimen, Layout layout, const Cluster& cluster)
    : specimen_(std::move(specimen)), layout_(std::move(layout)), cluster_(&cluster) {
  const Plan& own = plan();
  for (const Block& block : own.graph.blocks)
    output_bytes_.push_back(message_bytes(
        own, {own.workload.dtype, own.graph.shape_of(own.graph.tensors[block.output].dims),
              own.graph.tensors[block.output].has_sharding()
                  ? own.tensor_shardings[block.output].sharding
                  : Sharding{}}));
}

Plan& WorkProfile::plan() {
  Plan& plan = specimen_->plan;
  const int expert_ranks = layout_.ep * layout_.expert_tp;
  const int dp = expert_ranks / std::gcd(expert_ranks, layout_.cp * layout_.tp());
  Workload workload = plan.workload;
  workload.global_batch = dp * plan.micro_batch();
  workload.offload = Offload::None;  // what that moves is in the state's profile
  plan = with_layout(std::move(plan), *cluster_, workload, layout_.plain_stage(dp));
  return plan;
}

std::vector<LayerWork> WorkProfile::look_up(Recompute recompute, bool splits_backward) {
  const Graph& graph = specimen_->plan.graph;
  const auto setting_of = [&](int block) -> Specimen::Setting {
    return {cluster_,
            block,
            layout_.cp,
            layout_.cp_exchange,
            specimen_->has_experts[block] ? std::array{layout_.ep, layout_.expert_tp}
                                          : std::array{1, 1},
            can_recompute(graph, block) ? recompute : Recompute::None,
            splits_backward};
  };
  std::vector<bool> missing(graph.blocks.size());
  for (int block = 0; block < length(missing); ++block)
    missing[block] = !specimen_->known.contains(setting_of(block));
  std::vector<LayerWork> work = std::ranges::count(missing, true) > 0
                                    ? measure(missing, recompute, splits_backward)
                                    : std::vector<LayerWork>(missing.size());
  for (int block = 0; block < length(work); ++block)
    work[block] = specimen_->known.try_emplace(setting_of(block), work[block]).first->second;
  return work;
}

std::vector<LayerWork> WorkProfile::measure(const std::vector<bool>& blocks, Recompute recompute,
                                            bool splits_backward) {
  Plan& own = plan();
  const Graph& graph = own.graph;
  const int count = length(graph.layers);
  own.layout.schedule = splits_backward ? Schedule::ZeroBubble : Schedule::OneFOneB;
  own.layout.chunks = {{count, recompute == Recompute::Full ? count : 0,
                        recompute == Recompute::Selective ? count : 0}};
  const Program program = lower(
      own, {.reduce_in_backward = false, .labels_operators = false, .profiled_blocks = &blocks});
  const StageProgram& stage_program = program.stage_programs[0];
  std::vector<LayerWork> known(graph.blocks.size());
  std::vector<bool> counted(stage_program.buffers.size());
  std::array<std::vector<ExchangingPass>, kEnumSize<Phase>> exchanging;
  for (const Task& task : stage_program.tasks) {
    if (task.phase == Phase::Prepare || task.phase >= Phase::Reduce) continue;
    for (const Loop& loop : task.loops) {
      if (loop.block.empty()) continue;  // a target's stall, which belongs to no layer
      LayerWork& work =
          known[std::ranges::find(graph.blocks, loop.block, &Block::name) - graph.blocks.begin()];
      const RoundTimes times = round_times(loop, program.mesh, own.platform());
      double& gradients_s = task.phase == Phase::Backward ? work.backward_s : work.weights_s;
      (task.phase == Phase::Forward ? work.forward_s : gradients_s) = times.seconds;
      work.communication_s += times.seconds - times.compute_s;
      work.host_wait_s = std::max(work.host_wait_s, times.host_wait_s);
      work.all_host_waits_s += times.host_wait_s;
      work.scratch =
          std::max(work.scratch, static_cast<double>(scratch_extent(stage_program, loop)));
      add_slot_bytes(loop, task.phase, stage_program, counted, work);
      if (exchanges_tokens(loop))
        exchanging[ordinal(task.phase)].push_back({&loop, &work, times.seconds});
    }
  }
  if (recompute != Recompute::Full &&
      expert_overlap_obstacle(graph, own.target, own.workload).empty())
    add_hidden_times(exchanging[ordinal(Phase::Forward)], exchanging[ordinal(Phase::Backward)],
                     program.mesh, own.platform());
  return known;
}

LayerWork WorkProfile::total() {
  LayerWork sum;
  for (const LayerRun& run : runs()) {
    const LayerWork& work = layers(Recompute::None, false)[run.block];
    sum.forward_s += run.count * work.forward_s;
    sum.backward_s += run.count * work.backward_s;
    sum.communication_s += run.count * work.communication_s;
    sum.all_host_waits_s += run.count * work.all_host_waits_s;
    sum.hidden_s += run.count * work.hidden_s;
    sum.until_backward += run.count * work.until_backward;
  }
  return sum;
}

StateProfile profile_state(const Plan& plan) {
  const Graph& graph = plan.graph;
  const Platform platform = plan.platform();
  StageProgram stage_program;
  ProgramRecorder emitter(plan, {.labels_operators = false}, stage_program);
  // As one chunk, all layers are on the first stage, and so are the shared parameters.
  StageState state(emitter, 0, segments_of(graph, {{total_layers(graph)}}));
  std::size_t counted = 0;
  const auto new_bytes = [&] {
    double bytes = 0;
    for (; counted < stage_program.buffers.size(); ++counted) {
      const Buffer& buffer = stage_program.buffers[counted];
      if (buffer.region == Region::Persistent) bytes += static_cast<double>(buffer.bytes);
    }
    return bytes;
  };
  StateProfile profile{std::vector<LayerState>(graph.blocks.size()), {new_bytes()}};
  const Overheads overheads(platform, false);
  profile.zero_hindering = overheads.hindering_share(Purpose::Layers);
  profile.reduction_hindering = overheads.hindering_share(Purpose::Gradients);
  double unhindering_share = 0;
  for (const int block : graph.blocks_in_order()) {
    LayerState& layer = profile.layers[block];
    const std::vector<ParameterBucket> buckets = state.add_parameters({block, 1, 0});
    layer.bytes = new_bytes();
    Loop gather;
    Loop scatter;
    layer.transient_bytes = lower_exchanges(buckets, state, {gather, scatter}, emitter);
    const RoundTimes scattering = round_times(scatter, emitter.mesh, platform);
    layer.gather_s = round_times(gather, emitter.mesh, platform).communication_s;
    for (const Loop* loop : {&gather, &scatter})
      unhindering_share =
          std::max(unhindering_share, host_copy_share(*loop, emitter.mesh, platform));
    if (state.reduces_in_backward()) {
      layer.hideable_s = scattering.communication_s;
      continue;
    }
    layer.scatter_s = scattering.communication_s;
    // These kernels run within the layer's own round, where the host has time to launch them.
    layer.accumulate_s = scattering.compute_s - scattering.host_wait_s;
  }
  profile.zero_hindering *= 1 - unhindering_share;
  profile.layers[graph.layers[0].block].bytes += static_cast<double>(tower_bytes(plan));
  auto [prepare, reduce, update] = std::move(state).finish();
  // Drop the sums of the loss and the gradient norm, which belong to no layer.
  reduce.loops.pop_back();
  for (Task* task : {&reduce, &update}) {
    for (Loop& loop : task->loops) {
      const auto block = std::ranges::find(graph.blocks, loop.block, &Block::name);
      LayerState& layer = block == graph.blocks.end()
                              ? profile.shared
                              : profile.layers[block - graph.blocks.begin()];
      assign_streams(loop, emitter.mesh, plan.cluster.overlaps_communication());
      (task == &reduce ? layer.reduce_s : layer.update_s) +=
          round_times(loop, emitter.mesh, platform).seconds;
    }
  }
  return profile;
}

}  // namespace tp_plan
