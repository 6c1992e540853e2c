#include "planner/search/training/stages.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <utility>

#include "core/arithmetic.hpp"
#include "planner/lowering/schedules/overlap.hpp"
#include "planner/lowering/schedules/pipeline_schedule.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

/// The lowest index from `least` up to `end` that is accepted, found by walking from `guess`; -1 if
/// there is none. The last call of `accepts` that returns true is for that index.
template <class Accepts>
int earliest_accepted(int least, int end, int guess, const Accepts& accepts) {
  int first = std::clamp(guess, least, end - 1);
  if (accepts(first)) {
    while (first > least && accepts(first - 1)) --first;
    return first;
  }
  while (++first < end) {
    if (accepts(first)) return first;
  }
  return -1;
}

}  // namespace

std::vector<Recompute> recompute_levels(std::optional<Recompute> pinned, const Target& target,
                                        bool splits_backward) {
  if (pinned) return {*pinned};
  std::vector levels = {Recompute::None, Recompute::Selective, Recompute::Full};
  if (target.rules.any_layout) return levels;
  if (splits_backward && target.traits.retains_graph) return {Recompute::None};
  std::erase_if(levels, [&](Recompute level) {
    return (level == Recompute::Full && demands_expert_overlap(target)) ||
           std::ranges::count(target.rules.recompute, name_of(level)) == 0;
  });
  return levels;
}

StagePlanner::StagePlanner(const LayerKinds& layers, const Layout& layout, bool overlaps,
                           std::span<const StageProfile> profiles, std::optional<Recompute> pinned,
                           const Target& target)
    : layers_(layers),
      graph_(layers.graph()),
      layout_(layout),
      prices_(graph_, profiles, layout.splits_backward(), overlaps),
      pinned_(pinned),
      target_(target),
      in_flight_(profiles.size()),
      waiting_(profiles.size()) {
  for (int stage = 0; stage < length(profiles); ++stage) {
    in_flight_[stage] = forwards_in_flight(layout, stage);
    waiting_[stage] = weight_gradients_in_flight(layout, stage) / (layout.folds() ? 2.0 : 1.0);
  }
}

/// The time takes each layer's neighbours to be of its own kind, which is close enough to choose a
/// cut by.
void StagePlanner::add_load(Span span, int stage, Recompute recompute, double in_flight,
                            Load& sum) {
  const double waiting = waiting_[stage];
  const std::vector<LayerState>& states = prices_.profile(stage).state->layers;
  const LayerPrice* most_common = nullptr;
  int most = 0;
  int chained = 0;
  // The gathered bytes of the two largest layers, one of which may be any layer's neighbour.
  std::array<double, 2> largest{};
  for (const LayerKinds::Kind& kind : layers_.kinds()) {
    const int count = kind.count(span.first, span.end);
    if (count == 0 || !kind.is_repeated) continue;
    chained += count;
    if (count > most) most_common = &prices_.at(kind.block, stage, recompute);
    most = std::max(most, count);
    const double bytes = states[kind.block].transient_bytes;
    largest = {std::max(largest[0], bytes),
               std::max(largest[1], count > 1 ? bytes : std::min(largest[0], bytes))};
  }
  if (most_common != nullptr) sum.seconds += most_common->ends_s(chained);
  sum.recomputable += chained;
  for (const LayerKinds::Kind& kind : layers_.kinds()) {
    const int count = kind.count(span.first, span.end);
    if (count == 0) continue;
    const LayerPrice& price = prices_.at(kind.block, stage, recompute);
    const LayerWork& layer = price.work();
    const LayerState& state = states[kind.block];
    const bool turns_at_once = layout_.interleaves() && kind.block == graph_.layers.back().block;
    sum.seconds += (count * price.within_s()) + (kind.is_repeated ? 0 : price.ends_s(count));
    const double held = turns_at_once ? 1 : in_flight;
    // A V puts weight gradients off only as it drains, so the two peaks do not add up.
    const double activations =
        layout_.folds()
            ? std::max(held * (layer.until_backward + layer.until_weights),
                       waiting * (layer.until_weights + layer.from_backward))
            : (held * layer.until_backward) +
                  (std::min<double>(layout_.micro_batches, layout_.pp) * layer.until_weights) +
                  (waiting * layer.from_backward);
    sum.bytes += count * (state.bytes + activations);
    if (layout_.zero >= 2) sum.bytes += count * waiting * state.transient_bytes;
    const double neighbour_bytes =
        kind.is_repeated ? largest[state.transient_bytes < largest[0] ? 0 : 1] : 0;
    sum.scratch = std::max(sum.scratch, layer.scratch + state.transient_bytes + neighbour_bytes);
    sum.uses_shared = sum.uses_shared || kind.uses_shared;
  }
}

