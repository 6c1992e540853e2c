#pragma once

#include <optional>
#include <string>

#include "backend/launch/placement.hpp"
#include "core/reporter.hpp"
#include "planner/lowering/emitter.hpp"

namespace tp_plan {

/// `backend` is cpu or cuda. Throws a RunError if GPUs are asked for and there is no driver or no
/// GPU.
ExecutionContext choose_context(const std::optional<std::string>& backend, DeviceKind by_default,
                                ProcessWorld& world);
/// By default, the backend for the planned device. It refuses a GPU that no backend runs on.
ExecutionContext choose_context(const std::optional<std::string>& backend,
                                const DeviceSpec& planned, ProcessWorld& world);

void warn_of_other_gpu(const DeviceSpec& planned, const ExecutionContext& context,
                       const Reporter& reporter);

/// Moves the plan to the context's kind of device, with the same sharding, and to `dtype` if one is
/// given.
Plan for_context(const Plan& plan, const ExecutionContext& context, std::optional<DType> dtype,
                 const Reporter& reporter);

/// Whether the plan has a KV cache in fp8, and only kernels that can read one.
bool runs_fp8_cache(const Plan& plan);

/// Set if the plan has a setting that is priced, but that the backend does not run.
std::optional<InputError> run_refusal(const Plan& plan, bool has_gpus);

/// Lowers a plan, and throws if it fails the simulator's checks or cannot run in this context. If
/// fused attention fails its check, the plan is changed to tiled attention.
Program program_to_run(Plan& plan, LoweringOptions options, const ExecutionContext& context,
                       const Reporter& reporter);

/// Under a launcher, throws unless all processes have the same plan and `settings`, and there is
/// one process for each rank.
void check_launch(const Plan& plan, ProcessWorld& world, const std::string& settings = "");

}  // namespace tp_plan
