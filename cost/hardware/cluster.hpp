#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cost/signature.hpp"
#include "program/attention.hpp"

namespace tp_plan {

constexpr int kMaxDevices = 1 << 20;
constexpr int kMaxLinkLevels = 6;

enum class DeviceKind : std::uint8_t { Gpu, Cpu };
constexpr auto enum_names(DeviceKind) { return name_list("gpu", "cpu"); }

/// A GPU's generation, which decides what kernels a framework has for it. Within a maker, a later
/// one can do what an earlier one can.
enum class Architecture : std::uint8_t {
  Unstated,
  Volta,
  Turing,
  Ampere,
  Ada,
  Hopper,
  BlackwellRtx,
  Blackwell,
  Cdna3,
  Cdna4
};
constexpr auto enum_names(Architecture) {
  return name_list("unstated", "volta", "turing", "ampere", "ada", "hopper", "blackwell-rtx",
                   "blackwell", "cdna3", "cdna4");
}

/// Where the rates of a device or a link come from, from the least to the most certain.
enum class Basis : std::uint8_t { Datasheet, Published, Measured };
constexpr auto enum_names(Basis) { return name_list("datasheet", "published", "measured"); }

/// How close one kind of kernel comes to a device's peaks.
struct KernelRates {
  double compute_efficiency = 0.7;
  double memory_efficiency = 0.8;
  double latency_s = 4e-6;

  friend bool operator==(const KernelRates&, const KernelRates&) = default;
};

template <std::size_t kSize>
constexpr std::array<double, kSize> ones() {
  std::array<double, kSize> values{};
  values.fill(1);
  return values;
}

/// One device's share of its host. The defaults are those of a workstation on PCIe 4.
struct HostShare {
  std::int64_t memory_bytes = std::int64_t{64} << 30U;
  double memory_bandwidth = 40e9;  // bytes a second
  double link_bandwidth = 32e9;    // one way

  /// The system, the trainer's process and its data loader need the rest.
  [[nodiscard]] std::int64_t usable_bytes() const { return memory_bytes / 10 * 9; }
  friend bool operator==(const HostShare&, const HostShare&) = default;
};

struct DeviceSpec {
  std::string name;
  DeviceKind kind = DeviceKind::Gpu;
  Architecture architecture = Architecture::Unstated;
  std::int64_t memory_bytes = 0;                      // what a program can really use
  double memory_bandwidth = 0;                        // bytes a second
  std::array<double, kEnumSize<DType>> peak_flops{};  // dense; 0 for a type that it lacks
  int multiprocessors = 0;  // 0 turns off the tile and wave quantisation of GEMMs
  /// The share of the shorter of a kernel's compute time and memory time that is not overlapped.
  double exposed_share = 0.3;
  /// The share of the burst FLOP rate that power and heat allow for long.
  double sustained_share = 1;
  /// FlashAttention-2's rate divided by that of the GPU's best kernel.
  double portable_attention_share = 1;
  Basis basis = Basis::Datasheet;
  AttentionMethod attention = AttentionMethod::Fused;  // of a GPU
  int widest_fused_head = 128;
  std::int64_t context_bytes = 0;
  std::int64_t communicator_bytes = 0;
  KernelRates default_rates;
  std::map<KernelKind, KernelRates> kernel_rates;
  /// A type's own factor on every compute efficiency: fp8 kernels stay further from their peak.
  std::array<double, kEnumSize<DType>> dtype_shares = ones<kEnumSize<DType>>();
  HostShare host{};

