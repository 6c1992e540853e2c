#include "commands/compare/record_summary.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "commands/common/table.hpp"

namespace tp_plan {
namespace {

const char* omission_phrase(Omission omission) {
  switch (omission) {
    case Omission::WarmUp: return "of warm-up";
    case Omission::Evaluation: return "around an evaluation";
    case Omission::Checkpoint: return "around a checkpoint";
    case Omission::Profiled: return "under the profiler";
    case Omission::Overflow: return "around an overflow of the loss scale";
    case Omission::RampUp: return "with another batch size";
    case Omission::Slow: return "over a quarter slower than the rest";
  }
  return "";
}

std::string counted_steps_remark(const TrainingRecord& record, const SteadySteps& steps) {
  if (record.work && !record.work->is_whole_step)
    return "It has no step of the optimizer, so it holds only a part of a training step.";
  std::string text = fmt::format("Counted: {}", counted(steps.counted, "step"));
  if (steps.reports.size() > 1) text += fmt::format(", which spread by ±{}", percent(steps.spread));
  std::vector<std::string> omitted;
  omitted.reserve(steps.left_out.size());
  for (const auto& [cause, count] : steps.left_out)
    omitted.push_back(fmt::format("{} {}", with_separators(count), omission_phrase(cause)));
  return text + (omitted.empty() ? "." : fmt::format(". Left out: {}.", join(omitted)));
}

std::vector<std::string> all_caveats(const TrainingRecord& record) {
  std::vector<std::string> caveats = record.caveats;
  if (record.memory && record.memory->is_lower_bound)
    caveats.emplace_back(
        "Its memory is the first step's, before activations and the optimizer's state were held "
        "together. Later steps need more, so `calibrate` does not fit to it.");
  if (record.work)
    caveats.emplace_back(
        "The profiler slows the host, and a collective's time includes its wait for other ranks.");
  return caveats;
}

}  // namespace

std::vector<std::string> record_remarks(const TrainingRecord& record) {
  std::vector<std::string> remarks = all_caveats(record);
  remarks.insert(remarks.begin(), record.steps ? counted_steps_remark(record, *record.steps)
                                               : "It ends with the GPU out of memory.");
  return remarks;
}

std::string record_text(const TrainingRecord& record, const std::vector<std::string>& remarks) {
  return fmt::format("{}: {}\n{}", record.path, record.title, indented(join(remarks, "\n"), 2));
}

Json record_json(const TrainingRecord& record) {
  Json left_out = Json::object();
  if (record.steps) {
    for (const auto& [cause, count] : record.steps->left_out) left_out[name_of(cause)] = count;
  }
  return {{"kind", record.format},
          {"steps", record.steps ? record.steps->counted : 0},
          {"left_out", left_out},
          {"caveats", all_caveats(record)}};
}

}  // namespace tp_plan
