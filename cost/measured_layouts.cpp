#include "cost/measured_layouts.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "cost/frameworks/target.hpp"
#include "cost/frameworks/targets.hpp"

namespace tp_plan {
namespace {

using MeasuredLaunch = MeasuredLayout::Launch;

constexpr std::array<std::pair<const char*, std::string MeasuredLaunch::*>, 6> kLaunchWords = {
    {{"target", &MeasuredLaunch::target},
     {"job", &MeasuredLaunch::job},
     {"sequence_parallel", &MeasuredLaunch::sequence_parallel},
     {"schedule", &MeasuredLaunch::schedule},
     {"recompute", &MeasuredLaunch::recompute},
     {"cp_exchange", &MeasuredLaunch::cp_exchange}}};

constexpr std::array<std::pair<const char*, std::string MeasuredLaunch::*>, 3> kOptionalWords = {
    {{"sharding", &MeasuredLaunch::sharding},
     {"offload", &MeasuredLaunch::offload},
     {"loss", &MeasuredLaunch::loss}}};

constexpr std::array<std::pair<const char*, int MeasuredLaunch::*>, 10> kLaunchCounts = {
    {{"batch", &MeasuredLaunch::batch},
     {"dp", &MeasuredLaunch::dp},
     {"tp", &MeasuredLaunch::tp},
     {"pp", &MeasuredLaunch::pp},
     {"cp", &MeasuredLaunch::cp},
     {"ep", &MeasuredLaunch::ep},
     {"expert_tp", &MeasuredLaunch::expert_tp},
     {"micro_batch", &MeasuredLaunch::micro_batch},
     {"virtual_stages", &MeasuredLaunch::virtual_stages},
     {"zero_shards", &MeasuredLaunch::zero_shards}}};

MeasuredLayout read_measured_layout(const JsonNode& node) {
  std::vector<std::string> keys = {"zero", "details", "seconds", "first_token_s", "failed_bytes"};
  MeasuredLayout layout;
  for (const auto& [key, word] : kLaunchWords)
    layout.launch.*word = node[keys.emplace_back(key)].text();
  for (const auto& [key, count] : kLaunchCounts)
    layout.launch.*count = node[keys.emplace_back(key)].count(1, kMaxDevices);
  for (const auto& [key, word] : kOptionalWords) {
    if (const auto stated = node.find(keys.emplace_back(key))) layout.launch.*word = stated->word();
  }
  node.allow_keys(keys);
  layout.launch.target = parse_software(layout.launch.target, node["target"].place()).name;
  layout.launch.zero = node["zero"].count(0, 3);
  layout.details = node["details"].text();
  if (const auto stated = node.find("seconds")) layout.seconds = stated->number(1e-9, 1e9);
  if (const auto stated = node.find("first_token_s"))
    layout.first_token_s = stated->number(1e-9, 1e9);
  if (const auto stated = node.find("failed_bytes"))
    layout.failed_bytes = stated->integer(1, std::int64_t{1} << 60U);
  return layout;
}

}  // namespace

void add_measured_layout(const MeasuredLayout& layout, Cluster& cluster) {
  std::vector<MeasuredLayout> all =
      cluster.measured ? *cluster.measured : std::vector<MeasuredLayout>{};
  std::erase_if(all, [&](const MeasuredLayout& earlier) {
    // Two launches that differ only in their details, such as the layers of each stage, are both
    // kept if either ran out of memory, because one may fit and the other not.
    return earlier.launch == layout.launch &&
           (earlier.details == layout.details || earlier.failed_bytes + layout.failed_bytes == 0);
  });
  all.push_back(layout);
  cluster.measured = std::make_shared<const std::vector<MeasuredLayout>>(std::move(all));
}

std::int64_t usable_bytes(Platform platform, std::int64_t memory_bytes) {
  if (!platform.cluster.measured) return memory_bytes;
  for (const MeasuredLayout& layout : *platform.cluster.measured) {
    if (layout.failed_bytes > 0 && layout.launch.target == platform.target.name)
      memory_bytes = std::min(memory_bytes, layout.failed_bytes - 1);
  }
  return memory_bytes;
}

void read_measured_layouts(const JsonNode& list, Cluster& cluster) {
  std::vector<MeasuredLayout> all;
  for (const JsonNode& node : list.items()) all.push_back(read_measured_layout(node));
  cluster.measured = std::make_shared<const std::vector<MeasuredLayout>>(std::move(all));
}

Json measured_layouts_json(const std::vector<MeasuredLayout>& layouts) {
  Json list = Json::array();
  for (const MeasuredLayout& layout : layouts) {
    Json& node = list.emplace_back(Json::object());
    for (const auto& [key, word] : kLaunchWords) node[key] = layout.launch.*word;
    for (const auto& [key, count] : kLaunchCounts) node[key] = layout.launch.*count;
    for (const auto& [key, word] : kOptionalWords) {
      if (!(layout.launch.*word).empty()) node[key] = layout.launch.*word;
    }
    node["zero"] = layout.launch.zero;
    node["details"] = layout.details;
    if (layout.seconds > 0) node["seconds"] = layout.seconds;
    if (layout.first_token_s > 0) node["first_token_s"] = layout.first_token_s;
    if (layout.failed_bytes > 0) node["failed_bytes"] = layout.failed_bytes;
  }
  return list;
}

}  // namespace tp_plan
