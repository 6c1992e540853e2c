#include <nlohmann/json.hpp>

#include "cost/hardware/cluster_file.hpp"
#include "cost/hardware/hardware_reader.hpp"
#include "cost/measured_layouts.hpp"

namespace tp_plan {
namespace {

std::string bytes_text(std::int64_t bytes) {
  return write_quantity(static_cast<double>(bytes), Unit::Bytes);
}

Json rates_json(const KernelRates& rates) {
  return {{"compute_efficiency", rates.compute_efficiency},
          {"memory_efficiency", rates.memory_efficiency},
          {"latency", write_quantity(rates.latency_s, Unit::Seconds)}};
}

Json device_json(const DeviceSpec& device) {
  Json peaks = Json::object();
  Json shares = Json::object();
  for (std::size_t dtype = 0; dtype < device.peak_flops.size(); ++dtype) {
    if (device.peak_flops[dtype] == 0) continue;
    peaks[names_of<DType>()[dtype]] =
        write_quantity(device.peak_flops[dtype], Unit::FlopsPerSecond);
    shares[names_of<DType>()[dtype]] = device.dtype_shares[dtype];
  }
  Json kernels = {{"default", rates_json(device.default_rates)}};
  for (const auto& [kind, rates] : device.kernel_rates) {
    kernels[std::string(name_of(kind))] = rates_json(rates);
  }
  Json node = {{"name", device.name},
               {"kind", name_of(device.kind)},
               {"memory", bytes_text(device.memory_bytes)},
               {"memory_bandwidth", write_quantity(device.memory_bandwidth, Unit::BytesPerSecond)},
               {"peak", peaks},
               {"multiprocessors", device.multiprocessors},
               {"exposed_share", device.exposed_share},
               {"sustained_share", device.sustained_share},
               {"portable_attention_share", device.portable_attention_share},
               {"dtype_shares", shares},
               {"basis", name_of(device.basis)},
               {"context_memory", bytes_text(device.context_bytes)},
               {"communicator_memory", bytes_text(device.communicator_bytes)},
               {"kernels", kernels}};
  if (const HostShare& host = device.host; host != HostShare{} || device.kind == DeviceKind::Gpu)
    node["host_share"] = {
        {"memory", bytes_text(host.memory_bytes)},
        {"memory_bandwidth", write_quantity(host.memory_bandwidth, Unit::BytesPerSecond)},
        {"link_bandwidth", write_quantity(host.link_bandwidth, Unit::BytesPerSecond)}};
  if (device.architecture != Architecture::Unstated)
    node["architecture"] = name_of(device.architecture);
  if (device.widest_fused_head != DeviceSpec{}.widest_fused_head)
    node["widest_fused_head"] = device.widest_fused_head;
  if (device.attention != AttentionMethod::Fused) node["attention"] = name_of(device.attention);
  return node;
}

Json link_json(const Link& link) {
  Json node = Json::object();
  if (link.devices != kMaxDevices) node["devices"] = link.devices;
  if (!link.kind.empty()) node["kind"] = link.kind;
  node["basis"] = name_of(link.basis);
  node["bandwidth"] = write_quantity(link.bandwidth, Unit::BytesPerSecond);
  node["latency"] = write_quantity(link.latency_s, Unit::Seconds);
  node["hop_latency"] = write_quantity(link.hop_latency_s, Unit::Seconds);
  node["pair_share"] = link.pair_share;
  node["ramp"] = write_quantity(link.ramp_s, Unit::Seconds);
  node["switch_gain"] = link.switch_gain;
  node["crowding"] = link.crowding;
  // A kind may bring a mesh with it, so a link of a kind states that it has none.
  if (link.mesh_links > 0 ||
      (!link.kind.empty() && link_kinds()[link.kind]["figures"].has("mesh_links")))
    node["mesh_links"] = link.mesh_links;
  node["trees"] = link.trees;
  node["engine_latency"] = write_quantity(link.engine_latency_s, Unit::Seconds);
  node["engine_efficiency"] = link.engine_efficiency;
  node["efficiency"]["default"] = link.default_efficiency;
  for (const auto& [kind, efficiency] : link.efficiencies) {
    node["efficiency"][std::string(name_of(kind))] = efficiency;
  }
  return node;
}

Json hardware_json(int devices, const DeviceSpec& device, const std::vector<Link>& links) {
  Json node = {{"devices", devices}, {"device", device_json(device)}, {"links", Json::object()}};
  for (const Link& link : links) node["links"][link.name] = link_json(link);
  return node;
}

}  // namespace

Json cluster_json(const Cluster& cluster) {
  Json document = {{"format", "cluster"},
                   {"format_version", kClusterFormatVersion},
                   {"name", cluster.name},
                   {"devices", cluster.devices}};
  if (cluster.groups.empty())
    document.update(hardware_json(cluster.devices, cluster.device, cluster.links));
  for (NodeGroup group : cluster.groups) {
    group.device.attention = cluster.device.attention;
    document["groups"].push_back(hardware_json(group.devices, group.device, group.links));
  }
  if (cluster.host_cores > 0) document["host_cores"] = cluster.host_cores;
  if (!cluster.target_factors.empty()) document["targets"] = cluster.target_factors;
  if (!cluster.device_order.empty()) document["device_order"] = cluster.device_order;
  if (cluster.measured) document["measured"] = measured_layouts_json(*cluster.measured);
  if (cluster.calibration_runs == 0 && cluster.jitter == 1) return document;
  Json timings = Json::array();
  for (const auto& [signature, seconds] : cluster.timings) {
    timings.push_back(signature_json(signature));
    timings.back()["seconds"] = seconds;
  }
  document["calibration"] = {
      {"runs", cluster.calibration_runs}, {"jitter", cluster.jitter}, {"timings", timings}};
  return document;
}

}  // namespace tp_plan
