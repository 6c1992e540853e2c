#include "cost/measurements.hpp"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

constexpr int kStatsVersion = 1;
constexpr double kLongest = 1e9;
constexpr std::int64_t kLargest = std::int64_t{1} << 60U;

Json step_json(const StepStatistics& step, bool generates) {
  Json ranks = Json::array();
  for (const RankStatistics& rank : step.ranks) {
    ranks.push_back({{"compute_s", rank.compute_s},
                     {"communication_s", rank.communication_s},
                     {"wait_s", rank.wait_s},
                     {"bytes_moved", rank.bytes_moved},
                     {"peak_memory_bytes", rank.peak_memory_bytes}});
    if (rank.offloaded_bytes > 0) ranks.back()["offloaded_bytes"] = rank.offloaded_bytes;
  }
  Json row = {{"time_s", step.time_s}};
  row.update(generates ? Json{{"first_token_s", step.first_token_s}}
                       : Json{{"loss", step.loss}, {"gradient_norm", step.gradient_norm}});
  if (step.is_skipped) row["skipped"] = true;
  row.update({{"parallel_efficiency", step.parallel_efficiency()}, {"ranks", ranks}});
  return row;
}

StepStatistics read_step(const JsonNode& node, bool generates) {
  constexpr double kAny = std::numeric_limits<double>::max();
  node.refuse_slips({"time_s", "first_token_s", "loss", "gradient_norm", "ranks"});
  StepStatistics step;
  step.time_s = node["time_s"].number(1e-9, kLongest);
  if (generates) {
    step.first_token_s = node["first_token_s"].number(0, step.time_s);
  } else {
    step.loss = node["loss"].number(-kAny, kAny);
    step.gradient_norm = node["gradient_norm"].number(0, kAny);
    step.is_skipped = node.has("skipped") && node["skipped"].boolean();
  }
  for (const JsonNode& rank : node["ranks"].items()) {
    rank.refuse_slips({"compute_s", "communication_s", "wait_s", "bytes_moved", "peak_memory_bytes",
                       "offloaded_bytes"});
    step.ranks.push_back(
        {rank["compute_s"].number(0, kLongest), rank["communication_s"].number(0, kLongest),
         rank["wait_s"].number(0, kLongest), rank["bytes_moved"].integer(0, kLargest),
         rank["peak_memory_bytes"].integer(0, kLargest)});
    if (const auto offloaded = rank.find("offloaded_bytes"))
      step.ranks.back().offloaded_bytes = offloaded->integer(0, kLargest);
  }
  if (step.ranks.empty()) node["ranks"].fail("is empty", "write the file again with `run -o`");
  return step;
}

/// What the run computed, beside what it measured.
void read_results(const JsonNode& document, Measurements& measurements) {
  constexpr double kAny = std::numeric_limits<double>::max();
  const auto items = [&](const char* key) {
    return document.has(key) ? document[key].items() : std::vector<JsonNode>();
  };
  if (const auto first = document.find("first_step"))
    measurements.first_step = first->count(1, INT32_MAX);
  const std::vector<JsonNode> losses = items("losses");
  for (int i = 0; i < length(losses) - length(measurements.steps); ++i)
    measurements.earlier_losses.push_back(losses[i].number(-kAny, kAny));
  for (const JsonNode& row : items("evaluations"))
    measurements.evaluations.push_back({row["step"].count(1, INT32_MAX),
                                        row["loss"].number(-kAny, kAny),
                                        row["labels"].integer(0, kLargest)});
  for (const JsonNode& row : items("generated")) {
    auto& ids = measurements.generated.emplace_back();
    for (const JsonNode& id : row.items()) ids.push_back(id.count(0, INT32_MAX));
  }
}

}  // namespace

std::vector<double> Measurements::settled_times(double StepStatistics::* time) const {
  std::vector<double> times;
  for (int i = steps.size() > 1 ? 1 : 0; i < length(steps); ++i) times.push_back(steps[i].*time);
  return times;
}

double Measurements::step_time_s() const { return median(settled_times()); }

double Measurements::first_token_s() const {
  return median(settled_times(&StepStatistics::first_token_s));
}

