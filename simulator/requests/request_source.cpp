#include "simulator/requests/request_source.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/random.hpp"

namespace tp_plan {
namespace {

std::int64_t round_of(const Load& load, bool is_drawn) {
  if (!is_drawn || load.trace) return 1;
  return load.requests > 0 ? load.requests : RequestSource::kRound;
}

}  // namespace

StratifiedDraws::StratifiedDraws(std::uint64_t key, std::int64_t round) : key_(key), order_(round) {
  std::iota(order_.begin(), order_.end(), 0);
}

double StratifiedDraws::next() {
  const std::int64_t round = std::ssize(order_);
  if (round == 1) return 0.5;
  // One step of Fisher and Yates's shuffle.
  const std::int64_t place = drawn_ % round;
  std::swap(order_[place], order_[place + random_id(key_, drawn_++, round - place)]);
  return (order_[place] + 0.5) / static_cast<double>(round);
}

RequestSource::RequestSource(const Load& load, int stride)
    : load_(load),
      stride_(stride),
      inputs_(named_key(load.seed, "inputs"), round_of(load, load.length_spread > 0)),
      outputs_(named_key(load.seed, "outputs"), round_of(load, load.length_spread > 0)),
      gaps_(named_key(load.seed, "gaps"), round_of(load, load.arrivals == Arrivals::Poisson)) {}

std::int64_t RequestSource::length_at(std::int64_t mean, double draw) const {
  const double factor = 1 + (load_.length_spread * ((2 * draw) - 1));
  return std::max<std::int64_t>(1, std::llround(static_cast<double>(mean) * factor));
}

ServedRequest RequestSource::next() {
  const std::int64_t index = yielded_++;
  if (load_.trace) {
    ServedRequest request = (*load_.trace)[index];
    request.arrival_s -= load_.trace->front().arrival_s;
    return request;
  }
  if (index > 0 && load_.arrivals == Arrivals::Even) arrival_s_ += stride_ / load_.rate;
  if (index > 0 && load_.arrivals == Arrivals::Poisson) {
    // A sum of more exponential gaps than this is nearly constant, and so scales from fewer.
    constexpr int kMostGaps = 16;
    const int gaps = std::min(stride_, kMostGaps);
    double product = 1;
    for (int gap = 0; gap < gaps; ++gap) product *= gaps_.next();
    arrival_s_ -= std::log(product) * stride_ / gaps / load_.rate;
  }
  return {arrival_s_, length_at(load_.input_len, inputs_.next()),
          length_at(load_.output_len, outputs_.next())};
}

}  // namespace tp_plan
