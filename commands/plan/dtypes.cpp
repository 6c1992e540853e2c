#include "commands/plan/dtypes.hpp"

#include "models/huggingface/quantisation.hpp"
#include "planner/plan.hpp"

namespace tp_plan {
namespace {

DType fp4_of(const DeviceSpec& device) {
  const bool has_only_mxfp4 = device.computes_in(DType::Mxfp4) && !device.computes_in(DType::Nvfp4);
  return has_only_mxfp4 || device.is_amd() ? DType::Mxfp4 : DType::Nvfp4;
}

}  // namespace

DType chosen_dtype(const PlanOptions& options, const Graph& graph, const DeviceSpec& device) {
  if (!options.is_any_fp4 || options.dtype != DType::Nvfp4)
    return options.dtype.value_or(usual_dtype(device));
  for (const DType format : {DType::Nvfp4, DType::Mxfp4}) {
    if (options.generates() && has_matrices_in(graph, format)) return format;
  }
  return fp4_of(device);
}

DType chosen_kv_dtype(const PlanOptions& options, const Graph& graph, const DeviceSpec& device,
                      const Workload& workload) {
  if (options.is_any_fp4_cache && options.kv_dtype == DType::Nvfp4) return fp4_of(device);
  return options.kv_dtype.value_or(
      checkpoint_cache_dtype(graph).value_or(workload.usual_kv_dtype()));
}

}  // namespace tp_plan
