#include "planner/search/strategies/weighted_pass.hpp"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

using Bases = std::vector<std::size_t>;

/// A table's entries for each value of a bucket's variable.
struct Row {
  const double* first;
  std::size_t stride;
};

void set_rows(const std::vector<TableAccess>& inputs, const Bases& bases,
              const std::vector<std::vector<double>>& tables, Row* rows) {
  for (std::size_t input = 0; input < inputs.size(); ++input)
    rows[input] = {tables[inputs[input].source].data() + bases[input], inputs[input].stride};
}

/// Eliminates a bucket's variable one row of the message at a time. A row runs along the last
/// variable of the scope, so that the innermost loop is a vector operation.
class RowElimination {
 public:
  void start(const Bucket& bucket) {
    values_ = bucket.values;
    width_ = bucket.scope.empty() ? 1 : bucket.scope_sizes.back();
    level_.resize(values_);
    along_.assign(values_ * width_, 0);
    steps_.clear();
    for (const std::vector<TableAccess>* inputs : {&bucket.terms, &bucket.messages}) {
      for (const TableAccess& input : *inputs)
        steps_.push_back(bucket.scope.empty() ? 0 : input.strides.back());
    }
    summed_.assign(steps_.size(), nullptr);
  }

  void find_least(const std::vector<Row>& rows, std::span<double> least) {
    bool has_moved = false;
    std::ranges::fill(level_, 0);
    for (std::size_t input = 0; input < rows.size(); ++input) {
      const auto [first, stride] = rows[input];
      if (steps_[input] > 0) {
        has_moved = std::exchange(summed_[input], first) != first || has_moved;
        continue;
      }
      for (std::size_t value = 0; value < values_; ++value) level_[value] += first[value * stride];
    }
    if (has_moved) sum_along(rows);
    for (std::size_t value = 0; value < values_; ++value) {
      const double level = level_[value];
      if (std::isinf(level)) continue;
      const double* const along = &along_[value * width_];
      for (std::size_t place = 0; place < width_; ++place)
        least[place] = std::min(least[place], level + along[place]);
    }
  }

  [[nodiscard]] std::size_t width() const { return width_; }

 private:
  void sum_along(const std::vector<Row>& rows) {
    std::ranges::fill(along_, 0);
    for (std::size_t input = 0; input < rows.size(); ++input) {
      const std::size_t step = steps_[input];
      for (std::size_t value = 0; step > 0 && value < values_; ++value) {
        const double* const first = rows[input].first + (value * rows[input].stride);
        double* const along = &along_[value * width_];
        for (std::size_t place = 0; place < width_; ++place) along[place] += first[place * step];
      }
    }
  }

  std::size_t values_ = 0;
  std::size_t width_ = 0;
  std::vector<std::size_t> steps_;  // of each input along the row
  std::vector<double> level_;       // by value, the sum of the inputs that are level along the row
  /// The sum of the others, by value and place in the row. It often serves every row.
  std::vector<double> along_;
  std::vector<const double*> summed_;  // where those inputs were read for it
};

/// Where each table has the entries for the values that the other variables have been given.
Bases bases_at(const Bucket& bucket, const std::vector<TableAccess>& tables,
               const std::vector<int>& values) {
  Bases bases;
  bases.reserve(tables.size());
  for (const TableAccess& table : tables) {
    std::size_t& base = bases.emplace_back(table.offset);
    for (int i = 0; i < length(bucket.scope); ++i)
      base += values[bucket.scope[i]] * table.strides[i];
  }
  return bases;
}

}  // namespace

WeightedPass::WeightedPass(const Problem& problem, const BucketTree& tree, const Weighting& weights)
    : tree_(tree) {
  terms_.reserve(problem.terms.size());
  messages_.reserve(tree.buckets.size());
  for (const Term& term : problem.terms) {
    std::ranges::transform(*term.costs, terms_.emplace_back(term.costs->size()).begin(),
                           [&](const Cost& cost) { return weights.of(cost); });
  }
  std::vector<Row> rows;
  RowElimination elimination;
  for (const Bucket& bucket : tree.buckets) {
    std::vector<double>& message = messages_.emplace_back(bucket.message_size, kForbidden.seconds);
    rows.resize(bucket.terms.size() + bucket.messages.size());
    elimination.start(bucket);
    const auto visit = [&](std::size_t entry, const Bases& term_bases, const Bases& message_bases) {
      set_rows(bucket.terms, term_bases, terms_, rows.data());
      set_rows(bucket.messages, message_bases, messages_, rows.data() + bucket.terms.size());
      elimination.find_least(rows, {&message[entry], elimination.width()});
    };
    for_each_entry(bucket, visit, true);
  }
}

void WeightedPass::sum_inputs(const Bucket& bucket, const Bases& term_bases,
                              const Bases& message_bases, std::vector<double>& sums) const {
  std::vector<Row> rows(bucket.terms.size() + bucket.messages.size());
  set_rows(bucket.terms, term_bases, terms_, rows.data());
  set_rows(bucket.messages, message_bases, messages_, rows.data() + bucket.terms.size());
  sums.assign(bucket.values, 0);
  for (const auto [first, stride] : rows) {
    for (std::size_t value = 0; value < sums.size(); ++value) sums[value] += first[value * stride];
  }
}

std::optional<std::vector<int>> WeightedPass::best_values() const {
  if (!std::isfinite(messages_.back()[0])) return std::nullopt;
  std::vector<int> values = tree_.fixed;
  std::vector<double> sums;
  for (int index = length(tree_.buckets) - 2; index >= 0; --index) {
    const Bucket& bucket = tree_.buckets[index];
    sum_inputs(bucket, bases_at(bucket, bucket.terms, values),
               bases_at(bucket, bucket.messages, values), sums);
    // Values are listed simplest first, and rounding must not make a later one win a tie.
    constexpr double kRounding = 1e-14;
    const double least = std::ranges::min(sums);
    const auto best = std::ranges::find_if(
        sums, [&](double sum) { return sum <= least + (kRounding * std::abs(least)); });
    values[bucket.variable] = static_cast<int>(best - sums.begin());
  }
  return values;
}

std::vector<std::vector<double>> WeightedPass::outside() const {
  std::vector<std::vector<double>> rest;
  rest.reserve(messages_.size());
  for (const std::vector<double>& message : messages_)
    rest.emplace_back(message.size(), kForbidden.seconds);
  rest.back() = {0};
  std::vector<double> sums;
  for (int index = length(tree_.buckets) - 1; index >= 0; --index) {
    const Bucket& bucket = tree_.buckets[index];
    for_each_entry(bucket, [&](std::size_t entry, const Bases& term_bases,
                               const Bases& message_bases) {
      if (!std::isfinite(rest[index][entry])) return;
      sum_inputs(bucket, term_bases, message_bases, sums);
      for (std::size_t input = 0; input < bucket.messages.size(); ++input) {
        const TableAccess& child = bucket.messages[input];
        for (std::size_t value = 0; value < sums.size(); ++value) {
          if (!std::isfinite(sums[value])) continue;
          const std::size_t at = message_bases[input] + (value * child.stride);
          double& least = rest[child.source][at];
          least = std::min(least, rest[index][entry] + sums[value] - messages_[child.source][at]);
        }
      }
    });
  }
  return rest;
}

}  // namespace tp_plan