  [[nodiscard]] bool is_amd() const { return architecture >= Architecture::Cdna3; }
  [[nodiscard]] bool computes_in(DType dtype) const { return peak_flops[ordinal(dtype)] > 0; }
  [[nodiscard]] const KernelRates& rates(KernelKind kernel) const {
    const auto found = kernel_rates.find(kernel);
    return found == kernel_rates.end() ? default_rates : found->second;
  }
  friend bool operator==(const DeviceSpec&, const DeviceSpec&) = default;
};

/// One level of the interconnect.
struct Link {
  std::string name;
  int devices = kMaxDevices;  // in one domain of this level, such as a node
  double bandwidth = 0;       // bytes a second, one way, for each device
  double latency_s = 10e-6;   // once for each collective
  double hop_latency_s = 1e-6;
  double pair_share = 1;  // the share of a large group's rate that two ranks reach
  double default_efficiency = 0.8;
  std::map<CommKind, double> efficiencies;
  Basis basis = Basis::Datasheet;
  std::string kind{};  // such as "nvlink" or "roce"; empty if it was not stated
  /// The time that a long transfer between two ranks loses before it has the full rate.
  double ramp_s = 0;
  /// The speedup of an all-reduce of over four ranks, if the switch can reduce.
  double switch_gain = 1;
  double crowding = 1;  // on a shared bus: the slowdown for each doubling of a group, up to 8
  bool trees = false;   // an all-reduce of two nodes crosses once each way, not as a ring
  double engine_latency_s = 0;   // the latency of a serving engine's own all-reduce
  double engine_efficiency = 0;  // that all-reduce's efficiency; 0 if engines use NCCL here
  /// In a mesh without a switch: the direct links of a device, one to each peer, whose rates add up
  /// to `bandwidth`. 0 if any peer can be reached at the whole rate.
  int mesh_links = 0;

  /// The share of `bandwidth` that a device has towards the others of a group of this size.
  [[nodiscard]] double mesh_share(double members) const {
    return mesh_links == 0 ? 1 : std::clamp(members - 1, 1.0, 1.0 * mesh_links) / mesh_links;
  }
  [[nodiscard]] double efficiency(CommKind collective) const {
    const auto found = efficiencies.find(collective);
    return found == efficiencies.end() ? default_efficiency : found->second;
  }
  friend bool operator==(const Link&, const Link&) = default;
};

/// Consecutive ranks with one kind of GPU. All groups have link levels of the same names and sizes.
struct NodeGroup {
  int devices = 0;
  DeviceSpec device;
  std::vector<Link> links;
};

struct MeasuredLayout;

struct Cluster {
  std::string name;
  int devices = 1;
  DeviceSpec device;
  std::vector<Link> links;  // innermost first; the last joins all devices
  int host_cores = 0;       // cores that CPU ranks share; 0 if each rank has its own processor
  double jitter = 1;        // elapsed time over busy time: ranks wait for the slowest
  std::map<Signature, double> timings;  // measured busy seconds of exactly these instructions
  int calibration_runs = 0;
  /// The groups of nodes in rank order; empty if all devices are alike. With groups, `device` and
  /// `links` hold the weakest of each value, so code that ignores the groups errs on the safe side.
  std::vector<NodeGroup> groups{};
  /// Correction factors fitted to this cluster's own measured runs, by target and coefficient.
  std::map<std::string, std::map<std::string, double>> target_factors{};
  /// The plans that its owner has launched on it, and how that went; null if there are none.
  std::shared_ptr<const std::vector<MeasuredLayout>> measured{};
  /// A node's GPUs, as `nvidia-smi` numbers them, in the order in which its ranks must take them to
  /// have these links; empty if that is as they are numbered.
  std::vector<int> device_order{};

  [[nodiscard]] bool spans_all(const Link& link) const { return link.devices >= devices; }
  /// A CPU rank is one thread, which copies or computes but never does both at once.
  [[nodiscard]] bool overlaps_communication() const { return device.kind == DeviceKind::Gpu; }
};

/// A uniform cluster of the same size, with the weakest values among the groups that these ranks
/// lie in. Efficiencies are compared by the rate that they give: efficiency times peak.
Cluster part_of(const Cluster& cluster, int first_rank, int last_rank);

/// A uniform cluster of the same size, with the best of each value over all groups.
Cluster strongest_of(const Cluster& cluster);

/// The index of the level that joins a host's GPUs: that called "node", or else the innermost.
int node_level(const std::vector<Link>& links);
inline int node_level(const Cluster& cluster) { return node_level(cluster.links); }

/// How many ranks take turns on each core.
inline double ranks_per_core(int ranks, int host_cores) {
  return host_cores == 0 ? 1 : std::max(1.0, static_cast<double>(ranks) / host_cores);
}

}  // namespace tp_plan
