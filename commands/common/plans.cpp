#include "commands/common/plans.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cost/frameworks/target.hpp"
#include "models/graph_reader.hpp"
#include "models/inference.hpp"
#include "planner/plan_file.hpp"
#include "planner/search/scopes.hpp"

namespace tp_plan {

SharedTarget target_on(const Cluster& cluster, const Software& software, const std::string& where) {
  SharedTarget target = fitted_target(software, cluster);
  if (!target->traits.own_backend && !target->traits.wraps_module &&
      cluster.device.kind == DeviceKind::Cpu)
    throw InputError(fmt::format("{}: {} runs on GPUs, and {} has CPU ranks", where, software.name,
                                 cluster.name),
                     "name a cluster of GPUs, or plan for native");
  return target;
}

Plan load_plan(const Input& file) { return read_plan(file.json()); }

Plan on_cluster(Plan plan, Cluster cluster) {
  if (cluster.devices > plan.cluster.devices && cluster.device.kind == DeviceKind::Gpu)
    cluster = on_same_hosts(cluster, plan.cluster.devices);
  if (cluster.devices != plan.cluster.devices) {
    throw InputError(fmt::format("cluster {}: devices: is {}, but the plan is for {}", cluster.name,
                                 cluster.devices, plan.cluster.devices),
                     "use a cluster of the same size, or plan again");
  }
  if (cluster.device.kind == DeviceKind::Cpu && plan.cluster.device.kind == DeviceKind::Gpu)
    plan.workload.set_precision(DType::Fp32);
  if (const auto fault = workload_fault(plan.graph, cluster, plan.workload)) {
    throw InputError(fmt::format("cluster {}: {}", cluster.name, fault->problem),
                     "plan again for this cluster");
  }
  plan.target = target_on(cluster, software_of(plan.target), "the plan's target");
  if (const auto fault = platform_fault(plan.graph, {cluster, plan.target}, plan.workload))
    throw InputError(fmt::format("cluster {}: {}", cluster.name, fault->problem), fault->remedy);
  plan.cluster = std::move(cluster);
  plan.offered_devices = 0;
  return plan;
}

Plan for_native(Plan plan, const Reporter& reporter) {
  if (plan.target->traits.own_backend) return plan;
  reporter.note(
      fmt::format("this plan is for {0}, and is lowered again for native: the same "
                  "sharding, but times and memory that say nothing about {0}",
                  plan.target->title));
  plan.target = {};
  plan.workload.has_reference = false;  // The backend's loss is always the cross-entropy.
  // The graph is read again, because the target may have padded its vocabulary.
  Graph graph = read_graph({*plan.graph.document, plan.graph.name});
  if (plan.workload.inference) graph = for_inference(std::move(graph), "the plan");
  plan.graph = std::move(graph);
  return with_layout(plan, plan.cluster, plan.workload, plan.layout);
}

}  // namespace tp_plan
