#include "planner/search/state_profile.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "cost/frameworks/overheads.hpp"
#include "planner/lowering/optimizer_step.hpp"
#include "planner/lowering/passes/assign_streams.hpp"
#include "planner/lowering/stage_state.hpp"
#include "planner/weight_storage.hpp"
#include "simulator/timeline.hpp"

namespace tp_plan {
namespace {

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

/// A layer's traffic of weights and of gradients in each micro-batch.
struct Exchanges {
  Loop gather;
  Loop scatter;
};

/// Returns the bytes of the whole copies of the weights and the gradients.
double lower_exchanges(const std::vector<ParameterBucket>& buckets, const StageState& state,
                       Exchanges& loops, ProgramRecorder& emitter) {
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

void price_exchanges(const std::vector<Exchanges>& exchanges, bool reduces_in_backward,
                     const Mesh& mesh, Platform platform, StateProfile& profile) {
  const Overheads overheads(platform, false);
  double unhindering_share = 0;
  for (int block = 0; block < length(exchanges); ++block) {
    const auto& [gather, scatter] = exchanges[block];
    if (gather.instructions.empty() && scatter.instructions.empty()) continue;
    LayerState& layer = profile.layers[block];
    const RoundTimes scattering = round_times(scatter, mesh, platform);
    layer.gather_s = round_times(gather, mesh, platform).communication_s;
    for (const Loop* loop : {&gather, &scatter})
      unhindering_share = std::max(unhindering_share, host_copy_share(*loop, mesh, platform));
    if (reduces_in_backward) {
      layer.hideable_s = scattering.communication_s;
      continue;
    }
    layer.scatter_s = scattering.communication_s;
    // These kernels run within the layer's own round, where the host has time to launch them.
    layer.accumulate_s = scattering.compute_s - scattering.host_wait_s;
  }
  profile.zero_hindering = overheads.hindering_share(Purpose::Layers) * (1 - unhindering_share);
  profile.reduction_hindering = overheads.hindering_share(Purpose::Gradients);
}

}  // namespace

std::vector<StateProfile> profile_state(const Plan& plan,
                                        std::span<const Cluster* const> clusters) {
  const Graph& graph = plan.graph;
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
  StateProfile unpriced{std::vector<LayerState>(graph.blocks.size()), {new_bytes()}};
  std::vector<Exchanges> exchanges(graph.blocks.size());
  for (const int block : graph.blocks_in_order()) {
    LayerState& layer = unpriced.layers[block];
    const std::vector<ParameterBucket> buckets = state.add_parameters({block, 1, 0});
    layer.bytes = new_bytes();
    layer.transient_bytes = lower_exchanges(buckets, state, exchanges[block], emitter);
  }
  unpriced.layers[graph.layers[0].block].bytes += static_cast<double>(tower_bytes(plan));
  std::vector<StateProfile> profiles(clusters.size(), unpriced);
  for (std::size_t kind = 0; kind < clusters.size(); ++kind)
    price_exchanges(exchanges, state.reduces_in_backward(), emitter.mesh,
                    {*clusters[kind], plan.target}, profiles[kind]);
  auto [prepare, reduce, update] = std::move(state).finish();
  // Drop the sums of the loss and the gradient norm, which belong to no layer.
  reduce.loops.pop_back();
  for (Task* task : {&reduce, &update}) {
    for (Loop& loop : task->loops) {
      const auto block = std::ranges::find(graph.blocks, loop.block, &Block::name);
      assign_streams(loop, emitter.mesh, plan.cluster.overlaps_communication());
      for (std::size_t kind = 0; kind < clusters.size(); ++kind) {
        LayerState& layer = block == graph.blocks.end()
                                ? profiles[kind].shared
                                : profiles[kind].layers[block - graph.blocks.begin()];
        (task == &reduce ? layer.reduce_s : layer.update_s) +=
            round_times(loop, emitter.mesh, {*clusters[kind], plan.target}).seconds;
      }
    }
  }
  return profiles;
}

}  // namespace tp_plan
