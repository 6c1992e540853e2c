#include "planner/search/training/recompute_bound.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "core/arithmetic.hpp"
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

Demand on_own_gpus(Demand demand, const Cluster& cluster) {
  if (demand.variant == nullptr) return demand;
  const LayerWork& total = demand.variant->work(cluster).total();
  demand.work_s =
      std::max(demand.work_s, total.seconds() - (demand.hidden_s > 0 ? total.hidden_s : 0));
  demand.repeated_s = kFloorMargin * total.repeated_s;
  return demand;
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
           const SearchRequest& request, Recompute most)
      : room_(std::max(0.0, room - demand.scratch_bytes - demand.gathered_bytes)),
        least_room_(std::max(0.0, room_ - demand.redone_bytes)),
        state_bytes_(std::max(1.0, demand.state_bytes)) {
    const double work_s = std::max(demand.work_s, samples * unsharded.seconds);
    const std::optional<Recompute> pin = request.pins.recompute;
    auto kept = unsharded.kept_bytes;
    auto& [by_none, by_selective, by_full] = kept;
    by_none *= demand.redundancy.kept;
    by_full *= demand.redundancy.input;
    by_selective = std::max(by_selective, std::min(by_none, by_full));
    const auto at = [&](Recompute level) {
      // In a pair of passes, what selective recomputation adds may fill a wait for the exchange.
      const double repeated_s = demand.hidden_s > 0 ? 0 : unsharded.repeated_s[ordinal(level)];
      return Tangent{
          work_s + (level == Recompute::Full
                        ? std::max((samples * repeated_s) + demand.redone_s, demand.repeated_s)
                        : samples * repeated_s),
          (samples * kept[ordinal(level)]) +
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
    const Tangent last = at(pin.value_or(most));
    const bool is_convex = price(first, middle) < price(first, last);
    tangents_ = {
        first, Tangent{first.seconds, first.kept_bytes, price(first, is_convex ? middle : last)},
        is_convex ? Tangent{middle.seconds, middle.kept_bytes, price(middle, last)} : first};
    least_kept_bytes_ = last.kept_bytes;
  }

  /// The share of the model that a stage can take, as a function of its time for a micro-batch: the
  /// lowest of a few lines.
  struct Share {
    double most;  // which memory allows at any speed
    std::array<double, 3> starts;
    std::array<double, 3> slopes;

    /// Also returns the derivative.
    [[nodiscard]] std::pair<double, double> at(double stage_s) const {
      double least = most;
      double slope = 0;
      for (std::size_t line = 0; line < starts.size(); ++line) {
        const double own = starts[line] + (slopes[line] * stage_s);
        slope = own < least ? slopes[line] : slope;
        least = std::min(least, own);
      }
      return {least, slope};
    }
  };

  /// For a stage with `held` micro-batches in flight.
  void set_share(double held, Share& share) const {
    share.most = least_room_ / (state_bytes_ + (held * least_kept_bytes_));
    for (std::size_t line = 0; line < tangents_.size(); ++line) {
      const auto& [seconds, kept_bytes, per_byte] = tangents_[line];
      const double rate =
          1 / ((held * seconds) + (per_byte * (state_bytes_ + (held * kept_bytes))));
      share.starts[line] = rate * per_byte * room_;
      share.slopes[line] = rate * held;
    }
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
    : request_(request),
      hardware_(hardware),
      budget_(request.platform(), request.headroom),
      overcount_(most_overcount(request.target)) {
  if (!is_sound) return;
  Plan plan = empty_plan(request.graph, request.cluster, request.target, request.workload, {});
  plan.strategies.resize(request.graph.ops.size());
  plan.tensor_shardings.resize(request.graph.tensors.size());
  whole_ =
      std::make_shared<const Strategies>(plan, std::make_shared<Specimen>(plan, hardware.kinds()));
  std::vector<int> blocks = request.graph.blocks_in_order();
  std::erase_if(blocks, [&](int block) { return !can_recompute(request.graph, block); });
  if (!request.workload.expert_capacity) blocks_ = std::move(blocks);
  sample_s_ = unsharded_on(hardware.strongest()).seconds;
  if (blocks_.empty()) return;
  const Graph& graph = request.graph;
  const std::vector<int> typical = typical_blocks(graph);
  WorkProfile whole(whole_, {}, hardware.strongest());
  const double share = kFloorMargin / request.workload.global_batch;
  for (int block = 0; block < length(graph.blocks); ++block)
    kept_bytes_.push_back(whole.layer(block).until_backward / request.workload.global_batch);
  layer_s_ = least_kept_bytes_ = waiting_bytes_ = scratch_bytes_ = peak_bytes_ = INFINITY;
  for (const int block : typical) {
    const LayerWork split = whole.layer(block, Recompute::None, true);
    layers_ += graph.layer_count(block);
    layer_s_ = std::min(layer_s_, share * whole.layer(block).seconds());
    least_kept_bytes_ =
        std::min(least_kept_bytes_, share * whole.layer(block, Recompute::Full).until_backward);
    waiting_bytes_ = std::min(waiting_bytes_, share * (split.until_weights + split.from_backward));
    for (const Recompute level : {Recompute::None, Recompute::Selective, Recompute::Full}) {
      const double scratch = whole.live_scratch(block, level);
      const double more_kept = whole.layer(block, level).until_backward -
                               whole.layer(block, Recompute::Full).until_backward;
      scratch_bytes_ = std::min(scratch_bytes_, share * scratch);
      peak_bytes_ = std::min(peak_bytes_, share * (scratch + more_kept));
    }
  }
  const auto is_typical = [&](int block) { return std::ranges::count(typical, block) > 0; };
  for (int in_a_row = 0; const LayerRun& run : graph.layers) {
    in_a_row = is_typical(run.block) ? in_a_row + run.count : 0;
    longest_run_ = std::max(longest_run_, in_a_row);
  }
}

Redundancy RecomputeBound::redundancy_of(Variant& variant) const {
  const Strategies& strategies = *variant.strategies;
  const Layout& layout = strategies.layout;
  if (blocks_.empty() || layout.tp() == 1) return {};
  const Graph& graph = request_.graph;
  const auto copies_of = [&](int tensor) {
    const Sharding& sharding = strategies.of_tensors[tensor].sharding;
    double copies = 1;
    for (int axis = 0; axis < length(layout.tp_axes); ++axis) {
      if (sharding[layout.first_tp_axis() + axis].kind != PlacementKind::Split)
        copies *= layout.tp_axes[axis];
    }
    return copies;
  };
  // Frozen and trained parameters differ in their bytes, so each kind has a mean of its own.
  std::map<std::pair<int, bool>, std::pair<double, double>> held_and_whole;
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (tensor.role != TensorRole::Parameter || tensor.of_experts ||
        std::ranges::count(blocks_, tensor.block) == 0)
      continue;
    const auto elements = static_cast<double>(element_count(graph.shape_of(tensor.dims)));
    auto& [held, whole] = held_and_whole[{tensor.block, tensor.frozen}];
    held += elements * copies_of(index);
    whole += elements;
  }
  const double most = layout.tp();
  Redundancy least{most, most, most};
  for (const auto& [held, whole] : held_and_whole | std::views::values)
    least.state = std::min(least.state, held / whole);
  const double samples = static_cast<double>(strategies.micro_batch) / layout.tp();
  for (const int block : blocks_) {
    const LayerWork& work = variant.work(hardware_.strongest()).layer(block);
    if (kept_bytes_[block] > 0)
      least.kept = std::min(least.kept, work.until_backward / (samples * kept_bytes_[block]));
    least.input = std::min(least.input, copies_of(graph.blocks[block].input));
  }
  least.kept = std::max(1.0, least.kept);
  return least;
}

/// Whether the stages have memory for all layers, given that they take whole layers. If a run has
/// more layers than there are chunks, some chunk has two in a row, and must hold the gathered
/// weights of both at once.
bool RecomputeBound::holds_whole_layers(const Layout& layout, const Demand& demand, double samples,
                                        double room) const {
  int chunks = length(layout.chunks);
  if (chunks == 0) chunks = most_chunks(layout, total_layers(request_.graph));
  // Under zero bubble, part of the peak is among what waits for the weight gradients.
  const double beside_waiting = room - demand.scratch_bytes - demand.redone_bytes;
  room = std::min(beside_waiting, room - (samples * peak_bytes_));
  if (longest_run_ > chunks && 2 * (demand.layer_bytes + demand.gathered_bytes) > room)
    return false;
  const auto layers_within = [&](double bytes, double each) {
    return std::floor(std::max(0.0, bytes - demand.gathered_bytes) /
                      std::max(1.0, demand.layer_bytes + (samples * each)));
  };
  double taken = 0;
  for (int stage = 0; stage < layout.pp && taken < layers_; ++stage) {
    double own = layers_within(
        room, least_in_flight(layout, stage) * least_kept_bytes_ * demand.redundancy.input);
    if (layout.splits_backward())
      own = std::min(own,
                     layers_within(beside_waiting, weight_gradients_in_flight(layout, stage) *
                                                       least_chunk_share(layout) * waiting_bytes_));
    taken += own;
  }
  return taken >= layers_;
}

double RecomputeBound::room_of(const Layout& layout, const DeviceSpec& device,
                               bool keeps_headroom) const {
  return std::min(budget_.most_bytes(device),
                  overcount_ * budget_.bytes(device, least_communicators(layout), keeps_headroom));
}

const RecomputeBound::Unsharded& RecomputeBound::unsharded_on(const Cluster& cluster) {
  const auto [entry, is_new] = known_.try_emplace(&cluster);
  Unsharded& unsharded = entry->second;
  if (!is_new) return unsharded;
  const Graph& graph = request_.graph;
  WorkProfile profile(whole_, {}, cluster);
  const double share = kFloorMargin / request_.workload.global_batch;
  unsharded.seconds = share * profile.total().seconds();
  for (const int block : blocks_) {
    const double plain_s = profile.layer(block).seconds();
    for (const Recompute level : {Recompute::None, Recompute::Selective, Recompute::Full}) {
      const LayerWork& work = profile.layer(block, level);
      unsharded.kept_bytes[ordinal(level)] +=
          share * graph.layer_count(block) * work.until_backward;
      unsharded.repeated_s[ordinal(level)] +=
          share * graph.layer_count(block) * (work.seconds() - plain_s);
    }
  }
  return unsharded;
}

double RecomputeBound::least_stage_seconds(const Layout& layout, const Demand& demand,
                                           bool keeps_headroom) {
  if (blocks_.empty()) return demand.work_s / layout.pp;

  const double samples =
      static_cast<double>(micro_batch_of(layout, request_.workload)) / (layout.cp * layout.tp());
  if (!holds_whole_layers(layout, demand, samples,
                          room_of(layout, hardware_.strongest().device, keeps_headroom)))
    return INFINITY;
  Demand least = demand;
  least.scratch_bytes = std::max(demand.scratch_bytes, samples * scratch_bytes_);
  least.redone_bytes = std::max({demand.scratch_bytes + demand.redone_bytes, samples * peak_bytes_,
                                 least.scratch_bytes}) -
                       least.scratch_bytes;
  const double paired_s =
      demand.hidden_s > 0 && request_.pins.recompute != Recompute::Full
          ? divided_seconds(layout, least, samples, keeps_headroom, Recompute::Selective)
          : INFINITY;
  least.work_s += std::exchange(least.hidden_s, 0);
  const double stage_s = paired_s <= least.work_s / layout.pp
                             ? paired_s
                             : std::min(paired_s, divided_seconds(layout, least, samples,
                                                                  keeps_headroom, Recompute::Full));
  return std::max(stage_s, static_cast<double>(ceil_div(layers_, layout.pp)) * samples * layer_s_);
}

double RecomputeBound::divided_seconds(const Layout& layout, const Demand& demand, double samples,
                                       bool keeps_headroom, Recompute most) {
  const std::vector<const Cluster*>& clusters = hardware_.of_stages(layout);
  std::vector<Capacity::Share> shares(layout.pp);
  for (int stage = 0; stage < layout.pp;) {
    const Cluster& own = *clusters[stage];
    const Capacity capacity(unsharded_on(own), samples, room_of(layout, own.device, keeps_headroom),
                            hardware_.is_one_group(own) ? on_own_gpus(demand, own) : demand,
                            request_, most);
    for (; stage < layout.pp && clusters[stage] == &own; ++stage)
      capacity.set_share(least_in_flight(layout, stage), shares[stage]);
  }

  // The share of the model that the stages can take is concave in the time that they get, so
  // Newton's steps stay below the time at which they take it all.
  constexpr int kNewtonSteps = 4;

  double stage_s = demand.work_s / layout.pp;
  for (int step = 0; step < kNewtonSteps; ++step) {
    double taken = 0;
    double slope = 0;
    for (const Capacity::Share& each : shares) {
      const auto [share, growth] = each.at(stage_s);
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
