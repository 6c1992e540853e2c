#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "core/inline_vector.hpp"

namespace tp_plan {

constexpr int kMaxAxes = 6;

/// Bit i stands for mesh axis i.
using AxisSet = unsigned;

constexpr AxisSet axis_bit(int axis) { return 1U << static_cast<unsigned>(axis); }
constexpr bool has_axis(AxisSet axes, int axis) { return (axes & axis_bit(axis)) != 0; }

/// `size` ranks that lie `stride` apart.
struct RankStride {
  int size = 1;
  int stride = 1;

  [[nodiscard]] int coordinate(int rank) const { return rank / stride % size; }
  friend auto operator<=>(const RankStride&, const RankStride&) = default;
};

/// A partition of the ranks into equal groups, given by the strides along which members differ.
struct Group {
  InlineVector<RankStride, kMaxAxes> strides;  // outermost first

  [[nodiscard]] int size() const {
    int count = 1;
    for (const RankStride& along : strides) count *= along.size;
    return count;
  }
  /// The group that holds `rank`, in ascending order.
  [[nodiscard]] std::vector<int> members(int rank) const;
  /// The position of `rank` among its group's members.
  [[nodiscard]] int position(int rank) const;
  /// The ranks are divided into consecutive domains of `domain` ranks, such as nodes. This is the
  /// fewest members of a group that share a domain.
  [[nodiscard]] int members_per_domain(int domain) const;

  friend auto operator<=>(const Group&, const Group&) = default;
};

/// The group along all of `strides`, in a canonical form, so that equal groups compare equal.
Group group_along(InlineVector<RankStride, kMaxAxes> strides);

struct MeshAxis {
  std::string name;
  int size = 1;
  int gap = 1;  // The number of pipeline stages, if they lie between this axis and the next.

  friend bool operator==(const MeshAxis&, const MeshAxis&) = default;
};

enum ExpertAxis : std::uint8_t { kExpertReplicaAxis, kExpertAxis, kExpertTpAxis };

/// The ranks of a pipeline stage as a grid. Neighbouring ranks differ in the last axis, so that
/// axis uses the fastest links.
struct Mesh {
  std::vector<MeshAxis> axes;
  int ep = 1;
  int expert_tp = 1;

  /// The same ranks as the grid on which experts lie, with the axes of `ExpertAxis`.
  [[nodiscard]] Mesh of_experts() const;

  [[nodiscard]] int expert_axis_size(int axis) const {
    if (axis == kExpertReplicaAxis) return size() / ep / expert_tp;
    return axis == kExpertAxis ? ep : expert_tp;
  }
  [[nodiscard]] int axis_count() const { return static_cast<int>(axes.size()); }
  [[nodiscard]] AxisSet all_axes() const { return axis_bit(axis_count()) - 1; }
  [[nodiscard]] int size() const { return size_of(all_axes()); }
  [[nodiscard]] int size_of(AxisSet set) const;
  [[nodiscard]] RankStride stride_of(int axis) const;
  /// The ranks that differ only along `set`.
  [[nodiscard]] Group group(AxisSet set) const;
  /// Names the axes of `set`, such as "tp0×tp1".
  [[nodiscard]] std::string describe(AxisSet set) const;

  friend bool operator==(const Mesh&, const Mesh&) = default;
};

}  // namespace tp_plan
