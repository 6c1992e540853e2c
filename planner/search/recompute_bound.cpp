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

/// How much of the model a stage on one kind of GPU can take.
class RecomputeBound::Capacity {
 public:
  Capacity(const Unsharded& unsharded, double samples, double room, const Demand& demand,
           std::optional<Recompute> pin)
      : room_(std::max(0.0, room - demand.scratch_bytes)), state_bytes_(demand.state_bytes) {
    const double work_s = std::max(demand.work_s, samples * unsharded.seconds);
    const auto at = [&](Recompute level) {
      return Tangent{work_s + (samples * unsharded.repeated_s[ordinal(level)]),
                     (samples * unsharded.kept_bytes[ordinal(level)]) +
                         (level == Recompute::Full ? 0 : demand.extra_bytes),
                     0};
    };
    const auto price = [](const Tangent& from, const Tangent& to) {
      return from.kept_bytes > to.kept_bytes
                 ? (to.seconds - from.seconds) / (from.kept_bytes - to.kept_bytes)
                 : 0;
    };
    const Tangent first = at(pin.value_or(Recompute::None));
    const Tangent middle = at(pin.value_or(Recompute::Selective));
    const Tangent last = at(pin.value_or(Recompute::Full));
    const bool is_convex = price(first, middle) < price(first, last);
    tangents_ = {
        first, Tangent{first.seconds, first.kept_bytes, price(first, is_convex ? middle : last)},
        is_convex ? Tangent{middle.seconds, middle.kept_bytes, price(middle, last)} : first};
    least_kept_bytes_ = last.kept_bytes;
  }

  /// The share in `stage_s` with `held` micro-batches in flight, and how fast it grows with that
  /// time.
  [[nodiscard]] std::pair<double, double> share(double stage_s, double held) const {
    std::pair most(room_ / (state_bytes_ + (held * least_kept_bytes_)), 0.0);
    for (const auto& [seconds, kept_bytes, per_byte] : tangents_) {
      const double rate =
          1 / ((held * seconds) + (per_byte * (state_bytes_ + (held * kept_bytes))));
      most = std::min(most, {rate * ((held * stage_s) + (per_byte * room_)), rate * held});
    }
    return most;
  }

 private:
  double room_;
  double state_bytes_;
  double least_kept_bytes_ = 0;
  std::array<Tangent, 3> tangents_{};
};

RecomputeBound::RecomputeBound(const SearchRequest& request, Hardware& hardware, bool is_sound)
    : request_(request), hardware_(hardware) {
  if (!is_sound) return;
  std::vector<int> blocks = request.graph.blocks_in_order();
  std::erase_if(blocks, [&](int block) { return !can_recompute(request.graph, block); });
  if (!request.workload.expert_capacity) blocks_ = std::move(blocks);
  sample_s_ = unsharded_on(hardware.strongest()).seconds;
}

const RecomputeBound::Unsharded& RecomputeBound::unsharded_on(const Cluster& cluster) {
  const auto [entry, is_new] = known_.try_emplace(&cluster);
  Unsharded& unsharded = entry->second;
  if (!is_new) return unsharded;
  const Graph& graph = request_.graph;
  Plan whole = empty_plan(graph, cluster, request_.workload, {});
  whole.strategies.resize(graph.ops.size());
  whole.homes.resize(graph.tensors.size());
  WorkProfile profile(whole, {}, cluster);
  const double share = kFloorMargin / request_.workload.global_batch;
  unsharded.seconds = share * profile.total().seconds();
  for (const int block : blocks_) {
    const double plain_s = profile.layers(Recompute::None, false)[block].seconds();
    for (const Recompute level : {Recompute::None, Recompute::Selective, Recompute::Full}) {
      const LayerWork& work = profile.layers(level, false)[block];
      unsharded.kept_bytes[ordinal(level)] +=
          share * graph.layer_count(block) * work.until_backward;
      unsharded.repeated_s[ordinal(level)] +=
          share * graph.layer_count(block) * (work.seconds() - plain_s);
    }
  }
  return unsharded;
}

double RecomputeBound::least_stage_seconds(const Layout& layout, const Demand& demand) {
  if (blocks_.empty()) return demand.work_s / layout.pp;
  const double samples =
      static_cast<double>(micro_batch_of(layout, request_.workload)) / (layout.cp * layout.tp());
  const Cluster* cluster = nullptr;
  std::optional<Capacity> capacity;
  const auto capacity_of = [&](int stage) -> const Capacity& {
    const Cluster& own = hardware_.of_stage(layout, stage);
    if (capacity && &own == cluster) return *capacity;
    cluster = &own;
    return capacity.emplace(unsharded_on(own), samples, room_on(own.device), demand,
                            request_.pins.recompute);
  };

  // The share of the model that the stages can take is concave in the time that they get, so
  // Newton's steps stay below the time at which they take it all.
  constexpr int kNewtonSteps = 4;

  double stage_s = demand.work_s / layout.pp;
  for (int step = 0; step < kNewtonSteps; ++step) {
    double taken = 0;
    double slope = 0;
    for (int stage = 0; stage < layout.pp; ++stage) {
      const auto [share, growth] =
          capacity_of(stage).share(stage_s, least_in_flight(layout, stage));
      taken += share;
      slope += growth;
    }
    if (taken >= 1 - 1e-4) break;
    if (slope == 0) return INFINITY;
    stage_s += (1 - taken) / slope;
  }
  return stage_s;
}

}  // namespace tp_plan
