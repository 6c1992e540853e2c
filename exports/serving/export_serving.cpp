#include "exports/serving/export_serving.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "exports/export_plan.hpp"
#include "exports/retarget.hpp"
#include "exports/serving/deployment_script.hpp"
#include "exports/vllm_limits.hpp"
#include "io/plain_text.hpp"
#include "planner/serving/serving_prediction.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

EngineLauncher launcher_of(Engine engine) {
  switch (engine) {
    case Engine::Sglang: return sglang_launcher();
    case Engine::Trtllm: return trtllm_launcher();
    case Engine::Vllm: break;
  }
  return vllm_launcher();
}

/// The model's context, or as much of it as every cache can be relied on to hold. An engine does
/// not start unless its longest request fits.
std::int64_t longest_admitted(const ServingPlan& plan, const ModelFacts& model) {
  constexpr std::int64_t kLengthStep = 1024;
  // SGLang keeps the last positions for itself, and drafts run ahead of the answer.
  constexpr std::int64_t kSparePositions = 8 + kMaxDraftTokens;
  const std::int64_t planned = plan.load.longest_request() + kSparePositions;
  std::int64_t held =
      server_memory(plan.decode.server, plan.decode.limits, plan.speculation).cache_tokens;
  if (plan.prefill)
    held = std::min(
        held,
        server_memory(plan.prefill->server, plan.prefill->limits, plan.speculation).cache_tokens);
  if (model.spec.max_positions == 0) return planned;
  return std::min(context_length(model),
                  std::max(planned, held / 5 * 4 / kLengthStep * kLengthStep));
}

/// The share at which the engine gives the cache what was predicted.
EngineLimits launched_limits(const Pool& pool, const Speculation& speculation,
                             std::vector<std::string>& paragraphs) {
  EngineLimits limits = pool.limits;
  // TensorRT-LLM refuses a share of 1.
  const double largest = std::min(0.999, largest_memory_share(pool.server, limits, speculation));
  if (limits.memory_share <= largest || pool.server.cluster.device.kind != DeviceKind::Gpu)
    return limits;
  limits.memory_share = std::floor(1000 * largest) / 1000;
  paragraphs.push_back(fmt::format(
      "The memory share is {} and not {}, which would leave no room for what the engine does not "
      "count in it. The prediction has the cache of the lower share.",
      limits.memory_share, pool.limits.memory_share));
  return limits;
}

std::string model_assignment(const Plan& server, const ModelFacts& model, bool needs_other,
                             std::vector<std::string>& paragraphs) {
  if (needs_other) {
    const std::string_view format = name_of(server.workload.precision());
    paragraphs.push_back(fmt::format(
        "Set MODEL to a checkpoint of {} whose layers are all in {}, since the engine cannot "
        "convert it as it loads. If that checkpoint leaves some matrices wider, plan from its own "
        "config.",
        model.location, format));
    return fmt::format("model=${{MODEL:?set it to a checkpoint in {}}}", format);
  }
  paragraphs.emplace_back("MODEL can name another checkpoint of the same shape and format.");
  const std::string& name = model.location;
  return fmt::format("planned_model={}\nmodel=${{MODEL:-$planned_model}}",
                     shell_word(name.starts_with('-') ? "./" + name : name));
}

Launch write_deployment(const ServingPlan& plan, const ModelFacts& model,
                        std::vector<std::string> paragraphs, const std::string& file) {
  const Plan& decoding = plan.decode.server;
  const Engine engine = engine_of(decoding.target);
  const EngineLauncher launcher = launcher_of(engine);
  const std::int64_t longest = longest_admitted(plan, model);
  const bool reuses_prefixes = plan.load.shared_prefix > 0;
  bool has_head = false;
  const auto server = [&](const Pool& pool, PoolRole role) {
    const ServerRequest request{pool.server,
                                model,
                                launched_limits(pool, plan.speculation, paragraphs),
                                longest,
                                plan.speculation,
                                role,
                                reuses_prefixes,
                                Hosts(plan.cluster, pool.server.layout.devices()).count};
    has_head = plan.speculation.draft_tokens > 0 && !request.has_own_drafts();
    return launcher.server(request);
  };
  DeploymentParts parts{
      .paragraphs = {},
      .model = model_assignment(decoding, model, launcher.needs_other_checkpoint(decoding, model),
                                paragraphs),
      .decode = server(plan.decode, plan.prefill ? PoolRole::Decode : PoolRole::Both),
      .prefill =
          plan.prefill ? std::optional(server(*plan.prefill, PoolRole::Prefill)) : std::nullopt,
      .router = launcher.router,
      .benchmark = benchmark_of(engine, plan.load, plan.limits)};
  if (has_head)
    paragraphs.emplace_back("Set DRAFT_MODEL to an EAGLE-3 head that was trained for this model.");
  if (!reuses_prefixes)
    paragraphs.emplace_back(
        "Prefix caching is off, as the plan's prompts have nothing in common. If yours do, plan "
        "with --shared-prefix.");
  if (engine != Engine::Vllm && model.has_own_code)
    paragraphs.emplace_back(
        "The checkpoint comes with Python code, which its tokenizer may need. If the engine asks "
        "for it and you trust that code, pass this script the flag that the engine names.");
  parts.paragraphs = std::move(paragraphs);
  return deployment_launch(plan, parts, file);
}

