#include "planner/search/strategies/formulation.hpp"

#include <algorithm>
#include <functional>
#include <map>

#include "core/arithmetic.hpp"
#include "planner/lowering/generation_lowering.hpp"
#include "planner/search/strategies/module_terms.hpp"
#include "planner/search/strategies/term_prices.hpp"

namespace tp_plan {
namespace {

template <class Value, class Price>
std::vector<Cost> costs_of(const std::vector<Value>& values, const Price& price) {
  std::vector<Cost> costs;
  costs.reserve(values.size());
  for (const Value& value : values) costs.push_back(price(value));
  return costs;
}

template <class Value, class Price>
Term unary_term(int variable, const std::vector<Value>& values, const Price& price) {
  return {{variable}, costs_of(values, price)};
}

/// `sharding_of` gives what the operator's strategy asks of the tensor, and `row_of` the costs of
/// that for each of the tensor's own shardings.
template <class ShardingOf, class RowOf>
Term edge_term(int op, const std::vector<Strategy>& strategies, int tensor_variable,
               const ShardingOf& sharding_of, const RowOf& row_of) {
  std::vector<Cost> costs;
  std::map<Sharding, std::vector<Cost>> rows;  // many strategies ask the same of one tensor
  for (const Strategy& strategy : strategies) {
    const auto [row, is_new] = rows.try_emplace(sharding_of(strategy));
    if (is_new) row->second = row_of(row->first);
    costs.reserve(strategies.size() * row->second.size());
    costs.insert(costs.end(), row->second.begin(), row->second.end());
  }
  return {{op, tensor_variable}, std::move(costs)};
}

/// The prices of a training step, or those of prefill and decoding together.
class PassPrices {
 public:
  explicit PassPrices(const Plan& plan)
      : head_(plan.graph.loss().block),
        main_(plan, plan.workload.inference ? Pass::Decode : Pass::Training,
              static_cast<double>(
                  plan.layout.micro_batches *
                  (plan.workload.inference ? plan.workload.inference->output_len : 1))) {
    if (!plan.workload.inference) return;
    prefill_.emplace(prefill_plan_.emplace(prefill_plan(plan)), Pass::Prefill,
                     static_cast<double>(plan.replica_batch()) / plan.layout.prefill_batch);
  }

  TermPrices& main() { return main_; }

  /// Sums a price over the passes. The head is priced only at decode sizes, because in prefill it
  /// also sees just one token of each prompt.
  template <class Price>
  Cost in_block(int block, const Price& price) {
    return price(main_) + (has_prefill(block) ? price(*prefill_) : Cost{});
  }

  /// The same for a row of prices.
  template <class Prices>
  std::vector<Cost> row_in_block(int block, const Prices& prices) {
    std::vector<Cost> costs = prices(main_);
    if (has_prefill(block))
      std::ranges::transform(costs, prices(*prefill_), costs.begin(), std::plus<>());
    return costs;
  }

 private:
  [[nodiscard]] bool has_prefill(int block) const { return prefill_ && block != head_; }

