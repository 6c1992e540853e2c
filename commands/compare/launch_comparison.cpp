#include "commands/compare/launch_comparison.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <tuple>

#include "commands/common/table.hpp"
#include "commands/common/workload_text.hpp"
#include "commands/compare/comparison.hpp"
#include "commands/compare/record_summary.hpp"

namespace tp_plan {
namespace {

bool is_collective(const std::string& kind) {
  return enum_from<CommKind>(kind.substr(0, kind.find(','))).has_value();
}

/// Kernels first and then collectives, each by their measured time.
std::vector<ComparedTime> traced_parts(const Prediction& prediction, const TracedWork& work) {
  std::map<std::string, ComparedTime> kinds;
  for (const auto& [name, seconds] : work.seconds) kinds[name].measured_s = seconds;
  for (const TimeShare& share : prediction.shares) {
    if (share.name == name_of(KernelCategory::Host)) continue;  // No kernel runs meanwhile.
    const bool is_tiled = share.name == name_of(KernelCategory::TiledAttention);
    kinds[is_tiled ? "attention" : share.name].predicted_s += share.seconds;
  }
  // NCCL runs an all-to-all as sends, and only recent traces say which a kernel was.
  if (kinds.contains("all_to_all") && !work.seconds.contains("all_to_all") &&
      work.seconds.contains("send_receive")) {
    ComparedTime both = kinds.extract("send_receive").mapped();
    const bool also_sends = both.predicted_s > 0;
    both.predicted_s += kinds.extract("all_to_all").mapped().predicted_s;
    kinds[also_sends ? "all_to_all, send_receive" : "all_to_all"] = both;
  }
  std::vector<ComparedTime> parts;
  parts.reserve(kinds.size() + 1);
  for (const auto& [name, time] : kinds) parts.push_back({name, time.predicted_s, time.measured_s});
  std::ranges::sort(parts, {}, [](const ComparedTime& part) {
    return std::tuple(is_collective(part.name), -part.measured_s, -part.predicted_s);
  });
  return parts;
}

ComparedTime computing_time(const std::vector<ComparedTime>& parts) {
  ComparedTime sum;
  for (const ComparedTime& part : parts) {
    if (is_collective(part.name)) continue;
    sum.predicted_s += part.predicted_s;
    sum.measured_s += part.measured_s;
  }
  return sum;
}

void add_time_row(const std::string& name, const ComparedTime& time, Table& table) {
  const auto cell = [](double seconds) { return seconds > 0 ? format_seconds(seconds) : "-"; };
  table.add({name, cell(time.predicted_s), cell(time.measured_s),
             time.predicted_s > 0 && time.measured_s > 0 ? signed_percent(time.error()) : ""});
}

/// A part of a step cannot be held against a whole one, but the mix of their kernels can.
std::string shares_table(const std::vector<ComparedTime>& parts, double traced_s) {
  const ComparedTime computing = computing_time(parts);
  const auto share = [](double seconds, double of) {
    return seconds > 0 && of > 0 ? percent(seconds / of) : "-";
  };
  Table table("<>>>");
  table.add({"share of the time in compute kernels", "predicted", "measured", "in the trace"});
  for (const ComparedTime& part : parts)
    table.add({"  " + part.name, share(part.predicted_s, computing.predicted_s),
               share(part.measured_s, computing.measured_s),
               part.measured_s > 0 ? format_seconds(part.measured_s) : "-"});
  table.add({"from start to end", "", "", format_seconds(traced_s)});
  return table.text();
}

struct LaunchFigures {
  Prediction prediction;
  std::vector<ComparedTime> parts{};
  std::optional<double> partial_s{};  // the length of a trace that holds no whole step
  std::int64_t predicted_bytes = 0;
};

LaunchFigures launch_figures(const LaunchedRun& run, const std::optional<TrainingRecord>& record) {
  LaunchFigures figures{evaluate(run.plan).prediction};
  const Prediction& prediction = figures.prediction;
  figures.predicted_bytes =
      run.observed.memory ? std::llround(run.observed.memory->predicted_bytes(prediction.stages))
                          : prediction.fullest_stage().needed_bytes();
  if (!record || !record->work || !record->steps) return figures;
  figures.parts = traced_parts(prediction, *record->work);
  if (!run.observed.time_s) {
    figures.partial_s = record->steps->unit_s;
    return figures;
  }
  const ComparedTime computing = computing_time(figures.parts);
  figures.parts.push_back({"no compute kernel",
                           std::max(0.0, prediction.step_time_s - computing.predicted_s),
                           std::max(0.0, *run.observed.time_s - computing.measured_s)});
  return figures;
}

std::string launch_table(const LaunchFigures& figures, const Observed& observed) {
  const Prediction& prediction = figures.prediction;
  if (figures.partial_s) return shares_table(figures.parts, *figures.partial_s);
  if (!observed.time_s)
    return fmt::format("  It ran out of memory, {}: the plan needs {} of {}.\n",
                       prediction.fits ? "which the prediction missed" : "as predicted",
                       format_bytes(figures.predicted_bytes),
                       format_bytes(prediction.capacity_bytes));
  Table table("<>>>");
  table.add({"", "predicted", "measured", "error"});
  add_time_row(prediction.generation ? "total" : "step",
               {"", prediction.step_time_s, *observed.time_s}, table);
  for (const ComparedTime& part : figures.parts) add_time_row("  " + part.name, part, table);
  if (const auto& memory = observed.memory)
    table.add({fmt::format("peak memory, {}", name_of(memory->counter)),
               format_bytes(figures.predicted_bytes), format_bytes(std::llround(memory->bytes)),
               signed_percent((static_cast<double>(figures.predicted_bytes) / memory->bytes) - 1)});
  return table.text();
}

std::string launch_reading(const LaunchedRun& run, const TrainingRecord& record) {
  std::vector<std::string> remarks = record_remarks(record);
  if (record.work && run.plan.layout.pp > 1)
    remarks.emplace_back("The predicted kernels are those of the stage that computes most.");
  remarks.push_back(run.checked.empty()
                        ? "It states nothing that could be checked against the plan."
                        : fmt::format("It agrees with the plan in: {}.", join(run.checked)));
  return "\n" + record_text(record, remarks);
}

Json launch_document(const LaunchFigures& figures, const Observed& observed) {
  const Prediction& prediction = figures.prediction;
  Json document = {{"status", observed.fitted == false ? "oom" : "ok"},
                   {"fits", prediction.fits},
                   {"predicted_s", prediction.step_time_s},
                   {"measured_s", nullptr},
                   {"relative_error", nullptr},
                   {"predicted_peak_bytes", figures.predicted_bytes},
                   {"measured_peak_bytes", nullptr},
                   {"parts", Json::array()}};
  if (const auto& measured_s = observed.time_s)
    document.update({{"measured_s", *measured_s},
                     {"relative_error", (prediction.step_time_s / *measured_s) - 1}});
  if (figures.partial_s) document["traced_s"] = *figures.partial_s;
  if (const auto& memory = observed.memory)
    document.update({{"measured_peak_bytes", std::llround(memory->bytes)},
                     {"memory_counter", name_of(memory->counter)}});
  for (const auto& [name, predicted_s, measured_s] : figures.parts)
    document["parts"].push_back(
        {{"name", name}, {"predicted_s", predicted_s}, {"measured_s", measured_s}});
  return document;
}

}  // namespace

Answer compare_launch(const LaunchedRun& run, const std::optional<TrainingRecord>& record) {
  const LaunchFigures figures = launch_figures(run, record);
  Json document = launch_document(figures, run.observed);
  std::string text = fmt::format("{}, {}\n\n{}", plan_title(run.plan), describe_layout(run.plan),
                                 launch_table(figures, run.observed));
  if (figures.prediction.is_timed)
    text += "\nThe predicted time is one that `calibrate` has recorded for this plan.\n";
  if (record) {
    if (record->steps) document["spread"] = record->steps->spread;
    document["log"] = record_json(*record);
    document["log"]["checked"] = run.checked;
    text += launch_reading(run, *record);
  }
  return answer(std::move(document), std::move(text));
}

}  // namespace tp_plan
