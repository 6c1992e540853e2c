#include "planner/search/training/expert_bounds.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cost/frameworks/overheads.hpp"
#include "cost/price.hpp"
#include "planner/lowering/ops/operator_lowering.hpp"
#include "planner/lowering/program_recorder.hpp"
#include "planner/lowering/schedules/overlap.hpp"
#include "planner/search/layouts.hpp"
#include "planner/search/strategies/term_prices.hpp"
#include "planner/search/training/layer_kinds.hpp"
#include "planner/weight_storage.hpp"
#include "simulator/liveness.hpp"
#include "simulator/paired_passes.hpp"

namespace tp_plan {
namespace {

/// Lowers the operator alone, and reads off its peak memory. Returns the time of the forward pass's
/// exchanges in one layer.
double profile_experts(const Plan& plan, int index, const Strategy& strategy,
                       ExpertDemand& demand) {
  const Operator& op = plan.graph.ops[index];
  StageProgram stage_program;
  ProgramRecorder emitter(plan, {}, stage_program);
  Task task{Phase::Backward, {Loop{}}};
  emitter.record_into(task.loops[0]);
  const auto outside = [&](const TensorLayout& layout) {
    return emitter.declare(layout, {.name = {}, .region = Region::Persistent});
  };
  OperatorCall call{index};
  call.output = call.output_gradient =
      outside(emitter.value_layout(op.output, output_sharding(op.rule, strategy)));
  for (int input = 0; input < length(op.inputs); ++input) {
    const Sharding sharding = input_sharding(op.rule, strategy, input);
    call.inputs.push_back(outside(emitter.value_layout(op.inputs[input], sharding)));
    call.input_gradients.push_back(outside(emitter.gradient_layout(op.inputs[input], sharding)));
  }
  kExpertsLowering.forward(op, call, emitter);
  double forward_exchanges_s = 0;
  for (const Instruction& instruction : task.loops[0].instructions) {
    if (instruction.communicates())
      forward_exchanges_s += price_seconds(
          signature_of(instruction.action, emitter.mesh, plan.platform()), plan.platform());
  }
  if (plan.graph.tensors[op.output].has_gradient())
    kExpertsLowering.input_gradients(op, call, emitter);

  std::vector<double> live(task.loops[0].instructions.size());
  for (const LiveRange& range : live_ranges(stage_program, task)) {
    for (std::int64_t position = range.first; position < range.end; ++position)
      live[position] += static_cast<double>(stage_program.buffers[range.copy.buffer].bytes);
  }
  if (std::ranges::max(live) <= demand.rows_bytes) return forward_exchanges_s;
  demand.rows_bytes = std::ranges::max(live);
  demand.kept_bytes = 0;
  for (const Operand& kept : call.stash)
    demand.kept_bytes += static_cast<double>(stage_program.buffers[kept.ref.buffer].bytes);
  return forward_exchanges_s;
}

}  // namespace

ExpertBounds::ExpertBounds(const SearchRequest& request, const Cluster& cluster)
    : request_(request),
      plan_(empty_plan(request.graph, cluster, request.target, request.workload, {})),
      typical_(typical_blocks(request.graph)) {
  plan_.graph.dims[kSeqDim].size = 1;
}

std::int64_t ExpertBounds::tokens_of(const Layout& layout, int micro_batch) const {
  const auto has_seq = [](const Operator& op) {
    return op.kind != OpKind::Experts || factor_dims(op.rule).contains(kSeqDim);
  };
  const std::int64_t each =
      std::ranges::all_of(plan_.graph.ops, has_seq) ? request_.workload.seq_len : 1;
  return ceil_div(micro_batch * each, std::int64_t{layout.cp} * layout.tp());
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

const std::vector<ExpertState>& ExpertBounds::states(Layout layout, const ExpertDemand& mesh) {
  const auto [known, is_new] =
      states_.try_emplace({layout.stage_size(), layout.tp(), mesh.ep, mesh.expert_tp});
  std::vector<ExpertState>& states = known->second;
  if (!is_new) return states;
  layout.ep = mesh.ep;
  layout.expert_tp = mesh.expert_tp;
  const auto beats = [](const ExpertState& one, const ExpertState& other) {
    return one.unshared_bytes <= other.unshared_bytes && one.layer_bytes <= other.layer_bytes &&
           one.gathered_bytes <= other.gathered_bytes && one.traffic_s <= other.traffic_s;
  };
  for (const Layout& arranged : replica_arrangements(layout, request_)) {
    const ExpertState own = state_of(arranged);
    if (std::ranges::any_of(states, [&](const ExpertState& listed) { return beats(listed, own); }))
      continue;
    std::erase_if(states, [&](const ExpertState& other) { return beats(own, other); });
    states.push_back(own);
  }
  return states;
}

ExpertState ExpertBounds::state_of(const Layout& layout) const {
  const Graph& graph = plan_.graph;
  const RankStride group = layout.zero_group(true);
  const int zero = group.size > 1 ? layout.zero : 0;
  const double ranks = layout.ep * layout.expert_tp;
  std::vector<double> gathered(graph.blocks.size());
  ExpertState state;
  std::vector<double> resident(graph.blocks.size());
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (!tensor.of_experts || tensor.block < 0 || !can_recompute(graph, tensor.block)) continue;
    const double layers = graph.layer_count(tensor.block);
    const auto add = [&](double bytes_each, int from_zero, CommKind kind, int trips) {
      const double bytes =
          bytes_each * static_cast<double>(element_count(graph.shape_of(tensor.dims))) / ranks;
      const bool is_shared = zero >= from_zero;
      state.unshared_bytes +=
          layers * bytes * ((is_shared ? 1.0 / group.size : 1) - (ranks / layout.stage_size()));
      resident[tensor.block] += bytes / (is_shared ? group.size : 1);
      if (!is_shared) return;
      gathered[tensor.block] += bytes;
      const Collective all{kind,        group_along({group}),
                           DType::Byte, static_cast<std::int64_t>(layers * bytes / group.size),
                           {},          {}};
      // Subtract the latency, which all parameters of a layer share.
      Collective empty = all;
      empty.chunk_elements = 0;
      const auto price = [&](const Collective& each) {
        return modelled_seconds(signature_of(each, {}, plan_.platform()), plan_.cluster);
      };
      state.traffic_s += trips * (price(all) - price(empty));
    };
    add(weight_storage(plan_, index).element_bytes(plan_.workload.dtype), 3, CommKind::AllGather,
        tensor.frozen ? 1 : 2);
    if (!tensor.frozen) add(sizeof(float), 2, CommKind::ReduceScatter, 1);
  }
  state.gathered_bytes = std::ranges::max(gathered);
  state.layer_bytes =
      resident[std::ranges::min(typical_, {}, [&](int block) { return resident[block]; })];
  return state;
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
  const bool pairs = ep > 1 && request_.pins.recompute != Recompute::Full &&
                     expert_overlap_obstacle(graph, request_.target, request_.workload).empty();
  for (int index = 0; index < length(graph.ops); ++index) {
    if (graph.ops[index].kind != OpKind::Experts) continue;
    const Strategy strategy = data_placements(plan_.layout, factor_dims(graph.ops[index].rule));
    const Cost cost = TermPrices(plan_, Pass::Training, 1).operation(index, strategy);
    const double forward_s =
        graph.layer_count(graph.ops[index].block) * profile_experts(plan_, index, strategy, own);
    // The forward pass's exchanges cannot be overlapped at all, and every exchange delays the
    // compute that it overlaps with by a share of its time.
    const Overheads overheads(plan_.platform(), false);
    const double exposed_s = overheads.borrowed_jitter() * forward_s;
    const double unhidden_s =
        std::max(forward_s, overheads.hindering_share(Purpose::Experts) * cost.communication_s);
    const double compute_s = cost.seconds - cost.communication_s;
    // In a pair of passes, all exchanges can travel beside any of the partner's work.
    const double paired_s =
        compute_s + (exchange_hindering(plan_.platform()) * cost.communication_s);
    const double alone_s = std::max(compute_s + unhidden_s, cost.communication_s);
    own.seconds += overheads.borrowed_jitter() * (pairs ? std::min(paired_s, alone_s) : alone_s);
    // The collectives of expert-tp are on a stream of their own, so the two need not add up.
    own.exchanges_s += cost.communication_s / (expert_tp > 1 ? 2 : 1);
    own.added_bytes += cost.bytes;
    if (graph.tensors[graph.ops[index].output].has_gradient() &&
        can_recompute(graph, graph.ops[index].block))
      own.exposed_s += exposed_s;
  }
  return own;
}

}  // namespace tp_plan