int StagePlanner::recomputable(Span span) const {
  int layers = 0;
  for (const LayerKinds::Kind& kind : layers_.kinds())
    layers += kind.is_repeated ? kind.count(span.first, span.end) : 0;
  return layers;
}

StagePlanner::Load StagePlanner::load(std::span<const Span> spans, int stage, Recompute recompute) {
  Load sum;
  if (layout_.folds() && spans.size() == 2) {
    // On its way back up a V, a micro-batch has only the earlier stages left before it turns.
    const double rising = std::min(layout_.micro_batches, stage + 1);
    add_load(spans[0], stage, recompute, in_flight_[stage] - rising, sum);
    add_load(spans[1], stage, recompute, rising, sum);
  } else {
    for (const Span& span : spans)
      add_load(span, stage, recompute, in_flight_[stage] / static_cast<double>(spans.size()), sum);
  }
  sum.bytes += sum.uses_shared ? prices_.profile(stage).state->shared.bytes : 0;
  return sum;
}

StagePlanner::Fit StagePlanner::fit(std::span<const Span> spans, int stage, double room, Pin pin) {
  const Recompute first = pin.value_or(Recompute::None);
  Load less = load(spans, stage, first);
  if (less.bytes + less.scratch <= room) return {less.seconds, first, 1};
  for (const Recompute level : {Recompute::Selective, Recompute::Full}) {
    if (pin) break;
    const Load more = load(spans, stage, level);
    const double scratch = std::max(less.scratch, more.scratch);
    if (more.bytes + scratch <= room && more.bytes < less.bytes) {
      const double needed = (less.bytes + scratch - room) / (less.bytes - more.bytes);
      const double share = std::ceil(needed * more.recomputable) / more.recomputable;
      return {std::lerp(less.seconds, more.seconds, share), level, share};
    }
    less = more;
  }
  return {INFINITY};
}

/// Bisects on the highest price of a chunk, which is at least `low`. Chunks are filled from the
/// last, which leaves any slack to the first stages, where most micro-batches are in flight.
template <class Price>
std::optional<std::vector<StagePlanner::Span>> StagePlanner::cut(const Price& price, double low) {
  const int chunks = length(layout_.chunks);
  const int layers = layers_.layers();
  std::optional<std::vector<Span>> best;
  std::vector<Span> spans(chunks);
  // Tries to cut with no chunk priced above `limit`. On success it returns the highest price, and
  // on failure the lowest limit under which the cut would differ.
  const auto try_limit = [&](double limit) -> std::pair<bool, double> {
    double highest = 0;
    double next_limit = INFINITY;
    int size = layers / chunks;  // a chunk is about as long as its neighbour
    for (int chunk = chunks - 1, end = layers; chunk >= 0; end = spans[chunk--].first) {
      double accepted = 0;
      const auto accepts = [&](int first) {
        const double asked = price(Span{first, end}, chunk);
        if (asked > limit)
          next_limit = std::min(next_limit, asked);
        else
          accepted = asked;
        return asked <= limit;
      };
      const int first = earliest_accepted(chunk, chunk == 0 ? 1 : end, end - size, accepts);
      if (first < 0) return {false, next_limit};
      spans[chunk] = {first, end};
      size = end - first;
      highest = std::max(highest, accepted);
    }
    best = spans;
    return {true, highest};
  };
  // The best limit is seldom far above the even share, so the limits tried start there.
  double high = INFINITY;
  for (double margin = 1.0 / 16; low < high; margin *= 4) {
    const double limit = std::min(std::isinf(high) ? low * (1 + margin) : (low + high) / 2,
                                  std::nextafter(high, 0.0));
    const auto [fits, edge] = try_limit(limit);
    (fits ? high : low) = edge;
  }
  return best;
}