  int head_;
  TermPrices main_;
  std::optional<Plan> prefill_plan_;
  std::optional<TermPrices> prefill_;
};

bool is_stored(const Tensor& tensor) {
  return tensor.role == TensorRole::Parameter || tensor.role == TensorRole::Carried;
}

}  // namespace

Formulation::Formulation(const Plan& plan, const Pins& pins, Choices choices)
    : plan_(plan), pins_(pins), choices_(std::move(choices)) {
  const Graph& graph = plan.graph;
  for (const auto& strategies : choices_.strategies)
    problem_.domain_sizes.push_back(length(strategies));
  for (const auto& tensor_shardings : choices_.tensor_shardings)
    problem_.domain_sizes.push_back(std::max(1, length(tensor_shardings)));
  const auto shardings_of = [&](int tensor) -> auto& {
    return choices_.tensor_shardings[choices_.representatives[tensor]];
  };

  PassPrices prices(plan);
  std::vector<Term>& terms = problem_.terms;
  if (follows_module_rules(plan)) terms = module_terms(plan, choices_);
  terms.push_back({{}, {prices.main().totals()}});
  for (int index = 0; index < length(graph.ops); ++index) {
    const Operator& op = graph.ops[index];
    const std::vector<Strategy>& strategies = choices_.strategies[index];
    terms.push_back(unary_term(index, strategies, [&](const Strategy& strategy) {
      return prices.in_block(op.block,
                             [&](TermPrices& pass) { return pass.operation(index, strategy); });
    }));
    if (op.is_loss()) continue;
    terms.push_back(edge_term(
        index, strategies, variable_of(op.output),
        [&](const Strategy& strategy) { return output_sharding(op.rule, strategy); },
        [&](const Sharding& produced) {
          return prices.row_in_block(op.block, [&](TermPrices& pass) {
            return pass.production(op, produced, shardings_of(op.output));
          });
        }));
  }
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (!tensor.has_sharding()) continue;
    if (is_stored(tensor)) {
      terms.push_back(
          unary_term(variable_of(index), shardings_of(index), [&](const TensorSharding& stored) {
            return prices.main().storage(index, stored.sharding);
          }));
    }
    const bool tied_to_consumer =
        !follows_module_rules(plan) && follows_consumer(graph, pins, index);
    for (const Use use : tensor.uses) {
      terms.push_back(edge_term(
          use.op, choices_.strategies[use.op], variable_of(index),
          [&](const Strategy& strategy) {
            return input_sharding(graph.ops[use.op].rule, strategy, use.input);
          },
          [&](const Sharding& wanted) {
            const auto row_for = [&](const std::vector<TensorSharding>& stored) {
              return prices.row_in_block(graph.ops[use.op].block, [&](TermPrices& pass) {
                return pass.consumption(use, wanted, stored);
              });
            };
            if (!tied_to_consumer) return row_for(shardings_of(index));
            const Sharding suited = sharding_for(tensor, wanted);
            const Cost cost = row_for({{suited}})[0];
            return costs_of(shardings_of(index), [&](const TensorSharding& stored) {
              return stored.sharding == suited ? cost : kForbidden;
            });
          }));
    }
  }
}

int Formulation::variable_of(int tensor) const {
  return length(plan_.graph.ops) + choices_.representatives[tensor];
}

Problem Formulation::problem(std::optional<bool> sequence_parallel) const {
  Problem restricted = problem_;
  if (!sequence_parallel || plan_.layout.tp() == 1) return restricted;
  const Graph& graph = plan_.graph;
  const bool on = *sequence_parallel;
  const auto allow = [](bool allowed) { return allowed ? Cost{} : kForbidden; };
  for (int index = 0; index < length(graph.ops); ++index) {
    const Operator& op = graph.ops[index];
    if (!factor_dims(op.rule).contains(kSeqDim) || op.rule.must_split) continue;
    // A norm over each head, such as QK-norm, lies within the region that tp splits by heads.
    const bool is_between = op.is_norm() && graph.tensors[op.output].dims.size() <= 3;
    if (!is_between && (on || pins_.strategies.contains(index))) continue;
    restricted.terms.push_back(
        unary_term(index, choices_.strategies[index], [&](const Strategy& strategy) {
          return allow(splits_tokens(plan_, factor_dims(op.rule), strategy) == on);
        }));
  }
  for (int index = 0; !on && index < length(graph.tensors); ++index) {
    const auto is_pinned = [&](const auto& pin) {
      return choices_.representatives[pin.first] == index;
    };
    if (choices_.tensor_shardings[index].empty() || follows_consumer(graph, pins_, index) ||
        std::ranges::any_of(pins_.shardings, is_pinned)) {
      continue;
    }
    restricted.terms.push_back(unary_term(
        variable_of(index), choices_.tensor_shardings[index], [&](const TensorSharding& stored) {
          return allow(!splits_tokens(plan_, graph.tensors[index].dims, stored.sharding));
        }));
  }
  return restricted;
}

void Formulation::apply(const std::vector<int>& values, Plan& plan) const {
  plan.strategies.clear();
  plan.tensor_shardings.clear();
  for (int op = 0; op < length(plan.graph.ops); ++op)
    plan.strategies.push_back(choices_.strategies[op][values[op]]);
  for (int tensor = 0; tensor < length(plan.graph.tensors); ++tensor) {
    const std::vector<TensorSharding>& tensor_shardings =
        choices_.tensor_shardings[choices_.representatives[tensor]];
    plan.tensor_shardings.push_back(tensor_shardings.empty()
                                        ? TensorSharding{}
                                        : tensor_shardings[values[variable_of(tensor)]]);
  }
}

}  // namespace tp_plan
