#include "commands/common/attention_check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "backend/runtime/trainer.hpp"
#include "commands/common/tensor_comparison.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "models/graph_reader.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/shrink.hpp"

namespace tp_plan {
namespace {

/// A model of one attention operator of exactly this shape, with its Q, K and V projections and a
/// loss.
Plan lone_attention(const AttentionSize& size, DType dtype, const AttentionOptions& options) {
  const auto tokens = [&](const char* length) {
    return Json{
        {"dims", options.seq_dim == 0 ? Json{length, "batch", "in"} : Json{"batch", length, "in"}}};
  };
  const auto weight = [](const Json& dims) { return Json{{"dims", dims}, {"std", 0.25}}; };
  const auto projection = [](const std::string& name) {
    return Json{{"name", name},
                {"op", "linear"},
                {"inputs", Json::array({name == "q" ? "x" : "memory", name + ".weight"})}};
  };
  const Json graph = {
      {"dims",
       {{"in", 16},
        {"keys", size.key_len},
        {"heads", size.kv_heads},
        {"group", size.group},
        {"size", size.head_size},
        {"value_size", size.value_size}}},
      {"inputs", {{"x", tokens("seq")}, {"memory", tokens(options.key_len > 0 ? "keys" : "seq")}}},
      {"parameters",
       {{"q.weight", weight({"heads", "group", "size", "in"})},
        {"k.weight", weight({"heads", "size", "in"})},
        {"v.weight", weight({"heads", "value_size", "in"})}}},
      {"ops",
       {projection("q"),
        projection("k"),
        projection("v"),
        {{"name", "y"},
         {"op", "attention"},
         {"inputs", {"q", "k", "v"}},
         {"causal", options.causal},
         {"scale", options.scale},
         {"window", options.rules.window > 0 ? Json(options.rules.window) : Json()}}}}};
  return unsharded(empty_plan(read_graph({graph, "the attention check"}), load_cluster("h100:1"),
                              {}, {size.seq, static_cast<int>(size.batch), dtype}, {}));
}

/// Runs the plan with fused and with tiled attention, and says how they differ. Empty if they
/// agree.
std::string fault_of(Plan plan, const ExecutionContext& context) {
  const auto results = [&](AttentionMethod method) {
    plan.cluster.device.attention = method;
    HostTensors dump;
    Trainer(lower(plan), {}, {&lone_process(), context.gpus, context.first_gpu}).step(&dump);
    return dump;
  };
  std::string fault;
  context.world->watched({[] { return "fused attention was being checked"; }}, [&] {
    HostTensors fused;
    try {
      fused = results(AttentionMethod::Fused);
    } catch (const RunError& error) {
      fault = problem_of(error);
      return;
    }
    const Verification check =
        compare_tensors(results(AttentionMethod::Tiled), fused, plan.workload.dtype);
    if (check.passed()) return;
    fault = fmt::format("the fused kernel's {} is {:.1e} off the tiled one's",
                        check.deviations[0].name, check.deviations[0].error);
  });
  return fault;
}

/// All ranks must run the same Program, so a fault on one of them counts for all.
std::optional<std::string> agreed(const std::string& fault, const ExecutionContext& context) {
  std::string any = std::ranges::max(context.world->exchange(fault, "to check fused attention"));
  return any.empty() ? std::nullopt : std::optional(std::move(any));
}

}  // namespace

std::optional<std::string> fused_attention_fault(const ExecutionContext& context) {
  return agreed(
      fault_of(lone_attention({1, 32, 1, 2, 64}, DType::Bf16, {0, true, 0.125, {}}), context),
      context);
}

std::optional<std::string> fused_attention_fault(const Program& program,
                                                 const ExecutionContext& context) {
  std::string fault;
  std::set<Signature> checked;
  for (const StageProgram& stage_program : program.stage_programs) {
    for (const CountedInstruction& counted : counted_instructions(stage_program)) {
      const auto* kernel = std::get_if<Kernel>(&counted.instruction->action);
      if (kernel == nullptr || kernel->kind != KernelKind::Attention || !fault.empty()) continue;

      const auto& attention = std::get<AttentionOptions>(kernel->options);
      const TensorLayout& query = kernel->inputs[0].layout;
      if (!checked.insert(signature_of(*kernel, program.mesh, natively({}))).second) continue;
      fault = fault_of(lone_attention(attention_size(largest_shard(query, program.mesh), attention),
                                      query.dtype, attention),
                       context);
    }
  }
  return agreed(fault, context);
}

}  // namespace tp_plan