std::optional<std::vector<StagePlanner::Span>> StagePlanner::fastest_cut(
    const std::vector<double>& room, Pin pin) {
  const Recompute least = pin.value_or(Recompute::None);
  // Prefix sums of the layers' times, for each profile.
  std::map<const WorkProfile*, std::vector<double>> sums;
  std::vector<const double*> before;
  before.reserve(layout_.chunks.size());
  double even_s = INFINITY;
  for (int stage = 0; stage < layout_.pp; ++stage) {
    const auto [entry, is_new] = sums.try_emplace(prices_.profile(stage).work, 1);
    std::vector<double>& own = entry->second;
    own.reserve(layers_.layers() + 1);
    for (const LayerRun& run : std::span(graph_.layers).first(is_new ? graph_.layers.size() : 0)) {
      const LayerPrice& price = prices_.at(run.block, stage, least);
      const double layer_s =
          price.within_s() + (layers_.kinds()[run.block].is_repeated ? 0 : price.ends_s(1));
      for (int i = 0; i < run.count; ++i) own.push_back(own.back() + layer_s);
    }
    before.push_back(own.data());
    even_s = std::min(even_s, own.back() / length(layout_.chunks));
  }
  // Interleaved stages advance in lockstep, so each chunk must be balanced, not just each stage's
  // sum.
  if (layout_.virtual_stages() > 1) {
    for (int chunk = layout_.pp; chunk < length(layout_.chunks); ++chunk)
      before.push_back(before[layout_.stage_of(chunk)]);
    return cut([&](const Span& span,
                   int chunk) { return before[chunk][span.end] - before[chunk][span.first]; },
               even_s);
  }
  // Within a run of equal layers, only the length of a span matters. The bisection asks each stage
  // for the same few lengths again and again.
  struct Known {
    int run = -1;
    int layers = 0;
    double seconds = 0;
  };
  constexpr int kLengthsKept = 4;
  std::vector<std::array<Known, kLengthsKept>> known(layout_.pp);
  return cut(
      [&](const Span& span, int stage) {
        const int run = layers_.run_of(span.first);
        if (run != layers_.run_of(span.end - 1))
          return fit({&span, 1}, stage, room[stage], pin).seconds;
        const int layers = span.end - span.first;
        Known& own = known[stage][layers % kLengthsKept];
        if (own.run != run || own.layers != layers)
          own = {run, layers, fit({&span, 1}, stage, room[stage], pin).seconds};
        return own.seconds;
      },
      even_s);
}

std::vector<Chunk> StagePlanner::target_chunks(Recompute level) {
  std::vector<Chunk> chunks;
  Span span{0, 0};
  for (const int layers : conventional_chunks(graph_, length(layout_.chunks), target_.traits)) {
    span = {span.end, span.end + layers};
    const int able = level == Recompute::None ? 0 : recomputable(span);
    chunks.push_back(
        {layers, level == Recompute::Full ? able : 0, level == Recompute::Selective ? able : 0});
  }
  return chunks;
}

std::optional<std::vector<Chunk>> StagePlanner::balance(const std::vector<double>& room) {
  if (target_.rules.any_layout) return balance_freely(room, pinned_);
  // On mixed GPUs, a user of the framework would choose each stage's layers by hand, so balance
  // them freely.
  const bool is_mixed = target_.rules.uneven_stages && prices_.kind_of(layout_.pp - 1) > 0;
  for (const Recompute level : recompute_levels(pinned_, target_, layout_.splits_backward())) {
    if (is_mixed) {
      if (auto chunks = balance_freely(room, level)) return chunks;
    } else if (std::vector<Chunk> chunks = target_chunks(level); fits(chunks, room)) {
      return level == Recompute::Full && !pinned_ && recomputes_first_layers(graph_, target_)
                 ? with_fewest_recomputed(chunks, room)
                 : chunks;
    }
  }
  return std::nullopt;
}

