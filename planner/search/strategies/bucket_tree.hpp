#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "planner/search/strategies/problem.hpp"

namespace tp_plan {

/// How to find an entry of a table from the values of a bucket's variables.
struct TableAccess {
  int source = 0;                    // a term, or the bucket whose message this is
  std::size_t offset = 0;            // from variables that are fixed
  std::vector<std::size_t> strides;  // for each variable of the bucket's scope
  std::size_t stride = 0;            // for the bucket's own variable
};

/// One step of variable elimination. It sums all tables that mention `variable`, and leaves a
/// message: the best over that variable, for each combination of the variables in `scope`.
struct Bucket {
  int variable = -1;  // none in the last bucket, which sums what is left
  int values = 1;
  std::vector<int> scope;
  std::vector<int> scope_sizes;
  std::size_t message_size = 1;
  std::vector<TableAccess> terms;
  std::vector<TableAccess> messages;
};

struct BucketTree {
  std::vector<Bucket> buckets;  // in order of elimination
  std::vector<int> fixed;       // each variable's value if it is not searched, or else -1
  bool exact = true;            // false if a wide graph had variables fixed to keep tables small
};

constexpr double kMaxBucketEntries = 2e7;

BucketTree build_bucket_tree(const Problem& problem, double max_entries = kMaxBucketEntries);

/// Calls `visit(entry, term_bases, message_bases)` for each entry of a bucket's message. A base is
/// the index into that input's table where the bucket's own variable is 0. With `by_rows`, it
/// visits only the entries where the last variable of the scope is 0 too.
template <class Visit>
void for_each_entry(const Bucket& bucket, const Visit& visit, bool by_rows = false) {
  const bool skips = by_rows && !bucket.scope.empty();
  const std::size_t step = skips ? bucket.scope_sizes.back() : 1;
  std::vector<int> values(bucket.scope.size() - (skips ? 1 : 0));
  std::vector<std::size_t> term_bases(bucket.terms.size());
  std::vector<std::size_t> message_bases(bucket.messages.size());
  const auto move = [&](std::size_t variable, std::size_t steps) {
    for (std::size_t table = 0; table < term_bases.size(); ++table)
      term_bases[table] += steps * bucket.terms[table].strides[variable];
    for (std::size_t table = 0; table < message_bases.size(); ++table)
      message_bases[table] += steps * bucket.messages[table].strides[variable];
  };
  std::ranges::transform(bucket.terms, term_bases.begin(), &TableAccess::offset);
  std::ranges::transform(bucket.messages, message_bases.begin(), &TableAccess::offset);
  for (std::size_t entry = 0; entry < bucket.message_size; entry += step) {
    visit(entry, term_bases, message_bases);
    for (std::size_t i = values.size(); i-- > 0;) {
      if (++values[i] < bucket.scope_sizes[i]) {
        move(i, 1);
        break;
      }
      /// Steps back to 0; the unsigned product wraps around.
      move(i, 1 - static_cast<std::size_t>(std::exchange(values[i], 0)));
    }
  }
}

}  // namespace tp_plan
