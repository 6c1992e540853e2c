#include "cost/hardware/cluster.hpp"

#include <cmath>

#include "core/arithmetic.hpp"
#include "core/error.hpp"

namespace tp_plan {
namespace {

/// Merges the hardware of several groups into one description, taking the worst or the best of each
/// value.
class Envelope {
 public:
  Envelope(std::vector<const NodeGroup*> groups, bool best)
      : groups_(std::move(groups)), best_(best) {}

  [[nodiscard]] Cluster of(const Cluster& cluster) const {
    Cluster uniform = cluster;
    uniform.groups.clear();
    uniform.device = device();
    uniform.device.attention = cluster.device.attention;  // one Program runs on all groups
    uniform.device.widest_fused_head = cluster.device.widest_fused_head;
    uniform.links.clear();
    for (int level = 0; level < length(groups_[0]->links); ++level)
      uniform.links.push_back(link(level));
    return uniform;
  }

 private:
  template <class ValueOf>
  [[nodiscard]] auto extreme(bool largest, const ValueOf& value_of) const {
    auto value = value_of(*groups_[0]);
    for (const NodeGroup* group : groups_)
      value = largest ? std::max(value, value_of(*group)) : std::min(value, value_of(*group));
    return value;
  }
  /// Merges a value for which more is better.
  template <class ValueOf>
  [[nodiscard]] auto rate(const ValueOf& value_of) const {
    return extreme(best_, value_of);
  }
  /// Merges a value for which less is better.
  template <class ValueOf>
  [[nodiscard]] auto cost(const ValueOf& value_of) const {
    return extreme(!best_, value_of);
  }

  /// A group's sustained peaks over those of `merged`, in the type where that is most extreme.
  [[nodiscard]] double peak_ratio(const DeviceSpec& own, const DeviceSpec& merged) const {
    double ratio = best_ ? 0 : INFINITY;
    for (std::size_t dtype = 0; dtype < merged.peak_flops.size(); ++dtype) {
      if (merged.peak_flops[dtype] == 0) continue;
      const auto sustained = [=](const DeviceSpec& device) {
        return device.peak_flops[dtype] * device.dtype_shares[dtype] * device.sustained_share;
      };
      const double each = sustained(own) / sustained(merged);
      ratio = best_ ? std::max(ratio, each) : std::min(ratio, each);
    }
    // A small margin, so that rounding cannot make the worst case beat a group, or the reverse.
    constexpr double kRounding = 1e-14;
    return ratio == 1 ? 1 : ratio * (best_ ? 1 + kRounding : 1 - kRounding);
  }

  template <class RatesOf>
  [[nodiscard]] KernelRates kernel_rates(const DeviceSpec& merged, const RatesOf& rates_of) const {
    return {rate([&](const NodeGroup& group) {
              return rates_of(group.device).compute_efficiency * peak_ratio(group.device, merged);
            }),
            rate([&](const NodeGroup& group) {
              return rates_of(group.device).memory_efficiency *
                     (group.device.memory_bandwidth / merged.memory_bandwidth);
            }),
            cost([&](const NodeGroup& group) { return rates_of(group.device).latency_s; })};
  }

