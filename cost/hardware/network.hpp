#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cost/hardware/cluster.hpp"

namespace tp_plan {

/// A level of more devices than this joins several hosts, as NVLink does in a rack.
constexpr int kMostGpusInHost = 16;

/// The kinds of link that join nodes.
std::vector<std::string> network_kind_names();

/// Puts a preset's GPUs in nodes of this size, on this network. `node_bytes_per_s` is that of all
/// of a node's NICs, one way; its GPUs share them evenly. What is not given stays as it is.
void set_network(Cluster& cluster, const std::optional<std::string>& kind,
                 std::optional<double> node_bytes_per_s, int gpus_per_node);

/// Multiplies the efficiency of every collective on the link.
void scale_rates(Link& link, double factor);

/// Whether the cluster is larger than its innermost link joins.
bool crosses_nodes(const Cluster& cluster);

}  // namespace tp_plan
