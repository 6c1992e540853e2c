#include "planner/search/strategies/bucket_tree.hpp"

#include <algorithm>
#include <memory_resource>
#include <set>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

struct Ordering {
  std::vector<Bucket> buckets;
  int too_wide = -1;  // the variable to fix if the ordering had to stop
};

/// Orders the variables greedily, always eliminating the one whose bucket is smallest.
Ordering order_variables(const Problem& problem, const std::vector<int>& fixed,
                         double max_entries) {
  const std::vector<int>& sizes = problem.domain_sizes;
  std::pmr::monotonic_buffer_resource arena;
  std::pmr::vector<std::pmr::set<int>> neighbours(sizes.size(), &arena);
  const auto connect = [&](const auto& variables) {
    for (const int one : variables) {
      for (const int other : variables) {
        if (one != other && fixed[one] < 0 && fixed[other] < 0) neighbours[one].insert(other);
      }
    }
  };
  for (const Term& term : problem.terms) connect(term.variables);
  const auto entries = [&](int variable) {
    double count = sizes[variable];
    for (const int other : neighbours[variable]) count *= sizes[other];
    return count;
  };
  std::vector<int> open;
  std::vector<double> entries_of;  // only those of an eliminated variable's neighbours change
  for (int variable = 0; variable < length(sizes); ++variable) {
    if (fixed[variable] < 0) open.push_back(variable);
    entries_of.push_back(entries(variable));
  }
  Ordering ordering;
  while (!open.empty()) {
    const int variable = std::ranges::min(open, {}, [&](int other) { return entries_of[other]; });
    if (entries_of[variable] > max_entries) {
      ordering.too_wide =
          std::ranges::max(open, {}, [&](int other) { return neighbours[other].size(); });
      return ordering;
    }
    Bucket& bucket = ordering.buckets.emplace_back();
    bucket.variable = variable;
    bucket.values = sizes[variable];
    for (const int other : neighbours[variable]) {
      bucket.scope.push_back(other);
      bucket.scope_sizes.push_back(sizes[other]);
      bucket.message_size *= sizes[other];
      neighbours[other].erase(variable);
    }
    connect(bucket.scope);
    for (const int other : bucket.scope) entries_of[other] = entries(other);
    std::erase(open, variable);
  }
  return ordering;
}

/// The value that is fastest if each term could choose its other variables for itself.
int locally_best_value(const Problem& problem, const std::vector<int>& fixed, int variable) {
  std::vector<double> totals(problem.domain_sizes[variable]);
  for (const Term& term : problem.terms) {
    if (std::ranges::count(term.variables, variable) == 0) continue;
    std::vector<double> best(totals.size(), kForbidden.seconds);
    for (int entry = 0; entry < length(*term.costs); ++entry) {
      int own = 0;
      bool possible = true;
      for (int i = length(term.variables) - 1, rest = entry; i >= 0; --i) {
        const int other = term.variables[i];
        const int value = rest % problem.domain_sizes[other];
        rest /= problem.domain_sizes[other];
        if (other == variable) own = value;
        possible = possible && (fixed[other] < 0 || fixed[other] == value);
      }
      if (possible) best[own] = std::min(best[own], (*term.costs)[entry].seconds);
    }
    std::ranges::transform(totals, best, totals.begin(), std::plus<>());
  }
  return static_cast<int>(std::ranges::min_element(totals) - totals.begin());
}

/// Hands a table to the first bucket that eliminates one of its variables.
void hand_over(int source, const std::vector<int>& variables,
               std::vector<TableAccess> Bucket::* inputs, const Problem& problem,
               const std::vector<int>& bucket_of, BucketTree& tree) {
  int first = length(tree.buckets) - 1;
  for (const int variable : variables) first = std::min(first, bucket_of[variable]);
  Bucket& bucket = tree.buckets[first];
  TableAccess access{source, 0, std::vector<std::size_t>(bucket.scope.size())};
  std::size_t stride = 1;
  for (int i = length(variables) - 1; i >= 0; stride *= problem.domain_sizes[variables[i--]]) {
    const int variable = variables[i];
    if (tree.fixed[variable] >= 0) {
      access.offset += stride * tree.fixed[variable];
    } else if (variable == bucket.variable) {
      access.stride += stride;
    } else {
      access.strides[std::ranges::find(bucket.scope, variable) - bucket.scope.begin()] += stride;
    }
  }
  (bucket.*inputs).push_back(std::move(access));
}

}  // namespace

BucketTree build_bucket_tree(const Problem& problem, double max_entries) {
  BucketTree tree;
  for (const int size : problem.domain_sizes) tree.fixed.push_back(size == 1 ? 0 : -1);
  Ordering ordering = order_variables(problem, tree.fixed, max_entries);
  for (; ordering.too_wide >= 0; ordering = order_variables(problem, tree.fixed, max_entries)) {
    tree.fixed[ordering.too_wide] = locally_best_value(problem, tree.fixed, ordering.too_wide);
    tree.exact = false;
  }
  tree.buckets = std::move(ordering.buckets);
  const int last = length(tree.buckets);
  std::vector<int> bucket_of(problem.domain_sizes.size(), last);
  for (int index = 0; index < last; ++index) bucket_of[tree.buckets[index].variable] = index;
  tree.buckets.emplace_back();
  for (int term = 0; term < length(problem.terms); ++term) {
    hand_over(term, problem.terms[term].variables, &Bucket::terms, problem, bucket_of, tree);
  }
  for (int index = 0; index < last; ++index) {
    hand_over(index, tree.buckets[index].scope, &Bucket::messages, problem, bucket_of, tree);
  }
  return tree;
}

}  // namespace tp_plan
