#include "planner/search/training/bounds.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cost/frameworks/target.hpp"
#include "planner/chunked_operators.hpp"
#include "planner/lowering/mixed_precision.hpp"
#include "planner/search/scopes.hpp"
#include "planner/search/strategies/inner_search.hpp"
#include "planner/target_rules.hpp"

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

double most_overcount(const Target& target) {
  // A wider margin finds slightly faster plans now and then, but makes the search many times slower
  // wherever memory is tight.
  constexpr double kUsual = 1.01;
  // Software with replicas alone has so few layouts that a wide margin costs little.
  constexpr double kOfReplicas = 1.25;
  return !target.rules.any_layout && target.rules.degrees.empty() ? kOfReplicas : kUsual;
}

int least_communicators(const Layout& layout) {
  return (layout.replicas() > 1 ? 1 : 0) + (layout.tp_axes.empty() ? 0 : 1) +
         (layout.pp > 1 ? 2 : 0);
}

MemoryBound::MemoryBound(const SearchRequest& request)
    : request_(request),
      host_room_(static_cast<double>(strongest_of(request.cluster).device.host.usable_bytes())),
      state_(request) {
  Graph graph = request.graph;
  graph.dims[kBatchDim].size = 1;
  graph.dims[kSeqDim].size = request.workload.seq_len;
  const bool keeps_all = request.pins.recompute == Recompute::None;
  std::vector<double> of_block(graph.blocks.size());
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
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

double MemoryBound::least_bytes(const Layout& layout) const {
  const int devices = layout.devices();
  if (state_.host_bytes() / devices > host_room_ * host_share_gain(request_.cluster, devices))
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
  return (state_.least_bytes(layout) / layout.pp) +
         (activations * micro_batch_of(layout, request_.workload) / (layout.cp * layout.tp()));
}

}  // namespace tp_plan