  [[nodiscard]] DeviceSpec device() const {
    const auto field = [](auto member) {
      return [member](const NodeGroup& group) { return group.device.*member; };
    };
    DeviceSpec merged;
    merged.architecture = extreme(false, field(&DeviceSpec::architecture));
    merged.memory_bytes = rate(field(&DeviceSpec::memory_bytes));
    merged.memory_bandwidth = rate(field(&DeviceSpec::memory_bandwidth));
    merged.exposed_share = cost(field(&DeviceSpec::exposed_share));
    merged.sustained_share = rate(field(&DeviceSpec::sustained_share));
    merged.portable_attention_share = rate(field(&DeviceSpec::portable_attention_share));
    merged.basis = extreme(false, field(&DeviceSpec::basis));
    merged.context_bytes = cost(field(&DeviceSpec::context_bytes));
    merged.communicator_bytes = cost(field(&DeviceSpec::communicator_bytes));
    const auto of_host = [&](auto member) {
      return rate([member](const NodeGroup& group) { return group.device.host.*member; });
    };
    merged.host = {of_host(&HostShare::memory_bytes), of_host(&HostShare::memory_bandwidth),
                   of_host(&HostShare::link_bandwidth)};
    for (std::size_t dtype = 0; dtype < merged.peak_flops.size(); ++dtype) {
      merged.peak_flops[dtype] =
          rate([&](const NodeGroup& group) { return group.device.peak_flops[dtype]; });
      merged.dtype_shares[dtype] =
          rate([&](const NodeGroup& group) { return group.device.dtype_shares[dtype]; });
    }
    // The multiprocessor count has no better or worse, so it follows the group whose peak is taken.
    merged.multiprocessors =
        rate([](const NodeGroup& group) {
          return std::pair(std::ranges::max(group.device.peak_flops), group.device.multiprocessors);
        }).second;
    merged.default_rates =
        kernel_rates(merged, [](const DeviceSpec& each) { return each.default_rates; });
    std::vector<std::string> names;
    for (const NodeGroup* group : groups_) {
      if (std::ranges::count(names, group->device.name) == 0) names.push_back(group->device.name);
      for (const auto& stated : group->device.kernel_rates) {
        merged.kernel_rates[stated.first] =
            kernel_rates(merged, [&](const DeviceSpec& each) { return each.rates(stated.first); });
      }
    }
    merged.name = join(names, " + ");
    return merged;
  }

  [[nodiscard]] Link link(int level) const {
    const auto field = [level](auto member) {
      return [=](const NodeGroup& group) { return group.links[level].*member; };
    };
    Link merged = groups_[0]->links[level];
    merged.bandwidth = rate(field(&Link::bandwidth));
    merged.latency_s = cost(field(&Link::latency_s));
    merged.hop_latency_s = cost(field(&Link::hop_latency_s));
    merged.pair_share = rate(field(&Link::pair_share));
    merged.ramp_s = cost(field(&Link::ramp_s));
    merged.switch_gain = rate(field(&Link::switch_gain));
    merged.crowding = cost(field(&Link::crowding));
    merged.mesh_links = cost(field(&Link::mesh_links));
    merged.trees = rate(field(&Link::trees));
    merged.engine_latency_s = cost(field(&Link::engine_latency_s));
    merged.basis = extreme(false, field(&Link::basis));
    const auto efficiency = [&](const auto& of_link) {
      return rate([&](const NodeGroup& group) {
        return of_link(group.links[level]) * (group.links[level].bandwidth / merged.bandwidth);
      });
    };
    merged.default_efficiency = efficiency([](const Link& own) { return own.default_efficiency; });
    merged.engine_efficiency = efficiency([](const Link& own) { return own.engine_efficiency; });
    for (const NodeGroup* group : groups_) {
      if (group->links[level].kind != merged.kind) merged.kind.clear();
      for (const auto& stated : group->links[level].efficiencies) {
        merged.efficiencies[stated.first] =
            efficiency([&](const Link& own) { return own.efficiency(stated.first); });
      }
    }
    return merged;
  }

  std::vector<const NodeGroup*> groups_;
  bool best_;
};

/// The last group also takes any ranks beyond the groups' sum.
std::vector<const NodeGroup*> groups_between(const Cluster& cluster, int first_rank,
                                             int last_rank) {
  std::vector<const NodeGroup*> touched;
  int start = 0;
  for (const NodeGroup& group : cluster.groups) {
    const bool reaches = first_rank < start + group.devices || &group == &cluster.groups.back();
    if (reaches && last_rank >= start) touched.push_back(&group);
    start += group.devices;
  }
  return touched;
}

}  // namespace

Cluster part_of(const Cluster& cluster, int first_rank, int last_rank) {
  ensure(0 <= first_rank && first_rank <= last_rank, "a part has a rank");
  if (cluster.groups.empty()) return cluster;
  return Envelope(groups_between(cluster, first_rank, last_rank), false).of(cluster);
}

Cluster strongest_of(const Cluster& cluster) {
  if (cluster.groups.empty()) return cluster;
  return Envelope(groups_between(cluster, 0, kMaxDevices), true).of(cluster);
}

int node_level(const std::vector<Link>& links) {
  const auto named = std::ranges::find(links, "node", &Link::name);
  return named == links.end() ? 0 : static_cast<int>(named - links.begin());
}

}  // namespace tp_plan
