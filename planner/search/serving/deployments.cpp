#include "planner/search/serving/deployments.hpp"
#include "models/drafting.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <set>

#include "core/arithmetic.hpp"
#include "planner/confidence.hpp"
#include "planner/obstacles.hpp"
#include "planner/search/layouts.hpp"
#include "planner/search/pin_checks.hpp"
#include "planner/search/serving/batches.hpp"
#include "planner/search/serving/weight_bytes.hpp"
#include "planner/search/strategies/inner_search.hpp"
#include "planner/search/training/smaller_layouts.hpp"
#include "planner/search/variant.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

/// Strategies and stages are chosen for this many sequences a replica, where throughput is sought.
constexpr int kBusyBatch = 64;

/// The tp meshes to try. Where tp does not divide the KV heads, one axis splits the KV heads as far
/// as it can, and a second splits the query heads of each group.
std::set<std::vector<int>> serving_meshes(const Graph& graph, int tp) {
  if (tp == 1) return {{}};
  std::set<std::vector<int>> meshes = {{tp}};
  for (const Operator& op : graph.ops) {
    if (!op.has_heads()) continue;
    const auto common =
        static_cast<int>(std::gcd(graph.dims[graph.tensors[op.inputs[0]].dims[2]].size, tp));
    if (common > 1 && common < tp) meshes.insert({common, tp / common});
  }
  return meshes;
}

/// Whether a plan that leaves devices idle may have this mesh of experts: it shares them out
/// evenly, or splits them in one way only over a node or two.
bool is_usual_mesh(const Layout& layout, const SearchRequest& request) {
  constexpr int kTwoNodes = 16;
  if (request.pins.ep || request.pins.expert_tp ||
      (std::min(layout.ep, layout.expert_tp) == 1 && layout.ep * layout.expert_tp <= kTwoNodes))
    return true;
  const Graph& graph = request.graph;
  return std::ranges::all_of(graph.ops, [&](const Operator& op) {
    if (op.kind != OpKind::Experts) return true;
    const Shape matrices = graph.shape_of(graph.tensors[op.inputs[kFirstExpertMatrix]].dims);
    return matrices[0] % layout.ep == 0 && matrices[1] % layout.expert_tp == 0;
  });
}

class Lister {
 public:
  Lister(const Scope& scope, Listing listing, Deployments& result, const Reporter& reporter)
      : scope_(scope),
        request_(scope.request),
        pins_(request_.pins),
        listing_(listing),
        result_(result),
        reporter_(reporter),
        hardware_(request_.cluster),
        weights_(request_),
        most_stages_(total_layers(request_.graph) - drafting_layers(request_.graph)) {}

  void run() && {
    const int devices = request_.cluster.devices;
    check_degrees(devices, pins_, request_.may_idle);
    check_pipeline(most_stages_, pins_);
    for (int tp = pins_.tp.value_or(1); tp <= pins_.tp.value_or(devices); ++tp) {
      if (devices % tp != 0 && (!request_.may_idle || !is_usual_tp(tp, request_))) continue;
      if (!request_.target->rules.any_layout) {
        add_mesh(conventional_mesh(request_.graph, request_.target, tp));
        continue;
      }
      for (const std::vector<int>& axes : serving_meshes(request_.graph, tp)) add_mesh(axes);
    }
    if (has_layout_) return;
    if (!refusal_.empty()) fail_for_target(refusal_, request_);
    throw InputError("no layout is possible: " + obstacle_, "pin less, or use fewer devices");
  }

 private:
  [[nodiscard]] int usual_batch(int dp) const {
    if (!request_.goal.searches_batch)
      return static_cast<int>(ceil_div(request_.workload.global_batch, dp));
    return request_.goal.objective == Objective::Latency ? 1 : kBusyBatch;
  }

  /// The values of dp to try, best first: the most replicas that each get a sequence, then fewer,
  /// and last those at which some replicas only hold experts.
  [[nodiscard]] std::vector<int> replica_counts(const Layout& grid) const {
    const int replica = grid.tp() * grid.pp;
    const int most = request_.cluster.devices / replica;
    const bool may_idle =
        request_.may_idle && is_usual_tp(grid.tp(), request_) && is_usual_pp(grid.pp, request_);
    const auto least = static_cast<int>(
        ceil_div(may_idle ? scope_.least_devices : request_.cluster.devices, replica));
    const int busy =
        request_.goal.searches_batch ? most : std::min(most, request_.workload.global_batch);
    std::vector<int> counts;
    for (int dp = busy; dp >= least; --dp) counts.push_back(dp);
    // Replicas without a sequence are useless if devices may idle, unless they hold experts.
    if (!request_.may_idle || pins_.dp || request_.graph.has_experts()) {
      for (int dp = std::max(busy + 1, least); dp <= most; ++dp) counts.push_back(dp);
    }
    std::erase_if(counts, [&](int dp) { return pins_.dp.value_or(dp) != dp; });
    return counts;
  }

  /// `grid` with each mesh of experts that the target accepts.
  std::vector<Layout> meshes_on(const Layout& grid) {
    if (std::string own = target_obstacle(request_.graph, request_.target, request_.workload, grid);
        !own.empty() && !pins_.was_run) {
      refusal_ = std::move(own);
      return {};
    }
    Layout pinned = grid;
    pinned.ep = pins_.ep.value_or(1);
    pinned.expert_tp = pins_.expert_tp.value_or(1);
    if (std::string own = expert_obstacle(request_.graph, pinned); !own.empty())
      obstacle_ = std::move(own);
    std::vector<Layout> meshes = expert_meshes(grid, request_);
    std::erase_if(meshes, [&](const Layout& layout) {
      if (std::string rule = launch_rule_against(layout, false, request_); !rule.empty()) {
        refusal_ = std::move(rule);
        return true;
      }
      std::string own = serving_obstacle(request_.graph, layout);
      if (own.empty()) return false;
      obstacle_ = std::move(own);
      return true;
    });
    return meshes;
  }

