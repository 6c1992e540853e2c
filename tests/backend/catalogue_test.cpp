
#include <cmath>
#include <set>

#include "backend/checkpoint/weights.hpp"
#include "core/arithmetic.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/obstacles.hpp"
#include "support/catalogue.hpp"
#include "support/support.hpp"

// Every operator and every reshard, on sizes that do not divide, against the unsharded result.

namespace tp_plan::testing {
namespace {

HostTensors seeded_weights(const Plan& plan) {
  HostTensors weights;
  const Program program = lower(plan);
  for (const BucketEntry& bucket : program.stage_programs[0].buckets) {
    for (const ParameterEntry& parameter : bucket.parameters) {
      const Shape& shape = parameter.layout.shape;
      weights[parameter.view.name] = {{shape.begin(), shape.end()},
                                      Weights().shard(parameter, 0, whole_box(shape))};
    }
  }
  return weights;
}

bool is_frozen(const Graph& graph, const std::string& parameter) {
  return std::ranges::find(graph.tensors, parameter, &Tensor::name)->frozen;
}

TEST_CASE("the catalogue has every kind of operator") {
  std::set<OpKind> kinds;
  for (const Case& tested : catalogue()) {
    const HandPlan hand = plan_of(tested, {});
    kinds.insert(hand.plan.graph.ops[hand.op_called("y")].kind);
  }
  kinds.insert(OpKind::Custom);  // whose kernels are the user's; the library's tests have some
  CHECK(kinds.size() == kEnumSize<OpKind>);
}

TEST_CASE("every legal strategy of every operator matches the unsharded result") {
  for (const Case& tested : catalogue()) {
    INFO(tested.op);
    for (const Layout& layout : {Layout{2, {3}, 2}, Layout{1, {2, 3}, 1}})
      for_each_strategy(plan_of(tested, layout), check_matches_unsharded);
  }
}

TEST_CASE("operators that read earlier tokens match it under both forms of cp, with short pieces") {
  for (const Case& tested : catalogue()) {
    if (!tested.tokens.starts_with(R"("seq")")) continue;
    for (const auto& [exchange, seq_len] :
         {std::pair{ContextExchange::Ring, 12}, std::pair{ContextExchange::AllToAll, 13}}) {
      const HandPlan hand = plan_of(tested, {.tp_axes = {2}, .cp = 3, .cp_exchange = exchange},
                                    {.seq_len = seq_len, .heads = 6});
      if (!hand.plan.graph.ops[hand.op_called("y")].reads_other_tokens()) continue;
      INFO(tested.op, " with ", name_of(exchange));
      if (hand.plan.graph.key_dim(hand.plan.graph.ops[hand.op_called("y")]) != kSeqDim) {
        CHECK(plan_obstacle(hand.plan).ends_with("other tokens than those of seq"));
        continue;
      }
      int checked = 0;
      for_each_strategy(hand, [&](const Plan& plan) {
        if (!plan_obstacle(plan).empty()) return;
        check_matches_unsharded(plan);
        ++checked;
      });
      CHECK(checked > 1);
    }
  }
}

TEST_CASE(
    "every reshard matches the unsharded result, and all kinds of communication are derived") {
  std::set<std::string> derived;
  for_each_reshard([&](const Plan& plan) {
    check_matches_unsharded(plan);
    for (const std::string& kind : communication_in(lower(plan), Phase::Forward, "main"))
      derived.insert(kind);
  });
  CHECK(derived.size() == kEnumSize<CommKind> - 1);  // all but the copy to or from the host
}

TEST_CASE("unsharded gradients match finite differences") {
  constexpr double kStep = 5e-3;
  for (const Case& tested : catalogue()) {
    // Among many tokens, some would change experts within a step.
    const bool routes = tested.op.starts_with(R"("experts")");
    const Plan plan =
        plan_of(tested, {}, {.seq_len = routes ? 2 : static_cast<int>(kAttentionTile) + 3}).plan;
    const HostTensors weights = seeded_weights(plan);
    const HostTensors exact = first_step(plan, weights);
    for (const auto& entry : weights) {
      INFO(tested.op, ", ", entry.first);
      if (is_frozen(plan.graph, entry.first)) continue;
      const std::vector<float>& gradient = exact.at("grad." + entry.first).values;
      double norm = 0;
      for (const float value : gradient) norm = std::hypot(norm, value);
      // A bias of keys or gates moves all of a row's scores alike, so it has no gradient and no
      // direction to try.
      if ((tested.op.starts_with(R"("attention")") && entry.first == "b.b") ||
          (tested.op.starts_with(R"("pool)") && entry.first == "b.b" &&
           gradient.size() == CaseSizes{}.size) ||
          (tested.op.starts_with(R"("sparse_attention)") && entry.first == "b.b") ||
          (tested.op.starts_with(R"("indexer)") && entry.first == "e.b") ||
          (tested.op.starts_with(R"("latent_attention)") && entry.first == "e.b")) {
        CHECK(norm < 1e-6);
        continue;
      }
      // Along the gradient, the slope of the loss is the gradient's length.
      const auto loss_at = [&](double distance) {
        HostTensors moved = weights;
        for (int i = 0; i < length(gradient); ++i)
          moved[entry.first].values[i] += static_cast<float>(distance * gradient[i] / norm);
        return static_cast<double>(first_step(plan, moved).at("loss").values[0]);
      };
      CHECK((loss_at(kStep) - loss_at(-kStep)) / (2 * kStep) == about(norm, 5e-3));
    }
  }
}

}  // namespace
}  // namespace tp_plan::testing
