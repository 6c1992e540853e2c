#include "planner/search/recompute_bound.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "planner/lowering/schedule.hpp"
#include "planner/search/bounds.hpp"
#include "planner/search/inner_search.hpp"
#include "planner/search/layer_profile.hpp"

namespace tp_plan {
namespace {

/// A level of recomputation, and the price at which the next one sheds more bytes.
struct Tangent {
  double seconds;
  double kept_bytes;
  double seconds_per_byte;
};

double least_in_flight(const Layout& layout, int stage) {
  if (layout.chunks.empty()) return std::min(layout.micro_batches, layout.pp - stage);
  return static_cast<double>(forwards_in_flight(layout, stage)) / layout.virtual_stages();
}

}  // namespace

RecomputeBound::RecomputeBound(const SearchRequest& request, const Cluster& cluster, bool is_sound)
    : request_(request), room_(room_on(cluster.device)) {
  if (!is_sound) return;
  const Graph& graph = request.graph;
  const double samples = request.workload.global_batch;
  Plan whole = empty_plan(graph, cluster, request.workload, {});
  whole.strategies.resize(graph.ops.size());
  whole.homes.resize(graph.tensors.size());
  WorkProfile profile(whole, {}, cluster);
  sample_s_ = kFloorMargin * profile.total().seconds() / samples;

  std::vector<int> blocks = graph.blocks_in_order();
  std::erase_if(blocks, [&](int block) { return !can_recompute(graph, block); });
  if (blocks.size() != 1 || request.workload.expert_capacity) return;
  block_ = blocks[0];
  const double layers = graph.layer_count(block_) / samples;
  const double plain_s = profile.layers(Recompute::None, false)[block_].seconds();
  for (const Recompute level : {Recompute::None, Recompute::Selective, Recompute::Full}) {
    const LayerWork& work = profile.layers(level, false)[block_];
    kept_bytes_[ordinal(level)] = kFloorMargin * layers * work.until_backward;
    repeated_s_[ordinal(level)] = kFloorMargin * layers * (work.seconds() - plain_s);
  }
}

double RecomputeBound::least_stage_seconds(const Layout& layout, const Demand& demand) const {
  if (block_ < 0) return demand.work_s / layout.pp;
  const double samples =
      static_cast<double>(micro_batch_of(layout, request_.workload)) / (layout.cp * layout.tp());
  const auto at = [&](Recompute level) {
    return Tangent{demand.work_s + (samples * repeated_s_[ordinal(level)]),
                   (samples * kept_bytes_[ordinal(level)]) +
                       (level == Recompute::Full ? 0 : demand.extra_bytes),
                   0};
  };
  const auto price = [](const Tangent& from, const Tangent& to) {
    return from.kept_bytes > to.kept_bytes
               ? (to.seconds - from.seconds) / (from.kept_bytes - to.kept_bytes)
               : 0;
  };
  const std::optional<Recompute>& pin = request_.pins.recompute;
  const Tangent first = at(pin.value_or(Recompute::None));
  const Tangent middle = at(pin.value_or(Recompute::Selective));
  const Tangent last = at(pin.value_or(Recompute::Full));
  const bool is_convex = price(first, middle) < price(first, last);
  const std::array<Tangent, 3> tangents = {
      first, Tangent{first.seconds, first.kept_bytes, price(first, is_convex ? middle : last)},
      is_convex ? Tangent{middle.seconds, middle.kept_bytes, price(middle, last)} : first};

  // The share of the model that the stages can take is concave in the time that they get, so
  // Newton's steps stay below the time at which they take it all.
  constexpr int kNewtonSteps = 4;
  const double room = std::max(0.0, room_ - demand.scratch_bytes);
  double stage_s = first.seconds / layout.pp;
  for (int step = 0; step < kNewtonSteps; ++step) {
    double taken = 0;
    double slope = 0;
    for (int stage = 0; stage < layout.pp; ++stage) {
      const double held = least_in_flight(layout, stage);
      std::pair most(room / (demand.state_bytes + (held * last.kept_bytes)), 0.0);
      for (const auto& [seconds, kept_bytes, per_byte] : tangents) {
        const double rate =
            1 / ((held * seconds) + (per_byte * (demand.state_bytes + (held * kept_bytes))));
        most = std::min(most, {rate * ((held * stage_s) + (per_byte * room)), rate * held});
      }
      taken += most.first;
      slope += most.second;
    }
    if (taken >= 1 - 1e-4) break;
    if (slope == 0) return INFINITY;
    stage_s += (1 - taken) / slope;
  }
  return stage_s;
}

}  // namespace tp_plan
