#include "exports/shell.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/arithmetic.hpp"
#include "core/plain_text.hpp"
#include "cost/network.hpp"

namespace tp_plan {
namespace {

constexpr int kGpusInTray = 4;  // of an NVLink domain that is larger than a host
constexpr int kUsualHost = 8;

int host_size(const Cluster& cluster) {
  if (cluster.device.kind == DeviceKind::Cpu || cluster.links.empty()) return kUsualHost;
  const Link& link = cluster.links[node_level(cluster)];
  if (link.devices <= kMostGpusInHost) return link.devices;
  return link.devices == kMaxDevices ? kUsualHost : kGpusInTray;
}

}  // namespace

std::vector<std::string> Flags::words() const {
  std::vector<std::string> all;
  for (const auto& flag : flags_) all.insert(all.end(), flag.begin(), flag.end());
  return all;
}

std::string Flags::text() const {
  std::string text;
  for (const auto& flag : flags_) text += " \\\n  " + shell_line(flag);
  return text;
}

Hosts::Hosts(const Cluster& cluster, int devices)
    : count(static_cast<int>(ceil_div(devices, host_size(cluster)))),
      gpus(std::min(devices, host_size(cluster))),
      last_gpus(devices - ((count - 1) * gpus)) {
  int first = 0;
  for (const NodeGroup& group : cluster.groups) {
    kinds.push_back(fmt::format("{} from node {} on", group.device.name, first / gpus));
    first += group.devices;
  }
}

std::string Hosts::instructions() const {
  if (count == 1) return "";
  return fmt::format(
      "Start it on each of the {} nodes, with NODE_RANK set to 0 to {} and MASTER_ADDR to the "
      "address of node 0.{}",
      count, count - 1, kinds.empty() ? "" : " The GPUs must be " + join(kinds, ", and ") + ".");
}

std::string torchrun(const Hosts& hosts) {
  const std::string ranks = hosts.last_gpus == hosts.gpus
                                ? std::to_string(hosts.gpus)
                                : fmt::format(R"x("$((${{NODE_RANK:-0}} == {} ? {} : {}))")x",
                                              hosts.count - 1, hosts.last_gpus, hosts.gpus);
  if (hosts.count == 1) return "torchrun --nproc_per_node " + ranks;
  return fmt::format("torchrun --nproc_per_node {} --nnodes {} --node_rank {} --master_addr {}",
                     ranks, hosts.count, kNodeRank, kMasterAddress);
}

std::string comment(const std::string& paragraph) {
  std::string text;
  for (const std::string& line : wrapped(plain_line(paragraph), kTextWidth - 2))
    text += "# " + line + "\n";
  return text;
}

Launch script_launch(const Script& script, const std::string& file) {
  std::string text = "#!/usr/bin/env bash\n";
  for (const std::string& paragraph : script.paragraphs) text += comment(paragraph);
  text += "set -euo pipefail\n";
  for (const auto& [name, value] : script.environment)
    text += fmt::format("export {}={}\n", name, shell_word(value));
  text += fmt::format("{}{} \\\n  {}\"$@\"\n", script.program, script.flags.text(), script.tail);
  return {std::move(text),
          "bash " + shell_word(file),
          {},
          std::make_shared<const Json>(
              Json{{"environment", script.environment}, {"arguments", script.flags.words()}})};
}

}  // namespace tp_plan
