#include "commands/report/page.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "commands/common/candidate_json.hpp"
#include "commands/common/difference.hpp"
#include "commands/report/block_graphs.hpp"
#include "commands/report/data.hpp"
#include "commands/report/step_record.hpp"
#include "cost/frameworks/target.hpp"
#include "exports/export_plan.hpp"
#include "io/plain_text.hpp"

namespace tp_plan {
namespace {

constexpr int kMostRivals = 16;

Json candidate_json(const Candidate& row, bool is_chosen) {
  Json entry = candidate_document(row);
  entry["prediction"].erase("stages");
  entry["layout"] = describe_layout(row.plan);
  const StageMemory& stage = row.prediction.fullest_stage();
  entry["bytes"] = stage.needed_bytes();
  entry["chosen"] = is_chosen;
  return entry;
}

Json terms_json(const std::vector<Contrast<double>>& terms) {
  Json list = Json::array();
  for (const auto& [name, own, rival] : terms)
    list.push_back({{"name", name}, {"own", own}, {"rival", rival}});
  return list;
}

/// The candidates, and where the best of the others differs from the plan.
void add_rivals(const ReportSubject& subject, Json& data) {
  const Plan& plan = subject.plan;
  Json candidates = Json::array();
  int place = 0;
  for (const Candidate& rival : subject.rivals) {
    const bool is_plan = describe_layout(rival.plan) == describe_layout(plan);
    candidates.push_back(
        candidate_json(is_plan ? Candidate{plan, subject.prediction} : rival, is_plan));
    if (is_plan) place = static_cast<int>(candidates.size());
    if (is_plan || data.contains("rival")) continue;
    data["rival"] = candidates.back();
    data["rival"]["terms"] = terms_json(difference_between(subject.prediction, rival).time);
  }
  if (place == 0) candidates.push_back(candidate_json({plan, subject.prediction}, true));
  data["place"] = place;
  data["candidates"] = std::move(candidates);
}

Json shares_json(const std::vector<TimeShare>& shares) {
  Json list = Json::array();
  for (const TimeShare& share : shares)
    list.push_back(
        {{"name", share.name}, {"seconds", share.seconds}, {"communicates", share.communicates}});
  return list;
}

Json page_data(const ReportSubject& subject) {
  const Plan& plan = subject.plan;
  Json data = candidate_document({plan, subject.prediction});
  data.update({{"title", plain_line(subject.title)},
               {"job", plain_text(subject.workload)},
               {"basis", subject.basis},
               {"description", describe_layout(plan)},
               {"unit", plan.graph.uses_dim(kSeqDim) ? "tokens" : "samples"},
               {"shares", shares_json(subject.prediction.shares)}});
  if (const auto& times = subject.prediction.generation) {
    data["prefill_shares"] = shares_json(times->prefill_shares);
    data["token_shares"] = shares_json(times->token_shares);
  }
  add_rivals(subject, data);
  data["launch"] = launch_json(plan.target, [&] { return export_plan(plan, plan.target->name); });
  data["step"] = step_record(plan);
  data["graphs"] = block_graphs(plan);
  if (subject.comparison) data["comparison"] = comparison_document(*subject.comparison);
  return data;
}

}  // namespace

std::vector<Candidate> find_rivals(SearchRequest request, const Reporter& reporter) {
  request.candidates = kMostRivals;
  try {
    return search(request, reporter).ranked;
  } catch (const InputError& error) {
    reporter.note("the report has no other candidates: " + problem_of(error));
    return {};
  }
}

Json launch_json(const Target& target, const std::function<Launch()>& write) {
  if (target.traits.own_backend || std::ranges::count(export_target_names(), target.name) == 0)
    return {};
  try {
    const Launch launch = write();
    Json further = Json::array();
    for (const auto& [name, text] : launch.further_files)
      further.push_back({{"name", name}, {"file", text}});
    return {{"target", target.label()},    {"further", further},
            {"file", launch.file},         {"name", usual_export_file(target.name)},
            {"command", launch.command},   {"steps", launch.steps},
            {"installs", launch.installs}, {"slurm", launch.slurm}};
  } catch (const Obstacle& obstacle) {
    return {{"target", target.label()}, {"obstacle", obstacle.what()}};
  }
}

std::string report_page(const ReportSubject& subject) {
  return page_of({summary_js(), launch_js(), candidates_js(), timeline_js(), memory_js(),
                  blocks_js(), measured_js()},
                 page_data(subject));
}

std::string page_of(const std::vector<std::string_view>& sections, const Json& document) {
  std::string script(elements_js());
  for (const std::string_view part : sections) script += part;
  // Names from the user's files reach the page only inside JSON, with `<` escaped, so they cannot
  // open or close a tag. The data is inserted last, so that no name is mistaken for one of the
  // markers.
  const std::string data =
      replace_all(document.dump(-1, ' ', false, Json::error_handler_t::replace), "<", "\\u003c");
  std::string page = replace_all(std::string(page_html()), "/* STYLE */", style_css());
  page = replace_all(std::move(page), "/* SCRIPT */", script);
  return replace_all(std::move(page), "/* DATA */", data);
}

}  // namespace tp_plan
