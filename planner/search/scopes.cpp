#include "planner/search/scopes.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <exception>
#include <set>

#include "core/arithmetic.hpp"
#include "planner/search/pin_checks.hpp"
#include "planner/search/savings.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

/// The parts of a name such as "h100:8+a100:8"; none if the cluster is named otherwise.
std::vector<std::string> group_names(const Cluster& cluster) {
  std::vector<std::string> names = split(cluster.name, '+');
  const auto counts = [](const std::string& name, const NodeGroup& group) {
    return name.ends_with(fmt::format(":{}", group.devices));
  };
  if (!std::ranges::equal(names, cluster.groups, counts)) names.clear();
  return names;
}

/// The groups of each proper subset of the cluster's kinds of GPU. With many kinds, only each kind
/// alone.
std::vector<std::vector<int>> group_choices(const Cluster& cluster) {
  constexpr int kMostCombinedKinds = 4;
  std::vector<std::vector<int>> kinds = gpu_kinds(cluster);
  if (length(kinds) > kMostCombinedKinds) return kinds;
  std::vector<std::vector<int>> choices;
  for (unsigned chosen = 1; chosen + 1 < 1U << kinds.size(); ++chosen) {
    std::vector<int>& groups = choices.emplace_back();
    for (unsigned kind = 0; kind < kinds.size(); ++kind) {
      if (((chosen >> kind) & 1U) != 0)
        groups.insert(groups.end(), kinds[kind].begin(), kinds[kind].end());
    }
    std::ranges::sort(groups);
  }
  return choices;
}

bool is_alike(const NodeGroup& one, const NodeGroup& other) {
  return one.device == other.device && one.links == other.links;
}

/// The sizes of the parts to search, largest first: the whole cluster and one domain of each link
/// level, rounded down to suit the pins.
std::vector<int> part_sizes(const Cluster& cluster, const SearchRequest& request) {
  const Pins& pins = request.pins;
  const std::int64_t pinned = pinned_devices(pins);
  if (pinned > cluster.devices) return {};
  const bool fixes_grid = pins.dp && pins.tp && pins.pp;
  if (fixes_grid && (pins.cp || request.workload.inference)) return {static_cast<int>(pinned)};
  std::set<int, std::greater<>> sizes;
  const auto add = [&](int devices) {
    if (devices >= pinned && devices <= cluster.devices)
      sizes.insert(static_cast<int>(devices / pinned * pinned));
  };
  add(cluster.devices);
  for (const Link& link : cluster.links) add(link.devices);
  return {sizes.begin(), sizes.end()};
}

void add_parts(const SearchRequest& request, bool is_whole, std::vector<Scope>& scopes) {
  const Cluster& cluster = request.cluster;
  // Stop before the last group is gone, because that cluster is searched as another choice of
  // groups.
  const int least =
      cluster.groups.empty() ? 1 : cluster.devices - cluster.groups.back().devices + 1;
  const std::vector<int> sizes = part_sizes(cluster, request);
  for (int index = 0; index < length(sizes) && (index == 0 || sizes[index] >= least); ++index) {
    Scope& scope = scopes.emplace_back(
        request, std::max(least, index + 1 < length(sizes) ? sizes[index + 1] + 1 : 1),
        is_whole && index == 0);
    scope.least_devices = std::min(scope.least_devices, sizes[index]);
    scope.request.cluster = on_same_hosts(cluster, sizes[index]);
  }
}

void add_scopes(const SearchRequest& request, std::vector<Scope>& scopes) {
  const Cluster& cluster = request.cluster;
  if (!request.may_idle) {
    scopes.push_back({request, cluster.devices});
    return;
  }
  check_enough_devices(cluster.devices, request.pins);
  add_parts(request, true, scopes);
  for (const std::vector<int>& choice : group_choices(cluster))
    add_parts(on_groups(request, choice), false, scopes);
}

}  // namespace

int largest_size(const Cluster& cluster) {
  return cluster.links.empty() || !cluster.groups.empty() ? cluster.devices
                                                          : cluster.links.back().devices;
}

Cluster resized(const Cluster& cluster, int devices) {
  ensure(devices >= 1 && devices <= largest_size(cluster), "the cluster extends to the count");
  if (devices == cluster.devices) return cluster;
  Cluster other = part_of(cluster, 0, devices - 1);
  other.devices = devices;
  int left = devices;
  for (NodeGroup group : cluster.groups) {
    group.devices = std::min(group.devices, left);
    left -= group.devices;
    if (group.devices > 0) other.groups.push_back(std::move(group));
  }
  if (other.groups.size() == 1) other.groups.clear();
  if (cluster.host_cores > 0)
    other.device.memory_bytes = cluster.device.memory_bytes / devices * cluster.devices;
  if (const std::vector<std::string> names = group_names(cluster); !names.empty()) {
    const int kept = std::max(1, length(other.groups));
    const int last = other.groups.empty() ? devices : other.groups.back().devices;
    other.name = join({names.begin(), names.begin() + kept}, "+");
    other.name = fmt::format("{}:{}", other.name.substr(0, other.name.rfind(':')), last);
  } else if (cluster.name.ends_with(fmt::format(":{}", cluster.devices))) {
    other.name = fmt::format("{}:{}", cluster.name.substr(0, cluster.name.rfind(':')), devices);
  } else {
    const std::string earlier = fmt::format(", cut to {}", cluster.devices);
    if (other.name.ends_with(earlier)) other.name.resize(other.name.size() - earlier.size());
    other.name += fmt::format(", {} to {}", devices < cluster.devices ? "cut" : "grown", devices);
  }
  return other;
}

