#include "exports/expert_library.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cost/frameworks/target.hpp"
#include "planner/fast_settings.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {

std::string expert_library_package(const Plan& plan, int deepep_version) {
  const Dispatcher dispatcher = dispatcher_of(plan);
  if (dispatcher == Dispatcher::HybridEp) return "DeepEP from its branch hybrid-ep";
  return dispatcher == Dispatcher::DeepEp ? fmt::format("DeepEP {}", deepep_version) : "";
}

std::map<std::string, std::string> expert_library_environment(const Plan& plan) {
  if (dispatcher_of(plan) != Dispatcher::HybridEp) return {};
  const int domain = plan.cluster.links[0].devices;
  const int ranks = std::min(domain, plan.layout.ep * plan.layout.expert_tp);
  return {{"NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN", std::to_string(ranks)},
          {"USE_MNNVL", domain > host_size(plan.cluster) ? "1" : "0"}};
}

}  // namespace tp_plan
