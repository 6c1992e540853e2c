#include "commands/common/command.hpp"

#include "commands/common/local_cluster.hpp"
#include "commands/common/option_values.hpp"
#include "commands/common/plans.hpp"

namespace tp_plan {
Command::~Command() = default;

OptionEntry Command::output_option(std::string help) {
  OptionEntry entry("--output", takes::output(output), std::move(help));
  entry.short_name = "-o";
  return entry;
}

OptionEntry Command::output_instead_of_printing() {
  OptionEntry entry = output_option("Write it here, and not to standard output");
  entry.value.read_text = [this](const std::string&, const std::string& path) {
    if (!is_standard_output(path)) output = path;
  };
  return entry;
}

OptionEntry Command::timeout_option() {
  return {"--timeout", takes::real_number(timeout_s, 0.1, 1e9),
          "End all ranks after this many seconds without progress (600)"};
}

OptionEntry plan_argument(Input& plan, std::string help) {
  return required({"PLAN", takes::input(plan), std::move(help)});
}

OptionEntry stats_argument(std::optional<Input>& stats) {
  return {"STATS", takes::input(stats), "What `run -o` wrote for that plan"};
}

OptionEntry other_cluster_option(Input& cluster) {
  return {"--cluster", takes::input(cluster, "CLUSTER"),
          "Predict on this cluster instead of the plan's"};
}

OptionEntry backend_option(std::optional<std::string>& backend) {
  return {"--backend", takes::one_of(backend, {"cpu", "cuda"}),
          "Where the ranks run. Under mpirun or srun, each process is one"};
}

OptionEntry compute_dtype_option(std::optional<DType>& dtype) {
  std::vector<std::string> names = runnable_dtype_names();
  names.emplace_back(name_of(DType::Fp8));
  return {"--dtype", takes::one_of(dtype, names), "Compute in this type"};
}

Plan on_other_cluster(Plan plan, const Input& cluster, const Environment& environment) {
  if (cluster.empty()) return plan;
  return on_cluster(std::move(plan),
                    find_cluster(cluster, environment.world, environment.reporter));
}

}  // namespace tp_plan
