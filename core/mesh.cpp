#include "core/mesh.hpp"

#include <algorithm>
#include <numeric>

#include "core/names.hpp"

namespace tp_plan {

int Group::size() const {
  int count = 1;
  for (const RankStride& step : strides) count *= step.size;
  return count;
}

std::vector<int> Group::members(int rank) const {
  std::vector<int> ranks = {rank};
  for (const RankStride& step : strides) {
    std::vector<int> widened;
    for (const int member : ranks) {
      const int first = member - (step.coordinate(rank) * step.stride);
      for (int i = 0; i < step.size; ++i) widened.push_back(first + (i * step.stride));
    }
    ranks = std::move(widened);
  }
  return ranks;
}

int Group::position(int rank) const {
  int index = 0;
  for (const RankStride& step : strides) index = (index * step.size) + step.coordinate(rank);
  return index;
}

int Group::members_per_domain(int domain) const {
  int count = 1;
  for (const RankStride& step : strides) {
    // Where a run of ranks straddles a domain's edge, the pieces are multiples of the gcd.
    count *= std::max(1, std::gcd(domain, step.size * step.stride) / step.stride);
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
  for (const RankStride& step : strides) {
    if (step.size == 1) continue;
    if (result.strides.empty() || result.strides.back().stride != step.size * step.stride) {
      result.strides.push_back(step);
    } else {
      RankStride& outer = result.strides[result.strides.size() - 1];
      outer = {outer.size * step.size, step.stride};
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
