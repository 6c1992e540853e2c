#include "commands/common/workload_text.hpp"

#include <fmt/format.h>

#include <set>

#include "commands/common/table.hpp"
#include "core/arithmetic.hpp"
#include "cost/frameworks/target.hpp"
#include "models/drafting.hpp"
#include "models/huggingface/quantisation.hpp"
#include "planner/target_rules.hpp"
#include "planner/weight_storage.hpp"

namespace tp_plan {
namespace {

/// The types that the checkpoint or `--dtype` would multiply in, and that the GPU lacks.
std::vector<std::string> widened_formats(const Plan& plan) {
  std::set<DType> wanted;
  if (const auto imposed = imposed_dtype(plan.graph, plan.workload)) {
    wanted.insert(*imposed);
  } else {
    for (const Tensor& tensor : plan.graph.tensors) {
      if (tensor.frozen && tensor.quantised && tensor.quantised->products)
        wanted.insert(*tensor.quantised->products);
    }
  }
  std::vector<std::string> names;
  for (const DType dtype : wanted) {
    if (!plan.cluster.device.computes_in(dtype)) names.emplace_back(name_of(dtype));
  }
  return names;
}

/// Such as ", in fp8 and nvfp4". Empty for integers, and where the method's name says it all.
std::string formats_text(const Graph& graph) {
  std::vector<std::string> names = quantised_dtype_names();
  std::erase_if(names, [&](const std::string& name) {
    return !has_matrices_in(graph, enum_from<DType>(name).value());
  });
  const bool is_told = names.empty() || names == std::vector{frozen_quantisation(graph)};
  return is_told ? "" : ", in " + join(names, " and ");
}

}  // namespace

std::string settings_text(const std::map<std::string, std::string>& settings) {
  std::vector<std::string> pairs;
  pairs.reserve(settings.size());
  for (const auto& [key, word] : settings) pairs.push_back(fmt::format("{}={}", key, word));
  return join(pairs);
}

std::string plan_title(const Plan& plan) {
  return fmt::format("{} on {} with {}", plan.graph.name, plan.cluster.name, plan.target->label());
}

std::string workload_text(const Plan& plan) {
  const Workload& workload = plan.workload;
  const Graph& graph = plan.graph;
  if (const auto& inference = workload.inference) {
    return fmt::format("Inference in {}{}, {} in and {} out", name_of(workload.precision()),
                       inference->kv_dtype == workload.precision()
                           ? ""
                           : fmt::format(" with a cache in {}", name_of(inference->kv_dtype)),
                       counted(inference->input_len, "token"),
                       with_separators(inference->output_len));
  }
  return fmt::format(
      "Training in {}{}, {} a step", name_of(workload.precision()),
      workload.optimizer == Optimizer::AdamW ? ""
                                             : fmt::format(" with {}", name_of(workload.optimizer)),
      graph.uses_dim(kSeqDim)
          ? counted(workload.global_batch, "sequence") + " of " + counted(workload.seq_len, "token")
          : counted(workload.global_batch, "sample"));
}

std::string premises_text(const Plan& plan) {
  const Workload& workload = plan.workload;
  const Graph& graph = plan.graph;
  std::string text;
  if (const auto method = packing_method(plan))
    text += fmt::format("{} stay quantised by {}{}\n",
                        workload.inference ? "Matrices" : "Frozen matrices", *method,
                        formats_text(graph));
  if (packing_method(plan) == "bitsandbytes" && graph.has_experts() &&
      !plan.target->traits.packs_experts)
    text +=
        "Routed experts stay in 16 bits, since bitsandbytes cannot quantise them in this target\n";
  if (const auto widened = widened_formats(plan); !widened.empty())
    text += fmt::format("The GPU cannot multiply in {}, so those weights are widened to {}\n",
                        join(widened, " or "), name_of(workload.dtype));
  if (!workload.inference && trained_parameter_count(graph) < parameter_count(graph))
    text += fmt::format("{} of {} are trained\n", with_separators(trained_parameter_count(graph)),
                        counted(parameter_count(graph), "parameter"));
  if (!plan.target->stated.empty())
    text += fmt::format("Set: {}\n", settings_text(plan.target->stated));
  if (workload.has_reference)
    text += "A frozen reference model sees each batch too, and two sequences make a pair\n";
  if (workload.mean_len)
    text += fmt::format("Samples of {} on average are {}\n", counted(*workload.mean_len, "token"),
                        workload.packing
                            ? "packed into the sequences"
                            : "padded to their micro-batch's longest; memory is for full length");
  if (workload.inference && drafting_layers(graph) > 0)
    text += fmt::format(
        "Each step also drafts {}. That is priced, but no gain from accepted drafts is predicted\n",
        counted(length(picks_of(graph)) - 1, "token"));
  if (!graph.has_experts()) return text;
  text += workload.expert_capacity
              ? fmt::format("Experts drop tokens past {:g} times an even share",
                            *workload.expert_capacity)
              : "Experts drop no token";
  return text + fmt::format("; with ep, the busiest rank gets {:g} times the mean\n",
                            workload.expert_imbalance);
}

std::string workload_and_premises_text(const Plan& plan) {
  return workload_text(plan) + "\n" + premises_text(plan);
}

}  // namespace tp_plan
