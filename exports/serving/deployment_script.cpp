#include "exports/serving/deployment_script.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "core/arithmetic.hpp"
#include "io/plain_text.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

/// Servers lie 100 ports apart, as engines derive further ports from theirs.
int port_of(const ServerPlace& place) { return 8100 + (100 * place.first_gpu); }

constexpr const char* kServerTail = R"(--host "$host" --port "$port" "$@")";

std::string command_text(const Script& script, const std::string& last) {
  std::string text;
  for (const auto& [name, value] : script.environment)
    text += fmt::format("export {}={}\n", name, shell_word(value));
  return fmt::format("{}{}exec {}{} \\\n  {}{}\n", text, script.prologue, script.program,
                     script.flags.text(), script.tail, last);
}

std::string indented_lines(const std::string& text) {
  std::string all;
  for (const std::string& line : split(text, '\n')) {
    if (!line.empty()) all += fmt::format("  {}\n", line);
  }
  return all;
}

std::string function_text(const char* name, const Script& script, const std::string& last) {
  return fmt::format("\n{}() {{\n{}}}\n", name, indented_lines(command_text(script, last)));
}

void append_new(std::vector<std::string>& all, const std::vector<std::string>& more) {
  for (const std::string& item : more) {
    if (std::ranges::count(all, item) == 0) all.push_back(item);
  }
}

Json command_json(const Script& script) {
  return {{"environment", script.environment}, {"arguments", script.flags.words()}};
}

class DeploymentWriter {
 public:
  DeploymentWriter(const ServingPlan& plan, const DeploymentParts& parts, const std::string& file)
      : plan_(plan), parts_(parts), file_(file), nodes_(nodes_used(plan)) {
    for (const ServerPlace& place : server_places(plan))
      servers_.push_back({place, fmt::format("${{nodes[{}]}}:{}", place.node, port_of(place))});
    if (servers_.size() > 1) router_ = parts.router(servers_);
    for (const Script* script : scripts()) append_new(installs_, script->installs);
  }

  [[nodiscard]] Launch launch() const {
    const std::string command = "bash " + shell_word(file_);
    Json settings = command_json(parts_.decode);
    if (parts_.prefill) settings["prefill"] = command_json(*parts_.prefill);
    settings["benchmark"] = {{"command", command + " benchmark"},
                             {"program", parts_.benchmark.script.program},
                             {"arguments", parts_.benchmark.script.flags.words()}};
    Launch launch{heading() + benchmark() + (is_alone() ? lone_server() : all_servers()),
                  command,
                  {},
                  std::make_shared<const Json>(std::move(settings)),
                  installs_,
                  slurm(command)};
    if (!parts_.benchmark.trace.empty())
      launch.further_files.emplace_back(trace_path().string(), parts_.benchmark.trace);
    launch.record_file = parts_.benchmark.result_file;
    launch.record_source = fmt::format("send the planned load with `{} benchmark`", command);
    return launch;
  }

 private:
  [[nodiscard]] bool is_alone() const { return !router_ && nodes_ == 1; }

  [[nodiscard]] std::vector<const Script*> scripts() const {
    std::vector<const Script*> all = {&parts_.decode};
    if (parts_.prefill) all.push_back(&*parts_.prefill);
    if (router_) all.push_back(&*router_);
    all.push_back(&parts_.benchmark.script);
    return all;
  }

  [[nodiscard]] std::filesystem::path trace_path() const {
    return std::filesystem::path(file_).replace_extension(".trace.jsonl");
  }

  [[nodiscard]] std::string heading() const {
    std::vector<std::string> paragraphs = parts_.paragraphs;
    for (const Script* script : scripts()) append_new(paragraphs, script->paragraphs);
    if (nodes_ > 1)
      paragraphs.push_back(fmt::format(
          "Start it on each of the {} nodes, with NODES set to their addresses, between commas, "
          "and "
          "NODE_RANK to this node's place among them, from 0. The servers listen on those "
          "addresses without a password, so keep them in a private network.",
          nodes_));
    paragraphs.push_back(fmt::format(
        "Clients reach it at LISTEN (127.0.0.1) and PORT (8000){}. Its arguments go to {}. With "
        "the first argument `benchmark` it instead sends the planned load there, and writes {}.",
        nodes_ > 1 ? " of node 0" : "", router_ ? "every server" : "the server",
        parts_.benchmark.result_file));
    paragraphs.push_back(installs_text(installs_));
    std::string text = "#!/usr/bin/env bash\n";
    for (const std::string& paragraph : paragraphs) text += comment(paragraph);
    return fmt::format(
        "{}set -euo pipefail\n{}\nhost=${{LISTEN:-127.0.0.1}} port=${{PORT:-8000}}\n", text,
        parts_.model);
  }

  [[nodiscard]] std::string benchmark() const {
    std::string body = "shift\n";
    if (!parts_.benchmark.trace.empty())
      body +=
          fmt::format("trace=$(dirname \"$0\")/{}\n", shell_word(trace_path().filename().string()));
    body += command_text(parts_.benchmark.script, "\"$@\"");
    return fmt::format("\nif [ \"${{1:-}}\" = benchmark ]; then\n{}fi\n\n", indented_lines(body));
  }

  [[nodiscard]] bool writes_configs() const {
    return std::ranges::any_of(scripts(), [](const Script* script) {
      return script->prologue.find("$work/") != std::string::npos;
    });
  }

