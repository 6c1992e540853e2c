#pragma once

#include <array>
#include <cmath>

#include "backend/portable/device.hpp"

// The loops of a kernel whose operands are described as in an einsum.

namespace tp_plan::portable {

constexpr int kMostTerms = 4;
using Places = std::array<std::int64_t, kMostTerms>;

/// Some of an einsum's factors, with each input's stride along them.
struct FactorWalk {
  void add(std::int64_t extent, const Places& along) {
    extents[factors] = extent;
    strides[factors++] = along;
    count *= extent;
  }

  /// Moves `places` to the combination of indices that has this number.
  [[nodiscard]] constexpr Places moved(Places places, std::int64_t number) const {
    for (int factor = factors - 1; factor >= 0; --factor) {
      const std::int64_t outer = factor > 0 ? number / extents[factor] : 0;
      const std::int64_t index = number - (outer * extents[factor]);
      for (int input = 0; input < kMostTerms; ++input)
        places[input] += index * strides[factor][input];
      number = outer;
    }
    return places;
  }

  int factors = 0;
  std::int64_t count = 1;
  std::array<std::int64_t, kMaxRank> extents{};
  std::array<Places, kMaxRank> strides{};
};

/// If the sums are short, a team takes a row of the result. Otherwise it takes one sum.
struct EinsumLoops {
  EinsumLoops(const KernelCall& call, const std::vector<DimensionMap>& inputs,
              const DimensionMap& output) {
    constexpr std::int64_t kShortSum = 32;
    std::array<Places, kMaxRank> strides{};
    std::array<std::int64_t, kMaxRank> extents{};
    for (std::size_t input = 0; input < inputs.size(); ++input) {
      const Shape& extent = call.inputs[input].box.extent;
      const Shape dense = dense_strides(extent);
      for (int dim = 0; dim < extent.size(); ++dim) {
        strides[inputs[input][dim]][input] = dense[dim];
        extents[inputs[input][dim]] = extent[dim];
      }
    }
    for (int factor = 0; factor < kMaxRank; ++factor) {
      if (extents[factor] > 0 && !output.contains(factor))
        summed.add(extents[factor], strides[factor]);
    }
    const Shape& result = call.outputs[0].box.extent;
    for (int dim = 0; dim < result.size(); ++dim) {
      FactorWalk& walk = summed.count <= kShortSum && dim + 1 == result.size() ? row : items;
      walk.add(result[dim], strides[output[dim]]);
    }
  }

  [[nodiscard]] std::int64_t width() const { return row.factors > 0 ? row.count : summed.count; }

  /// Writes one item of the result: `scale` times the sums, or the maxima, of `term(places)`.
  template <class Team, class Term>
  TP_PLAN_ON_ANY_DEVICE void write(const Team& team, std::int64_t item, float scale,
                                   bool takes_maximum, const Term& term) const {
    const Places start = items.moved({}, item);
    if (row.factors == 0) {
      const auto nth = [&](std::int64_t i) { return term(summed.moved(start, i)); };
      const float total = takes_maximum ? team.max(summed.count, nth) : team.sum(summed.count, nth);
      team.finish(1, [&](std::int64_t) { team.out(0).put(item, scale * total); });
      return;
    }
    team.finish(row.count, [&](std::int64_t column) {
      const Places own = row.moved(start, column);
      float total = takes_maximum ? -INFINITY : 0;
      for (std::int64_t i = 0; i < summed.count; ++i) {
        const float value = term(summed.moved(own, i));
        total = takes_maximum ? fmaxf(total, value) : total + value;
      }
      team.out(0).put((item * row.count) + column, scale * total);
    });
  }

  FactorWalk items{};
  FactorWalk row{};
  FactorWalk summed{};
};

}  // namespace tp_plan::portable