bool StagePlanner::fits(const std::vector<Chunk>& chunks, const std::vector<double>& room) {
  return std::ranges::equal(bytes(chunks), room, std::less_equal<>());
}

std::vector<Chunk> StagePlanner::with_fewest_recomputed(const std::vector<Chunk>& all,
                                                        const std::vector<double>& room) {
  const auto first = [&](int count) {
    std::vector<Chunk> chunks = all;
    for (Chunk& chunk : chunks) chunk.full = std::min(chunk.full, count);
    return chunks;
  };
  int enough = std::ranges::max(all, {}, &Chunk::full).full;
  for (int too_few = 0; enough - too_few > 1;) {
    const int count = (too_few + enough) / 2;
    (fits(first(count), room) ? enough : too_few) = count;
  }
  return first(enough);
}

std::optional<std::vector<Chunk>> StagePlanner::balance_freely(const std::vector<double>& room,
                                                               Pin pin) {
  const int pp = layout_.pp;
  // With several chunks to a stage, the cut does not depend on the room.
  if (layout_.virtual_stages() == 1 || !spans_ || pin != pinned_) spans_ = fastest_cut(room, pin);
  const std::optional<std::vector<Span>>& spans = spans_;
  if (!spans) return std::nullopt;
  std::vector<Chunk> chunks(spans->size());
  // The chunks of stage s are at the places from s · each.
  const int each = layout_.virtual_stages();
  std::vector<int> by_stage(chunks.size());
  for (int chunk = 0; chunk < length(chunks); ++chunk)
    by_stage[(layout_.stage_of(chunk) * each) + (chunk / pp)] = chunk;
  std::vector<Span> own(each);
  for (int stage = 0; stage < pp; ++stage) {
    const std::span indices = std::span(by_stage).subspan(std::size_t{1} * stage * each, each);
    for (int i = 0; i < each; ++i) own[i] = (*spans)[indices[i]];
    const Fit found = fit(own, stage, room[stage], pin);
    if (std::isinf(found.seconds)) return std::nullopt;
    // The first chunks keep their activations longest.
    const int all = std::transform_reduce(own.begin(), own.end(), 0, std::plus<>(),
                                          [&](Span span) { return recomputable(span); });
    auto left = static_cast<int>(std::lround(found.share * all));
    for (int i = 0; i < length(own); ++i) {
      const int able = found.level == Recompute::None ? 0 : recomputable(own[i]);
      const int taken = std::min(left, able);
      left -= taken;
      Chunk& chunk = chunks[indices[i]] = {own[i].end - own[i].first};
      if (found.level == Recompute::Full) chunk = {chunk.layers, taken, able - taken};
      if (found.level == Recompute::Selective) chunk.selective = taken;
    }
  }
  return chunks;
}

std::vector<Chunk> StagePlanner::smallest() {
  if (!target_.rules.any_layout)
    return target_chunks(recompute_levels(pinned_, target_, layout_.splits_backward()).back());
  const Recompute level = pinned_.value_or(Recompute::Full);
  const auto spans = cut(
      [&](const Span& span, int chunk) {
        const Load own = load({&span, 1}, layout_.stage_of(chunk), level);
        return own.bytes + own.scratch;
      },
      1);
  std::vector<Chunk> chunks;
  for (const Span& span : spans.value()) {
    const int able = recomputable(span);
    chunks.push_back({span.end - span.first, level == Recompute::Full ? able : 0,
                      level == Recompute::Selective ? able : 0});
  }
  return chunks;
}

ModelTimes StagePlanner::model_times() {
  const Recompute least = pinned_.value_or(Recompute::None);
  ModelTimes model;
  model.work = times(layers_.whole(), 0, least);
  for (const LayerKinds::Kind& kind : layers_.kinds()) {
    const LayerState& state = prices_.profile(0).state->layers[kind.block];
    model.once_s += kind.before.back() * ((layout_.pp == 1 ? state.reduce_s : 0) + state.update_s);
  }
  model.layer_s = model.paired_layer_s = model.restart_s = INFINITY;
  for (const int block : layers_.typical()) {
    const LayerPrice& price = prices_.at(block, 0, least);
    model.layers += layers_.kinds()[block].before.back();
    model.layer_s = std::min(model.layer_s, price.within_s());
    model.paired_layer_s = std::min(model.paired_layer_s, price.within_s() - price.work().hidden_s);
    model.restart_s = std::min(model.restart_s, (2 * price.ends_s(1)) - price.ends_s(2));
  }
  return model;
}

