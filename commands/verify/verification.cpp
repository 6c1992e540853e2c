#include "commands/verify/verification.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "backend/runtime/trainer.hpp"
#include "commands/common/execution_context.hpp"
#include "commands/verify/generation_check.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/shrink.hpp"
#include "simulator/simulate.hpp"

namespace tp_plan {
namespace {

bool computes_in_half(const Program& program) {
  return std::ranges::any_of(program.stage_programs, [](const StageProgram& stage_program) {
    return stage_program.output && is_half(stage_program.output->operand.layout.dtype);
  });
}

/// Looks for a reduce-scatter whose result is all-reduced in place, which only a hierarchical
/// all-reduce does.
bool has_two_level_all_reduce(const Program& program) {
  const Collective* previous = nullptr;
  for (const CountedInstruction& counted : counted_instructions(program.stage_programs[0])) {
    const auto* current = std::get_if<Collective>(&counted.instruction->action);
    if (previous != nullptr && current != nullptr && previous->kind == CommKind::ReduceScatter &&
        current->source == previous->destination && current->destination == current->source) {
      return true;
    }
    previous = current;
  }
  return false;
}

}  // namespace

void smooth_out(Plan& plan) {
  Graph& graph = plan.graph;
  for (Operator& op : graph.ops) {
    if (op.kind == OpKind::Indexer)
      graph.dims[graph.tensors[op.output].dims.back()].size = plan.workload.seq_len;
    auto* const experts = std::get_if<ExpertsAttributes>(&op.attributes);
    auto* const activation =
        experts != nullptr ? &experts->activation : std::get_if<ActivationOptions>(&op.attributes);
    if (activation == nullptr) continue;
    Nonlinearity& function = activation->function;
    if (function == Nonlinearity::Relu) function = Nonlinearity::Gelu;
    if (function == Nonlinearity::Clip) function = Nonlinearity::SoftCap;
    if (experts == nullptr) continue;
    RouteOptions& routing = experts->routing;
    routing.top_groups = routing.groups;
    routing.top_k = static_cast<int>(graph.dims[graph.tensors[op.inputs[1]].dims.back()].size);
  }
}

HostTensors results_of(const Program& program, const ExecutionContext& context) {
  // A large epsilon keeps Adam and Muon from amplifying rounding noise into full-size updates.
  Trainer trainer(program,
                  {.optimizer = {.learning_rate = 0.02,
                                 .epsilon = 1e-3,
                                 .max_gradient_norm = 0.5,
                                 .muon_epsilon = 1e-3}},
                  context);
  HostTensors results;
  const double norm = trainer.step(&results).statistics.gradient_norm;
  results["gradient norm"] = {{}, {static_cast<float>(norm)}};
  // In 16 bits, the rounding error of a small gradient can change Adam's update entirely, so
  // updated weights are not compared.
  if (!computes_in_half(program)) results.merge(trainer.trained_weights());
  results["loss after the update"] = {{}, {static_cast<float>(trainer.step().statistics.loss)}};
  return results;
}

Verification verify_against_unsharded(Plan plan, const LoweringOptions& options,
                                      const ExecutionContext& context, const Reporter& reporter) {
  if (plan.workload.inference)
    return verify_generation(std::move(plan), options, context, reporter);
  const HostTensors actual = results_of(program_to_run(plan, options, context, reporter), context);
  // The reference saves no memory and fuses no kernels, or a fault there would be in both runs.
  LoweringOptions plain = options;
  plain.fuses_kernels = false;
  Plan whole = unsharded(plan);
  whole.workload.offload = Offload::None;
  whole.workload.offload_activations = whole.workload.chunked_loss = false;
  return compare_tensors(results_of(program_to_run(whole, plain, {}, {})), actual,
                         plan.workload.precision());
}

VerifiedPlan verify_plan(const Plan& plan, DType dtype, ExecutionContext context,
                         const Reporter& reporter) {
  const Program full_size = lower(plan);
  static_cast<void>(predict(full_size, plan.platform()));
  Plan shrunken = shrink(plan);
  if (context.world->processes() != nullptr && context.world->count() != shrunken.cluster.devices &&
      shrunken.cluster.devices != plan.cluster.devices) {
    throw InputError(
        fmt::format("verify shrinks this plan to {} ranks, but the launcher started {}",
                    shrunken.cluster.devices, context.world->count()),
        fmt::format("use mpirun -np {}, or no launcher", shrunken.cluster.devices));
  }
  check_launch(shrunken, *context.world, std::string(name_of(dtype)));
  // CPU ranks can run a GPU's Program as it is, but not the other way round.
  const bool on_gpus = context.gpus != nullptr;
  if (on_gpus && plan.cluster.device.kind == DeviceKind::Cpu)
    shrunken = for_context(shrunken, context, std::nullopt, {});
  shrunken.workload.set_precision(dtype);
  if (is_half(shrunken.workload.dtype)) smooth_out(shrunken);
  context.may_share_gpu = true;
  // The shrunken tensors are so small that lowering would choose a flat all-reduce and no overlap.
  // Both are forced, so that the instructions of the real plan are the ones tested.
  const LoweringOptions options{.force_two_level = has_two_level_all_reduce(full_size),
                                .force_tp_overlap = true};
  Verification verification = verify_against_unsharded(shrunken, options, context, reporter);
  if (verification.passed() && runs_fp8_cache(plan)) {
    Plan rounded = shrunken;
    rounded.workload.inference->kv_dtype = DType::Fp8;
    const Verification of_cache = verify_fp8_cache(rounded, options, context, reporter);
    if (of_cache.passed()) {
      reporter.note(
          fmt::format("with the cache in fp8, the logits are within {:.1e} of those of one CPU "
                      "rank that has such a cache",
                      of_cache.deviations[0].error));
    } else {
      verification = of_cache;
    }
  }
  const bool shared = on_gpus && place_ranks(lower(shrunken), context).share_gpu;
  return {std::move(shrunken), std::move(verification), on_gpus, shared};
}

}  // namespace tp_plan
