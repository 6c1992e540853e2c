#include "core/sharding.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

TensorLayout on_own_mesh(TensorLayout layout) {
  layout.on_experts = false;
  return layout;
}

/// Into how many shards each dimension is cut.
Shape shard_counts(int rank, const Sharding& sharding, const Mesh& mesh) {
  Shape counts = Shape::filled(rank, 1);
  for (int axis = 0; axis < sharding.size(); ++axis) {
    if (sharding[axis].kind == PlacementKind::Split)
      counts[sharding[axis].dim] *= mesh.axes[axis].size;
  }
  return counts;
}

}  // namespace

Sharding with_placement(Sharding sharding, AxisSet axes, Placement placement) {
  for (int axis = 0; axis < sharding.size(); ++axis) {
    if (has_axis(axes, axis)) sharding[axis] = placement;
  }
  return sharding;
}

std::string describe(const Sharding& sharding, const std::vector<std::string>& dim_names,
                     const Mesh& mesh) {
  std::vector<std::string> dims = dim_names;
  for (int dim = 0; dim < length(dims); ++dim) {
    const AxisSet axes = axes_with(sharding, split_on(dim));
    if (axes != 0) dims[dim] += ":" + mesh.describe(axes);
  }
  std::string text = "[" + join(dims) + "]";
  for (const PlacementKind kind :
       {PlacementKind::Replicated, PlacementKind::Partial, PlacementKind::Single}) {
    const AxisSet axes = axes_with(sharding, {kind});
    if (axes != 0) text += fmt::format(" {}({})", name_of(kind), mesh.describe(axes));
  }
  return text;
}

std::string placement_word(Placement placement, const std::vector<std::string>& dim_names) {
  return placement.kind == PlacementKind::Split ? dim_names[placement.dim]
                                                : std::string(name_of(placement.kind));
}

Box local_box(const TensorLayout& layout, const Mesh& mesh, int rank) {
  if (layout.on_experts) return local_box(on_own_mesh(layout), mesh.of_experts(), rank);
  Box box;
  box.present = mesh.group(axes_with(layout.sharding, {PlacementKind::Single})).position(rank) == 0;
  for (int dim = 0; dim < layout.shape.size(); ++dim) {
    const Group shards = mesh.group(axes_with(layout.sharding, split_on(dim)));
    const auto start = [&](int shard) { return shard * layout.shape[dim] / shards.size(); };
    const int shard = shards.position(rank);
    box.offset.push_back(start(shard));
    box.extent.push_back(start(shard + 1) - start(shard));
  }
  return box;
}

Shape largest_shard(const TensorLayout& layout, const Mesh& mesh) {
  // The search asks this millions of times, so the mesh of experts is not built.
  Shape extent = layout.shape;
  for (int axis = 0; axis < layout.sharding.size(); ++axis) {
    const auto [kind, dim] = layout.sharding[axis];
    if (kind != PlacementKind::Split) continue;
    const int shards = layout.on_experts ? mesh.expert_axis_size(axis) : mesh.axes[axis].size;
    if (shards > 1) extent[dim] = ceil_div(extent[dim], shards);
  }
  return extent;
}

std::int64_t largest_shard_elements(const TensorLayout& layout, const Mesh& mesh) {
  std::array<int, kMaxRank> shards{};
  shards.fill(1);
  for (int axis = 0; axis < layout.sharding.size(); ++axis) {
    const auto [kind, dim] = layout.sharding[axis];
    if (kind == PlacementKind::Split)
      shards[dim] *= layout.on_experts ? mesh.expert_axis_size(axis) : mesh.axes[axis].size;
  }
  std::int64_t elements = 1;
  for (int dim = 0; dim < layout.shape.size(); ++dim)
    elements *= shards[dim] == 1 ? layout.shape[dim] : ceil_div(layout.shape[dim], shards[dim]);
  return elements;
}

std::int64_t largest_shard_bytes(const TensorLayout& layout, const Mesh& mesh) {
  return layout.bytes_of(largest_shard_elements(layout, mesh));
}

bool holds_first_copy(const TensorLayout& layout, const Mesh& mesh, int rank) {
  if (layout.on_experts) return holds_first_copy(on_own_mesh(layout), mesh.of_experts(), rank);
  return mesh.group(axes_with(layout.sharding, {PlacementKind::Identical})).position(rank) == 0;
}

bool divides_evenly(const TensorLayout& layout, const Mesh& mesh) {
  if (layout.on_experts) return divides_evenly(on_own_mesh(layout), mesh.of_experts());
  return std::ranges::equal(
      layout.shape, shard_counts(layout.shape.size(), layout.sharding, mesh),
      [](std::int64_t size, std::int64_t shards) { return size % shards == 0; });
}

bool has_empty_shards(const Shape& shape, const Sharding& sharding, const Mesh& mesh) {
  return !std::ranges::equal(shard_counts(shape.size(), sharding, mesh), shape,
                             std::less_equal<>());
}

}  // namespace tp_plan
