#include "planner/serving/deployments.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <set>

#include "core/arithmetic.hpp"
#include "planner/obstacles.hpp"
#include "planner/search/inner_search.hpp"
#include "planner/search/layouts.hpp"
#include "planner/search/pin_checks.hpp"
#include "planner/serving/batches.hpp"
#include "planner/target_rules.hpp"
#include "planner/weight_storage.hpp"

namespace tp_plan {
namespace {

/// Strategies and stages are chosen for this many sequences a replica, where throughput is sought.
constexpr int kBusyBatch = 64;

/// Where tp does not divide the KV heads, a second axis splits the groups of those that it can.
std::set<std::vector<int>> serving_meshes(const Graph& graph, int tp) {
  if (tp == 1) return {{}};
  std::set<std::vector<int>> meshes = {{tp}};
  for (const Operator& op : graph.ops) {
    if (!op.attends()) continue;
    const auto common =
        static_cast<int>(std::gcd(graph.dims[graph.tensors[op.inputs[0]].dims[2]].size, tp));
    if (common > 1 && common < tp) meshes.insert({common, tp / common});
  }
  return meshes;
}

class Lister {
 public:
  Lister(const SearchRequest& request, const Reporter& reporter)
      : request_(request), pins_(request.pins), reporter_(reporter), hardware_(request.cluster) {}

  Deployments run() && {
    const int devices = request_.cluster.devices;
    check_degrees(devices, pins_);
    check_pipeline(total_layers(request_.graph), pins_);
    for (const int tp : divisors(devices)) {
      if (pins_.tp.value_or(tp) != tp) continue;
      if (request_.cluster.target) {
        add_mesh(conventional_mesh(request_.graph, tp));
        continue;
      }
      for (const std::vector<int>& axes : serving_meshes(request_.graph, tp)) add_mesh(axes);
    }
    if (by_flaws_.empty() && !refusal_.empty()) fail_for_target(refusal_, request_);
    if (by_flaws_.empty())
      throw InputError("no layout is possible: " + obstacle_, "pin less, or use fewer devices");
    const auto fits = [](const Deployment& deployment) {
      return deployment.estimate(deployment.least_batch()).spare_bytes >= 0;
    };
    note_if_idling_pays();
    for (auto& [flaws, list] : by_flaws_) {
      const bool suffices = std::ranges::any_of(list, fits);
      std::ranges::move(list, std::back_inserter(result_.all));
      if (suffices) break;
    }
    return std::move(result_);
  }

 private:
  [[nodiscard]] int usual_batch(int dp) const {
    if (!request_.goal.searches_batch)
      return static_cast<int>(ceil_div(request_.workload.global_batch, dp));
    return request_.goal.objective == Objective::Latency ? 1 : kBusyBatch;
  }

  /// A small batch can be quicker on a part of the cluster.
  void note_if_idling_pays() {
    constexpr double kWorthSaying = 0.97;
    const auto quickest = [&](bool idles) {
      std::pair best(std::numeric_limits<double>::infinity(), 0);
      for (const Deployment& deployment : by_flaws_[{false, idles}]) {
        const ServingEstimate estimate = deployment.estimate(deployment.least_batch());
        if (estimate.spare_bytes >= 0)
          best = std::min(best, {estimate.total_s, deployment.layout().dp});
      }
      return best;
    };
    if (request_.goal.searches_batch) return;
    const double busy_s = quickest(false).first;
    if (const auto [idle_s, dp] = quickest(true);
        std::isfinite(busy_s) && idle_s < kWorthSaying * busy_s)
      reporter_.note(
          fmt::format("--dp {} would serve this batch {:.0f}% sooner, and leave some devices idle",
                      dp, 100 * (1 - (idle_s / busy_s))));
  }

  /// With each pp and mesh of experts.
  std::vector<Layout> layouts_on(const std::vector<int>& axes) {
    std::vector<Layout> layouts;
    Layout grid{1, axes};
    const int rest = request_.cluster.devices / grid.tp();
    for (const int pp : divisors(rest)) {
      grid.pp = pp;
      grid.dp = rest / pp;
      if (pins_.pp.value_or(pp) != pp || pins_.dp.value_or(grid.dp) != grid.dp ||
          pp > total_layers(request_.graph))
        continue;
      if (std::string own =
              target_obstacle(request_.graph, request_.cluster, request_.workload, grid);
          !own.empty() && !pins_.was_run) {
        refusal_ = std::move(own);
        continue;
      }
      Layout pinned = grid;
      pinned.ep = pins_.ep.value_or(1);
      pinned.expert_tp = pins_.expert_tp.value_or(1);
      if (std::string own = expert_obstacle(request_.graph, pinned); !own.empty())
        obstacle_ = std::move(own);
      for (const Layout& layout : expert_meshes(grid, request_)) {
        if (!target_takes_mesh(layout, request_)) continue;
        if (std::string own = serving_obstacle(request_.graph, layout); own.empty()) {
          layouts.push_back(layout);
        } else {
          obstacle_ = std::move(own);
        }
      }
    }
    return layouts;
  }

  void add_mesh(const std::vector<int>& axes) {
    const std::vector<Layout> layouts = layouts_on(axes);
    if (layouts.empty()) return;
    reporter_.progress(fmt::format("searching strategies on mesh {}", ++result_.solved));
    // One replica with its own experts, so that the result does not depend on the other pins.
    Layout alone{1, axes};
    if (request_.graph.has_experts()) alone.expert_tp = alone.tp();
    Workload workload = request_.workload;
    workload.global_batch = usual_batch(request_.cluster.devices / alone.tp());
    InnerSearch inner(
        request_, empty_plan(request_.graph, request_.cluster, workload,
                             batched(alone, workload, request_.cluster, workload.global_batch)));
    if (!inner.obstacle().empty()) {
      obstacle_ = inner.obstacle();
      return;
    }
    const std::optional<Solution> fastest = inner.solver({}).fastest_within(INFINITY);
    result_.exact = result_.exact && inner.exact();
    if (!fastest) return;
    const Plan solved = inner.plan_for(*fastest);
    std::map<std::pair<int, int>, std::shared_ptr<LayerCosts>> known;
    for (const Layout& layout : layouts) {
      std::shared_ptr<LayerCosts>& costs = known[{layout.ep, layout.expert_tp}];
      if (!costs) costs = std::make_shared<LayerCosts>(solved, layout);
      add(layout, costs);
    }
  }

  void add(const Layout& layout, const std::shared_ptr<LayerCosts>& costs) {
    const bool has_idle_replicas =
        !request_.goal.searches_batch && layout.dp > request_.workload.global_batch;
    std::vector<Deployment>& list =
        by_flaws_[{!cut_scale_block(costs->plan()).empty(), has_idle_replicas}];
    const int batch = usual_batch(layout.dp);
    list.emplace_back(request_, costs, layout, hardware_, Balance::Time, batch);
    if (layout.pp == 1) return;
    Deployment roomy(request_, costs, layout, hardware_, Balance::Memory, batch);
    if (roomy.layout() != list.back().layout()) list.push_back(std::move(roomy));
  }

  const SearchRequest& request_;
  const Pins& pins_;
  const Reporter& reporter_;
  Hardware hardware_;
  std::map<std::pair<bool, bool>, std::vector<Deployment>> by_flaws_;
  std::string obstacle_ = "the pins leave more stages than the model has layers";
  std::string refusal_;  // the target's
  Deployments result_;
};

}  // namespace

Deployments list_deployments(const SearchRequest& request, const Reporter& reporter) {
  return Lister(request, reporter).run();
}

}  // namespace tp_plan
