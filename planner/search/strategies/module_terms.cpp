#include "planner/search/strategies/module_terms.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "planner/module_rules.hpp"
#include "planner/search/strategies/solver.hpp"

namespace tp_plan {
namespace {

class ModuleTerms {
 public:
  ModuleTerms(const Plan& plan, const Choices& choices)
      : graph_(plan.graph), choices_(choices), rules_(plan.graph, plan.layout.tp()) {
    for (const std::vector<Strategy>& strategies : choices.strategies) {
      std::vector<Placement>& domain = domains_.emplace_back();
      for (const Strategy& strategy : strategies) domain.push_back(strategy.back());
    }
    for (const std::vector<TensorSharding>& shardings : choices.tensor_shardings) {
      std::vector<Placement>& domain = domains_.emplace_back();
      for (const TensorSharding& each : shardings) domain.push_back(each.sharding.back());
    }
  }

  std::vector<Term> write() && {
    for (int index = 0; index < length(graph_.ops); ++index) add_operator(index);
    for (const std::vector<Agreement>& list : rules_.agreements()) {
      const auto variable = [&](const Agreement& each) {
        return each.is_tensor ? variable_of(each.index) : each.index;
      };
      for (std::size_t next = 1; next < list.size(); ++next) {
        const Agreement& one = list[next - 1];
        const Agreement& other = list[next];
        terms_.push_back(pairs(variable(one), variable(other), [&](Placement a, Placement b) {
          return one.key(a) == other.key(b);
        }));
      }
    }
    split_pairs_of_linears();
    return std::move(terms_);
  }

 private:
  [[nodiscard]] int variable_of(int tensor) const {
    return length(graph_.ops) + choices_.representatives[tensor];
  }

  template <class Holds>
  [[nodiscard]] Term pairs(int one, int other, const Holds& holds) const {
    std::vector<Cost> costs;
    for (const Placement a : domains_[one]) {
      for (const Placement b : domains_[other]) costs.push_back(holds(a, b) ? Cost{} : kForbidden);
    }
    return {{one, other}, std::move(costs)};
  }

  [[nodiscard]] Term unless_split(int op, const Cost& cost) const {
    std::vector<Cost> costs;
    for (const Placement strategy : domains_[op])
      costs.push_back(splits_weight(op, strategy) ? Cost{} : cost);
    return {{op}, std::move(costs)};
  }

  [[nodiscard]] bool splits_weight(int op, Placement strategy) const {
    return wanted_placement(graph_, {op, 1}, strategy).kind == PlacementKind::Split;
  }

  void add_operator(int index) {
    const Operator& op = graph_.ops[index];
    if (!op.is_loss())
      terms_.push_back(pairs(index, variable_of(op.output), [&](Placement own, Placement stored) {
        return rules_.may_produce(op, own, stored);
      }));
    for (int input = 0; input < length(op.inputs); ++input) {
      if (!graph_.tensors[op.inputs[input]].has_sharding()) continue;
      terms_.push_back(
          pairs(index, variable_of(op.inputs[input]), [&](Placement own, Placement stored) {
            return rules_.may_consume({index, input}, own, stored);
          }));
    }
  }

  /// As for any target, tp splits the weights even where leaving them whole would be faster. Those
  /// are the most weights that can be split without gathering a result. Prices decide on the rest.
  void split_pairs_of_linears() {
    Problem problem{{}, terms_};
    for (const std::vector<Placement>& domain : domains_)
      problem.domain_sizes.push_back(std::max(1, length(domain)));
    std::vector<int> linears;
    for (int index = 0; index < length(graph_.ops); ++index) {
      const Operator& op = graph_.ops[index];
      if (op.kind != OpKind::Linear) continue;
      linears.push_back(index);
      problem.terms.push_back(
          unless_split(index, {static_cast<double>(element_count(graph_.input_shape(op, 1)))}));
      problem.terms.push_back(
          pairs(index, variable_of(op.output), [&](Placement own, Placement stored) {
            const Placement made = output_sharding(op.rule, {own})[0];
            return made == stored || made.kind == PlacementKind::Partial;
          }));
    }
    const std::optional<Solution> most = Solver(std::move(problem)).best_at_price(0);
    for (const int op : linears) {
      if (most && splits_weight(op, domains_[op][most->values[op]]))
        terms_.push_back(unless_split(op, kForbidden));
    }
  }

  const Graph& graph_;
  const Choices& choices_;
  ModuleRules rules_;
  std::vector<std::vector<Placement>> domains_;  // on the axis of tp
  std::vector<Term> terms_;
};

}  // namespace

std::vector<Term> module_terms(const Plan& plan, const Choices& choices) {
  return ModuleTerms(plan, choices).write();
}

}  // namespace tp_plan
