#pragma once

#include <cmath>
#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "core/dtype.hpp"
#include "core/mesh.hpp"
#include "core/shape.hpp"

namespace tp_plan {

/// How a tensor lies along one mesh axis.
enum class PlacementKind : std::uint8_t {
  Identical,   // a copy on each rank that feeds identical work, so its gradient is complete
  Replicated,  // a copy on each rank that feeds different work, so its gradient is partial
  Partial,     // the value is the sum over the ranks
  Single,      // only the first rank holds it
  Split,       // one dimension is cut
};
constexpr auto enum_names(PlacementKind) {
  return name_list("identical", "replicated", "partial", "single", "split");
}

struct Placement {
  PlacementKind kind = PlacementKind::Identical;
  std::uint8_t dim = 0;  // of a split

  friend bool operator==(const Placement&, const Placement&) = default;  // nvcc needs it spelled
  friend auto operator<=>(const Placement&, const Placement&) = default;
};

constexpr Placement split_on(int dim) {
  return {PlacementKind::Split, static_cast<std::uint8_t>(dim)};
}

/// One placement for each mesh axis. Axes that split the same dimension nest in mesh order.
using Sharding = InlineVector<Placement, kMaxAxes>;

inline AxisSet axes_with(const Sharding& sharding, Placement placement) {
  AxisSet axes = 0;
  for (int axis = 0; axis < sharding.size(); ++axis) {
    if (sharding[axis] == placement) axes |= axis_bit(axis);
  }
  return axes;
}
Sharding with_placement(Sharding sharding, AxisSet axes, Placement placement);

/// Forgets the difference between the two kinds of copy, which only gradients can tell.
inline Sharding as_stored(Sharding sharding) {
  for (Placement& placement : sharding) {
    if (placement == Placement{PlacementKind::Replicated}) placement = {PlacementKind::Identical};
  }
  return sharding;
}

/// How the gradient of a tensor is stored. Every gradient sum in a Program follows from this.
inline Sharding gradient_sharding(Sharding sharding) {
  for (Placement& placement : sharding) {
    if (placement.kind == PlacementKind::Replicated) {
      placement.kind = PlacementKind::Partial;
    } else if (placement.kind == PlacementKind::Partial) {
      placement.kind = PlacementKind::Identical;
    }
  }
  return sharding;
}

/// Such as "[seq:tp, batch:dp, hidden]" or "[seq, batch:dp, hidden] partial(tp)".
std::string describe(const Sharding& sharding, const std::vector<std::string>& dim_names,
                     const Mesh& mesh);

/// A placement as one word: its spread, or the name of the dimension that it splits.
std::string placement_word(Placement placement, const std::vector<std::string>& dim_names);

/// A distributed tensor. Each rank stores its box densely, in row-major order.
struct TensorLayout {
  DType dtype = DType::Fp32;
  Shape shape;
  Sharding sharding;
  bool on_experts = false;  // the sharding is over the mesh of experts
  float packed_bits = 0;    // of a quantised weight's element, with its share of the scales
  /// If not 0, the box is not dense. Its first two dimensions count tokens, each token's values are
  /// dense, and the tokens start this many elements apart. Only the pass `fuse_kernels` sets it.
  std::int64_t token_stride = 0;

  [[nodiscard]] std::int64_t bytes_of(std::int64_t elements) const {
    if (packed_bits == 0) return bytes_of_elements(dtype, elements);
    return static_cast<std::int64_t>(std::ceil(static_cast<double>(elements) * packed_bits / 8));
  }
  /// Whether the first dimension runs over experts.
  [[nodiscard]] bool is_per_expert() const {
    return on_experts && sharding[kExpertAxis].kind == PlacementKind::Split;
  }

  friend auto operator<=>(const TensorLayout&, const TensorLayout&) = default;
};

/// Shard i of k starts at floor(i·n/k), so coarse boundaries coincide with fine ones.
Box local_box(const TensorLayout& layout, const Mesh& mesh, int rank);

Shape largest_shard(const TensorLayout& layout, const Mesh& mesh);
std::int64_t largest_shard_elements(const TensorLayout& layout, const Mesh& mesh);
std::int64_t largest_shard_bytes(const TensorLayout& layout, const Mesh& mesh);

/// Whether the rank is the first of those that hold its shard.
bool holds_first_copy(const TensorLayout& layout, const Mesh& mesh, int rank);
/// Whether all ranks' shards have one shape.
bool divides_evenly(const TensorLayout& layout, const Mesh& mesh);
/// Whether some dimension is cut into more shards than it has elements.
bool has_empty_shards(const Shape& shape, const Sharding& sharding, const Mesh& mesh);

}  // namespace tp_plan
