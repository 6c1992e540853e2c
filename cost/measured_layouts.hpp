#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cost/frameworks/target.hpp"
#include "io/json.hpp"

namespace tp_plan {

/// A plan that a cluster's owner has launched, and how that went.
struct MeasuredLayout {
  /// What identifies a launch. Strings are spelled as on the command line.
  struct Launch {
    std::string target;
    std::string job;  // a fingerprint of the model and the workload
    int batch = 1;
    int dp = 1;
    int tp = 1;
    int pp = 1;
    int cp = 1;
    int ep = 1;
    int expert_tp = 1;
    int micro_batch = 1;
    int virtual_stages = 1;
    int zero = 0;
    int zero_shards = 1;
    std::string sequence_parallel{};
    std::string schedule{};
    std::string recompute{};
    std::string cp_exchange{};
    // These are empty where a launch has none of the kind.
    std::string sharding{};
    std::string offload{};  // such as "optimizer+activations"
    std::string loss{};     // "chunked"

    friend bool operator==(const Launch&, const Launch&) = default;
  };

  Launch launch;
  std::string details{};  // a fingerprint of the rest: the stages' layers, and the strategies
  // The times are 0 if they were not measured.
  double seconds = 0;  // of a step, or of a whole generation
  double first_token_s = 0;
  std::int64_t failed_bytes = 0;  // its predicted need, if it ran out of memory
};

/// Adds a measurement to the cluster, replacing any earlier one of the same launch.
void add_measured_layout(const MeasuredLayout& layout, Cluster& cluster);

/// The usable memory of a device: `memory_bytes`, or less if the target has run out of memory on
/// this cluster with a smaller predicted need.
std::int64_t usable_bytes(Platform platform, std::int64_t memory_bytes);

/// The `measured` of a cluster file.
void read_measured_layouts(const JsonNode& list, Cluster& cluster);
Json measured_layouts_json(const std::vector<MeasuredLayout>& layouts);

}  // namespace tp_plan
