#pragma once

#include <cmath>

#include "backend/portable/factor_walk.hpp"

// Einsums whose time is that of their memory traffic.

namespace tp_plan::portable {

struct ProductWork {
  EinsumLoops loops;
  int inputs = 1;
  float scale = 1;

  template <class Team>
  TP_PLAN_ON_ANY_DEVICE void operator()(const Team& team, std::int64_t item) const {
    loops.write(team, item, scale, false, [&](const Places& at) {
      return team.in(0)[at[0]] * (inputs > 1 ? team.in(1)[at[1]] : 1) *
             (inputs > 2 ? team.in(2)[at[2]] : 1);
    });
  }
};

template <class Device>
void product(const Device& device, const KernelCall& call) {
  const auto& options = options_of<ProductOptions>(call);
  const ProductWork work{
      {call, options.inputs, options.output}, static_cast<int>(call.inputs.size()), options.scale};
  run_call(device, call, work, work.loops.items.count, work.loops.width());
}

struct InverseRootWork {
  static constexpr std::int64_t kEach = 256;
  std::int64_t count;
  float epsilon, terms;

  template <class Team>
  TP_PLAN_ON_ANY_DEVICE void operator()(const Team& team, std::int64_t item) const {
    team.finish(lesser(kEach, count - (item * kEach)), [&](std::int64_t i) {
      const std::int64_t at = (item * kEach) + i;
      const float inverse = 1 / sqrtf((team.in(0)[at] / terms) + epsilon);
      team.out(0).put(at, inverse);
      team.out(1).put(at, -inverse * inverse * inverse / terms);
    });
  }
};

template <class Device>
void inverse_root(const Device& device, const KernelCall& call) {
  const auto& options = options_of<InverseRootOptions>(call);
  const InverseRootWork work{call.inputs[0].box.size(), static_cast<float>(options.epsilon),
                             static_cast<float>(options.terms)};
  constexpr std::int64_t kEach = InverseRootWork::kEach;
  run_call(device, call, work, (work.count + kEach - 1) / kEach, lesser(kEach, work.count));
}

}  // namespace tp_plan::portable
