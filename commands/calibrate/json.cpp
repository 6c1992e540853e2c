#include "commands/calibrate/json.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cost/hardware/cluster_file.hpp"

namespace tp_plan {
namespace {

Json medians_json(const MedianErrors& errors) {
  if (errors.rows == 0) return nullptr;
  return {{"rows", errors.rows}, {"before", errors.before}, {"after", errors.after}};
}

Json file_reading_json(const FileReading& file) {
  Json node = {{"path", file.path},
               {"kind", file.format},
               {"summary", file.summary},
               {"inferred", file.inferred}};
  if (!file.device_order.empty()) node["device_order"] = file.device_order;
  for (const auto& [collective, ranks, nodes, rows] : file.tests) {
    node["tests"].push_back(
        {{"collective", name_of(collective)}, {"ranks", ranks}, {"nodes", nodes}, {"rows", rows}});
  }
  return node;
}

Json fit_report_json(const FitReport& report) {
  Json document = {{"files", Json::array()},
                   {"errors", Json::array()},
                   {"left_out", Json::array()},
                   {"warnings", report.warnings}};
  for (const FileReading& file : report.files) document["files"].push_back(file_reading_json(file));
  for (const auto& [subject, kind, all, large] : report.errors) {
    document["errors"].push_back({{"subject", subject},
                                  {"timings", name_of(kind)},
                                  {"all", medians_json(all)},
                                  {"large", medians_json(large)}});
  }
  for (const auto& [reason, rows] : report.left_out)
    document["left_out"].push_back({{"rows", rows}, {"reason", reason}});
  if (const auto& fit = report.whole_runs) {
    document["whole_runs"] = {{"runs", fit->runs}};
    for (const auto& [key, change] :
         {std::pair{"time", fit->time}, std::pair{"memory", fit->memory}})
      document["whole_runs"][key] = {
          {"count", change.count}, {"before", change.before}, {"after", change.after}};
  }
  return document;
}

/// A kernel or a collective that has no entry of its own takes the coefficients of the entry
/// `default`.
Json coefficient_at(const Json& leaves, std::string key) {
  for (const std::string table : {"/efficiency/", "/kernels/"}) {
    const std::size_t found = key.find(table);
    if (leaves.contains(key) || found == std::string::npos) continue;
    const std::size_t kind = found + table.size();
    key.replace(kind, std::min(key.find('/', kind), key.size()) - kind, "default");
  }
  return leaves.value(key, Json());
}

}  // namespace

Json cluster_changes(const Cluster& before, const Cluster& after) {
  const auto leaves_of = [](const Cluster& cluster) {
    Json document = cluster_json(cluster);
    if (document.contains("calibration")) document["calibration"].erase("timings");
    document.erase("measured");  // These are outcomes of runs, not coefficients.
    return document.flatten();
  };
  const Json earlier = leaves_of(before);
  const Json later = leaves_of(after);
  Json keys = later;
  keys.update(earlier);
  Json changes = Json::array();
  for (const auto& leaf : keys.items()) {
    const Json was = coefficient_at(earlier, leaf.key());
    const Json now = coefficient_at(later, leaf.key());
    if (was == now) continue;
    changes.push_back(
        {{"key", replace_all(leaf.key().substr(1), "/", ".")}, {"before", was}, {"after", now}});
  }
  return changes;
}

Json calibration_document(const Calibration& calibration) {
  Json document = {{"runs", calibration.runs},
                   {"model_error_before", calibration.model_error_before},
                   {"model_error_after", calibration.model_error_after},
                   {"changes", cluster_changes(calibration.before, calibration.after)}};
  document.update(fit_report_json(calibration.report));
  return document;
}

Json calibration_document(const PresetCalibration& calibration) {
  Json document = fit_report_json(calibration.report);
  if (calibration.without) document["without_source"] = *calibration.without;
  return document;
}

}  // namespace tp_plan
