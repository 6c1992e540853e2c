#include "planner/lowering/route.hpp"

#include <array>
#include <bit>

namespace tp_plan {
namespace {

int outermost(AxisSet axes) { return std::countr_zero(axes); }
int innermost(AxisSet axes) { return static_cast<int>(std::bit_width(axes)) - 1; }

/// A dimension's shards nest, so axes can only leave it and join it at the inner end. Past the
/// axes that both shardings start with, `surplus` must leave before `missing` can join.
struct DimChange {
  AxisSet surplus = 0;
  AxisSet missing = 0;
  int dim = 0;
};

class Router {
 public:
  Router(const Sharding& from, const Sharding& to) : from_(from), to_(to) {
    std::array<DimChange, kMaxRank> splits{};
    for (int axis = 0; axis < from.size(); ++axis) {
      had_[ordinal(from[axis].kind)] |= axis_bit(axis);
      wanted_[ordinal(to[axis].kind)] |= axis_bit(axis);
      if (from[axis].kind == PlacementKind::Split) splits[from[axis].dim].surplus |= axis_bit(axis);
      if (to[axis].kind == PlacementKind::Split) splits[to[axis].dim].missing |= axis_bit(axis);
    }
    for (int dim = 0; dim < kMaxRank; ++dim) {
      const auto [have, want, unused] = splits[dim];
      if (have == want) continue;
      const AxisSet changing = ~(axis_bit(outermost(have ^ want)) - 1);
      changes_.push_back({have & changing, want & changing, dim});
    }
  }

  [[nodiscard]] Hop next(const Mesh& mesh) const {
    if (const AxisSet axes = exchangeable(mesh)) return arrive(CommKind::SendReceive, axes);
    if (const AxisSet axes = joining(PlacementKind::Identical)) return arrive(std::nullopt, axes);
    if (const AxisSet axes = joining(PlacementKind::Partial))
      return arrive(CommKind::ReduceScatter, axes);
    if (const AxisSet axes = joining(PlacementKind::Single)) return arrive(CommKind::Scatter, axes);
    if (const AxisSet axes = changing_dimension()) return arrive(CommKind::AllToAll, axes);
    if (const AxisSet axes = going(PlacementKind::Partial, PlacementKind::Identical))
      return arrive(CommKind::AllReduce, axes);
    if (const AxisSet axes = going(PlacementKind::Partial, PlacementKind::Single))
      return arrive(CommKind::Reduce, axes);
    if (const AxisSet axes = going(PlacementKind::Single, PlacementKind::Identical))
      return arrive(CommKind::Broadcast, axes);
    if (const AxisSet axes = leaving(PlacementKind::Single)) return arrive(CommKind::Gather, axes);
    if (const AxisSet axes = leaving(PlacementKind::Partial)) return arrive(std::nullopt, axes);
    AxisSet surplus = 0;
    for (const DimChange& change : changes_) surplus |= change.surplus;
    if (surplus != 0) return {CommKind::AllGather, surplus, with_placement(from_, surplus, {})};
    return {std::nullopt, 0, to_};  // all that is left is to keep a copy on one rank
  }

 private:
  [[nodiscard]] Hop arrive(std::optional<CommKind> communication, AxisSet axes) const {
    Sharding result = from_;
    for (int axis = 0; axis < result.size(); ++axis) {
      if (has_axis(axes, axis)) result[axis] = to_[axis];
    }
    return {communication, axes, result};
  }

  [[nodiscard]] AxisSet going(PlacementKind from, PlacementKind to) const {
    return had_[ordinal(from)] & wanted_[ordinal(to)];
  }

  /// The outermost axes that a dimension is missing, for as long as their present placement is
  /// `now`. There are none while the dimension still has surplus axes.
  [[nodiscard]] AxisSet leading(const DimChange& change, Placement now) const {
    AxisSet run = 0;
    for (AxisSet rest = change.surplus == 0 ? change.missing : 0;
         rest != 0 && from_[outermost(rest)] == now; rest &= ~run) {
      run |= axis_bit(outermost(rest));
    }
    return run;
  }

  [[nodiscard]] AxisSet joining(PlacementKind now) const {
    AxisSet axes = 0;
    for (const DimChange& change : changes_) axes |= leading(change, {now});
    return axes;
  }

  [[nodiscard]] AxisSet leaving(PlacementKind target) const {
    AxisSet axes = 0;
    for (const DimChange& change : changes_) {
      for (AxisSet rest = change.surplus; rest != 0 && to_[innermost(rest)].kind == target;
           rest &= ~axes) {
        axes |= axis_bit(innermost(rest));
      }
    }
    return axes;
  }

  /// The innermost axes of one dimension that are the next to join another. An all-to-all moves
  /// them.
  [[nodiscard]] AxisSet changing_dimension() const {
    for (const DimChange& change : changes_) {
      for (const DimChange& source : changes_) {
        const AxisSet run = leading(change, split_on(source.dim));
        if (run != 0 && run == (source.surplus & ~(axis_bit(outermost(run)) - 1))) return run;
      }
    }
    return 0;
  }

  /// Two neighbouring axes of one size that only trade places: each rank has one partner.
  [[nodiscard]] AxisSet exchangeable(const Mesh& mesh) const {
    const AxisSet unfinished =
        had_[ordinal(PlacementKind::Partial)] | had_[ordinal(PlacementKind::Single)];
    for (int axis = 0; axis + 1 < from_.size(); ++axis) {
      const AxisSet pair = axis_bit(axis) | axis_bit(axis + 1);
      if (mesh.axes[axis].size != mesh.axes[axis + 1].size || (pair & unfinished) != 0) continue;
      Sharding swapped = from_;
      std::swap(swapped[axis], swapped[axis + 1]);
      if (swapped == to_) return pair;
    }
    return 0;
  }

  const Sharding& from_;
  const Sharding& to_;
  std::array<AxisSet, kEnumSize<PlacementKind>> had_{};  // by kind of placement
  std::array<AxisSet, kEnumSize<PlacementKind>> wanted_{};
  InlineVector<DimChange, kMaxRank> changes_;  // of the dimensions that change
};

}  // namespace

Hop next_hop(const Sharding& from, const Sharding& to, const Mesh& mesh) {
  return Router(from, to).next(mesh);
}

}  // namespace tp_plan
