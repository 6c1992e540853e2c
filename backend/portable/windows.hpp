#pragma once

#include "backend/portable/device.hpp"

// Slices, sliding windows and concatenation. Each element of a result is written by one thread, so
// the sums do not depend on the order of the threads.

namespace tp_plan::portable {

/// A shard as [outer, the dimensions in between, inner].
struct Sandwich {
  Sandwich(const Shard& shard, int outer_dims, int inner_dims) {
    const Shape& extent = shard.box.extent;
    outer = element_count(extent.slice(0, outer_dims));
    inner = element_count(extent.slice(extent.size() - inner_dims, extent.size()));
    between = element_count(extent.slice(outer_dims, extent.size() - inner_dims));
  }

  std::int64_t outer, inner, between;
};

struct WindowGrid {
  WindowGrid(const Shard& whole, const WindowOptions& options)
      : axes(options.axes), shape(whole, options.outer_dims, options.inner_dims) {
    for (const WindowAxis& axis : axes) {
      windows *= axis.count;
      taps *= axis.taps;
    }
  }

  /// The position that a tap of a window reads, or -1 if that is outside the grid.
  [[nodiscard]] constexpr std::int64_t position_of(std::int64_t window, std::int64_t tap) const {
    std::int64_t position = 0;
    std::int64_t stride = 1;
    for (int index = kMostWindowAxes - 1; index >= 0; --index) {
      const WindowAxis& axis = axes[index];
      const std::int64_t at =
          axis.start + (window % axis.count * axis.step) + (tap % axis.taps * axis.dilation);
      if (at < 0 || at >= axis.size) return -1;
      position += at * stride;
      stride *= axis.size;
      window /= axis.count;
      tap /= axis.taps;
    }
    return position;
  }

  /// The window whose tap reads a position, or -1 if there is none.
  [[nodiscard]] constexpr std::int64_t window_of(std::int64_t position, std::int64_t tap) const {
    std::int64_t window = 0;
    std::int64_t stride = 1;
    for (int index = kMostWindowAxes - 1; index >= 0; --index) {
      const WindowAxis& axis = axes[index];
      const std::int64_t way =
          (position % axis.size) - axis.start - (tap % axis.taps * axis.dilation);
      const std::int64_t at = way / axis.step;
      if (at * axis.step != way || at < 0 || at >= axis.count) return -1;
      window += at * stride;
      stride *= axis.count;
      position /= axis.size;
      tap /= axis.taps;
    }
    return window;
  }

  std::array<WindowAxis, kMostWindowAxes> axes;
  Sandwich shape;
  std::int64_t windows = 1;
  std::int64_t taps = 1;
};

/// The results of this file are flat, and a team takes so many consecutive elements.
constexpr std::int64_t kStretch = 1024;

template <class Element>
struct StretchWork {
  Element element;
  std::int64_t count;

  template <class Team>
  TP_PLAN_ON_ANY_DEVICE void operator()(const Team& team, std::int64_t item) const {
    team.finish(lesser(kStretch, count - (item * kStretch)),
                [&](std::int64_t i) { element(team, (item * kStretch) + i); });
  }
};

template <class Device, class Element>
void run_elements(const Device& device, const Element& element, std::int64_t count,
                  const Shard& input, const Shard& output) {
  device.run(StretchWork<Element>{element, count}, (count + kStretch - 1) / kStretch,
             lesser(kStretch, count), {device.memory(input)}, {device.memory(output)});
}

struct UnfoldElement {
  WindowGrid grid;
  float fill;

  template <class Team>
  TP_PLAN_ON_ANY_DEVICE void operator()(const Team& team, std::int64_t index) const {
    const std::int64_t inner = grid.shape.inner;
    const std::int64_t row = index / grid.taps / inner;
    const std::int64_t position = grid.position_of(row % grid.windows, index % grid.taps);
    const std::int64_t source = (row / grid.windows * grid.shape.between) + position;
    team.out(0).put(
        index, position < 0 ? fill : team.in(0)[(source * inner) + (index / grid.taps % inner)]);
  }
};

template <class Device>
void unfold(const Device& device, const KernelCall& call) {
  const auto& options = options_of<WindowOptions>(call);
  run_elements(device, UnfoldElement{{call.inputs[0], options}, options.fill},
               call.outputs[0].box.size(), call.inputs[0], call.outputs[0]);
}

struct FoldElement {
  WindowGrid grid;

  template <class Team>
  TP_PLAN_ON_ANY_DEVICE void operator()(const Team& team, std::int64_t index) const {
    const std::int64_t inner = grid.shape.inner;
    const std::int64_t row = index / inner;
    float total = 0;
    for (std::int64_t tap = 0; tap < grid.taps; ++tap) {
      const std::int64_t window = grid.window_of(row % grid.shape.between, tap);
      if (window < 0) continue;
      const std::int64_t source = (row / grid.shape.between * grid.windows) + window;
      total += team.in(0)[(((source * inner) + (index % inner)) * grid.taps) + tap];
    }
    team.out(0).put(index, total);
  }
};

template <class Device>
void fold(const Device& device, const KernelCall& call) {
  run_elements(device, FoldElement{{call.outputs[0], options_of<WindowOptions>(call)}},
               call.outputs[0].box.size(), call.inputs[0], call.outputs[0]);
}

/// Copies each row of a piece to its place in a row of the result. The room that it has there may
/// be longer, and then ends in zeros.
struct PieceElement {
  std::int64_t width, room, first, result_width;

  template <class Team>
  TP_PLAN_ON_ANY_DEVICE void operator()(const Team& team, std::int64_t index) const {
    const std::int64_t row = index / room;
    const std::int64_t column = index % room;
    team.out(0).put((row * result_width) + first + column,
                    column < width ? team.in(0)[(row * width) + column] : 0);
  }
};

/// In a shrunk graph the pieces need not add up to the result. They are then cut off or padded.
template <class Device>
void concat(const Device& device, const KernelCall& call) {
  const auto [outer_dims, inner_dims] = options_of<ConcatOptions>(call);
  const Sandwich result(call.outputs[0], outer_dims, inner_dims);
  const std::int64_t result_width = result.between * result.inner;
  std::int64_t first = 0;
  for (const Shard& piece : call.inputs) {
    const std::int64_t width = Sandwich(piece, outer_dims, inner_dims).between * result.inner;
    const std::int64_t left = result_width - first;
    const std::int64_t room = &piece == &call.inputs.back() ? left : lesser(width, left);
    if (room > 0)
      run_elements(device, PieceElement{width, room, first, result_width}, result.outer * room,
                   piece, call.outputs[0]);
    first += room;
  }
}

}  // namespace tp_plan::portable
