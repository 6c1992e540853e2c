#include "planner/search/training/bounds.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cost/frameworks/target.hpp"
#include "planner/chunked_operators.hpp"
#include "planner/lowering/mixed_precision.hpp"
#include "planner/lowering/trained_state.hpp"
#include "planner/search/scopes.hpp"
#include "planner/search/strategies/inner_search.hpp"
#include "planner/target_rules.hpp"
#include "planner/weight_storage.hpp"

namespace tp_plan {

PipelineFill::PipelineFill(const SearchRequest& request) : layers(total_layers(request.graph)) {
  // With zero bubble a stage waits only for forward passes, which take at least a quarter of the
  // time. In a V it waits for those of one chunk in two.
  const Pins& pins = request.pins;
  const auto is_allowed = [&](const ScheduleInfo& row) {
    return row.folds && target_allows(request.target, &LayoutRules::schedules, row.name);
  };
  const bool may_fold =
      pins.schedule ? pins.schedule_folds() : std::ranges::any_of(kEnumTable<Schedule>, is_allowed);
  stage_share = may_fold ? 1.0 / 8 : 1.0 / 4;
}

double least_step_seconds(const Layout& layout, double micro_batch_s, const PipelineFill& fill,
                          double slowest_s) {
  // The first stage does not count, as it may hold just the embedding.
  const double stage_s = micro_batch_s / layout.pp;
  const double fill_s = std::max(0, layout.pp - 2) *
                        std::min(micro_batch_s / fill.layers, stage_s * fill.stage_share);
  return std::max(micro_batch_s * (layout.pp > 1 ? 0.5 : 1),
                  (layout.micro_batches * std::max(stage_s, slowest_s)) + fill_s);
}

MemoryBound::MemoryBound(const SearchRequest& request)
    : request_(request),
      host_room_(static_cast<double>(strongest_of(request.cluster).device.host.usable_bytes())) {
  Graph graph = request.graph;
  graph.dims[kBatchDim].size = 1;
  graph.dims[kSeqDim].size = request.workload.seq_len;
  const bool keeps_all = request.pins.recompute == Recompute::None;
  std::vector<double> of_block(graph.blocks.size());
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (tensor.role == TensorRole::Parameter) add_state(index);
    const bool flows = tensor.role == TensorRole::Activation || tensor.role == TensorRole::Carried;
    if (!flows || !graph.is_kept(index) || !tensor.dims.contains(kBatchDim)) continue;
    if (is_made_in_chunks(graph, request.workload, request.target->traits, index)) continue;
    const DType dtype = is_kept_in_fp8(graph, request.workload, request.target->traits, index)
                            ? DType::Fp8
                            : request.workload.dtype;
    const auto bytes =
        static_cast<double>(element_count(graph.shape_of(tensor.dims)) * bytes_per_element(dtype));
    of_block[tensor.block] += bytes;
    const bool is_checkpoint =
        tensor.role == TensorRole::Carried && !request.workload.offload_activations;
    if (can_recompute(graph, tensor.block) && (keeps_all || is_checkpoint))
      kept_ += bytes * graph.layer_count(tensor.block);
  }
  largest_layer_ =
      std::ranges::max(of_block) / 2;  // recomputation need not hold all of a layer at once
}

void MemoryBound::add_state(int index) {
  const Graph& graph = request_.graph;
  const Tensor& parameter = graph.tensors[index];
  const Workload& workload = request_.workload;
  const double count = static_cast<double>(element_count(graph.shape_of(parameter.dims))) *
                       graph.layer_count(parameter.block);
  const auto add = [&](double bytes, int from_zero) {
    const bool is_shared_out = parameter.of_experts || request_.pins.zero.value_or(3) >= from_zero;
    const auto part = is_shared_out ? &State::shared_out : &State::replicated;
    all_.*part += count * bytes;
    if (parameter.block >= 0 && can_recompute(graph, parameter.block))
      of_layers_.*part += count * bytes;
  };
  const Traits& traits = request_.target->traits;
  const OnHost on_host(workload, traits, parameter);
  const auto place = [&](bool is_offloaded, double bytes, int from_zero) {
    if (is_offloaded) {
      host_bytes_ += count * bytes;
    } else {
      add(bytes, from_zero);
    }
  };
  place(on_host.weight,
        weight_storage(graph, workload, request_.platform(), index).element_bytes(workload.dtype),
        3);
  if (parameter.frozen) return;
  const auto bytes = [](DType dtype) { return static_cast<double>(bytes_per_element(dtype)); };
  const TrainedState state(graph, workload, traits, parameter);
  // Gradients that are freed after each step need not be there when the activations are.
  if (on_host.gradient || traits.frees_gradients_below_zero == 0)
    place(on_host.gradient, bytes(state.gradient), 2);
  if (state.has_master)
    place(on_host.master,
          bytes(traits.casts_weights || state.is_fp32_parameter ? workload.dtype : DType::Fp32), 1);
  place(on_host.moments, state.optimizer.moments * bytes(state.optimizer.moment_dtype), 1);
}

double MemoryBound::least_bytes(const Layout& layout) const {
  const int devices = layout.devices();
  if (host_bytes_ / devices > host_room_ * host_share_gain(request_.cluster, devices))
    return INFINITY;
  // Averaged over the stages, half of the micro-batches that fill a pipeline are in flight. A cut
  // that favours the later stages can lower that by up to half again.
  const double in_flight = (std::min(layout.micro_batches, layout.pp) + 1) / 2.0;
  double held = layout.pp > 1 ? in_flight / 2 : 1;
  if (const std::optional<Schedule> pinned = request_.pins.schedule;
      pinned && layout.pp > 1 && !info_of(*pinned).interleaves && !info_of(*pinned).folds) {
    // The last stage has the fewest in flight. Under GPipe that is still all of them.
    const PipelineShape shape{layout.pp, 1, layout.micro_batches};
    held = std::max<double>(held, info_of(*pinned).warm_up(shape, layout.pp - 1));
  }
  const double activations = std::max(largest_layer_, kept_ * held / layout.pp);
  return (all_.of_rank(layout) / layout.pp) +
         (activations * micro_batch_of(layout, request_.workload) / (layout.cp * layout.tp()));
}

double MemoryBound::least_layer_state_bytes(const Layout& layout) const {
  return of_layers_.of_rank(layout);
}

}  // namespace tp_plan
