#include <cmath>
#include <nlohmann/json.hpp>

#include "commands/compare/record_summary.hpp"
#include "commands/compare/run_comparison.hpp"
#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

Json group_json(const RunGroup& group) {
  Json all = {{"name", group.name}, {"runs", group.runs}};
  for (const auto& [key, errors] :
       {std::pair{"time", &group.errors.time}, std::pair{"allocated", &group.errors.allocated},
        std::pair{"reserved", &group.errors.reserved}}) {
    if (!errors->empty())
      all[key] = {
          {"count", errors->size()}, {"error", mean_size(*errors)}, {"bias", mean_of(*errors)}};
  }
  for (const auto& [key, errors] : {std::pair{"token", &group.errors.token},
                                    std::pair{"tokens_per_s", &group.errors.tokens_per_s},
                                    std::pair{"first_token", &group.errors.first_token}}) {
    if (!errors->empty())
      all[key] = {
          {"count", errors->size()}, {"error", median_size(*errors)}, {"bias", median(*errors)}};
  }
  all.update({{"out_of_memory", group.out_of_memory},
              {"missed", group.missed},
              {"false_alarms", group.false_alarms}});
  return all;
}

}  // namespace

Json runs_document(const RunComparison& comparison) {
  Json document = {{"runs", Json::array()}, {"sources", Json::array()}, {"targets", Json::array()}};
  for (const ComparedRun& run : comparison.runs) {
    Json& entry = document["runs"].emplace_back(Json{{"id", run.id}, {"source", run.source}});
    if (!run.document) {
      entry["error"] = run.error;
      continue;
    }
    entry.update(run.document->at("prediction"));
    entry["layout"] = run.document->at("layout");
    if (const auto& [ours, theirs] = std::tie(run.predicted.time_s, run.observed.time_s);
        ours && theirs)
      entry.update({{"measured_s", *theirs}, {"relative_error", (*ours / *theirs) - 1}});
    if (const auto& [ours, theirs] = std::tie(run.predicted.memory, run.observed.memory);
        ours && theirs)
      entry.update({{"predicted_peak_bytes", std::llround(ours->bytes)},
                    {"measured_peak_bytes", std::llround(theirs->bytes)}});
  }
  for (const RunGroup& group : comparison.by_source)
    document["sources"].push_back(group_json(group));
  for (const RunGroup& group : comparison.by_target)
    document["targets"].push_back(group_json(group));
  document["all"] = group_json(comparison.all);
  if (comparison.log) document["log"] = record_json(*comparison.log);
  return document;
}

}  // namespace tp_plan
