#include "core/shape.hpp"

#include <algorithm>
#include <numeric>

namespace tp_plan {

std::int64_t dot(const Shape& index, const Shape& strides) {
  return std::inner_product(index.begin(), index.end(), strides.begin(), std::int64_t{0});
}

Shape dense_strides(const Shape& shape) {
  Shape strides = Shape::filled(shape.size(), 1);
  for (int dim = shape.size() - 2; dim >= 0; --dim) {
    strides[dim] = strides[dim + 1] * shape[dim + 1];
  }
  return strides;
}

Box whole_box(const Shape& shape) { return {Shape::filled(shape.size(), 0), shape}; }

Box intersect(const Box& left, const Box& right) {
  Box common{{}, {}, left.present && right.present};
  for (int dim = 0; dim < left.extent.size(); ++dim) {
    const std::int64_t first = std::max(left.offset[dim], right.offset[dim]);
    const std::int64_t last =
        std::min(left.offset[dim] + left.extent[dim], right.offset[dim] + right.extent[dim]);
    common.offset.push_back(first);
    common.extent.push_back(std::max<std::int64_t>(0, last - first));
  }
  return common;
}

}  // namespace tp_plan
