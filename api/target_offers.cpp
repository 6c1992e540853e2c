#include "api/target_offers.hpp"

#include <fmt/format.h>

#include "api/launchable.hpp"
#include "api/sizing.hpp"
#include "cost/targets.hpp"
#include "exports/export_plan.hpp"
#include "planner/search/pin_checks.hpp"

namespace tp_plan {
namespace {

/// Beyond that, a search for each target would keep the answer waiting for seconds.
constexpr int kMostOfferedDevices = 256;

TargetOffer offer_of(const std::string& target, SearchRequest request) {
  TargetOffer offer{target};
  if (const auto obstacle = job_obstacle(request.graph, request.workload, target)) {
    offer.obstacle = std::string("cannot express it: ") + obstacle->what();
    return offer;
  }
  if (request.cluster.devices > kMostOfferedDevices) {
    offer.obstacle = fmt::format("above {} devices, only --target {} searches for it",
                                 kMostOfferedDevices, target);
    return offer;
  }
  request.cluster = running(std::move(request.cluster), {.name = target});
  try {
    check_target_pins(request);
    offer.best = fastest_fit_on_all_or_round_count(request);
    if (auto narrowing = offer.best ? narrowed_for_export(request, *offer.best) : std::nullopt)
      offer.best = std::move(narrowing->best);
    if (const auto left = offer.best ? launch_obstacle(offer.best->plan, target) : std::nullopt)
      offer.obstacle = left->what();
    if (!offer.best) {
      offer.obstacle =
          request.goal.has_limits() ? "nothing fits and keeps the limits" : "nothing fits";
    }
  } catch (const InputError& error) {  // the pins do not suit it
    offer.obstacle = problem_of(error);
  }
  return offer;
}

}  // namespace

std::vector<TargetOffer> common_target_offers(const SearchRequest& request,
                                              const Reporter& reporter) {
  using Names = std::vector<std::string>;
  std::vector<TargetOffer> offers;
  for (const std::string& target : request.workload.inference
                                       ? Names{"vllm", "trtllm"}
                                       : Names{"megatron", "torchtitan", "deepspeed"}) {
    reporter.progress("planning for " + target);
    offers.push_back(offer_of(target, request));
  }
  return offers;
}

}  // namespace tp_plan
