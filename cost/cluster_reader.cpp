#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "core/host.hpp"
#include "cost/cluster_file.hpp"
#include "cost/cluster_groups.hpp"
#include "cost/data.hpp"

namespace tp_plan {
namespace {

JsonNode presets() { return JsonNode::parse(cluster_presets_json(), "the cluster presets"); }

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

/// Calls `read(kind, key)` for each key of a table that holds "default" and kinds by name.
template <class Kind, class Read>
void for_each_kind(const JsonNode& table, const Read& read) {
  std::vector<std::string> known = names_of<Kind>();
  known.emplace_back("default");
  table.allow_keys(known);
  for (const std::string& key : table.keys()) {
    if (const auto kind = enum_from<Kind>(key)) read(*kind, key);
  }
}

void read_device(const JsonNode& node, DeviceSpec& device) {
  node.allow_keys({"name", "kind", "memory", "memory_bandwidth", "peak", "multiprocessors",
                   "exposed_share", "attention", "widest_fused_head", "context_memory",
                   "communicator_memory", "kernels"});
  if (const auto name = node.find("name")) device.name = name->text();
  if (const auto kind = node.find("kind")) device.kind = kind->choice<DeviceKind>();
  auto memory = static_cast<double>(device.memory_bytes);
  read_positive(node, "memory", Unit::Bytes, memory);
  device.memory_bytes = std::llround(memory);
  read_positive(node, "memory_bandwidth", Unit::BytesPerSecond, device.memory_bandwidth);
  if (node.has("peak") || std::ranges::max(device.peak_flops) == 0) {
    const JsonNode peaks = node["peak"];
    peaks.allow_keys({"fp32", "bf16", "fp16", "fp8"});
    for (const std::string& key : peaks.keys()) {
      if (const auto dtype = enum_from<DType>(key)) {
        read_positive(peaks, key, Unit::FlopsPerSecond, device.peak_flops[ordinal(*dtype)]);
      }
    }
    if (std::ranges::max(device.peak_flops) == 0) {
      peaks.fail("is empty", R"(give a dense rate, such as "bf16": "989 TFLOP/s")");
    }
  }
  if (const auto count = node.find("multiprocessors"))
    device.multiprocessors = count->count(0, 1 << 16);
  if (const auto share = node.find("exposed_share")) device.exposed_share = share->number(0, 1);
  if (const auto widest = node.find("widest_fused_head"))
    device.widest_fused_head = widest->count(8, kWidestFusedHead);
  if (const auto method = node.find("attention"))
    device.attention = method->choice<AttentionMethod>();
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

void read_link(const JsonNode& node, const Link* below, Link& link) {
  read_bandwidth(node, below, link);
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
void read_links(const std::vector<JsonNode>& tables, std::vector<Link>& links) {
  if (tables.empty()) return;
  std::map<std::string, std::vector<JsonNode>> entries;
  for (const JsonNode& table : tables) {
    for (const auto& [key, entry] : table.members()) {
      entry.allow_keys({"devices", "bandwidth", "oversubscription", "latency", "hop_latency",
                        "pair_share", "efficiency"});
      const std::string name = lower_case(key);
      const auto known = std::ranges::find(links, name, &Link::name);
      Link& link = known != links.end() ? *known : links.emplace_back(name);
      if (const auto devices = entry.find("devices")) link.devices = devices->count(1, kMaxDevices);
      entries[name].push_back(entry);
    }
  }
  std::ranges::stable_sort(links, {}, &Link::devices);
  check_nesting(tables.back(), links);
  const Link* below = nullptr;
  for (Link& link : links) {
    const std::vector<JsonNode>& own = entries[link.name];
    for (const JsonNode& entry : own) read_link(entry, below, link);
    if (link.bandwidth == 0)
      read_positive(own.back(), "bandwidth", Unit::BytesPerSecond, link.bandwidth);
    below = &link;
  }
}

/// `tables` has any links that the document's own override.
void read_hardware(const JsonNode& document, Cluster& cluster, std::vector<JsonNode> tables = {}) {
  if (document.has("device") || cluster.device.memory_bandwidth == 0) {
    read_device(document["device"], cluster.device);
  }
  if (const auto links = document.find("links")) tables.push_back(*links);
  read_links(tables, cluster.links);
}

/// A preset may be a variation of another.
void apply_preset(const JsonNode& all, const std::string& name, Cluster& cluster) {
  const JsonNode preset = all[name];
  if (const auto base = preset.find("preset")) apply_preset(all, base->text(), cluster);
  if (name == "cpu") {
    cluster.host_cores = host_core_count();
    cluster.device.memory_bytes = host_memory_bytes() / cluster.devices;
  }
  read_hardware(preset, cluster);
}

void read_calibration(const JsonNode& node, Cluster& cluster) {
  node.allow_keys({"runs", "jitter", "timings"});
  cluster.calibration_runs = node["runs"].count(0, 1 << 30);
  cluster.jitter = node["jitter"].number(0.01, 100);
  for (const JsonNode& row : node["timings"].items()) {
    cluster.timings[read_signature(row)] = row["seconds"].number(1e-12, 1e9);
  }
}

/// What a whole cluster and a group of nodes have in common.
Cluster read_uniform(const JsonNode& node, const std::vector<JsonNode>& shared_links = {}) {
  Cluster cluster;
  cluster.devices = node["devices"].count(1, kMaxDevices);
  cluster.device.name = "custom device";
  if (const auto preset = node.find("preset")) {
    const std::string name = lower_case(preset->text());
    if (!presets().has(name)) static_cast<void>(preset->one_of(cluster_preset_names()));
    apply_preset(presets(), name, cluster);
    cluster.name = fmt::format("{}:{}", name, cluster.devices);
  }
  read_hardware(node, cluster, shared_links);
  return cluster;
}

Cluster read_mixed(const JsonNode& document) {
  for (const char* key : {"preset", "device"}) {
    if (const auto stated = document.find(key))
      stated->fail(R"(cannot stand beside "groups")", "state it in each group");
  }
  if (const auto calibration = document.find("calibration"))
    calibration->fail("holds timings of one kind of GPU, but there are groups", "remove it");
  std::vector<JsonNode> shared_links;
  if (const auto links = document.find("links")) shared_links.push_back(*links);
  std::vector<Cluster> parts;
  for (const JsonNode& node : document["groups"].items()) {
    node.allow_keys({"preset", "devices", "device", "links"});
    parts.push_back(read_uniform(node, shared_links));
  }
  Cluster cluster = join_groups(parts, document["groups"]);
  const auto devices = document.find("devices");
  if (devices && devices->count(1, kMaxDevices) != cluster.devices) {
    devices->fail(fmt::format("is not the {} that the groups add up to", cluster.devices),
                  "correct it, or leave it out");
  }
  return cluster;
}

/// Reads GPU:COUNT into the keys of a cluster file.
Json preset_keys(const std::string& text, const std::string& given) {
  const std::size_t colon = text.find(':');
  const std::string name = text.substr(0, colon);
  const std::string count = colon == std::string::npos ? "" : text.substr(colon + 1);
  if (!presets().has(name)) {
    throw InputError(fmt::format("cluster '{}': there is no preset '{}'", given, name),
                     suggest(name, cluster_preset_names()) + "; or write a cluster file");
  }
  int devices = 0;
  const char* const end = count.data() + count.size();
  if (std::from_chars(count.data(), end, devices).ptr != end || devices < 1 ||
      devices > kMaxDevices) {
    throw InputError(
        fmt::format("cluster '{}': the device count must be from 1 to {}", given, kMaxDevices),
        fmt::format("write it as {}:8", name));
  }
  return {{"preset", name}, {"devices", devices}};
}

Cluster shorthand_cluster(const std::string& given) {
  Json groups = Json::array();
  for (const std::string& text : split(lower_case(given), '+'))
    groups.push_back(preset_keys(text, given));
  return read_cluster(
      {groups.size() == 1 ? groups[0] : Json{{"groups", groups}}, "cluster " + given});
}

}  // namespace

Cluster read_cluster(const JsonNode& document) {
  document.check_format("cluster", kClusterFormatVersion);
  document.allow_keys({"format", "format_version", "name", "preset", "devices", "device", "links",
                       "groups", "host_cores", "calibration"});
  Cluster cluster = document.has("groups") ? read_mixed(document) : read_uniform(document);
  if (cluster.name.empty()) cluster.name = std::filesystem::path(document.source()).stem().string();
  if (const auto name = document.find("name")) cluster.name = name->text();
  if (cluster.devices > 1 && (cluster.links.empty() || !cluster.spans_all(cluster.links.back()))) {
    document["links"].fail(fmt::format("none joins all {} devices", cluster.devices),
                           R"(add one without "devices": "network": {"bandwidth": "400 Gb/s"})");
  }
  if (const auto cores = document.find("host_cores"))
    cluster.host_cores = cores->count(0, kMaxDevices);
  if (cluster.host_cores > 0 && cluster.device.kind != DeviceKind::Cpu) {
    document.fail("host_cores: only CPU ranks share cores", "remove it");
  }
  if (const auto calibration = document.find("calibration"))
    read_calibration(*calibration, cluster);
  return cluster;
}

Cluster load_cluster(const std::string& cluster) {
  std::error_code ignored;
  if (std::filesystem::is_regular_file(cluster, ignored))
    return read_cluster(JsonNode::load(cluster));
  const std::string first = split(lower_case(cluster), '+')[0];
  if (std::ranges::count(first, ':') == 1 || presets().has(split(first, ':')[0]))
    return shorthand_cluster(cluster);
  if (std::filesystem::exists(cluster, ignored)) return read_cluster(JsonNode::load(cluster));
  throw InputError(fmt::format("cluster '{}': no such file", cluster),
                   "give GPU:COUNT (h100:8), cpu:RANKS, local, or a cluster file");
}

std::vector<std::string> cluster_preset_names() { return presets().keys(); }

}  // namespace tp_plan