void check_deployment(const ServingPlan& plan) {
  const Plan& decoding = plan.decode.server;
  if (std::ranges::count(export_target_names(), decoding.target->name) == 0)
    throw Obstacle(fmt::format("{} has no export", decoding.target->name));
  if (!decoding.target->is_current)
    throw Obstacle(fmt::format("it is for {}, an older generation", decoding.target->title));
  // The longest request must fit the model's context, not only the mean one.
  Workload workload = decoding.workload;
  const std::int64_t prompt = plan.load.longest_prompt();
  workload.inference = {prompt, std::max<std::int64_t>(1, plan.load.longest_request() - prompt),
                        inference_of(decoding.workload).kv_dtype};
  if (auto obstacle =
          workload_obstacle(decoding.graph, workload, decoding.cluster, decoding.target, true))
    throw std::move(*obstacle);
  require_target_rules(decoding);
  if (plan.prefill) require_target_rules(plan.prefill->server);
  if (const std::string fault = deployment_obstacle(plan); !fault.empty()) throw Obstacle(fault);
}

std::string pool_text(const Pool& pool) {
  const Layout& layout = pool.server.layout;
  std::string text = fmt::format("{} × (tp={} pp={}", pool.replicas, layout.tp(), layout.pp);
  if (pool.server.graph.has_experts())
    text += fmt::format(" dp={} ep={} expert-tp={}", layout.dp, layout.ep, layout.expert_tp);
  return text + ")";
}

/// Lowers a server's cap to the sequences that it admits, and raises its share until it holds the
/// planned batch.
EngineLimits batch_limits(const Export& request, const Plan& server) {
  const Plan& plan = request.plan;
  const Inference& lengths = inference_of(plan.workload);
  EngineLimits limits = usual_limits(server, 0);
  limits.sequences = std::max(
      plan.replica_batch(),
      static_cast<int>(std::min<std::int64_t>(limits.sequences, server_limits(request).sequences)));
  limits.batched_tokens = std::max<std::int64_t>(limits.batched_tokens, limits.sequences);
  const auto holds_batch = [&] {
    const BlockPool cache = server_memory(server, limits).cache;
    return plan.replica_batch() * cache.blocks_for(lengths.input_len + lengths.output_len) <=
           cache.blocks;
  };
  const double largest = largest_memory_share(server, limits);
  while (!holds_batch() && limits.memory_share + 0.01 < largest)
    limits.memory_share = std::round((100 * limits.memory_share) + 1) / 100;
  return limits;
}

}  // namespace

std::optional<Obstacle> launch_obstacle(const ServingPlan& plan) {
  try {
    check_deployment(plan);
  } catch (const Obstacle& obstacle) {
    return obstacle;
  }
  return std::nullopt;
}

Launch export_plan(const ServingPlan& plan, const std::string& target,
                   const std::optional<std::string>& file, const Reporter& reporter) {
  const Plan& decoding = plan.decode.server;
  // Each engine means something else by its limits, and forms other batches.
  if (target != decoding.target->name)
    throw Obstacle(fmt::format("its limits and its prediction are {}'s", decoding.target->title));
  const ModelFacts model = model_facts(decoding.graph);
  check_deployment(plan);
  const ServingPrediction prediction = predict_serving(plan);
  if (!prediction.fits)
    throw Obstacle("a server's cache cannot hold the longest request beside the weights");
  if (prediction.is_overloaded)
    reporter.note("this deployment is overloaded: it answers fewer requests than its load sends");
  const LoadStats& stats = prediction.stats;
  return write_deployment(
      plan, model,
      {fmt::format("{} on {} with {}: {}", decoding.graph.name, plan.cluster.name,
                   decoding.target->title,
                   plan.prefill ? fmt::format("{} for prefill, and {} for decoding",
                                              pool_text(*plan.prefill), pool_text(plan.decode))
                                : pool_text(plan.decode)),
       fmt::format("Predicted: {:.4g} requests and {:.0f} tokens a second, a mean TTFT of {}, a "
                   "mean TPOT of {}, and a KV cache of {} tokens for each scheduler.",
                   stats.requests_per_s, stats.tokens_per_s,
                   format_seconds(stats.first_token.mean_s), format_seconds(stats.token.mean_s),
                   prediction.memory.cache_tokens)},
      file.value_or(usual_export_file(target)));
}

Launch batch_launch(const Export& request) {
  const Plan& plan = request.plan;
  const int replicas = plan.layout.devices() / server_size(plan.graph, plan.layout);
  Layout layout = plan.layout;
  layout.dp /= replicas;
  Workload workload = plan.workload;
  workload.global_batch = plan.replica_batch() * layout.dp;
  const Plan server = with_layout(plan, plan.cluster, workload, layout);
  const Inference& lengths = inference_of(workload);
  const ServingPlan deployment{.decode = {server, replicas, batch_limits(request, server)},
                               .cluster = plan.cluster,
                               .load = {.arrivals = Arrivals::Burst,
                                        .requests = plan.workload.global_batch,
                                        .input_len = lengths.input_len,
                                        .output_len = lengths.output_len}};
  if (const std::string fault = deployment_obstacle(deployment); !fault.empty())
    throw Obstacle(fault);
  std::vector<std::string> paragraphs = request.heading;
  paragraphs.push_back(
      fmt::format("The times hold for the planned lengths, at a batch of up to {} on each replica.",
                  plan.replica_batch()));
  Launch launch = write_deployment(deployment, request.model, std::move(paragraphs), request.file);
  launch.record_file.clear();  // `compare` holds a benchmark against a plan for serving
  return launch;
}

}  // namespace tp_plan
