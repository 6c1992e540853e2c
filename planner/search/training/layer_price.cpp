#include "planner/search/training/layer_price.hpp"

#include <algorithm>

namespace tp_plan {

double overlapped_seconds(double work_s, double traffic_s, double hindering,
                          const LayerWork& layer) {
  return std::max(traffic_s, work_s + std::max(0.0, (hindering * traffic_s) - layer.host_wait_s));
}

LayerPrice::LayerPrice(const LayerWork& work, const StateProfile& profile, const Graph& graph,
                       int block, bool splits_backward, bool overlaps)
    : work_(&work), hindering_(profile.zero_hindering), overlaps_(overlaps) {
  const LayerState& state = profile.layers[block];
  forward_ = {work.forward_s, state.gather_s};
  // An embedding table is not gathered again for backward.
  backward_ = {work.backward_s, graph.blocks[block].input < 0 ? 0 : state.gather_s};
  weights_ = {work.weights_s};
  PassPrice& last = splits_backward ? weights_ : backward_;
  last.work_s += state.accumulate_s;
  last.scatter_s = state.scatter_s;
  within_s_ = times(1, this, this).seconds();
  ends_s_ = {times(1).seconds() - within_s_, times(2).seconds() - (2 * within_s_)};
}

double LayerPrice::seconds(PassPrice LayerPrice::* pass, int layers, const LayerPrice* last,
                           const LayerPrice* next) const {
  const PassPrice& own = this->*pass;
  const auto beside = [&](double traffic_s) {
    return overlaps_ ? overlapped_seconds(own.work_s, traffic_s, hindering_, *work_)
                     : own.work_s + traffic_s;
  };
  const double exposed_s =
      (last == nullptr ? own.gather_s : 0) + (next == nullptr ? own.scatter_s : 0);
  const double last_scatter_s = last == nullptr ? 0 : (last->*pass).scatter_s;
  const double next_gather_s = next == nullptr ? 0 : (next->*pass).gather_s;
  if (layers == 1) return exposed_s + beside(last_scatter_s + next_gather_s);
  return exposed_s + beside(last_scatter_s + own.gather_s) + beside(own.scatter_s + next_gather_s) +
         ((layers - 2) * beside(own.scatter_s + own.gather_s));
}

ChunkTimes LayerPrice::times(int layers, const LayerPrice* before, const LayerPrice* after) const {
  return {seconds(&LayerPrice::forward_, layers, before, after),
          seconds(&LayerPrice::backward_, layers, after, before),
          seconds(&LayerPrice::weights_, layers, after, before), layers * work_->hidden_s};
}

LayerPrices::LayerPrices(const Graph& graph, std::span<const StageProfile> profiles,
                         bool splits_backward, bool overlaps)
    : graph_(&graph), profiles_(profiles), splits_backward_(splits_backward), overlaps_(overlaps) {
  int kind = 0;
  kinds_.reserve(profiles.size());
  for (std::size_t stage = 0; stage < profiles.size(); ++stage) {
    if (stage > 0 && profiles[stage] != profiles[stage - 1]) ++kind;
    kinds_.push_back(kind);
  }
  prices_.resize((kind + 1) * graph.blocks.size());
}

LayerPrice LayerPrices::new_price(int block, int stage, Recompute recompute) {
  const StageProfile& own = profiles_[stage];
  return {own.work->layer(block, recompute, splits_backward_),
          *own.state,
          *graph_,
          block,
          splits_backward_,
          overlaps_};
}

}  // namespace tp_plan
