#include "planner/search/training/recompute_bound.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "planner/lowering/schedules/overlap.hpp"
#include "planner/lowering/schedules/pipeline_schedule.hpp"
#include "planner/search/layer_profile.hpp"
#include "planner/search/strategies/inner_search.hpp"
#include "planner/search/training/bounds.hpp"
#include "planner/search/training/layer_kinds.hpp"

namespace tp_plan {

namespace {

/// What a pass through one of a stage's chunks counts for, as a share of the stage. The chunks of
/// a V are held for very different times, and may have one and two layers.
double least_chunk_share(const Layout& layout) {
  return layout.folds() ? 1.0 / 3 : 1.0 / std::max(1, layout.virtual_stages());
}

/// Whether the experts' rows are saved for the backward pass, and not dispatched again.
bool saves_experts(Recompute level, const Target& target) {
  const SelectiveKind kind = target.traits.selective;
  const bool redoes = kind == SelectiveKind::NormsAndExperts || kind == SelectiveKind::Gemms ||
                      kind == SelectiveKind::AllButGemms;
  return level == Recompute::None || (level == Recompute::Selective && !redoes);
}

double least_in_flight(const Layout& layout, int stage) {
  if (layout.chunks.empty()) return std::min(layout.micro_batches, layout.pp - stage);
  return forwards_in_flight(layout, stage) * least_chunk_share(layout);
}

/// The most chunks that any schedule gives the layout.
int most_chunks(const Layout& layout, int layers) {
  if (layout.pp == 1) return 1;
  return layout.micro_batches % layout.pp == 0 ? layers / layout.pp * layout.pp : 2 * layout.pp;
}

}  // namespace

/// How much of the model a stage on one kind of GPU can take.
class RecomputeBound::Capacity {
 public:
  Capacity(const Unsharded& unsharded, double samples, double room, const Demand& demand,
           const SearchRequest& request)
      : room_(std::max(0.0, room - demand.scratch_bytes - demand.gathered_bytes)),
        least_room_(std::max(0.0, room_ - demand.redone_bytes)),
        state_bytes_(std::max(1.0, demand.state_bytes)) {
    const double work_s = std::max(demand.work_s, samples * unsharded.seconds);
    const std::optional<Recompute> pin = request.pins.recompute;
    const auto at = [&](Recompute level) {
      return Tangent{work_s + (samples * unsharded.repeated_s[ordinal(level)]) +
                         (level == Recompute::Full ? demand.redone_s + demand.hidden_s : 0),
                     (samples * unsharded.kept_bytes[ordinal(level)]) +
                         (saves_experts(level, request.target) ? demand.extra_bytes : 0),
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

  /// The share of the model that the stage can take if it may spend `stage_s` on a micro-batch and
  /// has `held` micro-batches in flight. Also returns that share's derivative by `stage_s`.
  [[nodiscard]] std::pair<double, double> share(double stage_s, double held) const {
    std::pair most(least_room_ / (state_bytes_ + (held * least_kept_bytes_)), 0.0);
    for (const auto& [seconds, kept_bytes, per_byte] : tangents_) {
      const double rate =
          1 / ((held * seconds) + (per_byte * (state_bytes_ + (held * kept_bytes))));
      most = std::min(most, {rate * ((held * stage_s) + (per_byte * room_)), rate * held});
    }
    return most;
  }

 private:
  /// A level of recomputation, and the seconds that the next level pays for each byte that it
  /// frees.
  struct Tangent {
    double seconds;
    double kept_bytes;
    double seconds_per_byte;
  };

  double room_;
  double least_room_;  // the room beside one layer's peak, whether that is saved or recomputed
  double state_bytes_;
  double least_kept_bytes_ = 0;
  std::array<Tangent, 3> tangents_{};
};

RecomputeBound::RecomputeBound(const SearchRequest& request, Hardware& hardware, bool is_sound)
    : request_(request), hardware_(hardware), budget_(request.platform(), request.headroom) {
  if (!is_sound) return;
  std::vector<int> blocks = request.graph.blocks_in_order();
  std::erase_if(blocks, [&](int block) { return !can_recompute(request.graph, block); });
  if (!request.workload.expert_capacity) blocks_ = std::move(blocks);
  sample_s_ = unsharded_on(hardware.strongest()).seconds;
  if (blocks_.empty()) return;
  const Graph& graph = request.graph;
  const std::vector<int> typical = typical_blocks(graph);
  WorkProfile whole = whole_profile(hardware.strongest());
  const double share = kFloorMargin / request.workload.global_batch;
  layer_s_ = least_kept_bytes_ = waiting_bytes_ = INFINITY;
  for (const int block : typical) {
    const LayerWork split = whole.layers(Recompute::None, true)[block];
    layers_ += graph.layer_count(block);
    layer_s_ = std::min(layer_s_, share * whole.layers(Recompute::None, false)[block].seconds());
    least_kept_bytes_ = std::min(
        least_kept_bytes_, share * whole.layers(Recompute::Full, false)[block].until_backward);
    waiting_bytes_ = std::min(waiting_bytes_, share * (split.until_weights + split.from_backward));
  }
  // The gathered bytes may be those of experts, which say nothing about a block that has none. So
  // runs count only if no other block has experts.
  const auto is_typical = [&](int block) { return std::ranges::count(typical, block) > 0; };
  const auto is_elsewhere = [&](const Operator& op) {
    return op.kind == OpKind::Experts && !is_typical(op.block);
  };
  if (std::ranges::any_of(graph.ops, is_elsewhere)) return;
  for (int in_a_row = 0; const LayerRun& run : graph.layers) {
    in_a_row = is_typical(run.block) ? in_a_row + run.count : 0;
    longest_run_ = std::max(longest_run_, in_a_row);
  }
}

/// Whether the stages have memory for all layers, given that they take whole layers. If a run has
/// more layers than there are chunks, some chunk has two in a row, and must hold the gathered
/// weights of both at once.
bool RecomputeBound::holds_whole_layers(const Layout& layout, const Demand& demand,
                                        double samples) const {
  int chunks = length(layout.chunks);
  if (chunks == 0) chunks = most_chunks(layout, total_layers(request_.graph));
  const double room =
      budget_.most_bytes(hardware_.strongest().device) - demand.scratch_bytes - demand.redone_bytes;
  if (longest_run_ > chunks && 2 * (demand.layer_bytes + demand.gathered_bytes) > room)
    return false;
  double taken = 0;
  for (int stage = 0; stage < layout.pp; ++stage) {
    const double waiting = weight_gradients_in_flight(layout, stage) * least_chunk_share(layout);
    const double each =
        demand.layer_bytes + (samples * std::max(least_in_flight(layout, stage) * least_kept_bytes_,
                                                 waiting * waiting_bytes_));
    taken += std::floor(std::max(0.0, room - demand.gathered_bytes) / std::max(1.0, each));
  }
  return taken >= layers_;
}

WorkProfile RecomputeBound::whole_profile(const Cluster& cluster) const {
  const Graph& graph = request_.graph;
  Plan whole = empty_plan(graph, cluster, request_.target, request_.workload, {});
  whole.strategies.resize(graph.ops.size());
  whole.tensor_shardings.resize(graph.tensors.size());
  return {whole, {}, cluster};
}

const RecomputeBound::Unsharded& RecomputeBound::unsharded_on(const Cluster& cluster) {
  const auto [entry, is_new] = known_.try_emplace(&cluster);
  Unsharded& unsharded = entry->second;
  if (!is_new) return unsharded;
  const Graph& graph = request_.graph;
  WorkProfile profile = whole_profile(cluster);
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
  // In a pair of passes, what selective recomputation adds may fill a wait for the exchange.
  if (expert_overlap_obstacle(graph, request_.target, request_.workload).empty())
    unsharded.repeated_s[ordinal(Recompute::Selective)] = 0;
  return unsharded;
}

double RecomputeBound::least_stage_seconds(const Layout& layout, const Demand& demand) {
  if (blocks_.empty()) return demand.work_s / layout.pp;

  const double samples =
      static_cast<double>(micro_batch_of(layout, request_.workload)) / (layout.cp * layout.tp());
  if (!holds_whole_layers(layout, demand, samples)) return INFINITY;
  const Cluster* cluster = nullptr;
  std::optional<Capacity> capacity;
  const auto capacity_of = [&](int stage) -> const Capacity& {
    const Cluster& own = hardware_.of_stage(layout, stage);
    if (capacity && &own == cluster) return *capacity;
    cluster = &own;
    return capacity.emplace(unsharded_on(own), samples, budget_.most_bytes(own.device), demand,
                            request_);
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
  return std::max(stage_s, static_cast<double>(ceil_div(layers_, layout.pp)) * samples * layer_s_);
}

}  // namespace tp_plan
