#include "planner/search/strategies/solver.hpp"

#include <random>

#include "core/arithmetic.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "planner/search/strategies/formulation.hpp"
#include "support/support.hpp"

namespace tp_plan::testing {
namespace {

/// The cost of every allowed choice.
std::vector<Cost> brute_force(const Problem& problem) {
  std::vector<Cost> costs;
  std::vector<int> values(problem.domain_sizes.size());
  for (int place = 0; place < length(values);) {
    if (const Cost cost = problem.cost_of(values); cost.allowed()) costs.push_back(cost);
    for (place = 0; place < length(values) && ++values[place] == problem.domain_sizes[place];
         ++place)
      values[place] = 0;
  }
  return costs;
}

/// Holds the solver against brute force at each limit where the answer changes, and just below it.
int check_whole_front(const Problem& problem) {
  std::vector<Cost> costs = brute_force(problem);
  std::ranges::sort(costs, {},
                    [](const Cost& cost) { return std::pair(cost.seconds, cost.bytes); });
  Solver solver(problem);
  double limit = 1e30;
  int points = 0;
  for (const Cost& cost : costs) {
    if (cost.bytes > limit) continue;
    for (const double tried : {limit, cost.bytes}) {
      const Solution solution = solver.fastest_within(tried).value_or(Solution{{}, kForbidden});
      CHECK(solution.cost.seconds == about(cost.seconds));
      CHECK(solution.cost.bytes <= tried);
    }
    limit = cost.bytes - 1;
    ++points;
  }
  CHECK_FALSE(solver.fastest_within(limit).has_value());
  CHECK(solver.exact());
  return points;
}

Problem random_problem(unsigned seed, int variables, int edges) {
  std::mt19937 random(seed);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  Problem problem;
  for (int variable = 0; variable < variables; ++variable)
    problem.domain_sizes.push_back(1 + below(4));
  for (int edge = 0; edge < edges; ++edge) {
    const std::vector ends{below(variables), below(variables)};
    std::vector<Cost> costs(static_cast<std::size_t>(problem.domain_sizes[ends[0]]) *
                            problem.domain_sizes[ends[1]]);
    for (Cost& cost : costs)
      cost = below(25) == 0 ? kForbidden : Cost{1.0 + below(50), 1.0 * below(50)};
    problem.terms.emplace_back(ends, std::move(costs));
  }
  return problem;
}

TEST_CASE("a point that no trade-off between time and memory would pick is still found") {
  Solver solver({{3}, {{{0}, {{1, 10}, {9, 6}, {10, 0}}}}});
  CHECK(solver.fastest_within(7).value_or(Solution{}).values == std::vector{1});
}

TEST_CASE("the solver equals brute force on random problems, at every memory limit") {
  int points = 0;
  for (unsigned seed = 0; seed < 150; ++seed) {
    CAPTURE(seed);
    points += check_whole_front(random_problem(seed, 8, 11));
  }
  CHECK(points > 500);
}

TEST_CASE("a warm start does not change the cost of any solution") {
  int changed = 0;
  for (unsigned seed = 0; seed < 150; ++seed) {
    CAPTURE(seed);
    Problem problem = random_problem(seed, 8, 11);
    Solver relaxed(problem);
    const Cost before = relaxed.best_at_price(1).value_or(Solution{{}, kForbidden}).cost;
    std::vector<Cost> first_forbidden(problem.domain_sizes[0]);
    first_forbidden[0] = kForbidden;
    problem.terms.emplace_back(std::vector{0}, std::move(first_forbidden));

    const auto cold = Solver(problem).best_at_price(1);
    const auto warm = Solver(problem, kMaxBucketEntries, &relaxed).best_at_price(1);
    REQUIRE(warm.has_value() == cold.has_value());
    if (!warm || !cold) continue;
    CHECK(warm->values[0] != 0);
    CHECK(warm->cost.seconds + warm->cost.bytes == about(cold->cost.seconds + cold->cost.bytes));
    if (cold->cost.seconds != before.seconds) ++changed;
  }
  CHECK(changed > 10);
}

TEST_CASE("the solver equals brute force on small graphs, at every memory limit") {
  const Graph residual = graph_from(R"({"dims": {"hidden": 1024, "ffn": 3000},
      "inputs": {"x": {"dims": ["batch", "hidden"]}},
      "parameters": {"g": {"dims": ["hidden"]}, "w": {"dims": ["hidden", "hidden"]}},
      "ops": [{"name": "norm", "op": "rms_norm", "inputs": ["x", "g"]},
              {"name": "mixed", "op": "linear", "inputs": ["norm", "w"]},
              {"name": "sum", "op": "add", "inputs": ["norm", "mixed"]}]})");
  const Graph chain = graph_from(R"({"dims": {"hidden": 1024, "ffn": 3000},
      "inputs": {"x": {"dims": ["batch", "hidden"]}},
      "parameters": {"u": {"dims": ["ffn", "hidden"]}, "v": {"dims": ["hidden", "ffn"]}},
      "ops": [{"name": "up", "op": "linear", "inputs": ["x", "u"]}, {"name": "down", "op": "linear", "inputs": ["up", "v"]}]})");
  for (const auto& [graph, layout] :
       {std::pair{residual, Layout{2, {4}}}, std::pair{chain, Layout{1, {2, 4}}}}) {
    const Plan plan = empty_plan(graph, load_cluster("a100:8"), {}, {1, 4096, DType::Bf16}, layout);
    const Pins pins;
    CHECK(check_whole_front(Formulation(plan, pins, list_choices(plan, pins)).problem()) > 1);
  }
}

TEST_CASE("a graph too wide for the cap is still solved, and says that it may not be optimal") {
  const Problem problem = random_problem(4, 9, 30);
  Solver capped(problem, 16);
  const Solution solution = capped.fastest_within(1e30).value_or(Solution{{}, kForbidden});
  CHECK_FALSE(capped.exact());
  REQUIRE(solution.cost.allowed());
  CHECK(solution.cost.seconds == problem.cost_of(solution.values).seconds);
}

}  // namespace
}  // namespace tp_plan::testing
