#pragma once

#include "planner/plan.hpp"

// The form in which a target keeps a parameter's training state, and where. Buckets allocate by it,
// and the search's bounds count by it.

namespace tp_plan {

/// Muon takes only the layers' matrices, and leaves the other parameters to AdamW.
Optimizer optimizer_of(const Graph& graph, const Workload& workload, const Tensor& parameter);

struct TrainedState {
  TrainedState(const Graph& graph, const Workload& workload, const Traits& traits,
               const Tensor& parameter);

  OptimizerInfo optimizer;
  DType gradient = DType::Fp32;
  bool has_master = false;  // besides the weight in the workload's dtype
  /// The master is the parameter itself. The weight's bytes then stand for one half of it.
  bool is_fp32_parameter = false;
};

/// Which parts of a parameter's state are in the host's memory.
struct OnHost {
  /// A parameter that several layers share is needed at both ends of a micro-batch, so only its
  /// optimizer's state leaves the device.
  OnHost(const Workload& workload, const Traits& traits, const Tensor& parameter);

  bool weight;
  bool gradient;
  bool master;
  bool moments;
};

}  // namespace tp_plan
