#include "commands/plan/load/request.hpp"

#include <fmt/format.h>

#include "commands/plan/load_options.hpp"
#include "commands/plan/request.hpp"
#include "core/error.hpp"
#include "cost/frameworks/targets.hpp"
#include "exports/export_plan.hpp"
#include "planner/search/pin_checks.hpp"

namespace tp_plan {
namespace {

void check_engine(const PlanOptions& options, const Reporter& reporter) {
  if (options.mtp)
    throw InputError("--mtp: under a load, drafts are checked and accepted",
                     fmt::format("use --draft-tokens {} with --acceptance", *options.mtp));
  if (options.pins.micro_batch)
    reporter.note("--micro-batch has nothing to act on in --task serve");
  if (options.load.percentile && !options.max_first_token_s && !options.max_token_s)
    reporter.note("--percentile has no limit to act on, and is only reported");
  const std::string name = parse_software(options.target.value_or("vllm"), "--target").name;
  if (name != "vllm" && name != "sglang" && name != "trtllm" && name != "native")
    throw InputError(fmt::format("--target {}: does not batch continuously", name),
                     "use vllm, sglang or trtllm");
}

/// The checks of the lengths have seen only their means.
void check_longest_request(const ServingRequest& request) {
  const SearchRequest& search = request.search;
  const Load& load = request.load;
  Workload workload = search.workload;
  Inference longest = inference_of(workload);
  longest.input_len = load.longest_prompt();
  longest.output_len = load.longest_request() - longest.input_len;
  workload.inference = longest;
  workload.seq_len = longest.seq_len();
  const char* const shorter = load.trace ? "take the longest requests out of the trace"
                                         : "lower --length-spread, or the lengths";
  if (const auto fault = workload_fault(search.graph, search.cluster, workload))
    throw InputError(fmt::format("the longest prompt: {}", fault->problem), shorter);
  const auto obstacle =
      workload_obstacle(search.graph, workload, search.cluster, search.target, true);
  if (!obstacle) return;
  throw InputError(
      fmt::format("{} cannot launch this job: {}", search.target->title, obstacle->what()),
      obstacle->fix().input_len ? shorter : "use another --target");
}

/// A pool's own pins, and where it has none, the common ones.
PoolPins with_common(PoolPins pins, const PoolPins& common) {
  const auto fill = [](auto& own, const auto& other) {
    if (!own) own = other;
  };
  fill(pins.tp, common.tp);
  fill(pins.pp, common.pp);
  fill(pins.ep, common.ep);
  fill(pins.expert_tp, common.expert_tp);
  fill(pins.engine.batched_tokens, common.engine.batched_tokens);
  fill(pins.engine.sequences, common.engine.sequences);
  fill(pins.engine.memory_share, common.engine.memory_share);
  return pins;
}

void check_pool(const char* flag, const PoolPins& pins, const ServingRequest& request) {
  if (!request.search.graph.has_experts() && (pins.dp > 1 || pins.ep > 1 || pins.expert_tp > 1))
    throw InputError(fmt::format("{}: dp, ep and expert_tp share out experts, and {} has none",
                                 flag, request.search.graph.name),
                     "give the number of servers as replicas=N");
  const auto& [budget, sequences, share] = pins.engine;
  if (budget && sequences && *budget < *sequences)
    throw InputError(fmt::format("{}: max_batched_tokens={} has no token for each of "
                                 "max_sequences={}",
                                 flag, *budget, *sequences),
                     "raise the first, or lower the second");
}

void pin_pools(const PlanOptions& options, ServingRequest& request) {
  const Pins& pins = request.search.pins;
  const LoadOptions& given = options.load;
  const PoolPins layout{
      .tp = pins.tp, .pp = pins.pp, .dp = pins.dp, .ep = pins.ep, .expert_tp = pins.expert_tp};
  request.aggregated = layout;
  request.aggregated.engine = engine_pins_of(options);
  request.prefill = with_common(given.prefill, request.aggregated);
  request.decode = with_common(given.decode, request.aggregated);
  check_pool("--set", {.engine = request.aggregated.engine}, request);
  check_pool("--prefill", request.prefill, request);
  check_pool("--decode", request.decode, request);
  request.disaggregate = given.disaggregate;
  if (given.prefill.any() || given.decode.any()) {
    if (given.disaggregate == false)
      throw InputError("--disaggregate off: leaves no pools for --prefill and --decode to pin",
                       "pin the servers with --tp, --pp and --dp");
    request.disaggregate = true;
  }
  if (!request.disaggregate && layout.any()) request.disaggregate = false;
  if (request.disaggregate != true) return;
  if (pins.dp)
    throw InputError("--dp: does not say how many servers each pool has",
                     "pin the pools, as in --prefill replicas=1 --decode replicas=3");
  if (request.load.output_len == 1)
    throw InputError("--disaggregate on: answers of one token leave a decoding pool nothing to do",
                     "use --disaggregate off");
}

}  // namespace

ServingRequest make_serving_request(PlanOptions options, Cluster cluster,
                                    const Reporter& reporter) {
  check_engine(options, reporter);
  ServingRequest request;
  request.speculation = speculation_of(options);
  request.limits = latency_limits_of(options);
  if (options.load.has_trace()) {
    request.load = load_of(options);
    options.input_len = request.load.input_len;
    options.output_len = request.load.output_len;
  }
  request.search = make_request(options, std::move(cluster), reporter);
  if (!options.load.has_trace()) {
    options.input_len = inference_of(request.search.workload).input_len;
    options.output_len = inference_of(request.search.workload).output_len;
    request.load = load_of(options);
  }
  if (request.seeks_rate() && request.load.requests > 0)
    throw InputError("--requests: only a load that goes on has a highest rate",
                     "leave it out, or add --request-rate, --concurrency or --arrivals burst");
  if (request.search.target->traits.own_backend)
    reporter.note(
        "tp-plan's own backend does not batch continuously. This plan prices its kernels under a "
        "scheduler like vLLM's; `verify` and `run` take it, but nothing launches it");
  check_target_pins(request.search);
  check_longest_request(request);
  pin_pools(options, request);
  return request;
}

}  // namespace tp_plan