std::vector<double> StagePlanner::bytes(const std::vector<Chunk>& chunks) {
  std::vector<std::vector<Span>> spans(layout_.pp);
  std::vector<Chunk> sums(layout_.pp);
  for (int chunk = 0, first = 0; chunk < length(chunks); first += chunks[chunk++].layers) {
    spans[layout_.stage_of(chunk)].push_back({first, first + chunks[chunk].layers});
    sums[layout_.stage_of(chunk)].full += chunks[chunk].full;
    sums[layout_.stage_of(chunk)].selective += chunks[chunk].selective;
  }
  std::vector<double> of_stages;
  for (int stage = 0; stage < layout_.pp; ++stage) {
    const Load plain = load(spans[stage], stage, Recompute::None);
    Load mixed = plain;
    for (const auto& [level, count] : {std::pair{Recompute::Selective, sums[stage].selective},
                                       std::pair{Recompute::Full, sums[stage].full}}) {
      if (count == 0) continue;
      const Load all = load(spans[stage], stage, level);
      mixed.bytes += (all.bytes - plain.bytes) * count / all.recomputable;
      mixed.scratch = std::max(mixed.scratch, all.scratch);
    }
    of_stages.push_back(mixed.bytes + mixed.scratch);
  }
  return of_stages;
}

ChunkTimes StagePlanner::times(const std::vector<Segment>& chunk, int stage,
                               std::optional<Recompute> level) {
  const auto price_of = [&](int index) {
    return &prices_.at(chunk[index].run.block, stage, level.value_or(chunk[index].recompute));
  };
  ChunkTimes sum;
  for (int index = 0; index < length(chunk); ++index) {
    sum += price_of(index)->times(
        chunk[index].run.count,
        continues_chain(graph_, chunk, index) ? price_of(index - 1) : nullptr,
        continues_chain(graph_, chunk, index + 1) ? price_of(index + 1) : nullptr);
  }
  return sum;
}

std::vector<StageTail> StagePlanner::tails(const std::vector<std::vector<Segment>>& chunks) {
  std::vector<StageTail> sums(layout_.pp);
  std::vector<bool> has_shared(layout_.pp);
  for (int chunk = 0; chunk < length(chunks); ++chunk) {
    const int stage = layout_.stage_of(chunk);
    const StateProfile& profile = *prices_.profile(stage).state;
    const std::vector<Segment>& segments = chunks[chunk];
    for (int index = 0; index < length(segments); ++index) {
      const LayerRun& run = segments[index].run;
      const LayerState& state = profile.layers[run.block];
      const auto unhidden_s = [&](const Segment& beside) {
        const LayerWork& layer = prices_.at(beside.run.block, stage, beside.recompute).work();
        return overlapped_seconds(layer.backward_s, state.hideable_s, profile.reduction_hindering,
                                  layer) -
               layer.backward_s;
      };
      sums[stage].reduce_s +=
          (run.count * state.reduce_s) + ((run.count - 1) * unhidden_s(segments[index])) +
          (continues_chain(graph_, segments, index) ? unhidden_s(segments[index - 1])
                                                    : state.hideable_s);
      sums[stage].update_s += run.count * state.update_s;
      if (layers_.kinds()[run.block].uses_shared) has_shared[stage] = true;
    }
  }
  for (int stage = 0; stage < layout_.pp; ++stage) {
    if (!has_shared[stage]) continue;
    sums[stage].reduce_s += prices_.profile(stage).state->shared.reduce_s;
    sums[stage].update_s += prices_.profile(stage).state->shared.update_s;
  }
  return sums;
}

}  // namespace tp_plan
