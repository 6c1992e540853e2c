#include "planner/lowering/trained_state.hpp"

#include <algorithm>

#include "planner/weight_storage.hpp"

namespace tp_plan {

Optimizer optimizer_of(const Graph& graph, const Workload& workload, const Tensor& parameter) {
  return workload.optimizer == Optimizer::Muon && !is_hidden_matrix(graph, parameter)
             ? Optimizer::AdamW
             : workload.optimizer;
}

TrainedState::TrainedState(const Graph& graph, const Workload& workload, const Traits& traits,
                           const Tensor& parameter)
    : optimizer(info_of(optimizer_of(graph, workload, parameter))) {
  // Trainer keeps the embedding's moments in 32 bits, as bitsandbytes advises.
  const auto embeds = [&](Use use) { return graph.ops[use.op].kind == OpKind::Embedding; };
  if (optimizer.block_size > 0 && traits.eager_modules &&
      std::ranges::any_of(parameter.uses, embeds)) {
    optimizer = info_of(Optimizer::AdamW);
  }
  if (!is_half(workload.dtype)) return;
  is_fp32_parameter = (traits.master_weights && traits.fp32_parameters) ||
                      (parameter.is_adapter && traits.fp32_adapters);
  has_master = traits.master_weights || is_fp32_parameter;
  if (traits.half_gradients && !is_fp32_parameter) gradient = workload.dtype;
  if (!has_master && workload.optimizer != Optimizer::Adam8Bit)
    optimizer.moment_dtype = workload.dtype;
}

OnHost::OnHost(const Workload& workload, const Traits& traits, const Tensor& parameter)
    : weight(workload.offload == Offload::All && parameter.block >= 0),
      gradient(weight || (workload.offload == Offload::Optimizer && traits.offloads_gradients &&
                          parameter.block >= 0)),
      master(workload.offload != Offload::None),
      moments(master || traits.pages_moments) {}

}  // namespace tp_plan
