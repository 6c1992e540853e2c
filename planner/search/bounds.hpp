#pragma once

#include "planner/search/search.hpp"

// What can be said of a layout before its strategies, schedule and chunks are known.

namespace tp_plan {

/// `micro_batch_s` is the least time that one micro-batch takes in the whole model.
double least_step_seconds(const Layout& layout, double micro_batch_s, int layers);

class MemoryBound {
 public:
  explicit MemoryBound(const SearchRequest& request);
  /// On the fullest device, with as much ZeRO and recomputation as the pins allow.
  [[nodiscard]] double least_bytes(const Layout& layout) const;

 private:
  void add_state(const Tensor& parameter);

  const SearchRequest& request_;
  // Bytes of state that the pins let replicas share out, and that each must have.
  double shared_out_ = 0;
  double replicated_ = 0;

  // Bytes for one sample.
  double kept_ = 0;
  double largest_layer_ = 0;
};

}  // namespace tp_plan
