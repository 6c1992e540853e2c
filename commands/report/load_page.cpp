#include "commands/report/load_page.hpp"

#include <nlohmann/json.hpp>

#include "commands/common/deployment_text.hpp"
#include "commands/plan/load/json.hpp"
#include "commands/plan/load/text.hpp"
#include "commands/report/data.hpp"
#include "commands/report/page.hpp"
#include "exports/export_plan.hpp"
#include "io/plain_text.hpp"

namespace tp_plan {
namespace {

Json described_deployment(const ServingCandidate& candidate) {
  Json entry = deployment_document(candidate);
  entry["description"] = describe_deployment(candidate.plan);
  entry["users"] = candidate.plan.load.users;
  return entry;
}

bool is_same_deployment(const ServingPlan& one, const ServingPlan& other) {
  return describe_deployment(one) == describe_deployment(other) &&
         one.decode.limits == other.decode.limits && one.load.rate == other.load.rate;
}

}  // namespace

std::string load_report_page(const ServingCandidate& subject,
                             const std::optional<LoadOutcome>& search) {
  const ServingPlan& plan = subject.plan;
  const std::string limits = latency_limits_text(plan.limits);
  Json data = described_deployment(subject);
  data.update({{"title", plain_line(deployment_title(plan))},
               {"job", plain_text(requests_text(plan) + "Under " + arrivals_text(plan.load) +
                                  (limits.empty() ? "" : ", with " + limits))},
               {"candidates", Json::array()},
               {"front", Json::array()},
               {"verdict", ""}});
  if (plan.limits.token_s) data["token_limit_s"] = *plan.limits.token_s;
  if (plan.limits.percentile) data["percentile"] = *plan.limits.percentile;
  bool is_listed = false;
  if (search) {
    for (const ServingCandidate& each : search->ranked) {
      if (!each.prediction.fits) continue;
      const bool is_plan = is_same_deployment(each.plan, plan);
      data["candidates"].emplace_back(described_deployment(each))["chosen"] = is_plan;
      if (is_plan) data["verdict"] = binding_text(each, search->seeks_rate);
      is_listed = is_listed || is_plan;
    }
    for (const ServingCandidate& each : search->front)
      data["front"].push_back(described_deployment(each));
    data["ways"] = ways_text(*search);
  }
  if (!is_listed && subject.prediction.fits)
    data["candidates"].emplace_back(described_deployment(subject))["chosen"] = true;
  const Target& target = plan.decode.server.target;
  data["launch"] = launch_json(target, [&] { return export_plan(plan, target.name); });
  return page_of({deployment_js(), launch_js()}, data);
}

}  // namespace tp_plan
