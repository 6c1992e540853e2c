#include <fmt/ranges.h>

#include <filesystem>

#include "cost/frameworks/target.hpp"
#include "exports/exporters.hpp"
#include "exports/shell.hpp"
#include "exports/transformers_model.hpp"
#include "exports/transformers_script.hpp"
#include "io/plain_text.hpp"

// A script on TRL, and the config with which accelerate starts it.

namespace tp_plan {
namespace {

Json accelerate_config(const Plan& plan, const TrainerChoices& choices, const Hosts& hosts) {
  const int processes = plan.layout.replicas();
  Json config = {
      {"compute_environment", "LOCAL_MACHINE"},
      {"distributed_type", processes > 1 ? "MULTI_GPU" : "NO"},
      {"num_machines", hosts.count},
      {"num_processes", processes},
      {"mixed_precision", choices.mixes_precision ? name_of(plan.workload.dtype) : "no"}};
  if (hosts.count > 1) config.update({{"rdzv_backend", "static"}, {"same_network", true}});
  if (choices.sharding == "deepspeed") {
    config["distributed_type"] = "DEEPSPEED";
    config.erase("mixed_precision");  // accelerate refuses it beside DeepSpeed's config
    // The script holds DeepSpeed's own config. Its other launchers need ssh between the nodes.
    config["deepspeed_config"] = {{"deepspeed_multinode_launcher", "standard"}};
  }
  if (choices.sharding == "fsdp") {
    config["distributed_type"] = "FSDP";
    config["fsdp_config"] = {
        {"fsdp_version", 2},
        {"fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP"},
        {"fsdp_reshard_after_forward", true},
        {"fsdp_offload_params", plan.workload.offload == Offload::All},
        // Only rank 0 then reads the checkpoint, but it cannot send quantised weights' scales.
        {"fsdp_cpu_ram_efficient_loading", choices.quantisation.empty()},
        {"fsdp_state_dict_type", "FULL_STATE_DICT"}};
  }
  return config;
}

/// JSON's scalars are YAML too, and their quotes keep "NO" from being read as false.
std::string accelerate_yaml(const Json& config) {
  std::string text;
  for (const auto& [key, value] : config.items()) {
    text += value.is_object() ? fmt::format("{}:\n{}", key, indented(accelerate_yaml(value), 2))
                              : fmt::format("{}: {}\n", key, value.dump());
  }
  return text;
}

std::string accelerate_launch(const Plan& plan, const TrainerChoices& choices, const Hosts& hosts,
                              const std::string& config_file) {
  std::map<std::string, std::string> environment = hosts.environment;
  // Trainer would spread a lone process over all the GPUs that it sees.
  if (plan.layout.replicas() == 1 && choices.sharding == "ddp")
    environment = {{"CUDA_VISIBLE_DEVICES", R"("${CUDA_VISIBLE_DEVICES:-0}")"}};
  // The launcher would leave an offloaded optimizer one thread.
  if (plan.workload.offload != Offload::None)
    environment["OMP_NUM_THREADS"] =
        hosts.gpus == 1 ? "$(nproc)"
                        : fmt::format("$((($(nproc) + {}) / {}))", hosts.gpus - 1, hosts.gpus);
  std::string command;
  for (const auto& [name, value] : environment) command += fmt::format("{}={} ", name, value);
  command += "accelerate launch --config_file " + shell_word(config_file);
  if (hosts.count == 1) return command;
  command += fmt::format(" --machine_rank {} --main_process_ip {}", kNodeRank, kMasterAddress);
  if (hosts.last_gpus == hosts.gpus) return command;
  // Each node starts this number divided by that of the nodes.
  return fmt::format(R"x({} --num_processes "$((${{NODE_RANK:-0}} == {} ? {} : {}))")x", command,
                     hosts.count - 1, hosts.last_gpus * hosts.count, hosts.gpus * hosts.count);
}

std::vector<std::string> trainer_packages(const Export& request, const TrainerChoices& choices) {
  const Plan& plan = request.plan;
  const Target& target = plan.target;
  std::vector<std::string> packages = {"trl~=1.21.0", "transformers~=5.27.1", "accelerate~=1.16.0"};
  if (request.model.adapters) packages.emplace_back("peft~=0.22.0");
  if (choices.quantisation == "bitsandbytes" || plan.workload.optimizer == Optimizer::Adam8Bit ||
      target.is_on("paged_optimizer"))
    packages.emplace_back("bitsandbytes~=0.51.0");
  if (choices.quantisation == "gptq" || choices.quantisation == "awq")
    packages.insert(packages.end(), {"gptqmodel", "optimum"});
  if (choices.sharding == "deepspeed") packages.emplace_back("deepspeed~=0.20.3");
  if (target.setting("kernels") == "liger" || target.is_on("fused_cross_entropy"))
    packages.emplace_back("liger-kernel~=0.8.7");
  if (choices.attention == "flash_attention_2") packages.emplace_back("flash-attn");
  for (std::string& name : recurrence_kernels(request.model.spec))
    packages.push_back(std::move(name));
  return packages;
}

std::vector<std::string> trainer_steps(const Export& request, const TrainerChoices& choices,
                                       const std::vector<std::string>& packages) {
  const Plan& plan = request.plan;
  std::vector<std::string> steps = {
      fmt::format("Install PyTorch 2.16{}, and then\n  pip install {}",
                  plan.cluster.device.is_amd() ? " for ROCm" : "", fmt::join(packages, " "))};
  if (choices.sharding == "deepspeed" && plan.workload.offload != Offload::None)
    steps.emplace_back(
        "DeepSpeed compiles its optimizer for the host at the first launch. That needs g++, and "
        "the GPU's toolkit in PyTorch's version.");
  if (!default_checkpoint(request, choices)) {
    const bool is_packed = !choices.quantisation.empty() && choices.quantisation != "bitsandbytes";
    steps.push_back(
        fmt::format("Set MODEL to the folder or the Hub id of the checkpoint{}.",
                    is_packed ? fmt::format(" that {} has quantised", choices.quantisation) : ""));
  }
  steps.push_back(fmt::format("Set DATA to a file, a folder or a Hub id. Its rows hold {}.",
                              plan.workload.has_reference
                                  ? R"("prompt", "chosen" and "rejected")"
                                  : R"("text", or "messages", or "prompt" and "completion")"));
  steps.emplace_back(
      "The result is saved in the folder \"trained\". Any training argument can follow as a flag, "
      "such as --output_dir, --learning_rate or --num_train_epochs.");
  return steps;
}

/// The accelerate config lies beside the script, under its name.
std::string accelerate_file(const std::string& script) {
  return std::filesystem::path(script).replace_extension(".accelerate.yaml").string();
}

Launch transformers_launch(const Export& request) {
  const Plan& plan = request.plan;
  const TrainerChoices choices(
      {plan.graph, request.model, plan.workload, plan.cluster, plan.target});
  const Hosts hosts(plan.cluster, plan.layout.replicas());
  const Json config = accelerate_config(plan, choices, hosts);
  // accelerate would take a name that starts with a dash for a flag.
  const std::string script = request.file.starts_with('-') ? "./" + request.file : request.file;
  const std::string config_file = accelerate_file(script);
  Launch launch;
  launch.command = fmt::format(
      R"({} {}{} --data "$DATA")", accelerate_launch(plan, choices, hosts, config_file),
      shell_word(script), default_checkpoint(request, choices) ? "" : R"( --model "$MODEL")");
  launch.installs = trainer_packages(request, choices);
  launch.steps = trainer_steps(request, choices, launch.installs);
  if (hosts.count > 1) launch.steps.push_back(hosts.instructions());
  for (const std::string& paragraph : request.heading) launch.file += comment(paragraph);
  for (const std::string& step : launch.steps) {
    for (const std::string& line : split(step, '\n'))
      launch.file += line.starts_with(' ') ? fmt::format("# {}\n", line) : comment(line);
  }
  launch.file += fmt::format("# Launch it with\n#   {}\n{}", plain_line(launch.command),
                             trl_script(request, choices));
  launch.record_file = "trained/trainer_state.json";
  launch.record_source = "take the state that the script saves";
  launch.further_files = {{config_file, accelerate_yaml(config)}};
  launch.settings = std::make_shared<const Json>(
      Json{{"config", config}, {"training_arguments", training_arguments(request, choices)}});
  launch.slurm = slurm_script(launch.command, plan.cluster, hosts);
  return launch;
}

}  // namespace

Exporter transformers_exporter() {
  return {"transformers", "train.py", check_trainer_workload, transformers_launch};
}

}  // namespace tp_plan
