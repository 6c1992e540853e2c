#include "commands/compare/run_keys.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "commands/plan/load_options.hpp"
#include "commands/plan/options.hpp"
#include "cost/frameworks/settings.hpp"

namespace tp_plan {
namespace {

using RunKeys = std::vector<std::string>;

/// The keys of `workload` and `layout`: the options of `plan`, the count of micro-batches, and a
/// benchmark's label for its lengths, which is only a remark.
const RunKeys& flag_keys() {
  static const RunKeys keys = [] {
    RunKeys all;
    PlanOptions unused;
    for (const SearchOption& option : search_options(unused)) {
      if (option.is_key_of_runs()) all.push_back(option.entry.key());
    }
    all.insert(all.end(), {"micro_batches", "nominal_lens"});
    return all;
  }();
  return keys;
}

const RunKeys& software_keys() {
  static const RunKeys keys = [] {
    RunKeys all = setting_keys();
    all.insert(all.begin(), {"target", "year", "version", "trainer", "cp_exchange"});
    all.insert(all.end(), engine_keys().begin(), engine_keys().end());
    return all;
  }();
  return keys;
}

std::optional<JsonNode> object_in(const JsonNode& node, const char* key) {
  const auto part = node.find(key);
  return part && part->value().is_object() ? part : std::nullopt;
}

void add_unknown_keys(const JsonNode& run, const char* part, const RunKeys& known,
                      std::vector<IgnoredKey>& ignored) {
  const auto stated = object_in(run, part);
  if (!stated) return;
  for (const auto& [key, value] : stated->members()) {
    if (key == "comment" || value.value().is_null() || std::ranges::count(known, key) > 0) continue;
    const std::string spelled = replace_all(replace_all(key, "--", ""), "-", "_");
    const std::string nearest = nearest_word(spelled, known).value_or("");
    ignored.push_back({value, std::string(part) + "." + key,
                       !nearest.empty() && is_slip_for(spelled, nearest) ? nearest : ""});
  }
}

void add_slips(const std::optional<JsonNode>& part, const RunKeys& known,
               std::vector<IgnoredKey>& ignored) {
  if (!part) return;
  for (const auto& [key, meant] : part->slips(known)) ignored.push_back({key, meant, meant});
}

}  // namespace

std::optional<JsonNode> find_flag(const JsonNode& run, const std::string& key) {
  std::optional<JsonNode> in_workload = run["workload"].find(key);
  const auto layout = run.find("layout");
  std::optional<JsonNode> in_layout = layout ? layout->find(key) : std::nullopt;
  if (!in_layout && !in_workload && std::ranges::count(software_keys(), key) > 0)
    return run["software"].find(key);
  if (!in_layout) return in_workload;
  if (in_workload && in_workload->value() != in_layout->value())
    in_layout->fail("differs from workload." + key, "keep one of them");
  return in_layout;
}

std::vector<IgnoredKey> ignored_keys(const JsonNode& run) {
  std::vector<IgnoredKey> ignored;
  add_slips(run, {"id", "source", "model", "cluster", "workload", "layout", "software", "measured"},
            ignored);
  add_unknown_keys(
      run, "cluster",
      {"gpu", "gpus", "gpus_per_node", "node_network_gbit", "network", "nvlink_domain"}, ignored);
  add_unknown_keys(run, "workload", flag_keys(), ignored);
  add_unknown_keys(run, "layout", flag_keys(), ignored);
  add_unknown_keys(run, "software", software_keys(), ignored);
  const auto measured = object_in(run, "measured");
  add_slips(
      measured,
      {"status", "step_time_s", "total_s", "first_token_s", "token_s", "tokens_per_s", "memory"},
      ignored);
  if (measured) add_slips(object_in(*measured, "memory"), {"gib", "counter", "stage"}, ignored);
  // An option at the top level of a run, outside `workload` and `layout`, is ignored too.
  for (const std::string& key : flag_keys()) {
    if (const auto stray = run.find(key)) ignored.push_back({*stray, key, "workload." + key});
  }
  return ignored;
}

}  // namespace tp_plan
