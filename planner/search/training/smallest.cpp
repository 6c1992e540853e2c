#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <exception>
#include <map>
#include <set>
#include <utility>

#include "planner/obstacles.hpp"
#include "planner/search/layouts.hpp"
#include "planner/search/serving/search.hpp"
#include "planner/search/stage_memories.hpp"
#include "planner/search/strategies/inner_search.hpp"
#include "planner/search/training/bounds.hpp"
#include "planner/search/training/smaller_layouts.hpp"
#include "planner/search/training/stages.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

std::int64_t excess_of(const Candidate& candidate) {
  return -candidate.prediction.fullest_stage().spare_bytes();
}

/// A plan that overflows the host comes after any that does not.
bool is_smaller(const Candidate& one, const Candidate& other) {
  return std::pair(!one.prediction.fits_hosts(), excess_of(one)) <
         std::pair(!other.prediction.fits_hosts(), excess_of(other));
}

/// The plan with the least memory for these strategies: the most ZeRO, the schedule with the fewest
/// micro-batches in flight, and stages balanced by memory. There is none if it cannot beat `rival`.
std::optional<Candidate> leanest(Plan plan, const SearchRequest& request,
                                 const std::optional<Candidate>& rival, std::string& obstacle) {
  const auto refuses = [&](const std::string& rule) {
    if (rule.empty()) return false;
    obstacle = fmt::format("{} refuses it: {}", request.target->label(), rule);
    return true;
  };
  std::vector<Layout> arrangements = replica_arrangements(plan.layout, request);
  std::erase_if(arrangements, [&](const Layout& each) {
    return refuses(launch_rule_against(each, plan.sequence_parallel(), request));
  });
  if (arrangements.empty()) return std::nullopt;
  Layout layout = std::ranges::max(
      arrangements, {}, [](const Layout& each) { return std::pair(each.zero, each.zero_shards); });
  const std::vector<ScheduleChoice> schedules =
      schedules_for(layout, total_layers(request.graph), request);
  if (schedules.empty()) {
    refuses("no schedule suits its settings");
    return std::nullopt;
  }
  schedules.front().apply_to(layout);
  plan.layout = layout;
  WorkProfile work(plan, layout, plan.cluster);
  const StateProfile state = profile_state(plan, std::array{&std::as_const(plan).cluster})[0];
  const LayerKinds layers(plan.graph);
  const std::vector<StageProfile> profiles(layout.pp, {&work, &state});
  plan.layout.chunks =
      StagePlanner(layers, layout, false, profiles, request.pins.recompute, request.target)
          .smallest();
  if (!request.pins.was_run && refuses(target_refusal(plan))) return std::nullopt;
  StageMemories memories(plan);
  if (rival && rival->prediction.fits_hosts()) {
    for (int stage = 0; stage < layout.pp; ++stage) {
      if (-memories.of(stage).spare_bytes() >= excess_of(*rival)) return std::nullopt;
    }
  }
  return evaluate_memory(plan, memories, request.headroom);
}

/// The plan with each possible form of cp, and with its experts on the fewest and on the most
/// ranks.
std::vector<Plan> lean_forms(const Plan& solved, Layout layout, const SearchRequest& request,
                             std::string& obstacle) {
  const Cluster cluster = on_same_hosts(request.cluster, layout.devices());
  std::vector<Plan> plans;
  for (const ContextExchange exchange : context_exchanges(layout.cp, request)) {
    layout.cp_exchange = exchange;
    const std::vector<Layout> meshes = expert_meshes(layout, request);
    if (meshes.empty()) continue;
    Plan narrowest = with_layout(solved, cluster, request.workload, meshes.front());
    if (const std::string own = plan_obstacle(narrowest); !own.empty()) {
      obstacle = fmt::format("at tp={} and cp={}, {}", layout.tp(), layout.cp, own);
      continue;
    }
    plans.push_back(std::move(narrowest));
    const Layout widest = std::ranges::max(meshes, {}, &Layout::ep);
    if (widest != meshes.front())
      plans.push_back(with_layout(solved, cluster, request.workload, widest));
  }
  return plans;
}

