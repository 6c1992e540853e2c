#include "planner/serving/iteration_table.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/arithmetic.hpp"
#include "cost/frameworks/overheads.hpp"
#include "cost/price.hpp"

namespace tp_plan {
namespace {

std::int64_t size_at(int place) {
  return place == 0 ? 1 : (std::int64_t{3} - (place % 2)) << static_cast<unsigned>((place - 1) / 2);
}

/// A size lies `way` of the way from one place on the grid to another.
struct Between {
  int below;
  int above;
  double way;
};

/// A coarse grid has only the powers of two, which is enough where time is nearly proportional.
Between place_of(double size, bool is_coarse) {
  if (size < 2) return {0, 1, std::max(0.0, size - 1)};
  const auto whole = static_cast<std::uint64_t>(size);
  int below = (2 * static_cast<int>(std::bit_width(whole))) - 3;
  if (!is_coarse && std::cmp_greater_equal(whole, size_at(below + 1))) ++below;
  const int above = below + (is_coarse ? 2 : 1);
  const auto low = static_cast<double>(size_at(below));
  return {below, above, (size - low) / (static_cast<double>(size_at(above)) - low)};
}

}  // namespace

IterationTable::IterationTable(const Plan& server, int queries)
    : lowered_(std::make_shared<Lowered>(Lowered{{server, queries}})),
      cluster_(server.cluster),
      target_(server.target) {}

IterationTable::IterationTable(const IterationTable& lowered, Cluster cluster, SharedTarget target)
    : lowered_(lowered.lowered_), cluster_(std::move(cluster)), target_(std::move(target)) {}

IterationTable::Times IterationTable::priced(IterationPart part, int count_place,
                                             int length_place) {
  const auto [point, is_new] = lowered_->points.try_emplace({part, count_place, length_place});
  if (is_new)
    point->second = lowered_->lowering.lower(part, size_at(count_place), size_at(length_place));
  const Overheads overheads(platform(), true);
  Times times;
  times.reserve(point->second.size());
  for (const std::vector<Signature>& layer : point->second) {
    LayerTime& time = times.emplace_back();
    for (const Signature& signature : layer) {
      time.device_s += price_seconds(signature, platform());
      time.host_s += overheads.host_seconds(signature);
    }
  }
  return times;
}

void IterationTable::add_point(IterationPart part, int count_place, int length_place, double weight,
                               std::span<LayerTime> times) {
  if (weight == 0) return;
  auto& rows = known_[ordinal(part)];
  if (length(rows) <= length_place) rows.resize(length_place + 1);
  std::vector<Times>& row = rows[length_place];
  if (length(row) <= count_place) row.resize(count_place + 1);
  Times& point = row[count_place];
  if (point.empty()) point = priced(part, count_place, length_place);
  for (int index = 0; index < length(point); ++index) {
    times[index].device_s += weight * point[index].device_s;
    times[index].host_s += weight * point[index].host_s;
  }
}

void IterationTable::add(IterationPart part, double count, double weight,
                         std::span<LayerTime> times) {
  const auto [below, above, way] = place_of(count, false);
  add_point(part, below, 0, weight * (1 - way), times);
  add_point(part, above, 0, weight * way, times);
}

void IterationTable::add(IterationPart part, double count, double length, double weight,
                         std::span<LayerTime> times) {
  const Between counts = place_of(count, true);
  const Between lengths = place_of(length, part == IterationPart::Decoding);
  for (const auto& [place, share] :
       {std::pair{lengths.below, 1 - lengths.way}, std::pair{lengths.above, lengths.way}}) {
    add_point(part, counts.below, place, weight * share * (1 - counts.way), times);
    add_point(part, counts.above, place, weight * share * counts.way, times);
  }
}

}  // namespace tp_plan
