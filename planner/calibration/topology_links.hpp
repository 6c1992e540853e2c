#pragma once

#include <string>
#include <vector>

#include "core/cluster.hpp"
#include "planner/calibration/topology.hpp"

namespace tp_plan {

struct TopologyReading {
  std::string summary;
  std::vector<std::string> inferred{};  // a matrix shows paths, but no rates
  std::vector<std::string> warnings{};
};

/// Gives the cluster the levels of this node. A level that was already so keeps its figures.
TopologyReading apply_topology(const Topology& topology, const std::string& path, Cluster& cluster);

}  // namespace tp_plan
