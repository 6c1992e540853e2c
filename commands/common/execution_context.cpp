#include "commands/common/execution_context.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>

#include "backend/launch/modules.hpp"
#include "backend/runtime/custom_kernels.hpp"
#include "commands/common/attention_check.hpp"
#include "commands/common/local_cluster.hpp"
#include "commands/common/plans.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "planner/lowering/fp8_products.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/plan_file.hpp"
#include "planner/weight_storage.hpp"
#include "simulator/simulate.hpp"

namespace tp_plan {

ExecutionContext choose_context(const std::optional<std::string>& backend, DeviceKind by_default,
                                ProcessWorld& world) {
  if (backend ? *backend == "cpu" : by_default == DeviceKind::Cpu) return {&world};
  try {
    return gpu_context(open_cuda_module(), world);
  } catch (const RunError& error) {
    throw RunError(
        fmt::format("{}\n  without a GPU, `run` and `verify` take --backend cpu, and a cluster can "
                    "be cpu:RANKS",
                    error.what()));
  }
}

ExecutionContext choose_context(const std::optional<std::string>& backend,
                                const DeviceSpec& planned, ProcessWorld& world) {
  if (!backend && planned.is_amd())
    throw InputError(
        fmt::format(
            "the {} is AMD's, and tp-plan's own backend runs only on NVIDIA's GPUs and CPUs",
            planned.name),
        "launch a plan with `tp-plan export`, and give `calibrate` the time that it took; `verify` "
        "checks its sharding on CPUs");
  return choose_context(backend, planned.kind, world);
}

void warn_of_other_gpu(const DeviceSpec& planned, const ExecutionContext& context,
                       const Reporter& reporter) {
  if (context.gpus == nullptr || planned.multiprocessors == 0) return;
  if (const GpuInfo here = context.gpus->describe(context.first_gpu);
      here.multiprocessors != planned.multiprocessors)
    reporter.note(
        fmt::format("the cluster describes {}, but this GPU is {}", planned.name, here.name));
}

Plan for_context(const Plan& plan, const ExecutionContext& context, std::optional<DType> dtype,
                 const Reporter& reporter) {
  const DeviceSpec& planned = plan.cluster.device;
  Plan moved = plan;
  if (context.gpus == nullptr && planned.kind == DeviceKind::Gpu) {
    moved = on_cluster(plan, load_cluster(fmt::format("cpu:{}", plan.cluster.devices)));
    reporter.note(
        fmt::format("this GPU plan runs on CPU ranks in {}, so its times say nothing about GPUs",
                    name_of(dtype.value_or(DType::Fp32))));
  } else if (context.gpus != nullptr && planned.kind == DeviceKind::Cpu) {
    Cluster gpus = local_gpus(context, {});
    gpus.devices = plan.cluster.devices;
    moved = on_cluster(plan, gpus);
    reporter.note("this plan was chosen for CPU ranks, and may not suit GPUs");
  }
  warn_of_other_gpu(moved.cluster.device, context, reporter);
  const std::vector<int>& order = moved.cluster.device_order;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets it
  if (context.gpus != nullptr && !order.empty() && std::getenv("CUDA_VISIBLE_DEVICES") == nullptr)
    throw InputError("the cluster's links hold only if ranks take the GPUs in its device_order",
                     fmt::format("set CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={}",
                                 fmt::join(order, ",")));
  if (dtype) moved.workload.set_precision(*dtype);
  if (const auto fault = workload_fault(moved.graph, moved.cluster, moved.workload))
    throw InputError("--dtype: " + fault->problem, fault->remedy);
  return moved;
}

bool runs_fp8_cache(const Plan& plan) {
  const auto is_sparse = [](const Operator& op) {
    return op.is_sparse() || op.kind == OpKind::Indexer || op.kind == OpKind::CompressedAttention;
  };
  return plan.workload.inference && plan.workload.inference->kv_dtype == DType::Fp8 &&
         std::ranges::none_of(plan.graph.ops, is_sparse);
}

std::optional<InputError> run_refusal(const Plan& plan, bool has_gpus) {
  if (const OptimizerInfo& optimizer = info_of(plan.workload.optimizer);
      optimizer.runs_as != plan.workload.optimizer) {
    return InputError(
        fmt::format("workload.optimizer: {} is priced, but no backend runs it", optimizer.name),
        fmt::format(
            "plan with --optimizer adamw or sgd; `verify` checks this plan's sharding with {}",
            name_of(optimizer.runs_as)));
  }
  if (const auto method = packing_method(plan)) {
    return InputError(
        fmt::format("model: weights that are quantised by {} are priced, but no backend runs them",
                    *method),
        "plan without --base-weights, and from a config that has no quantization_config; `verify` "
        "checks this plan's sharding in fp32");
  }
  if (is_block_scaled(plan.workload.precision())) {
    return InputError(fmt::format("workload.dtype: {} is priced, but no backend runs it",
                                  name_of(plan.workload.precision())),
                      "add --dtype bf16 to run the same sharding; `verify` checks it in fp32");
  }
  if (const auto& inference = plan.workload.inference;
      inference && inference->kv_dtype != plan.workload.dtype && !runs_fp8_cache(plan) &&
      (has_gpus || is_quantised(inference->kv_dtype))) {
    return InputError(
        fmt::format(
            "workload.kv_dtype: a cache in {} {} is priced, but this backend does not run it",
            name_of(inference->kv_dtype),
            inference->kv_dtype == DType::Fp8
                ? "for sparse attention"
                : fmt::format("beside {}", name_of(plan.workload.dtype))),
        fmt::format(
            "add --dtype {} to run the same sharding with both in that; `verify` checks it in fp32",
            name_of(plan.workload.dtype)));
  }
  return std::nullopt;
}

Program program_to_run(Plan& plan, LoweringOptions options, const ExecutionContext& context,
                       const Reporter& reporter) {
  if (const auto refusal = run_refusal(plan, context.gpus != nullptr)) throw InputError(*refusal);
  options.whole_generation = true;
  Program program = lower(plan, options);
  check_custom_kernels(program);
  check_fp8_products(plan, program);
  if (context.gpus != nullptr) {
    // This throws if GPUs or memory are lacking, which should be reported before the attention
    // check runs.
    place_ranks(program, context);
    if (const auto fault = fused_attention_fault(program, context)) {
      reporter.note(
          fmt::format("attention runs tiled, which is slower and larger than planned: {}\n  "
                      R"(to plan for that, set "attention": "tiled" in the cluster's device)",
                      *fault));
      plan.cluster.device.attention = AttentionMethod::Tiled;
      program = lower(plan, options);
    }
  }
  static_cast<void>(predict(program, plan.platform()));
  return program;
}

void check_launch(const Plan& plan, ProcessWorld& world, const std::string& settings) {
  if (world.processes() == nullptr) return;
  const auto check_same = [&](const std::string& own, const char* what) {
    const std::vector<std::string> all = world.exchange(own, "to read their inputs");
    const auto other =
        std::ranges::find_if(all, [&](const std::string& each) { return each != all[0]; });
    if (other == all.end()) return;
    throw InputError(fmt::format("ranks 0 and {} have different {}", other - all.begin(), what),
                     "give every host the same files and flags");
  };
  check_same(plan_fingerprint(plan) + std::string(name_of(plan.workload.dtype)), "plans");
  check_same(settings, "flags, tokens or weights");
  check_process_count(plan.cluster.devices, world);
}

}  // namespace tp_plan
