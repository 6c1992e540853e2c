#include <fmt/format.h>

#include <array>
#include <cstdlib>
#include <random>

#include "commands/common/deployment_text.hpp"
#include "commands/plan/command_line.hpp"
#include "commands/plan/load/outcome.hpp"
#include "commands/plan/load/request.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "planner/search/capacity/front.hpp"
#include "planner/search/scopes.hpp"
#include "support/command.hpp"

namespace tp_plan::testing {
namespace {

PlanOptions under_load(const std::string& model, const std::string& cluster) {
  PlanOptions options{.model = model, .cluster = cluster, .task = "serve"};
  options.load.length_spread = 0.3;
  return options;
}

ServingRequest request_for(const PlanOptions& options) {
  return make_serving_request(options, options.cluster.cluster());
}

ServingCandidate best_deployment(const PlanOptions& options) {
  return find_deployment(request_for(options)).headline();
}

double rate_for(const PlanOptions& options) {
  const ServingCandidate best = best_deployment(options);
  return best.keeps() ? best.plan.load.rate : 0;
}

/// A job whose limits and load lie near what its cluster can do.
PlanOptions drawn_load_job(std::mt19937& random) {
  const auto one_of = [&](const auto& choices) { return choices[random() % choices.size()]; };
  const auto [model, cluster] =
      one_of(std::vector<std::pair<const char*, const char*>>{{"llama-3-8b", "h100:4"},
                                                              {"llama-3-8b", "l4:4"},
                                                              {"llama-3-8b", "rtx-4090:3"},
                                                              {"llama-3-70b", "a100:8"},
                                                              {"llama-3-70b", "h200:6"},
                                                              {"mixtral-8x7b", "h100:4"},
                                                              {"deepseek-v2-lite", "a100:4"}});
  PlanOptions options = under_load(model, cluster);
  options.target = one_of(std::array{"vllm", "vllm", "sglang", "trtllm"});
  options.input_len = one_of(std::array{200, 1000, 4000});
  options.output_len = one_of(std::array{50, 200, 800});
  PlanOptions alone = options;
  alone.load.concurrency = 1;
  const LoadStats idle = best_deployment(alone).prediction.stats;
  options.max_token_s = idle.token.mean_s * one_of(std::array{1.5, 2.5, 5.0});
  if (random() % 4 > 0)
    options.max_first_token_s = idle.first_token.mean_s * one_of(std::array{4, 10, 40});
  if (random() % 4 == 0) options.load.percentile = 95;
  const auto kind = random() % 4;
  if (kind < 2) return options;
  const ServingCandidate full = best_deployment(options);
  if (kind == 2) {
    options.load.request_rate = 0.7 * full.plan.load.rate;
  } else {
    options.load.concurrency = 1 + static_cast<int>(full.prediction.stats.mean_in_system / 2);
  }
  return options;
}

TEST_CASE("pruning loses next to nothing against simulating every deployment") {
  const char* const asked = std::getenv("TP_PLAN_JOBS");  // NOLINT(concurrency-mt-unsafe)
  const int jobs = asked != nullptr ? std::stoi(asked) : 16;
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  double losses = 0;
  int answered = 0;
  for (int job = 0; job < jobs; ++job) {
    const PlanOptions options = drawn_load_job(random);
    ServingRequest request = request_for(options);
    const ServingCandidate quick = find_deployment(request).headline();
    request.search.prune = false;
    const ServingCandidate whole = find_deployment(request).headline();
    INFO(shell_line(plan_command_line(options)), ": ", describe_deployment(quick.plan), " against ",
         describe_deployment(whole.plan), ", with a budget of ",
         whole.plan.decode.limits.batched_tokens);
    if (!whole.keeps()) continue;
    ++answered;
    CHECK(quick.keeps());
    const double loss = request.seeks_rate() ? whole.plan.load.rate / quick.plan.load.rate
                                             : quick.prediction.stats.mean_latency_s /
                                                   whole.prediction.stats.mean_latency_s;
    CHECK(loss < 1.06);
    losses += loss;
  }
  REQUIRE(answered > jobs / 2);
  MESSAGE("mean loss of ", answered, " jobs: ", (losses / answered) - 1);
  CHECK(losses / answered < 1.01);
}

TEST_CASE("more GPUs never give a lower rate") {
  for (const std::string model : {"llama-3-70b", "mixtral-8x7b"}) {
    double before = 0;
    for (const int devices : {2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32}) {
      PlanOptions options = under_load(model, fmt::format("h100:{}", devices));
      options.max_first_token_s = 1;
      options.max_token_s = 0.04;
      const double rate = rate_for(options);
      CHECK_MESSAGE(rate >= before, model, " on ", devices);
      before = rate;
    }
    CHECK(before > 0);
  }
}

TEST_CASE("looser limits never give a lower rate") {
  PlanOptions options = under_load("llama-3-70b", "h100:16");
  double before = 0;
  for (const auto& [first_s, later_s] : {std::pair{0.15, 0.015},
                                         {0.15, 0.02},
                                         {0.3, 0.02},
                                         {0.3, 0.03},
                                         {1.0, 0.03},
                                         {1.0, 0.06},
                                         {10.0, 1.0}}) {
    options.max_first_token_s = first_s;
    options.max_token_s = later_s;
    const double rate = rate_for(options);
    CHECK_MESSAGE(rate >= before, first_s, " and ", later_s);
    before = rate;
  }
  CHECK(before > 0);
}

TEST_CASE("the highest rate keeps the limits when it is given back, and a tenth more does not") {
  for (const bool disaggregates : {false, true}) {
    for (const std::optional<double> percentile : {std::optional<double>{}, {99.0}}) {
      PlanOptions options = under_load("llama-3-70b", "h100:16");
      options.max_first_token_s = 1;
      options.max_token_s = 0.03;
      options.load.percentile = percentile;
      options.load.disaggregate = disaggregates;
      const double rate = rate_for(options);
      REQUIRE(rate > 0);
      options.load.request_rate = rate;
      CHECK(best_deployment(options).keeps());
      options.load.request_rate = 1.1 * rate;
      CHECK_FALSE(best_deployment(options).keeps());
    }
  }
}

TEST_CASE("the fewest devices keep the limits, and one device less does not") {
  for (const double rate : {2.0, 15.0, 120.0}) {
    PlanOptions options = under_load("llama-3-70b", "h100:8");
    options.max_first_token_s = 1;
    options.max_token_s = 0.04;
    options.load.request_rate = rate;
    const LoadOutcome fewest = find_deployment(request_for(options), {.wants_fewest = true});
    REQUIRE(fewest.is_yes());
    options.cluster = fmt::format("h100:{}", fewest.headline().plan.devices() - 1);
    CHECK_MESSAGE(!best_deployment(options).keeps(), rate, " on ", options.cluster.name());
  }
}

TEST_CASE("what is shown is what the plan predicts by itself, with drafts and separate pools") {
  PlanOptions options = under_load("mixtral-8x7b", "h100:8");
  options.max_token_s = 0.02;
  options.load.draft_tokens = 2;
  options.load.acceptance = 0.7;
  options.load.shared_prefix = 0.5;
  const LoadOutcome outcome = find_deployment(request_for(options), {.wants_front = true});
  std::vector<ServingCandidate> shown = outcome.ranked;
  shown.insert(shown.end(), outcome.front.begin(), outcome.front.end());
  REQUIRE(shown.size() > 6);
  for (const ServingCandidate& each : shown) {
    const LoadStats again = predict_serving(each.plan).stats;
    CHECK(again.first_token.mean_s == each.prediction.stats.first_token.mean_s);
    CHECK(again.token.mean_s == each.prediction.stats.token.mean_s);
    CHECK(deployment_obstacle(each.plan) == "");
  }
}

TEST_CASE("along each front, users get slower as GPUs get more tokens out") {
  const std::vector<ServingCandidate> front =
      find_deployment(request_for(under_load("llama-3-70b", "h100:16")), {.wants_front = true})
          .front;
  int steps = 0;
  for (std::size_t index = 1; index < front.size(); ++index) {
    const ServingCandidate& before = front[index - 1];
    if (before.plan.prefill.has_value() != front[index].plan.prefill.has_value()) continue;
    CHECK(user_tokens_per_s(front[index].prediction) < user_tokens_per_s(before.prediction));
    CHECK(device_tokens_per_s(front[index]) > device_tokens_per_s(before));
    ++steps;
  }
  CHECK(steps >= 7);
}

TEST_CASE("the limit that binds is named") {
  PlanOptions options = under_load("llama-3-8b", "h100:1");
  options.max_token_s = 0.012;
  CHECK(best_deployment(options).binding == Binding::TokenTime);
  options.max_token_s.reset();
  options.max_first_token_s = 0.07;
  CHECK(best_deployment(options).binding == Binding::FirstToken);
  options.max_first_token_s.reset();
  options.settings = {"max_sequences=8"};
  CHECK(best_deployment(options).binding == Binding::Sequences);
  options.settings = {"memory_share=0.3"};
  CHECK(best_deployment(options).binding == Binding::Cache);
  options.settings = {};
  options.output_len = 2;
  CHECK(best_deployment(options).binding == Binding::Throughput);
}

TEST_CASE("a run's dp becomes replicas, unless its ranks share the experts") {
  const auto is = [](const PoolShape& pool, const ServerShape& server, int replicas) {
    return pool.server == server && pool.replicas == replicas;
  };
  CHECK(is(stated_pool({.tp = 2, .dp = 4}, false), {.tp = 2}, 4));
  CHECK(is(stated_pool({.tp = 2, .dp = 4}, true), {.tp = 2, .expert_tp = 2}, 4));
  CHECK(is(stated_pool({.tp = 1, .dp = 8, .ep = 4, .replicas = 3}, true), {.dp = 4, .ep = 4}, 6));
  check_refused([] { stated_pool({.tp = 2, .dp = 2, .ep = 8}, true); }, {"divide tp × dp"});
}

}  // namespace
}  // namespace tp_plan::testing
