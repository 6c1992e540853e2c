#include "cost/hardware/network.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.hpp"
#include "cost/hardware/hardware_reader.hpp"

namespace tp_plan {

std::vector<std::string> network_kind_names() {
  std::vector<std::string> names;
  for (const auto& [name, kind] : link_kinds().members()) {
    if (kind["level"].text() == "network") names.push_back(name);
  }
  return names;
}

void set_network(Cluster& cluster, const std::optional<std::string>& kind,
                 std::optional<double> node_bytes_per_s, int gpus_per_node) {
  ensure(gpus_per_node > 0, "a node has a GPU");
  if (cluster.links.size() != 2 || !cluster.groups.empty()) {
    throw InputError(
        fmt::format("cluster {}: is not one kind of node on one network", cluster.name),
        R"(name a GPU's preset, or state the "links" in a cluster file)");
  }
  Link& node = cluster.links[0];
  Link& network = cluster.links[1];
  if (node.devices <= kMostGpusInHost || gpus_per_node > kMostGpusInHost)
    node.devices = gpus_per_node;
  if (node_bytes_per_s) network.bandwidth = *node_bytes_per_s / gpus_per_node;
  if (!kind) return;
  const std::string name = lower_case(*kind);
  const std::vector<std::string> known = network_kind_names();
  if (std::ranges::count(known, name) == 0)
    throw InputError(fmt::format("network: '{}' is not a known kind", *kind), suggest(name, known));
  if (name != network.kind) set_link_kind(network, name);
}

bool crosses_nodes(const Cluster& cluster) {
  return cluster.links.size() > 1 && !cluster.spans_all(cluster.links.front());
}

void scale_rates(Link& link, double factor) {
  link.default_efficiency *= factor;
  link.engine_efficiency *= factor;
  for (auto& [kind, efficiency] : link.efficiencies) efficiency *= factor;
}

}  // namespace tp_plan