/// The layouts on more than half of the scope's devices. If there are none, those on the largest
/// count that has any.
std::vector<Layout> widest_layouts(const Scope& scope) {
  std::exception_ptr refusal;
  std::vector<Layout> layouts = full_layouts(scope, refusal);
  for (const CountRange& counts : smaller_counts(scope)) {
    if (!layouts.empty() && 2 * counts.most <= scope.request.cluster.devices) break;
    std::ranges::move(smaller_layouts(scope.request, counts, [](const Layout&) { return true; }),
                      std::back_inserter(layouts));
  }
  if (layouts.empty()) std::rethrow_exception(refusal);
  return layouts;
}

/// For each tp mesh, pp and cp, the layout with the lowest bound on memory. The most promising come
/// first.
std::vector<Layout> lean_layouts(const Scope& scope, const MemoryBound& bound) {
  std::map<std::tuple<std::vector<int>, int, int>, Layout> kinds;
  for (const Layout& layout : widest_layouts(scope)) {
    Layout& known = kinds.try_emplace({layout.tp_axes, layout.pp, layout.cp}, layout).first->second;
    if (bound.least_bytes(layout) < bound.least_bytes(known)) known = layout;
  }
  std::vector<Layout> layouts;
  layouts.reserve(kinds.size());
  for (const auto& [kind, layout] : kinds) layouts.push_back(layout);
  std::ranges::stable_sort(layouts, {}, [&](const Layout& layout) {
    return std::pair(layout.tp_axes.size() > 1, bound.least_bytes(layout));
  });
  return layouts;
}

/// Solutions that hold a little more memory than the smallest. They may need much less workspace,
/// which the solver does not count.
std::vector<Solution> solutions_near(const Solution& least, Solver& solver) {
  constexpr int kFrontSamples = 10;
  std::vector<Solution> solutions;
  for (int halving = 0; halving < kFrontSamples; ++halving) {
    if (auto near = solver.fastest_within(least.cost.bytes * (1 + std::ldexp(1, -halving))))
      solutions.push_back(*std::move(near));
  }
  return solutions;
}

/// Replaces `smallest` if the scope has a plan with more to spare.
void find_smaller(const Scope& scope, std::optional<Candidate>& smallest) {
  const SearchRequest& request = scope.request;
  const std::int64_t capacity = strongest_of(request.cluster).device.memory_bytes;
  constexpr int kMostTried = 12;  // layouts with one tp axis, and as many again with two
  const MemoryBound bound(request);
  std::string obstacle =
      "--sequence-parallel contradicts the other pins, or there are fewer tokens than tp ranks";
  std::map<bool, int> tried;
  for (const Layout& layout : lean_layouts(scope, bound)) {
    int& count = tried[layout.tp_axes.size() > 1];
    if (smallest &&
        (count >= kMostTried ||
         bound.least_bytes(layout) >= static_cast<double>(capacity + excess_of(*smallest))))
      continue;
    InnerSearch inner(request, layout.tp_axes, micro_batch_of(layout, request.workload));
    if (!inner.obstacle().empty()) {
      obstacle = inner.obstacle();
      continue;
    }
    // Another framework has just one choice of strategies for each setting of sequence parallelism.
    const bool is_free = request.target->rules.any_layout;
    Solver& solver = inner.solver(is_free ? request.pins.sequence_parallel : inner.modes().back());
    const std::optional<Solution> least =
        is_free ? solver.smallest() : solver.fastest_within(INFINITY);
    if (!least || lean_forms(inner.plan_for(*least), layout, request, obstacle).empty()) continue;
    ++count;
    std::set<std::vector<int>> seen;
    const auto consider = [&](const Solution& solution) {
      if (!seen.insert(solution.values).second) return;
      for (Plan& plan : lean_forms(inner.plan_for(solution), layout, request, obstacle)) {
        std::optional<Candidate> candidate = leanest(std::move(plan), request, smallest, obstacle);
        if (candidate && (!smallest || is_smaller(*candidate, *smallest)))
          smallest = std::move(candidate);
      }
    };
    consider(*least);
    if (is_free && layout.tp() > 1 && count <= 2)
      std::ranges::for_each(solutions_near(*least, solver), consider);
  }
  if (!smallest) fail_unplannable(obstacle);
}

}  // namespace

Candidate smallest_plan(const SearchRequest& request) {
  const std::vector<Scope> scopes = scopes_of(request);
  if (request.workload.inference) return closest_serving_plan(scopes);
  std::optional<Candidate> smallest;
  for_each_scope(scopes, [&](const Scope& scope) { find_smaller(scope, smallest); });
  return evaluate(std::move(smallest).value().plan, request.headroom);
}

}  // namespace tp_plan