double host_share_gain(const Cluster& cluster, int devices) {
  const int most = host_size(cluster);
  return static_cast<double>(std::min(cluster.devices, most)) / std::min(devices, most);
}

Cluster on_same_hosts(const Cluster& cluster, int devices) {
  Cluster other = resized(cluster, devices);
  // A mixed cluster's GPUs change only from one machine to the next.
  if (!other.groups.empty() || other.device.kind != DeviceKind::Gpu) return other;
  std::int64_t& share = other.device.host.memory_bytes;
  share = std::llround(static_cast<double>(share) * host_share_gain(cluster, devices));
  return other;
}

std::vector<std::vector<int>> gpu_kinds(const Cluster& cluster) {
  std::vector<std::vector<int>> kinds;
  for (int index = 0; index < length(cluster.groups); ++index) {
    const auto known = std::ranges::find_if(kinds, [&](const std::vector<int>& kind) {
      return is_alike(cluster.groups[kind[0]], cluster.groups[index]);
    });
    (known == kinds.end() ? kinds.emplace_back() : *known).push_back(index);
  }
  return kinds;
}

Cluster of_groups(const Cluster& cluster, const std::vector<int>& indices) {
  const std::vector<std::string> all_names = group_names(cluster);
  std::vector<std::string> names;
  Cluster chosen = cluster;
  chosen.groups.clear();
  chosen.devices = 0;
  for (const int index : indices) {
    const NodeGroup& group = cluster.groups[index];
    if (chosen.groups.empty() || !is_alike(chosen.groups.back(), group))
      chosen.groups.push_back({0, group.device, group.links});
    chosen.groups.back().devices += group.devices;
    chosen.devices += group.devices;
    names.push_back(all_names.empty() ? fmt::format("{} × {}", group.devices, group.device.name)
                                      : all_names[index]);
  }
  Cluster part = part_of(chosen, 0, chosen.devices - 1);
  if (chosen.groups.size() > 1) {
    part.groups = std::move(chosen.groups);
  } else {
    part.device = chosen.groups[0].device;  // with its own kind of attention
    part.links = chosen.groups[0].links;
  }
  part.name = all_names.empty() ? fmt::format("{} of {}", join(names, " + "), cluster.name)
                                : join(names, "+");
  return part;
}

SearchRequest on_groups(SearchRequest request, const std::vector<int>& indices) {
  request.cluster = of_groups(request.cluster, indices);
  Workload& workload = request.workload;
  if (!request.has_usual_dtype) return request;
  const std::optional<Inference> stated = workload.inference;
  workload.set_precision(usual_dtype(request.cluster.device));
  if (stated && workload.inference)
    workload.inference->kv_dtype = request.has_usual_kv_dtype ? workload.dtype : stated->kv_dtype;
  return request;
}

std::vector<Scope> scopes_of(const SearchRequest& request) {
  std::vector<Scope> scopes;
  std::vector<Scope> programs;
  for (const auto& program :
       request.programs.empty() ? std::vector{request.target} : request.programs) {
    SearchRequest& own = programs.emplace_back(request).request;
    own.target = program;
    own.programs.clear();
    // The bounds are on the time of the longest step, and padded plans are ranked by a usual one.
    if (request.workload.is_padded()) own.prune = false;
    if (request.pins.was_run) own.headroom = {.bytes = 0};
  }
  for_each_scope(programs, [&](const Scope& program) {
    if (!request.programs.empty()) check_target_pins(program.request);
    for (const SearchRequest& each : with_each_saving(program.request)) add_scopes(each, scopes);
  });
  return scopes;
}

void for_each_scope(const std::vector<Scope>& scopes,
                    const std::function<void(const Scope&)>& visit) {
  std::exception_ptr refusal;
  bool any_suits = false;
  for (const Scope& scope : scopes) {
    try {
      visit(scope);
      any_suits = true;
    } catch (const InputError&) {
      if (!refusal) refusal = std::current_exception();
    }
  }
  if (!any_suits && refusal) std::rethrow_exception(refusal);
}

}  // namespace tp_plan
