#include "planner/search/training/state_bounds.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cost/price.hpp"
#include "planner/lowering/buckets.hpp"
#include "planner/lowering/schedules/overlap.hpp"
#include "planner/lowering/trained_state.hpp"
#include "planner/search/layouts.hpp"
#include "planner/search/training/layer_kinds.hpp"
#include "planner/weight_storage.hpp"

namespace tp_plan {

ModelState::ModelState(const SearchRequest& request) : blocks_(request.graph.blocks.size() + 1) {
  for (int index = 0; index < length(request.graph.tensors); ++index) {
    if (request.graph.tensors[index].role == TensorRole::Parameter) add(index, request);
  }
}

void ModelState::add(int index, const SearchRequest& request) {
  const Graph& graph = request.graph;
  const Tensor& parameter = graph.tensors[index];
  const Workload& workload = request.workload;
  const auto count = static_cast<double>(element_count(graph.shape_of(parameter.dims)));
  const double layers = graph.layer_count(parameter.block);
  Bytes& own = blocks_[parameter.block + 1][parameter.of_experts ? 1 : 0];
  const auto place = [&](bool is_offloaded, double bytes_each, int from_zero) {
    const double bytes = count * bytes_each;
    if (is_offloaded) {
      host_bytes_ += layers * bytes;
      return;
    }
    own.resident[from_zero - 1] += bytes;
    const bool is_shared_out = parameter.of_experts || request.pins.zero.value_or(3) >= from_zero;
    const auto part = is_shared_out ? &Sum::shared_out : &Sum::replicated;
    all_.*part += layers * bytes;
    if (parameter.block >= 0 && can_recompute(graph, parameter.block))
      of_layers_.*part += layers * bytes;
  };
  const Traits& traits = request.target->traits;
  const OnHost on_host(workload, traits, parameter);
  const double weight_bytes =
      weight_storage(graph, workload, request.platform(), index).element_bytes(workload.dtype);
  place(on_host.weight, weight_bytes, 3);
  own.weights += count * weight_bytes;
  own.gathered += count * weight_bytes * (parameter.frozen ? 1 : 2);
  if (parameter.frozen) return;
  const auto bytes = [](DType dtype) { return static_cast<double>(bytes_per_element(dtype)); };
  const TrainedState state(graph, workload, traits, parameter);
  // An eager layer's gradients appear only as its activations go.
  if (!traits.eager_modules)
    own.gradients += count * bytes(traits.half_gradients ? workload.dtype : DType::Fp32);
  // Gradients that are freed after each step need not be there when the activations are.
  if (on_host.gradient || traits.frees_gradients_below_zero == 0)
    place(on_host.gradient, bytes(state.gradient), 2);
  if (state.has_master)
    place(on_host.master,
          bytes(traits.casts_weights || state.is_fp32_parameter ? workload.dtype : DType::Fp32), 1);
  place(on_host.moments, state.optimizer.moments * bytes(state.optimizer.moment_dtype), 1);
}

ZeroChoices::ZeroChoices(const SearchRequest& request, const ModelState& state,
                         const Cluster& cluster, bool has_floors)
    : request_(request),
      state_(state),
      cluster_(cluster),
      counts_traffic_(has_floors && request.target->traits.own_backend &&
                      request.workload.offload != Offload::All),
      has_one_order_(request.graph.has_experts() || !request.target->rules.any_layout),
      typical_(typical_blocks(request.graph)) {
  for (int block = 0; block < length(request.graph.blocks); ++block)
    layers_.push_back(can_recompute(request.graph, block) ? request.graph.layer_count(block) : 0);
}

const ZeroChoices::Known& ZeroChoices::of(const Layout& layout, int ep, int expert_tp) {
  const auto [entry, is_new] = known_.try_emplace(
      {layout.dp, layout.cp, layout.tp(), has_one_order_ ? std::min(layout.pp, 2) : layout.pp, ep,
       expert_tp, std::min(layout.micro_batches, 2)});
  Known& known = entry->second;
  if (!is_new) return known;
  Layout grid = layout;
  grid.ep = ep;
  grid.expert_tp = expert_tp;
  const auto beats = [](const StateDemand& one, const StateDemand& other) {
    return one.bytes <= other.bytes && one.layer_bytes <= other.layer_bytes &&
           one.gathered_bytes <= other.gathered_bytes && one.traffic_s <= other.traffic_s &&
           one.dense_bytes <= other.dense_bytes &&
           one.dense_layer_bytes <= other.dense_layer_bytes &&
           (one.allows_pairs || !other.allows_pairs);
  };
  for (const Layout& arranged : replica_arrangements(grid, request_)) {
    const StateDemand own = demand_of(arranged);
    known.all.push_back({arranged.zero, arranged.zero_shards, arranged.pipelines_inside, own});
    if (std::ranges::any_of(known.best, [&](const StateDemand& each) { return beats(each, own); }))
      continue;
    std::erase_if(known.best, [&](const StateDemand& each) { return beats(own, each); });
    known.best.push_back(own);
  }
  return known;
}

/// The latency is left out, so that the layers' bytes can be priced together.
double ZeroChoices::traffic_seconds(CommKind kind, RankStride group, double bytes) const {
  if (!counts_traffic_ || bytes == 0) return 0;
  const auto price = [&](double all_bytes) {
    const Collective each{kind,        group_along({group}),
                          DType::Byte, static_cast<std::int64_t>(all_bytes / group.size),
                          {},          {}};
    return modelled_seconds(signature_of(each, {}, {cluster_, request_.target}), cluster_);
  };
  return price(bytes) - price(0);
}

StateDemand ZeroChoices::demand_of(const Layout& layout) const {
  StateDemand sum{.allows_pairs = expert_overlap_obstacle(request_.graph, request_.target,
                                                          request_.workload, layout)
                                      .empty()};
  std::vector<StateDemand> by_block(layers_.size());
  for (const bool of_experts : {false, true}) {
    const RankStride group = layout.zero_group(of_experts);
    const int zero = group.size > 1 ? acting_zero(layout.zero, layout, request_.target->traits) : 0;
    const double ranks = of_experts ? layout.ep * layout.expert_tp : layout.tp();
    double gathered = 0;
    double scattered = 0;
    for (int block = 0; block < length(layers_); ++block) {
      const ModelState::Bytes& own = state_.of(block, of_experts);
      for (int from = 1; from <= 3; ++from)
        by_block[block].bytes += own.resident[from - 1] / ranks / (zero >= from ? group.size : 1);
      if (!of_experts) by_block[block].dense_bytes = by_block[block].bytes;
      const double gradients = zero >= 2 ? own.gradients / ranks : 0;
      by_block[block].gathered_bytes += gradients + (zero == 3 ? own.weights / ranks : 0);
      scattered += layers_[block] * gradients;
      gathered += zero == 3 ? layers_[block] * own.gathered / ranks : 0;
    }
    sum.traffic_s += traffic_seconds(CommKind::AllGather, group, gathered) +
                     traffic_seconds(CommKind::ReduceScatter, group, scattered);
  }
  for (int block = 0; block < length(layers_); ++block) {
    sum.bytes += layers_[block] * by_block[block].bytes;
    sum.dense_bytes += layers_[block] * by_block[block].dense_bytes;
  }
  sum.layer_bytes = sum.dense_layer_bytes = sum.gathered_bytes = INFINITY;
  for (const int block : typical_) {
    sum.layer_bytes = std::min(sum.layer_bytes, by_block[block].bytes);
    sum.dense_layer_bytes = std::min(sum.dense_layer_bytes, by_block[block].dense_bytes);
    sum.gathered_bytes = std::min(sum.gathered_bytes, by_block[block].gathered_bytes);
  }
  return sum;
}

}  // namespace tp_plan
