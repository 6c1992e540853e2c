#include "commands/plan/remedies.hpp"
#include "commands/plan/request.hpp"
#include "core/arithmetic.hpp"
#include "cost/price.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/search/strategies/inner_search.hpp"
#include "planner/search/strategies/strategy_names.hpp"
#include "support/support.hpp"

namespace tp_plan::testing {
namespace {

/// These tests are about strategies, so nothing else is free to save memory.
Pins plain(Pins pins) {
  pins.pp = 1;
  pins.zero = 0;
  pins.recompute = Recompute::None;
  return pins;
}

PlanOptions options_for(const std::string& model, const std::string& cluster, int seq_len,
                        int global_batch, const Pins& pins = {}) {
  return {.model = model,
          .cluster = cluster,
          .seq_len = seq_len,
          .global_batch = global_batch,
          .pins = plain(pins)};
}

Candidate best_of(const SearchRequest& request) {
  const SearchResult result = search(request);
  REQUIRE_FALSE(result.ranked.empty());
  CHECK(result.exact);
  return result.ranked[0];
}

Candidate best_of(const PlanOptions& options) { return best_of(make_request(options)); }

std::string strategy_of(const Plan& plan, const std::string& name) {
  for (int op = 0; op < length(plan.graph.ops); ++op) {
    if (plan.graph.tensors[plan.graph.ops[op].output].name == name) return strategy_name(plan, op);
  }
  return "(no such operator)";
}

Words strategies_of(const Plan& plan, const Words& names) {
  Words strategies;
  for (const std::string& name : names) strategies.push_back(strategy_of(plan, name));
  return strategies;
}

/// Four layers of GPT-3 175B.
SearchRequest gpt3_blocks(PlanOptions options) {
  options.model = "gpt3-175b";
  SearchRequest request = make_request(options);
  request.graph.layers[1].count = 4;
  return request;
}

const Words kBlockOperators = {"q", "k", "v", "attention", "attention_out", "up", "down"};
const Words kMegatron = {"column", "column", "column", "head", "row", "column", "row"};

TEST_CASE(
    "unprompted, the search finds Megatron's layout for a GPT block or one that it prices lower") {
  for (const char* cluster : {"a100:8", "h100:8"}) {
    PlanOptions options = options_for("", cluster, 2048, 8, {.tp = 8});
    const Candidate unprompted = best_of(gpt3_blocks(options));
    for (std::size_t i = 0; i < kMegatron.size(); ++i)
      options.strategies.push_back(kBlockOperators[i] + "=" + kMegatron[i]);
    for (const bool sequence_parallel : {false, true}) {
      options.pins.sequence_parallel = sequence_parallel;
      const Candidate megatron = best_of(gpt3_blocks(options));
      CHECK(strategies_of(megatron.plan, kBlockOperators) == kMegatron);
      CHECK(unprompted.prediction.step_time_s <= megatron.prediction.step_time_s);
    }
  }
}

TEST_CASE("on one tp axis, Megatron's layout and its collectives fall out of the search") {
  // Three devices have no mesh of two axes.
  PlanOptions options = options_for("", "h100:3", 2048, 3, {.tp = 3, .sequence_parallel = true});
  const Plan plan = best_of(gpt3_blocks(options)).plan;
  CHECK(strategies_of(plan, kBlockOperators) == kMegatron);
  CHECK(strategies_of(plan, {"attention_norm", "logits", "loss"}) ==
        Words{"sequence", "vocabulary", "vocabulary"});
  const Words twice = {"all_gather", "reduce_scatter", "all_gather", "reduce_scatter"};
  CHECK(communication_in(lower(plan), Phase::Forward, "decoder") == twice);
  CHECK(communication_in(lower(plan), Phase::Backward, "decoder") == twice);

  options.pins.sequence_parallel = false;
  const Program plain = lower(best_of(gpt3_blocks(options)).plan);
  CHECK(communication_in(plain, Phase::Forward, "decoder") == Words{"all_reduce", "all_reduce"});
  CHECK(communication_in(plain, Phase::Backward, "decoder") == Words{"all_reduce", "all_reduce"});
}

TEST_CASE("a slow link moves the choice to whichever sends less") {
  // Tensor parallelism sends activations, and data parallelism sends gradients once a step.
  const auto tp_at = [](const PlanOptions& options, double slowdown) {
    SearchRequest request = make_request(options);
    request.cluster.links[0].bandwidth /= slowdown;
    request.may_idle = false;
    return best_of(request).plan.layout.tp();
  };
  const PlanOptions many_tokens = options_for("llama-3.2-3b", "h100:2", 1024, 24);

  CHECK(tp_at(many_tokens, 100) == 1);
  const PlanOptions long_samples =
      options_for("llama-3.2-1b", "h100:2", 8192, 3);  // which load replicas unevenly
  CHECK(tp_at(long_samples, 1) == 2);
  CHECK(tp_at(long_samples, 100) == 1);
  CHECK(tp_at(options_for("llama-3.2-3b", "h100:2", 1024, 4), 100) == 2);
}

TEST_CASE(
    "tighter memory brings smaller micro-batches, regathering and more tp, and never more speed") {
  SearchRequest request = make_request(options_for("llama-3.2-3b", "h100:4", 4096, 32));
  request.candidates = 1;
  std::vector<Candidate> chosen;
  for (const std::int64_t gibibytes : {200, 60, 40, 22}) {
    request.cluster.device.memory_bytes = gibibytes << 30U;
    chosen.push_back(best_of(request));
    CHECK(chosen.back().prediction.fullest_stage().device_bytes <=
          request.cluster.device.memory_bytes);
  }
  CHECK(std::ranges::is_sorted(chosen, {},
                               [](const Candidate& each) { return each.prediction.step_time_s; }));
  CHECK(chosen.front().plan.layout.tp() == 1);
  CHECK(chosen.back().plan.layout.tp() == 4);

  request.pins = plain({.tp = 4, .micro_batch = 1, .sequence_parallel = true});
  request.cluster.device.memory_bytes = std::int64_t{200} << 30U;
  const Candidate roomy = best_of(request);
  request.cluster.device.memory_bytes = roomy.prediction.fullest_stage().device_bytes - (200 << 20);
  const Candidate tight = best_of(request);
  CHECK(std::ranges::none_of(roomy.plan.tensor_shardings, &TensorSharding::regather));
  CHECK(std::ranges::any_of(tight.plan.tensor_shardings, &TensorSharding::regather));
}

TEST_CASE("the search's total for a plan is the sum over its Program") {
  PlanOptions pinned = options_for("gpt2", "a100:6", 100, 9);
  pinned.strategies = {"up=2d"};
  pinned.shardings = {"mlp_norm=single", "q.weight=hidden"};
  for (const PlanOptions& options :
       {options_for("llama-3-8b", "h100:8", 4096, 16), options_for("gpt2-xl", "a100:16", 1000, 48),
        options_for(source_path("examples/mlp.json"), "cpu:4", 1, 64), pinned}) {
    const SearchRequest request = make_request(options);
    for (const Candidate& candidate : search(request).ranked) {
      INFO(options.model.name(), " ", describe_layout(candidate.plan));
      InnerSearch inner(request, candidate.plan.layout.tp_axes, candidate.plan.micro_batch());
      const Solution solution =
          inner.solver(candidate.plan.sequence_parallel()).fastest_within(INFINITY).value();
      const Plan plan = inner.plan_for(solution);
      const Program program =
          lower(plan, {.bucket_for_each_parameter = true, .fuses_kernels = false});
      const StageProgram& stage_program = program.stage_programs[0];
      double seconds = 0;
      for (const auto& [step, calls, task] : counted_instructions(stage_program)) {
        seconds +=
            static_cast<double>(calls) *
            price_seconds(signature_of(step->action, program.mesh, candidate.plan.platform()),
                          candidate.plan.platform());
      }
      CHECK(solution.cost.seconds == about(seconds));
      CHECK(predict(program, natively(as_timed(plan.cluster))).step_time_s <= seconds * (1 + 1e-9));

      std::int64_t uncounted = 2 * kBufferAlignment;  // the loss and the gradient norm
      for (const InputEntry& input : stage_program.inputs) {
        uncounted += stage_program.buffers[input.operand.ref.buffer].bytes *
                     stage_program.buffers[input.operand.ref.buffer].copies;
      }
      CHECK(static_cast<std::int64_t>(solution.cost.bytes) ==
            stage_program.persistent_bytes + stage_program.activation_slots_bytes - uncounted);
    }
  }
}

TEST_CASE("pruning loses nothing, and no pin beats the free search") {
  SearchRequest request = make_request(options_for("llama-3.2-3b", "a100-sxm-40gb:4", 2048, 16));
  const SearchResult pruned = search(request);
  request.prune = false;
  const SearchResult full = search(request);
  CHECK(pruned.simulated < full.simulated);
  REQUIRE(pruned.ranked.size() == full.ranked.size());
  for (std::size_t i = 0; i < full.ranked.size(); ++i) {
    CHECK(pruned.ranked[i].prediction.step_time_s == about(full.ranked[i].prediction.step_time_s));
  }
  request.prune = true;
  for (const Pins& pins : {Pins{.tp = 2}, Pins{.dp = 1}, Pins{.micro_batch = 2},
                           Pins{.sequence_parallel = true}, Pins{.sequence_parallel = false}}) {
    request.pins = plain(pins);
    CHECK(best_of(request).prediction.step_time_s >=
          pruned.ranked[0].prediction.step_time_s * (1 - 1e-9));
  }
}

TEST_CASE("pinned strategies and shardings hold") {
  PlanOptions options = options_for("gpt2", "h100:4", 512, 8);
  options.strategies = {"decoder.up=2d", "token_embedding=vocabulary", "attention=batch",
                        "*_norm=replicated", "activation=ffn"};
  options.shardings = {"activation=single"};
  const Plan plan = best_of(options).plan;
  CHECK(plan.layout.tp_axes == std::vector{2, 2});
  CHECK(strategies_of(plan, {"up", "token_embedding", "attention", "mlp_norm", "final_norm"}) ==
        Words{"2d", "vocabulary", "batch", "replicated", "replicated"});
  CHECK(std::ranges::count(communication_in(lower(plan), Phase::Forward, "decoder"), "gather") ==
        1);

  options.strategies = {"dwon=row"};
  check_refused([&] { make_request(options); }, {"--strategy dwon=row", "decoder.down"});
  options.strategies = {"mlp_norm=row"};
  check_refused([&] { make_request(options); }, {"decoder.mlp_norm cannot be 'row'", "sequence"});
  options.strategies = {"up=2d"};
  options.pins.tp = 2;
  check_refused([&] { find_plan(make_request(options)); },
                {"decoder.up cannot be split as it is pinned"});
}

TEST_CASE("a pinned tp splits the weights that many ways, even where links are slow") {
  SearchRequest request = make_request(options_for("llama-3-8b", "h100:8", 2048, 8, {.tp = 8}));
  request.cluster.links[0].bandwidth /= 1000;
  const auto weights = static_cast<double>(
      best_of(request).prediction.stages[0].by_kind[ordinal(MemoryKind::Weights)]);
  CHECK(weights == about(2.0 * 8'030'261'248 / 8, 1e-3));
}

TEST_CASE("tp may pass the KV-head count, and need not divide the heads") {
  const Plan wide =
      best_of(options_for("llama-tiny", "cpu:8", 256, 1, {.tp = 8, .sequence_parallel = false}))
          .plan;
  CHECK(strategy_of(wide, "attention") == "head");
  CHECK(wide.layout.tp_axes.size() == 2);

  const Scratch scratch;
  const std::string ten_kv_heads =
      scratch.file("config.json", R"({"model_type": "llama", "hidden_size": 5120,
      "num_attention_heads": 40, "num_key_value_heads": 10, "num_hidden_layers": 8})");
  CHECK(best_of(options_for(ten_kv_heads, "h100:4", 2048, 4, {.tp = 4})).plan.layout.tp() == 4);
  CHECK(best_of(options_for("llama-3-8b", "h100:6", 2048, 6, {.tp = 6})).prediction.fits);
  check_refused(
      [] { find_plan(make_request(options_for("llama-tiny", "cpu:6", 128, 6, {.tp = 4}))); },
      {"--tp 4", "1, 2, 3, 6", "a cluster of 4 devices"});
}

TEST_CASE("gradients cross a slow network in two levels") {
  const std::string cluster = source_path("examples/ethernet-cluster.json");
  SearchRequest request = make_request(options_for("gpt2", cluster, 1024, 64, {.dp = 16}));
  request.cluster.links[1].trees = false;  // with which NCCL itself works in two levels
  const Words kinds = communication_in(lower(best_of(request).plan), Phase::Reduce, "");
  REQUIRE(kinds.size() >= 3);
  CHECK(Words(kinds.begin(), kinds.begin() + 3) ==
        Words{"reduce_scatter", "all_reduce", "all_gather"});
}

TEST_CASE("the smallest plan allows for workspace") {
  SearchRequest request = make_request(options_for("gpt2", "h100:4", 1024, 12));
  request.cluster.device.context_bytes = request.cluster.device.communicator_bytes = 0;
  request.cluster.device.memory_bytes = 700 << 20;
  CHECK(smallest_plan(request).prediction.stages[0].device_bytes <=
        best_of(request).prediction.stages[0].device_bytes);
}

TEST_CASE("a global batch with few divisors is pointed out, and a rounder one offered") {
  Words notes;
  const Reporter reporter{.note = [&](const std::string& note) { notes.push_back(note); }};
  const PlanOptions options = options_for("llama-3-8b", "h100:8", 4096, 101, {.dp = 2});
  const SearchRequest request = make_request(options, reporter);
  CHECK(notes.size() == 1);
  PlanOutcome outcome = find_plan(request);
  add_remedies(options, request, outcome);
  CHECK(std::ranges::count(outcome.remedies, "--global-batch 96", &Remedy::change) == 1);
}

TEST_CASE("when nothing fits, the answer says by how much and what would") {
  const PlanOptions options{
      .model = "llama-2-7b", .cluster = "a100:1", .seq_len = 2048, .global_batch = 8};
  const SearchRequest request = make_request(options);
  PlanOutcome outcome = find_plan(request);
  add_remedies(options, request, outcome);
  REQUIRE(outcome.closest.has_value());
  CHECK_FALSE(outcome.headline().prediction.fits);
  CHECK(outcome.headline().plan.micro_batch() == 1);
  Words changes;
  for (const Remedy& remedy : outcome.remedies) {
    changes.push_back(remedy.change);
    CHECK(remedy.best.prediction.fits);
  }
  CHECK(changes == Words{"--target transformers", "--offload optimizer --chunked-loss on",
                         "--target transformers --optimizer adam8bit",
                         "--target transformers --set master_weights=false", "--lora-rank 16",
                         "--target transformers --lora-rank 16 --base-weights int8",
                         "--target transformers --lora-rank 16 --base-weights nf4", "2 devices"});
}

}  // namespace
}  // namespace tp_plan::testing
