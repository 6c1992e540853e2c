#include "cost/hardware/hardware_reader.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "cost/data.hpp"

namespace tp_plan {
namespace {

/// Reads a quantity over `value`. It must be stated unless a preset has set it.
void read_positive(const JsonNode& object, std::string_view key, Unit unit, double& value) {
  if (value > 0 && !object.has(key)) return;
  value = object[key].quantity(unit);
  if (value < 1 || value > 1e18) {
    object[key].fail("is out of range", fmt::format("give an amount such as {}", example_of(unit)));
  }
}

void read_seconds(const JsonNode& object, std::string_view key, double& seconds) {
  const auto stated = object.find(key);
  if (!stated) return;
  seconds = stated->quantity(Unit::Seconds);
  if (seconds > 1e3) stated->fail("is out of range", R"(give a time such as "5 us")");
}

void read_bytes(const JsonNode& object, std::string_view key, std::int64_t& bytes) {
  const auto stated = object.find(key);
  if (!stated) return;
  const double amount = stated->quantity(Unit::Bytes);
  if (amount > 1e18) stated->fail("is out of range", R"(give a size such as "80 GiB")");
  bytes = std::llround(amount);
}

void read_efficiency(const JsonNode& object, std::string_view key, double& efficiency) {
  // Above 1 where caches or reductions inside a switch beat the nominal rate.
  if (const auto stated = object.find(key)) efficiency = stated->number(1e-6, 20);
}

void read_rates(const JsonNode& node, KernelRates& rates) {
  node.allow_keys({"compute_efficiency", "memory_efficiency", "latency"});
  read_efficiency(node, "compute_efficiency", rates.compute_efficiency);
  read_efficiency(node, "memory_efficiency", rates.memory_efficiency);
  read_seconds(node, "latency", rates.latency_s);
}

/// Calls `read(kind, key)` for each key of a table that names a kind, in any letter case.
template <class Kind, class Read>
void for_each_named(const JsonNode& table, std::vector<std::string> known, const Read& read) {
  std::set<Kind> seen;
  for (const std::string& key : table.keys()) {
    const auto kind = enum_from<Kind>(key);
    if (!kind || std::ranges::count(known, folded(key)) == 0) continue;
    if (!seen.insert(*kind).second)
      table.fail(fmt::format("names {} twice", name_of(*kind)), "keep the one that you mean");
    if (key != folded(key)) known.push_back(key);
  }
  table.allow_keys(known);
  for (const std::string& key : table.keys()) {
    if (const auto kind = enum_from<Kind>(key)) read(*kind, key);
  }
}

/// The table may hold "default" too.
template <class Kind, class Read>
void for_each_kind(const JsonNode& table, const Read& read) {
  std::vector<std::string> known = names_of<Kind>();
  known.emplace_back("default");
  for_each_named<Kind>(table, std::move(known), read);
}

template <class Read>
void for_each_float_type(const JsonNode& table, const Read& read) {
  for_each_named<DType>(table, plannable_dtype_names(), read);
}

void read_shares(const JsonNode& node, DeviceSpec& device) {
  if (const auto share = node.find("exposed_share")) device.exposed_share = share->number(0, 1);
  read_efficiency(node, "sustained_share", device.sustained_share);
  read_efficiency(node, "portable_attention_share", device.portable_attention_share);
  const auto shares = node.find("dtype_shares");
  if (!shares) return;
  for_each_float_type(*shares, [&](DType dtype, const std::string& key) {
    read_efficiency(*shares, key, device.dtype_shares[ordinal(dtype)]);
  });
}

void read_host(const JsonNode& node, HostShare& host) {
  node.allow_keys({"memory", "memory_bandwidth", "link_bandwidth"});
  read_bytes(node, "memory", host.memory_bytes);
  read_positive(node, "memory_bandwidth", Unit::BytesPerSecond, host.memory_bandwidth);
  read_positive(node, "link_bandwidth", Unit::BytesPerSecond, host.link_bandwidth);
}

void read_device(const JsonNode& node, DeviceSpec& device) {
  node.allow_keys({"name", "kind", "memory", "memory_bandwidth", "peak", "multiprocessors",
                   "exposed_share", "attention", "widest_fused_head", "context_memory",
                   "communicator_memory", "kernels", "sustained_share", "portable_attention_share",
                   "dtype_shares", "basis", "architecture", "host_share"});
  if (const auto name = node.find("name")) device.name = name->text();
  if (const auto kind = node.find("kind")) device.kind = kind->choice<DeviceKind>();
  if (const auto architecture = node.find("architecture"))
    device.architecture = architecture->choice<Architecture>();
  auto memory = static_cast<double>(device.memory_bytes);
  read_positive(node, "memory", Unit::Bytes, memory);
  device.memory_bytes = std::llround(memory);
  read_positive(node, "memory_bandwidth", Unit::BytesPerSecond, device.memory_bandwidth);
  if (node.has("peak") || std::ranges::max(device.peak_flops) == 0) {
    const JsonNode peaks = node["peak"];
    for_each_float_type(peaks, [&](DType dtype, const std::string& key) {
      read_positive(peaks, key, Unit::FlopsPerSecond, device.peak_flops[ordinal(dtype)]);
    });
    if (std::ranges::max(device.peak_flops) == 0) {
      peaks.fail("is empty", R"(give a dense rate, such as "bf16": "989 TFLOP/s")");
    }
  }
  if (const auto count = node.find("multiprocessors"))
    device.multiprocessors = count->count(0, 1 << 16);
  read_shares(node, device);
  if (const auto basis = node.find("basis")) device.basis = basis->choice<Basis>();
  if (const auto widest = node.find("widest_fused_head"))
    device.widest_fused_head = widest->count(8, kWidestFusedHead);
  if (const auto method = node.find("attention"))
    device.attention = method->choice<AttentionMethod>();
  if (const auto host = node.find("host_share")) read_host(*host, device.host);
  read_bytes(node, "context_memory", device.context_bytes);
  read_bytes(node, "communicator_memory", device.communicator_bytes);
  if (const auto kernels = node.find("kernels")) {
    if (const auto usual = kernels->find("default")) read_rates(*usual, device.default_rates);
    for_each_kind<KernelKind>(*kernels, [&](KernelKind kind, const std::string& key) {
      read_rates((*kernels)[key],
                 device.kernel_rates.emplace(kind, device.default_rates).first->second);
    });
  }
}

/// An oversubscribed level is the one `below` with less bandwidth, unless it says otherwise.
void read_bandwidth(const JsonNode& node, const Link* below, Link& link) {
  if (node.has("bandwidth")) read_positive(node, "bandwidth", Unit::BytesPerSecond, link.bandwidth);
  const auto ratio = node.find("oversubscription");
  if (!ratio) return;
  if (node.has("bandwidth")) ratio->fail(R"(contradicts "bandwidth")", "give only one of them");
  if (below == nullptr) ratio->fail("has no level below it to divide", R"(give a "bandwidth")");
  if (link.bandwidth == 0) {
    Link alike = *below;
    alike.name = link.name;
    alike.devices = link.devices;
    link = std::move(alike);
  }
  link.bandwidth = below->bandwidth / ratio->number(1, 1e4);
}

void read_link_values(const JsonNode& node, Link& link) {
  read_seconds(node, "ramp", link.ramp_s);
  read_seconds(node, "engine_latency", link.engine_latency_s);
  if (const auto share = node.find("engine_efficiency"))
    link.engine_efficiency = share->number(0, 20);
  if (const auto gain = node.find("switch_gain")) link.switch_gain = gain->number(1, 2);
  if (const auto crowding = node.find("crowding")) link.crowding = crowding->number(1, 100);
  if (const auto links = node.find("mesh_links")) link.mesh_links = links->count(0, kMaxDevices);
  if (const auto trees = node.find("trees")) link.trees = trees->boolean();
  if (const auto basis = node.find("basis")) link.basis = basis->choice<Basis>();
  read_seconds(node, "latency", link.latency_s);
  read_seconds(node, "hop_latency", link.hop_latency_s);
  if (const auto share = node.find("pair_share")) link.pair_share = share->number(0.01, 1);
  const auto efficiency = node.find("efficiency");
  if (!efficiency) return;
  if (!efficiency->value().is_object()) {
    link.efficiencies.clear();
    read_efficiency(node, "efficiency", link.default_efficiency);
    return;
  }
  read_efficiency(*efficiency, "default", link.default_efficiency);
  for_each_kind<CommKind>(*efficiency, [&](CommKind kind, const std::string& key) {
    read_efficiency(*efficiency, key,
                    link.efficiencies.emplace(kind, link.default_efficiency).first->second);
  });
}

void read_link(const JsonNode& node, const Link* below, const JsonNode& fit, Link& link) {
  read_bandwidth(node, below, link);
  if (const auto stated = node.find("kind")) {
    const std::vector<std::string> kinds = link_kinds().keys();
    const std::string& kind = kinds[stated->one_of(kinds)];
    if (kind != link.kind) set_link_kind(link, kind, fit);
    // A file that states a default efficiency inherits none from the kind, so that it means the
    // same when the kind's values change.
    const auto efficiency = node.find("efficiency");
    if (efficiency && efficiency->value().is_object() && efficiency->has("default"))
      link.efficiencies.clear();
  }
  read_link_values(node, link);
}

void check_nesting(const JsonNode& node, const std::vector<Link>& links) {
  if (links.size() > kMaxLinkLevels) {
    node.fail("has too many levels", fmt::format("give at most {}", kMaxLinkLevels));
  }
  for (std::size_t level = 1; level < links.size(); ++level) {
    const Link& inner = links[level - 1];
    const Link& outer = links[level];
    if (outer.devices == inner.devices ||
        (outer.devices != kMaxDevices && outer.devices % inner.devices != 0)) {
      node.fail(fmt::format("'{}' and '{}' do not nest", inner.name, outer.name),
                R"(give each level a "devices" that is a multiple of the one below; to change )"
                R"(a preset's level, use its name: "node" or "network")");
    }
  }
}

/// Later `tables` override earlier ones. Sizes are read first, as they say which level is below.
void read_links(const std::vector<JsonNode>& tables, const JsonNode& fit,
                std::vector<Link>& links) {
  if (tables.empty()) return;
  std::map<std::string, std::vector<JsonNode>> entries;
  for (const JsonNode& table : tables) {
    for (const auto& [key, entry] : table.members()) {
      entry.allow_keys({"devices", "bandwidth", "oversubscription", "latency", "hop_latency",
                        "pair_share", "efficiency", "kind", "ramp", "switch_gain", "crowding",
                        "trees", "engine_latency", "engine_efficiency", "basis", "mesh_links"});
      const std::string name = folded(key);
      const auto known = std::ranges::find(links, name, &Link::name);
      Link& link = known != links.end() ? *known : links.emplace_back(name);
      if (const auto devices = entry.find("devices")) link.devices = devices->count(1, kMaxDevices);
      entries[name].push_back(entry);
      if (links.size() > kMaxLinkLevels) check_nesting(table, links);
    }
  }
  std::ranges::stable_sort(links, {}, &Link::devices);
  check_nesting(tables.back(), links);
  const Link* below = nullptr;
  for (Link& link : links) {
    const std::vector<JsonNode>& own = entries[link.name];
    for (const JsonNode& entry : own) read_link(entry, below, fit, link);
    if (link.bandwidth == 0)
      read_positive(own.back(), "bandwidth", Unit::BytesPerSecond, link.bandwidth);
    below = &link;
  }
}

}  // namespace

const JsonNode& link_kinds() {
  static const JsonNode kinds = JsonNode::parse(link_kinds_json(), "the kinds of link");
  return kinds;
}

void set_link_kind(Link& link, const std::string& kind, const JsonNode& fit) {
  link = {.name = link.name,
          .devices = link.devices,
          .bandwidth = link.bandwidth,
          .efficiencies = {},
          .kind = kind};
  read_link_values(link_kinds()[kind]["figures"], link);
  if (const auto fitted = fit.find("links"); fitted && fitted->has(kind))
    read_link_values((*fitted)[kind], link);
}

void read_hardware(const JsonNode& document, Cluster& cluster, std::vector<JsonNode> tables,
                   const JsonNode& fit) {
  if (document.has("device") || cluster.device.memory_bandwidth == 0) {
    read_device(document["device"], cluster.device);
  }
  if (const auto links = document.find("links")) tables.push_back(*links);
  read_links(tables, fit, cluster.links);
}

}  // namespace tp_plan
