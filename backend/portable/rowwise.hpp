#pragma once

#include "backend/portable/factor_walk.hpp"

// Softmax and norms without weights, over any dimensions. A team takes one row.

namespace tp_plan::portable {

struct RowwiseWork {
  FactorWalk rows{};
  FactorWalk row{};
  RowFunction function{};
  float epsilon = 0;
  bool backward = false;

  template <class Team>
  TP_PLAN_ON_ANY_DEVICE void operator()(const Team& team, std::int64_t item) const {
    const Places start = rows.moved({}, item);
    const auto place = [&](std::int64_t i) { return row.moved(start, i)[0]; };
    if (function >= RowFunction::Standardise) {
      normalise(team, place);
    } else if (backward) {
      softmax_backward(team, place);
    } else {
      softmax(team, place);
    }
  }

  template <class Team, class Place>
  TP_PLAN_ON_ANY_DEVICE void softmax(const Team& team, const Place& place) const {
    const auto x = [&](std::int64_t i) { return team.in(0)[place(i)]; };
    const float most = team.max(row.count, x);
    const float sum = team.sum(row.count, [&](std::int64_t i) { return expf(x(i) - most); });
    team.finish(row.count, [&](std::int64_t i) {
      team.out(0).put(place(i), function == RowFunction::Softmax ? expf(x(i) - most) / sum
                                                                 : x(i) - most - logf(sum));
    });
  }

  template <class Team, class Place>
  TP_PLAN_ON_ANY_DEVICE void softmax_backward(const Team& team, const Place& place) const {
    const bool is_log = function == RowFunction::LogSoftmax;
    const auto y = [&](std::int64_t i) { return team.in(0)[place(i)]; };
    const auto dy = [&](std::int64_t i) { return team.in(1)[place(i)]; };
    const float sum =
        team.sum(row.count, [&](std::int64_t i) { return is_log ? dy(i) : dy(i) * y(i); });
    team.finish(row.count, [&](std::int64_t i) {
      team.out(0).put(place(i), is_log ? dy(i) - (expf(y(i)) * sum) : y(i) * (dy(i) - sum));
    });
  }

  /// Backward computes the statistics again, from a row that it must read anyway.
  template <class Team, class Place>
  TP_PLAN_ON_ANY_DEVICE void normalise(const Team& team, const Place& place) const {
    const bool centres = function == RowFunction::Standardise;
    const auto mean_of = [&](const auto& term) {
      return team.sum(row.count, term) / static_cast<float>(row.count);
    };
    const auto x = [&](std::int64_t i) { return team.in(0)[place(i)]; };
    const float mean = centres ? mean_of(x) : 0;
    const float gain =
        1 / sqrtf(mean_of([&](std::int64_t i) { return (x(i) - mean) * (x(i) - mean); }) + epsilon);
    const auto y = [&](std::int64_t i) { return (x(i) - mean) * gain; };
    if (!backward) {
      team.finish(row.count, [&](std::int64_t i) { team.out(0).put(place(i), y(i)); });
      return;
    }
    const auto dy = [&](std::int64_t i) { return team.in(1)[place(i)]; };
    const float common = centres ? mean_of(dy) : 0;
    const float along = mean_of([&](std::int64_t i) { return dy(i) * y(i); });
    team.finish(row.count, [&](std::int64_t i) {
      team.out(0).put(place(i), gain * (dy(i) - common - (y(i) * along)));
    });
  }
};

template <class Device>
void rowwise(const Device& device, const KernelCall& call) {
  const auto& options = options_of<RowOptions>(call);
  RowwiseWork work{.function = options.function,
                   .epsilon = options.epsilon,
                   .backward = call.kernel->kind == KernelKind::RowwiseBackward};
  const Shape& extent = call.inputs[0].box.extent;
  const Shape strides = dense_strides(extent);
  for (int dim = 0; dim < extent.size(); ++dim)
    (options.over.contains(dim) ? work.row : work.rows).add(extent[dim], {strides[dim]});
  run_call(device, call, work, work.rows.count, work.row.count);
}

}  // namespace tp_plan::portable
