#include "commands/plan/target_offers.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "commands/plan/outcome.hpp"
#include "commands/plan/request.hpp"
#include "core/arithmetic.hpp"
#include "cost/frameworks/targets.hpp"
#include "exports/export_plan.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

TargetOffer offer_of(const std::string& target, SearchRequest request) {
  TargetOffer offer{target};
  try {
    plan_for_target(request, target);
    offer.best = fastest_fit(request);
    if (!offer.best) {
      offer.obstacle =
          request.goal.has_limits() ? "nothing fits and keeps the limits" : "nothing fits";
    }
  } catch (const InputError& error) {  // The workload or the pins do not suit this target.
    offer.obstacle = problem_of(error);
    if (offer.obstacle.starts_with(target + " ")) offer.obstacle.erase(0, target.size() + 1);
  }
  return offer;
}

/// On AMD's GPUs torchtitan comes first, as it needs nothing there but PyTorch for ROCm.
std::vector<std::string> common_targets(const SearchRequest& request) {
  const bool serves = request.workload.inference.has_value();
  const bool is_amd = request.cluster.device.is_amd();
  if (serves)
    return is_amd ? std::vector<std::string>{"vllm"} : std::vector<std::string>{"vllm", "trtllm"};
  std::vector<std::string> targets = {"megatron", "torchtitan", "deepspeed"};
  if (is_amd) std::swap(targets[0], targets[1]);
  // People fine-tune with it on one machine, and its replicas cannot split a model any further.
  if (request.cluster.devices <= host_size(request.cluster)) targets.emplace_back("transformers");
  return targets;
}

}  // namespace

std::string usual_target(const SearchRequest& request, const Reporter& reporter) {
  const Cluster& cluster = request.cluster;
  const Workload& workload = request.workload;
  if (workload.has_reference || workload.mean_len) {
    reporter.note(fmt::format("only transformers has {}, so this plan is for --target transformers",
                              workload.has_reference ? "--reference-model" : "--mean-len"));
    return "transformers";
  }
  if (!cluster.device.is_amd()) return "native";
  const std::vector<std::string> targets = common_targets(request);
  const auto able = std::ranges::find_if(targets, [&](const std::string& name) {
    return !workload_obstacle(request.graph, request.workload, cluster,
                              fitted_target({.name = name}, cluster));
  });
  // Without a trainer that can launch it the job is still priced. A server's obstacle is reported.
  std::string target = request.workload.inference ? targets[0] : "generic";
  if (able != targets.end()) target = *able;
  reporter.note(fmt::format(
      "tp-plan's own backend does not run on AMD's GPUs, so this plan is for --target {}", target));
  return target;
}

OfferSearch::OfferSearch(const SearchRequest& request)
    : targets_(common_targets(request)),
      offers_(targets_.size()),
      work_(length(targets_), length(targets_),
            [this, request](int index) { offers_[index] = offer_of(targets_[index], request); }) {}

std::vector<TargetOffer> OfferSearch::finish(const Reporter& reporter) && {
  reporter.progress("planning for " + join(targets_));
  work_.finish();
  return std::move(offers_);
}

}  // namespace tp_plan