  /// A command that outlives the script would keep its GPUs.
  [[nodiscard]] std::string clean_up() const {
    return fmt::format("{}trap 'kill $(jobs -p) 2>/dev/null || true; wait{}' EXIT\n",
                       writes_configs() ? "work=$(mktemp -d)\n" : "",
                       writes_configs() ? "; rm -r \"$work\"" : "");
  }

  [[nodiscard]] std::string device_order() const {
    std::string text;
    for (const auto& [name, value] : Hosts(plan_.cluster, plan_.devices()).environment)
      text += fmt::format("export {}={}\n", name, shell_word(value));
    return text;
  }

  [[nodiscard]] std::string lone_server() const {
    if (!writes_configs()) return device_order() + command_text(parts_.decode, kServerTail);
    return fmt::format("{}{}{}\nserver \"$@\" &\nwait $!\n", device_order(), clean_up(),
                       function_text("server", parts_.decode, kServerTail));
  }

  [[nodiscard]] std::string node_variables() const {
    if (nodes_ == 1) return "nodes=(127.0.0.1) node=0\n";
    return fmt::format(
        "IFS=, read -ra nodes <<<\"${{NODES:?set it to the addresses of the {0} nodes}}\"\n"
        "node=${{NODE_RANK:?set it to the place of this node in NODES}}\n"
        "if [ ${{#nodes[@]}} != {0} ] || ! [[ $node =~ ^(0|[1-9][0-9]*)$ && $node -lt {0} ]]; "
        "then\n"
        "  echo 'NODES must have {0} addresses, and NODE_RANK must be from 0 to {1}' >&2\n"
        "  exit 2\n"
        "fi\n",
        nodes_, nodes_ - 1);
  }

  [[nodiscard]] std::string starter() const {
    const bool is_amd = plan_.cluster.device.is_amd();
    // vLLM stops if AMD's variable and NVIDIA's differ, and a scheduler may have set either.
    return fmt::format(
        "\n# start SERVER FIRST_NODE NODES FIRST_GPU GPUS PORT runs this node's part of a server.\n"
        "start() {{\n"
        "  local head=${{nodes[$2]}} rank=$((node - $2)) first=$4{3}\n"
        "  ((rank >= 0 && rank < $3)) || return 0\n"
        "  local gpus=${{{0}:-$(seq -s, 0 {1})}}\n"
        "  {0}=$(cut -d, -f \"$(($4 + 1))-$(($4 + $5))\" <<<\"$gpus\") \"$1\" "
        "\"${{arguments[@]}}\" &\n"
        "  running=$((running + 1))\n"
        "}}\n\n{2}arguments=(\"$@\") running=0\n",
        is_amd ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES", ranks_on_host(plan_.cluster) - 1,
        is_amd ? "unset CUDA_VISIBLE_DEVICES\n" : "",
        router_ ? " host=${nodes[node]} port=$6" : "");
  }

  [[nodiscard]] std::string all_servers() const {
    const char* const decoding = parts_.prefill ? "decode_server" : "server";
    std::string text = node_variables() + device_order() + clean_up();
    if (parts_.prefill) text += function_text("prefill_server", *parts_.prefill, kServerTail);
    text += function_text(decoding, parts_.decode, kServerTail);
    if (router_) text += function_text("router", *router_, "");
    text += starter();
    for (const ServerAddress& server : servers_) {
      const ServerPlace& place = server.place;
      const Pool& pool = place.of_prefill_pool && plan_.prefill ? *plan_.prefill : plan_.decode;
      const Hosts hosts(plan_.cluster, pool.server.layout.devices());
      text += fmt::format("start {} {} {} {} {} {}\n",
                          place.of_prefill_pool ? "prefill_server" : decoding, place.node,
                          hosts.count, place.first_gpu, hosts.gpus,
                          router_ ? std::to_string(port_of(place)) : "\"$port\"");
    }
    if (router_) text += "if [ \"$node\" = 0 ]; then\n  router &\n  running=$((running + 1))\nfi\n";
    return text +
           "# If any of them fails, all end.\nfor _ in $(seq \"$running\"); do wait -n; done\n";
  }

  [[nodiscard]] std::string slurm(const std::string& command) const {
    if (nodes_ == 1) return "";
    return fmt::format(
        "#!/usr/bin/env bash\n#SBATCH --nodes={0}\n#SBATCH --gpus-per-node={1}\n#SBATCH "
        "--exclusive\n"
        "set -euo pipefail\n"
        "launch() {{\n  NODE_RANK=$SLURM_PROCID {2}\n}}\nexport -f launch\n"
        "NODES=$(scontrol show hostnames \"$SLURM_JOB_NODELIST\" | paste -sd,)\nexport NODES\n"
        "srun --ntasks={0} --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit bash -c launch\n",
        nodes_, host_size(plan_.cluster), command);
  }

  const ServingPlan& plan_;
  const DeploymentParts& parts_;
  const std::string& file_;
  int nodes_;
  std::vector<ServerAddress> servers_;
  std::optional<Script> router_;
  std::vector<std::string> installs_;
};

}  // namespace

Launch deployment_launch(const ServingPlan& plan, const DeploymentParts& parts,
                         const std::string& file) {
  return DeploymentWriter(plan, parts, file).launch();
}

}  // namespace tp_plan
