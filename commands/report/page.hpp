#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "commands/compare/comparison.hpp"
#include "exports/launch.hpp"
#include "planner/search/search.hpp"

namespace tp_plan {

struct ReportSubject {
  const Plan& plan;
  Prediction prediction;
  std::string title;
  std::string workload;  // lines of prose, as is `basis`
  std::string basis{};
  std::vector<Candidate> rivals{};  // best first; the plan itself may be among them
  std::optional<Comparison> comparison{};
};

/// The best plans for the request. Empty, with a note, if the search refuses it, as it may for a
/// plan file that was edited.
std::vector<Candidate> find_rivals(SearchRequest request, const Reporter& reporter);

/// One HTML page that needs no other file.
std::string report_page(const ReportSubject& subject);

/// The page on which these scripts draw their sections from `document`.
std::string page_of(const std::vector<std::string_view>& sections, const Json& document);

/// The launch that `write` gives, or its obstacle. Null unless the target has an export.
Json launch_json(const Target& target, const std::function<Launch()>& write);

}  // namespace tp_plan
