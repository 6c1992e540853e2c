#pragma once

#include "planner/plan.hpp"

namespace tp_plan {

/// How a parameter lies in memory, and how it is multiplied.
struct WeightStorage {
  float packed_bits = 0;              // 0: in the workload's type
  std::optional<DType> gemm_dtype{};  // if its GEMMs compute in a quantised type

  [[nodiscard]] double element_bytes(DType unpacked) const {
    return packed_bits > 0 ? packed_bits / 8.0 : static_cast<double>(bytes_per_element(unpacked));
  }
};

/// Whether the plan is for the native backend on GPUs.
bool runs_own_gpu_kernels(const Plan& plan);

/// Whether a layer multiplies by this parameter. Routers and the head do not count, and adapters
/// do.
bool is_hidden_matrix(const Graph& graph, const Tensor& tensor);

/// The quantised type that `--dtype` gives the layers' matrices. There is none if it only names a
/// format that the served checkpoint has, as that then says which matrices take it.
std::optional<DType> imposed_dtype(const Graph& graph, const Workload& workload);

/// Whether the model is served in a block-scaled type that its checkpoint is not in. Whatever
/// quantisation that checkpoint has is then dropped.
bool replaces_checkpoint(const Graph& graph, const Workload& workload);

/// A trained parameter cannot keep a checkpoint's quantisation. A quantised `--dtype` applies to
/// the matrices of the layers, except routers and adapters.
WeightStorage weight_storage(const Graph& graph, const Workload& workload, Platform platform,
                             int tensor);
inline WeightStorage weight_storage(const Plan& plan, int tensor) {
  return weight_storage(plan.graph, plan.workload, plan.platform(), tensor);
}

/// What a rank of the first stage holds of a multimodal model's towers. tp splits them, and so does
/// ZeRO 3. They are not quantised.
std::int64_t tower_bytes(const Plan& plan);

/// What a rank holds in the host's memory while the model loads. Unquantised weights do not count,
/// since they are mapped from the checkpoint's files.
std::int64_t loading_bytes(const Plan& plan);

/// The checkpoint's quantisation method, if the plan keeps any matrix in that form.
std::optional<std::string> packing_method(const Plan& plan);

/// Describes the first quantised matrix whose shards cut through a block of elements that share a
/// scale; empty if there is none.
std::string cut_scale_block(const Plan& plan);

}  // namespace tp_plan
