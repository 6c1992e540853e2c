#include "planner/search/training/whole_layers.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <queue>
#include <tuple>

#include "core/arithmetic.hpp"

namespace tp_plan {

WholeLayers::WholeLayers(const LayerKinds& layers, const Layout& layout, LayerPrices& prices,
                         std::span<const Recompute> levels, Kind schedule)
    : layers_(layers),
      layout_(layout),
      prices_(prices),
      levels_(levels),
      schedule_(schedule),
      known_((prices.kind_of(layout.pp - 1) + 1) * levels.size()) {}

const WholeLayers::Level& WholeLayers::level_of(int stage, int index) {
  Level& least = known_[(prices_.kind_of(stage) * levels_.size()) + index];
  if (least.seconds >= 0) return least;
  least = {INFINITY, INFINITY, INFINITY, INFINITY};
  for (const int block : layers_.typical()) {
    const LayerPrice& price = prices_.at(block, stage, levels_[index]);
    const LayerWork& work = price.work();
    const LayerState& state = prices_.profile(stage).state->layers[block];
    least = {std::clamp(price.within_s() - (schedule_.pairs_passes ? work.hidden_s : 0), 0.0,
                        least.seconds),
             std::min(least.state_bytes, state.bytes),
             std::min(least.kept_bytes, work.until_backward),
             std::min(least.scratch_bytes, work.scratch + state.transient_bytes)};
  }
  return least;
}

/// The least time of so many layers on the stage, of which some may recompute more than the others.
double WholeLayers::seconds(int stage, int layers, double room) {
  // No schedule has fewer micro-batches in flight than 1F1B, or than a V on its way back.
  const double held =
      std::min(layout_.micro_batches, schedule_.folds ? stage + 1 : layout_.pp - stage);
  const auto bytes = [&](const Level& level) {
    return layers * (level.state_bytes + (held * level.kept_bytes));
  };
  const Level& first = level_of(stage, 0);
  if (bytes(first) + first.scratch_bytes <= room) return layers * first.seconds;
  double least_s = INFINITY;
  for (int index = 1; index < length(levels_); ++index) {
    const Level& more = level_of(stage, index);
    const double free = room - more.scratch_bytes;
    if (bytes(more) > free) continue;
    for (int lower = 0; lower < index; ++lower) {
      const Level& less = level_of(stage, lower);
      const double needed =
          bytes(less) <= free ? 0 : (bytes(less) - free) / (bytes(less) - bytes(more));
      least_s = std::min(least_s, (layers * less.seconds) +
                                      (std::ceil(needed * layers) * (more.seconds - less.seconds)));
    }
  }
  return least_s;
}

double WholeLayers::least_seconds(double least_s, std::span<const double> room) {
  const auto seconds_of = [&](int stage, int layers) {
    return seconds(stage, layers, room.empty() ? INFINITY : room[stage]);
  };
  int all = 0;
  for (const int block : layers_.typical()) all += layers_.kinds()[block].before.back();
  // Each stage first takes what it can within `least_s`. Each further layer then goes to the stage
  // that would finish it first. Until its turn comes, that time is taken without recomputation.
  using Offer = std::tuple<double, int, int>;  // the time, the stage and its layers
  std::priority_queue<Offer, std::vector<Offer>, std::greater<>> offers;
  const auto offer = [&](int stage, int layers) {
    offers.emplace(layers * level_of(stage, 0).seconds, stage, layers);
  };
  int left = all;
  for (int stage = layout_.pp - 1; stage >= 0 && left > 0; --stage) {
    const double layer_s = level_of(stage, 0).seconds;
    int layers = least_s < left * layer_s ? static_cast<int>(least_s / layer_s) : left;
    while (layers > 0 && seconds_of(stage, layers) > least_s) --layers;
    left -= layers;
    offer(stage, layers + 1);
  }
  while (left > 0 && std::isfinite(least_s)) {
    const auto [offered_s, stage, layers] = offers.top();
    offers.pop();
    if (const double own_s = seconds_of(stage, layers); own_s > offered_s) {
      offers.emplace(own_s, stage, layers);
      continue;
    }
    least_s = std::max(least_s, offered_s);
    --left;
    offer(stage, layers + 1);
  }
  return least_s;
}

}  // namespace tp_plan
