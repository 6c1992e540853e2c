#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "backend/runtime/generator.hpp"
#include "planner/lowering/lower.hpp"
#include "support/random_plan.hpp"

namespace tp_plan::testing {
namespace {

std::vector<Prompt> sampled(const Plan& plan, RunSettings settings,
                            std::int64_t* tokens_made = nullptr) {
  Generator generator(lower(plan, {.whole_generation = true, .samples = true}),
                      std::move(settings));
  generator.step(nullptr);
  if (tokens_made != nullptr) *tokens_made = generator.tokens_made();
  return generator.generated();
}

TEST_CASE("every layout draws the same tokens, and stops at the same ones") {
  const Inference inference{5, 70};
  const Plan alone = random_serving_plan(small_llama(), {.chunks = {{4}}}, 5, 0, inference);
  RunSettings settings{.seed = 3, .sampling = {0.8, 9, 0.9}};
  const std::vector<Prompt> whole = sampled(alone, settings);
  CHECK(whole != sampled(alone, {.seed = 3, .sampling = {.top_k = 1}}));
  std::vector<Prompt> stopped = whole;
  for (const Prompt& tokens : whole) settings.stop_tokens.push_back(tokens[20]);
  for (Prompt& tokens : stopped)
    tokens.erase(std::ranges::find_first_of(tokens, settings.stop_tokens) + 1, tokens.end());
  for (const Layout& layout : serving_layouts()) {
    const Plan plan = random_serving_plan(small_llama(), layout, 5, 1, inference);
    std::int64_t made = 0;
    CHECK(sampled(plan, settings, &made) == stopped);
    CHECK(made <= 33);
    // No sequence has this token, so the run takes every step, in several parts.
    CHECK(sampled(plan, {.seed = 3, .sampling = settings.sampling, .stop_tokens = {-1}}) == whole);
  }
}

TEST_CASE("tokens are drawn as often as the softmax of the kept logits says") {
  constexpr int kDraws = 4000;
  const Values all =
      first_step(HandPlan(small_llama(), {}, 1, 2).plan, {}, "[[1, 2]]").at("logits").values;
  const Values logits(all.begin() + (std::ssize(all) / 2), all.end());
  Values sorted = logits;
  std::ranges::sort(sorted, std::greater<>());
  const double temperature = (sorted[0] - sorted[7]) / 2;
  const auto weight = [&](float logit) { return std::exp((logit - sorted[0]) / temperature); };
  double of_top_k = 0;
  for (int i = 0; i < 8; ++i) of_top_k += weight(sorted[i]);
  double kept = 0;
  int count = 0;
  while (kept < 0.8 * of_top_k) kept += weight(sorted[count++]);
  REQUIRE((count > 1 && count < 8));

  const Plan plan = random_serving_plan(small_llama(), {.chunks = {{4}}, .prefill_batch = kDraws},
                                        kDraws, 0, {2, 1});
  std::map<int, double> shares;
  for (const Prompt& tokens :
       sampled(plan, {.tokens = JsonNode(std::vector(kDraws, Prompt{1, 2}), "prompts"),
                      .sampling = {temperature, 8, 0.8}}))
    shares[tokens[0]] += 1.0 / kDraws;
  CHECK(std::ssize(shares) == count);
  for (const auto& [id, share] : shares)
    CHECK(std::abs(share - (weight(logits[id]) / kept)) < 0.025);
}

}  // namespace
}  // namespace tp_plan::testing