double Measurements::token_s() const {
  return output_len > 1 ? (step_time_s() - first_token_s()) / static_cast<double>(output_len - 1)
                        : 0;
}

std::int64_t Measurements::peak_memory_bytes() const {
  return std::ranges::max(steps.back().ranks, {}, &RankStatistics::peak_memory_bytes)
      .peak_memory_bytes;
}

Json measurements_json(const Measurements& measurements) {
  Json losses = measurements.earlier_losses;
  Json steps = Json::array();
  for (const StepStatistics& step : measurements.steps) {
    losses.push_back(step.loss);
    steps.push_back(step_json(step, measurements.output_len > 0));
  }
  Json timings = Json::array();
  for (const SignatureTiming& timing : measurements.timings) {
    Json row = signature_json(timing.signature);
    row["calls"] = timing.calls;
    row["seconds"] = timing.seconds;
    timings.push_back(row);
  }
  Json document = {{"format", "stats"},
                   {"format_version", kStatsVersion},
                   {"plan_fingerprint", measurements.plan_fingerprint},
                   {"device_kind", name_of(measurements.device_kind)},
                   {"host_cores", measurements.host_cores},
                   {"dropout", measurements.dropout}};
  document.update(measurements.output_len > 0
                      ? Json{{"output_len", measurements.output_len},
                             {"first_token_s", measurements.first_token_s()},
                             {"token_s", measurements.token_s()},
                             {"total_s", measurements.step_time_s()}}
                      : Json{{"step_time_s", measurements.step_time_s()}, {"losses", losses}});
  if (measurements.dtype) document["dtype"] = name_of(*measurements.dtype);
  if (measurements.attention) document["attention"] = name_of(*measurements.attention);
  if (measurements.replayed_s) document["replayed_s"] = *measurements.replayed_s;
  if (measurements.first_step > 1) document["first_step"] = measurements.first_step;
  for (const auto& [step, loss, labels] : measurements.evaluations)
    document["evaluations"].push_back({{"step", step}, {"loss", loss}, {"labels", labels}});
  if (!measurements.generated.empty()) document["generated"] = measurements.generated;
  document["steps"] = steps;
  document["timings"] = timings;
  return document;
}

Measurements read_measurements(const JsonNode& document) {
  document.refuse_slips({"format"});
  if (!document.has("format")) {
    document.fail("format: is missing, so this is no stats file",
                  "write one with `tp-plan run PLAN -o STATS`");
  }
  document.check_format("stats", kStatsVersion);
  document.refuse_slips({"format_version", "plan_fingerprint", "device_kind", "host_cores",
                         "dropout", "dtype", "attention", "replayed_s", "output_len", "steps",
                         "timings"});
  Measurements measurements;
  measurements.plan_fingerprint = document["plan_fingerprint"].word();
  measurements.device_kind = document["device_kind"].choice<DeviceKind>();
  measurements.host_cores = document["host_cores"].count(0, kMaxDevices);
  measurements.dropout = document["dropout"].boolean();
  if (const auto dtype = document.find("dtype")) measurements.dtype = dtype->choice<DType>();
  if (const auto method = document.find("attention"))
    measurements.attention = method->choice<AttentionMethod>();
  if (const auto replayed = document.find("replayed_s"))
    measurements.replayed_s = replayed->number(1e-9, kLongest);
  if (const auto tokens = document.find("output_len"))
    measurements.output_len = tokens->integer(1, kLargest);
  for (const JsonNode& step : document["steps"].items()) {
    measurements.steps.push_back(read_step(step, measurements.output_len > 0));
  }
  for (const JsonNode& row : document["timings"].items()) {
    row.refuse_slips({"kind", "dtype", "sizes", "bytes", "calls", "seconds"});
    measurements.timings.push_back({read_signature(row), row["calls"].integer(1, kLargest),
                                    row["seconds"].number(1e-12, kLongest)});
  }
  if (measurements.steps.empty())
    document["steps"].fail("is empty", "write the file again with `run -o`");
  // Only a GPU can run without timing its kernels.
  if (measurements.timings.empty() && measurements.device_kind == DeviceKind::Cpu)
    document["timings"].fail("is empty", "write the file again with `run -o`");
  read_results(document, measurements);
  return measurements;
}

}  // namespace tp_plan
