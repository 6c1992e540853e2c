#include "core/mesh.hpp"

#include <algorithm>
#include <numeric>

#include "core/names.hpp"

namespace tp_plan {

std::vector<int> Group::members(int rank) const {
  std::vector<int> ranks = {rank};
  for (const RankStride& along : strides) {
    std::vector<int> widened;
    for (const int member : ranks) {
      const int first = member - (along.coordinate(rank) * along.stride);
      for (int i = 0; i < along.size; ++i) widened.push_back(first + (i * along.stride));
    }
    ranks = std::move(widened);
  }
  return ranks;
}

int Group::position(int rank) const {
  int index = 0;
  for (const RankStride& along : strides) index = (index * along.size) + along.coordinate(rank);
  return index;
}

int Group::members_per_domain(int domain) const {
  int count = 1;
  for (const RankStride& along : strides) {
    // If consecutive ranks cross a domain's boundary, the size of each piece is a multiple of the
    // gcd.
    count *= std::max(1, std::gcd(domain, along.size * along.stride) / along.stride);
  }
  return count;
}

Mesh Mesh::of_experts() const {
  return {
      {{"expert_dp", expert_axis_size(kExpertReplicaAxis)}, {"ep", ep}, {"expert_tp", expert_tp}}};
}

int Mesh::size_of(AxisSet set) const {
  int count = 1;
  for (int axis = 0; axis < axis_count(); ++axis) {
    if (has_axis(set, axis)) count *= axes[axis].size;
  }
  return count;
}

RankStride Mesh::stride_of(int axis) const {
  int stride = axes[axis].gap;
  for (int inner = axis + 1; inner < axis_count(); ++inner)
    stride *= axes[inner].size * axes[inner].gap;
  return {axes[axis].size, stride};
}

Group Mesh::group(AxisSet set) const {
  InlineVector<RankStride, kMaxAxes> strides;
  for (int axis = 0; axis < axis_count(); ++axis) {
    if (has_axis(set, axis)) strides.push_back(stride_of(axis));
  }
  return group_along(strides);
}

Group group_along(InlineVector<RankStride, kMaxAxes> strides) {
  for (auto* next = strides.begin(); next != strides.end(); ++next)  // a selection sort
    std::iter_swap(next, std::ranges::max_element(next, strides.end(), {}, &RankStride::stride));
  Group result;
  for (const RankStride& along : strides) {
    if (along.size == 1) continue;
    if (result.strides.empty() || result.strides.back().stride != along.size * along.stride) {
      result.strides.push_back(along);
    } else {
      RankStride& outer = result.strides[result.strides.size() - 1];
      outer = {outer.size * along.size, along.stride};
    }
  }
  return result;
}

std::string Mesh::describe(AxisSet set) const {
  std::vector<std::string> names;
  for (int axis = 0; axis < axis_count(); ++axis) {
    if (has_axis(set, axis)) names.push_back(axes[axis].name);
  }
  return join(names, "×");
}

}  // namespace tp_plan
