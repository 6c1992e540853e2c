#include "commands/common/metrics.hpp"

#include "planner/sample_lengths.hpp"

namespace tp_plan {

double throughput(const Plan& plan, double step_time_s) {
  const Workload& workload = plan.workload;
  if (!workload.inference) return real_tokens(workload) / step_time_s;
  return static_cast<double>(workload.inference->output_len * workload.global_batch) / step_time_s;
}

double flops_per_device(const Plan& plan, double step_time_s) {
  // Neither padding nor the keys of other samples count as work.
  if (const auto mean = plan.workload.mean_len) {
    Graph graph = plan.graph;
    graph.dims[kBatchDim].size = 1;
    graph.dims[kSeqDim].size = *mean;
    return training_flops(graph) / static_cast<double>(*mean) * throughput(plan, step_time_s) /
           plan.cluster.devices;
  }
  return plan.flops_per_step() / (step_time_s * plan.cluster.devices);
}

double peak_flops(const Plan& plan) {
  const Cluster& cluster = plan.cluster;
  const auto peak_of = [&](const auto& part) {
    const DType precision = plan.workload.precision();
    const DType used = part.device.computes_in(precision) ? precision : plan.workload.dtype;
    return part.devices * part.device.peak_flops[ordinal(used)];
  };
  double peak = cluster.groups.empty() ? peak_of(cluster) : 0;
  for (const auto& group : cluster.groups) peak += peak_of(group);
  return peak / cluster.devices / ranks_per_core(cluster.devices, cluster.host_cores);
}

double utilisation(const Plan& plan, double step_time_s) {
  return flops_per_device(plan, step_time_s) / peak_flops(plan);
}

}  // namespace tp_plan
