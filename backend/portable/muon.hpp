#pragma once

#include <cmath>

#include "backend/portable/device.hpp"

// The parts of Muon's step that are no GEMMs.

namespace tp_plan::portable {

/// A flat array, of which a team takes one stretch.
struct Stretches {
  static constexpr std::int64_t kEach = 2048;
  std::int64_t elements;

  [[nodiscard]] constexpr std::int64_t count() const { return (elements + kEach - 1) / kEach; }
  [[nodiscard]] constexpr std::int64_t length(std::int64_t item) const {
    return lesser(kEach, elements - (item * kEach));
  }
};

struct MuonMomentumWork {
  enum Output : std::uint8_t { kGradient, kMomentum, kDirection };
  Stretches stretches;
  AdamWStep step;
  float momentum;

  template <class Team>
  TP_PLAN_ON_ANY_DEVICE void operator()(const Team& team, std::int64_t item) const {
    const float factor = step.gradient_factor(sqrtf(team.in(0)[0]));
    const std::int64_t first = item * Stretches::kEach;
    const std::int64_t count = stretches.length(item);
    float* const gradients = team.floats(kGradient, first, count);
    float* const averages = team.floats(kMomentum, first, count);
    if (AdamWStep::is_skipped(team.in(0)[0])) {
      team.finish(count, [&](std::int64_t i) {
        gradients[i] = 0;
        team.out(kDirection).put(first + i, 0);
      });
      return;
    }
    team.finish(count, [&](std::int64_t i) {
      const float gradient = gradients[i] * factor;
      const float average = averages[i] + ((1 - momentum) * (gradient - averages[i]));
      gradients[i] = 0;
      averages[i] = average;
      team.out(kDirection).put(first + i, gradient + (momentum * (average - gradient)));
    });
  }
};

template <class Device>
void muon_momentum(const Device& device, const KernelCall& call) {
  const Stretches stretches{call.outputs[0].box.size()};
  run_call(device, call,
           MuonMomentumWork{stretches, AdamWStep(call),
                            static_cast<float>(call.context->optimizer.muon_momentum)},
           stretches.count(), stretches.length(0));
}

struct RowSquaresWork {
  std::int64_t width;

  template <class Team>
  TP_PLAN_ON_ANY_DEVICE void operator()(const Team& team, std::int64_t row) const {
    const float total = team.sum(width, [&](std::int64_t i) {
      const float value = team.in(0)[(row * width) + i];
      return value * value;
    });
    team.finish(1, [&](std::int64_t) { team.out(0).put(row, total); });
  }
};

/// Each team adds up the sums of its matrix's rows for itself, which saves a launch.
struct MuonNormaliseWork {
  std::int64_t height, width;
  float scale, epsilon;

  template <class Team>
  TP_PLAN_ON_ANY_DEVICE void operator()(const Team& team, std::int64_t row) const {
    const std::int64_t top = row / height * height;
    const float squares = team.sum(height, [&](std::int64_t i) { return team.in(1)[top + i]; });
    const float factor = scale / fmaxf(sqrtf(squares), epsilon);
    team.finish(width, [&](std::int64_t i) {
      team.out(0).put((row * width) + i, factor * team.in(0)[(row * width) + i]);
    });
  }
};

/// The input is [matrices, height, width].
template <class Device>
void muon_normalise(const Device& device, const KernelCall& call) {
  const Rows rows(call.inputs[0]);
  const auto matrices = device.memory(call.inputs[0]);
  const auto squares = device.memory(call.outputs[1]);
  device.run(RowSquaresWork{rows.width}, rows.count, rows.width, {matrices}, {squares});
  device.run(MuonNormaliseWork{call.inputs[0].box.extent[1], rows.width,
                               static_cast<float>(options_of<ScaleOptions>(call).scale),
                               static_cast<float>(call.context->optimizer.muon_epsilon)},
             rows.count, rows.width, {matrices, squares}, {device.memory(call.outputs[0])});
}

struct MuonUpdateWork {
  Stretches stretches;
  AdamWStep step;
  bool has_copy;

  template <class Team>
  TP_PLAN_ON_ANY_DEVICE void operator()(const Team& team, std::int64_t item) const {
    const std::int64_t first = item * Stretches::kEach;
    const std::int64_t count = stretches.length(item);
    const bool skips = AdamWStep::is_skipped(team.in(1)[0]);
    float* const masters = team.floats(0, first, count);
    team.finish(count, [&](std::int64_t i) {
      const float master =
          skips ? masters[i]
                : (masters[i] * step.decay) - (step.learning_rate * team.in(0)[first + i]);
      masters[i] = master;
      if (has_copy) team.out(1).put(first + i, master);
    });
  }
};

template <class Device>
void muon_update(const Device& device, const KernelCall& call) {
  const Stretches stretches{call.outputs[0].box.size()};
  run_call(device, call, MuonUpdateWork{stretches, AdamWStep(call), call.outputs.size() > 1},
           stretches.count(), stretches.length(0));
}

}  // namespace tp_plan::portable
