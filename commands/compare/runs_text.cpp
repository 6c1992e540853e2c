#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "commands/common/table.hpp"
#include "commands/compare/record_summary.hpp"
#include "commands/compare/run_comparison.hpp"
#include "core/arithmetic.hpp"
#include "core/units.hpp"

namespace tp_plan {
namespace {

/// Longer files show only their groups, and the runs that were not predicted.
constexpr int kMostListed = 60;

using Cells = std::vector<std::string>;

void add_time_cells(Cells& cells, const ComparedRun& run) {
  const bool of_first = run.observed.first_token_s && !run.observed.time_s;
  const double predicted_s =
      (of_first ? run.predicted.first_token_s : run.predicted.time_s).value_or(0);
  const std::optional<double> measured_s =
      of_first ? run.observed.first_token_s : run.observed.time_s;
  cells.insert(cells.end(),
               {format_seconds(predicted_s), measured_s ? format_seconds(*measured_s) : "",
                measured_s ? signed_percent((predicted_s / *measured_s) - 1) : ""});
}

std::string memory_remark(const ComparedRun& run) {
  const bool fits = run.predicted.fitted.value_or(true);
  if (run.observed.fitted == false)
    return fits ? "ran out of memory: missed" : "ran out of memory, as predicted";
  std::string remark;
  if (run.observed.memory && run.predicted.memory) {
    const double predicted = run.predicted.memory->bytes;
    remark = fmt::format("{} {}, {}", format_bytes(std::llround(predicted)),
                         name_of(run.observed.memory->counter),
                         signed_percent((predicted / run.observed.memory->bytes) - 1));
  }
  if (fits) return remark;
  return remark + (remark.empty() ? "" : "; ") + "predicted not to fit";
}

std::string listing_text(const std::vector<ComparedRun>& runs) {
  Table table("<>>><");
  table.add({"run", "predicted", "measured", "error", "memory"});
  for (const ComparedRun& run : runs) {
    if (!run.error.empty() || run.has_load) continue;
    Cells cells = {run.id};
    add_time_cells(cells, run);
    cells.push_back(memory_remark(run));
    table.add(std::move(cells));
  }
  return table.text() + "\n";
}

std::string served_listing_text(const std::vector<ComparedRun>& runs) {
  Table table("<>>>>>><");
  table.add({"run", "first token", "error", "token", "error", "tokens/s", "error", ""});
  for (const ComparedRun& run : runs) {
    if (!run.error.empty() || !run.has_load) continue;
    Cells cells = {run.id};
    for (const auto figure :
         {&Observed::first_token_s, &Observed::token_s, &Observed::tokens_per_s}) {
      const double ours = (run.predicted.*figure).value_or(0);
      const std::optional<double>& theirs = run.observed.*figure;
      cells.push_back(figure == &Observed::tokens_per_s ? format_count(ours)
                                                        : format_seconds(ours));
      cells.push_back(theirs ? signed_percent((ours / *theirs) - 1) : "");
    }
    cells.push_back(memory_remark(run));
    table.add(std::move(cells));
  }
  return table.text() + "\n";
}

std::string served_groups_text(const std::string& title, const std::vector<RunGroup>& groups) {
  Table table("<>>>>>>>");
  table.add({title, "runs", "first token", "bias", "token", "bias", "tokens/s", "bias"});
  for (const RunGroup& group : groups) {
    const RunErrors& all = group.errors;
    if (!all.has_served()) continue;
    Cells cells = {group.name, std::to_string(group.runs)};
    for (const std::vector<double>* errors : {&all.first_token, &all.token, &all.tokens_per_s}) {
      cells.push_back(errors->empty() ? "" : percent(median_size(*errors)));
      cells.push_back(errors->empty() ? "" : signed_percent(median(*errors)));
    }
    table.add(std::move(cells));
  }
  return table.text();
}

std::string groups_text(const std::string& title, const std::vector<RunGroup>& groups) {
  const auto size = [](const std::vector<double>& errors) {
    return errors.empty() ? "" : percent(mean_size(errors));
  };
  const auto share = [](int wrong, int all) {
    return all == 0 ? "" : fmt::format("{} of {}", wrong, all);
  };
  Table table("<>>>>>>>");
  table.add({title, "runs", "time", "bias", "allocated", "reserved", "missed OOM", "false OOM"});
  for (const RunGroup& group : groups) {
    const RunErrors& errors = group.errors;
    table.add({group.name, std::to_string(group.runs), size(errors.time),
               errors.time.empty() ? "" : signed_percent(mean_of(errors.time)),
               size(errors.allocated), size(errors.reserved),
               share(group.missed, group.out_of_memory), share(group.false_alarms, group.fitted)});
  }
  return table.text();
}

}  // namespace

std::string runs_text(const RunComparison& comparison) {
  if (const auto& log = comparison.log; log && comparison.all.runs > 0)
    return fmt::format("{}, {}\n\n{}{}", comparison.runs[0].target, comparison.runs[0].layout_text,
                       listing_text(comparison.runs), record_text(*log, record_remarks(*log)));
  const int count = length(comparison.runs);
  std::string text = fmt::format("Predicted {} of {}\n\n", with_separators(comparison.all.runs),
                                 counted(count, "run"));
  const auto served = std::ranges::count(comparison.runs, true, &ComparedRun::has_load);
  const bool has_others = comparison.all.runs > served;
  if (has_others && count <= kMostListed) text += listing_text(comparison.runs);
  if (served > 0 && count <= kMostListed) text += served_listing_text(comparison.runs);
  const auto add_groups = [&](const char* heading, const auto& table_of) {
    std::vector<RunGroup> sources = comparison.by_source;
    if (sources.size() > 1) sources.push_back(comparison.all);
    text += heading + table_of("source", sources);
    if (comparison.by_target.size() > 1) text += "\n" + table_of("target", comparison.by_target);
  };
  if (has_others && comparison.all.fitted + comparison.all.out_of_memory > 0)
    add_groups("Mean errors\n", groups_text);
  if (comparison.all.errors.has_served())
    add_groups(has_others ? "\nMedian errors under a load\n" : "Median errors\n",
               served_groups_text);
  if (count > kMostListed) text += "\n--json has each run.\n";
  for (const ComparedRun& run : comparison.runs) {
    if (!run.error.empty()) text += fmt::format("\nNot predicted: {}\n  {}\n", run.id, run.error);
  }
  return text;
}

}  // namespace tp_plan
