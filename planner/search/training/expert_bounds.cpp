#include "planner/search/training/expert_bounds.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "planner/lowering/gradient_flow.hpp"
#include "planner/lowering/ops/operator_lowering.hpp"
#include "planner/lowering/passes/assign_streams.hpp"
#include "planner/lowering/program_recorder.hpp"
#include "planner/lowering/schedules/overlap.hpp"
#include "planner/search/layouts.hpp"
#include "simulator/liveness.hpp"
#include "simulator/paired_passes.hpp"
#include "simulator/timeline.hpp"

namespace tp_plan {
namespace {

/// What an operator of experts costs one layer.
struct ExpertWork {
  RoundTimes forward{};
  RoundTimes backward{};
  double peak_bytes = 0;  // up to the gradients of its inputs
  double kept_bytes = 0;
};

/// Lowers the operator alone. It begins and ends with kernels, so what comes before or after it in
/// its layer hides none of its exchanges.
ExpertWork profile_experts(const Plan& plan, int index) {
  const Operator& op = plan.graph.ops[index];
  const Strategy strategy = data_placements(plan.layout, factor_dims(op.rule));
  StageProgram stage_program;
  ProgramRecorder emitter(plan, {}, stage_program);
  Task task{Phase::Backward, std::vector<Loop>(2)};
  const auto outside = [&](const TensorLayout& layout) {
    return emitter.declare(layout, {.name = {}, .region = Region::Persistent});
  };
  OperatorCall call{index};
  call.output = call.output_gradient =
      outside(emitter.value_layout(op.output, output_sharding(op.rule, strategy)));
  for (int input = 0; input < length(op.inputs); ++input) {
    const int tensor = op.inputs[input];
    const Sharding sharding = input_sharding(op.rule, strategy, input);
    call.inputs.push_back(outside(emitter.value_layout(tensor, sharding)));
    call.input_gradients.push_back(
        accumulating(outside(emitter.gradient_layout(tensor, sharding)),
                     plan.graph.tensors[tensor].has_gradient() &&
                         gradient_path(plan.graph, {index, input}).accumulates));
  }
  emitter.record_into(task.loops[0]);
  lower_forward(call, emitter);
  ExpertWork work;
  const bool has_backward = plan.graph.tensors[op.output].has_gradient();
  emitter.record_into(task.loops[1]);
  if (has_backward) {
    const auto keep = [&](const Operand& kept) {
      work.kept_bytes += static_cast<double>(stage_program.buffers[kept.ref.buffer].bytes);
    };
    std::ranges::for_each(call.stash, keep);
    if (call.held) keep(*call.held);
    lower_input_gradients(call, emitter);
  }
  work.peak_bytes = static_cast<double>(scratch_peak(stage_program, task));
  if (has_backward) lower_parameter_gradients(call, emitter);
  const auto times_of = [&](Loop& loop) {
    assign_streams(loop, emitter.mesh, plan.cluster.overlaps_communication());
    RoundTimes times = round_times(loop, emitter.mesh, plan.platform());
    // The host may have run ahead during the rest of the layer.
    times.seconds -= times.host_wait_s;
    times.compute_s -= times.host_wait_s;
    return times;
  };
  work.forward = times_of(task.loops[0]);
  work.backward = times_of(task.loops[1]);
  return work;
}

bool has_tokens(const Operator& op) {
  return op.kind != OpKind::Experts || factor_dims(op.rule).contains(kSeqDim);
}

}  // namespace

ExpertBounds::ExpertBounds(const SearchRequest& request, const Cluster& cluster)
    : request_(request),
      plan_(empty_plan(request.graph, cluster, request.target, request.workload, {})),
      sample_tokens_(std::ranges::all_of(request.graph.ops, has_tokens) ? request.workload.seq_len
                                                                        : 1),
      may_pair_(request.pins.recompute != Recompute::Full &&
                expert_overlap_obstacle(request.graph, request.target, request.workload).empty()) {
  plan_.graph.dims[kSeqDim].size = 1;
}

std::int64_t ExpertBounds::tokens_of(const Layout& layout, int micro_batch) const {
  return ceil_div(micro_batch * sample_tokens_, std::int64_t{layout.cp} * layout.tp());
}

const std::vector<ExpertDemand>& ExpertBounds::demands(const Layout& layout, int micro_batch) {
  const std::int64_t tokens = tokens_of(layout, micro_batch);
  const auto [known, is_new] = by_stage_.try_emplace({tokens, layout.stage_size()});
  if (!is_new) return known->second;
  for (const Layout& mesh : expert_meshes(layout, request_))
    known->second.emplace_back(demand(tokens, mesh.ep, mesh.expert_tp)).added_bytes -=
        demand(tokens, 1, 1).added_bytes;
  return known->second;
}

const ExpertDemand& ExpertBounds::demand(std::int64_t tokens, int ep, int expert_tp) {
  const auto [known, is_new] = known_.try_emplace({tokens, ep, expert_tp});
  ExpertDemand& own = known->second;
  if (!is_new) return own;
  own = {ep, expert_tp};
  // Experts see only how many tokens a rank has, so here each is a sample of its own.
  plan_.layout = {.dp = ep * expert_tp, .tp_axes = {}, .ep = ep, .expert_tp = expert_tp};
  Graph& graph = plan_.graph;
  graph.dims[kBatchDim].size = plan_.layout.dp * tokens;
  for (int index = 0; index < length(graph.ops); ++index) {
    const Operator& op = graph.ops[index];
    if (op.kind != OpKind::Experts) continue;
    const auto [forward, backward, peak_bytes, kept_bytes] = profile_experts(plan_, index);
    const double layers = graph.layer_count(op.block);
    const double communication_s = layers * (forward.communication_s + backward.communication_s);
    const double alone_s = layers * (forward.seconds + backward.seconds);
    // In a pair of passes, all exchanges can travel beside any of the partner's work.
    const double paired_s = (layers * (forward.compute_s + backward.compute_s)) +
                            (exchange_hindering(plan_.platform()) * communication_s);
    const double hidden_s = may_pair_ && ep > 1 ? std::max(0.0, alone_s - paired_s) : 0;
    own.seconds += alone_s - hidden_s;
    own.hidden_s += hidden_s;
    // The collectives of expert-tp are on a stream of their own, so the two need not add up.
    own.exchanges_s += communication_s / (expert_tp > 1 ? 2 : 1);
    own.added_bytes += layers * kept_bytes;
    if (graph.tensors[op.output].has_gradient() && can_recompute(graph, op.block)) {
      own.exposed_s += layers * (forward.seconds - forward.compute_s);
      own.forward_s += layers * forward.seconds;
    }
    if (peak_bytes <= own.rows_bytes) continue;
    own.rows_bytes = peak_bytes;
    own.kept_bytes = kept_bytes;
  }
  return own;
}

}  // namespace tp_plan