  /// The layouts on these tp axes, with each pp and mesh of experts.
  std::vector<Layout> layouts_on(const std::vector<int>& axes) {
    std::vector<Layout> layouts;
    Layout grid{1, axes};
    const int most_pp = std::min(most_stages_, request_.cluster.devices / grid.tp());
    for (grid.pp = 1; grid.pp <= most_pp; ++grid.pp) {
      if (pins_.pp.value_or(grid.pp) != grid.pp) continue;
      std::set<std::pair<int, int>> seen;
      for (const int dp : replica_counts(grid)) {
        grid.dp = dp;
        grid.pipelines_inside = orders_pipelines_inside(request_.target, grid);
        const bool is_full = grid.devices() == request_.cluster.devices;
        for (const Layout& layout : meshes_on(grid)) {
          if ((is_full || is_usual_mesh(layout, request_)) &&
              seen.emplace(layout.ep, layout.expert_tp).second)
            layouts.push_back(layout);
        }
        // On mixed GPUs, dp decides which kind of GPU each stage gets, so every dp is listed.
        if (!request_.cluster.groups.empty()) seen.clear();
        if (!seen.empty() && !request_.graph.has_experts()) break;
      }
    }
    return layouts;
  }

  void keep_listed(std::vector<Layout>& layouts) const {
    const auto bytes = [&](const Layout& layout) { return weights_.on_a_rank(layout); };
    const double most_bytes =
        listing_ == Listing::ThatMayFit
            ? MemoryBudget(request_.platform(), {}).most_bytes(hardware_.strongest().device)
            : bytes(std::ranges::min(layouts, {}, bytes));
    std::erase_if(layouts, [&](const Layout& layout) { return bytes(layout) > most_bytes; });
  }

  void add_mesh(const std::vector<int>& axes) {
    std::vector<Layout> layouts = layouts_on(axes);
    if (layouts.empty()) return;
    keep_listed(layouts);
    if (layouts.empty()) {
      has_layout_ = true;
      return;
    }
    reporter_.progress(fmt::format("searching strategies on mesh {}", ++result_.solved));
    // Solve for one replica that holds all experts, so that the strategies do not depend on the
    // other pins.
    Layout alone{1, axes};
    if (request_.graph.has_experts()) alone.expert_tp = alone.tp();
    Workload workload = request_.workload;
    workload.global_batch = usual_batch(request_.cluster.devices / alone.tp());
    InnerSearch inner(request_,
                      empty_plan(request_.graph, request_.cluster, request_.target, workload,
                                 batched(alone, workload, request_.target, workload.global_batch)));
    if (!inner.obstacle().empty()) {
      obstacle_ = inner.obstacle();
      return;
    }
    const std::optional<Solution> fastest = inner.solver({}).fastest_within(INFINITY);
    result_.exact = result_.exact && inner.exact();
    if (!fastest) return;
    Plan solved = inner.plan_for(*fastest);
    std::map<std::tuple<int, int, int, const Cluster*>, std::shared_ptr<LayerCosts>> known;
    for (const Layout& layout : layouts) {
      StageCosts stages;
      for (int stage = 0; stage < layout.pp; ++stage) {
        const Cluster& part = *hardware_.of_stages(layout)[stage];
        std::shared_ptr<LayerCosts>& costs =
            known[{layout.ep, layout.expert_tp, layout.plain_stage(1).expert_gap, &part}];
        if (!costs) {
          solved.cluster = part;
          costs = std::make_shared<LayerCosts>(solved, layout);
        }
        stages.push_back(costs);
      }
      add(layout, stages);
    }
  }

  void add(const Layout& layout, const StageCosts& costs) {
    std::vector<Deployment>& list = result_.all;
    const int batch = usual_batch(layout.dp);
    Deployment quick(scope_, costs, layout, Balance::Time, batch);
    if (std::string rule =
            !request_.target->rules.any_layout && !pins_.was_run ? quick.refusal() : "";
        !rule.empty()) {
      refusal_ = std::move(rule);
      return;
    }
    has_layout_ = true;
    list.push_back(std::move(quick));
    if (layout.pp == 1 || !request_.target->rules.any_layout) return;
    Deployment roomy(scope_, costs, layout, Balance::Memory, batch);
    if (roomy.layout() != list.back().layout()) list.push_back(std::move(roomy));
  }

  const Scope& scope_;
  const SearchRequest& request_;
  const Pins& pins_;
  Listing listing_;
  Deployments& result_;
  const Reporter& reporter_;
  Hardware hardware_;
  WeightBytes weights_;
  int most_stages_;  // layers that draft count as one with the head
  bool has_layout_ = false;
  std::string obstacle_ = "the pins leave more stages than the model has layers";
  std::string refusal_;  // why the target refused a layout, if it did
};

}  // namespace

void Deployments::drop_flawed() {
  for (const auto has_flaw : {&Deployment::cuts_scale_blocks, &Deployment::has_needless_replicas}) {
    const auto does_without = [&](const Deployment& each) {
      return !(each.*has_flaw)() && each.estimate(each.least_batch()).spare_bytes >= 0;
    };
    if (std::ranges::any_of(all, does_without)) std::erase_if(all, std::mem_fn(has_flaw));
  }
}

void add_deployments(const Scope& scope, Listing listing, Deployments& deployments,
                     const Reporter& reporter) {
  Lister(scope, listing, deployments, reporter).run();
}

}  // namespace tp_plan
