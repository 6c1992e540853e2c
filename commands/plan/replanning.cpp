#include "commands/plan/replanning.hpp"

#include <fmt/format.h>

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "cost/frameworks/targets.hpp"
#include "models/huggingface/quantisation.hpp"
#include "planner/fast_settings.hpp"
#include "planner/plan_file.hpp"
#include "planner/serving/serving_file.hpp"

namespace tp_plan {
namespace {

template <class Value, class Given>
void inherit(std::optional<Value>& option, const Given& value) {
  if (!option) option = value;
}

void inherit_goal(const JsonNode& document, const Plan& plan, PlanOptions& options) {
  const auto goal = document.find("goal");
  if (goal) goal->allow_keys({"objective", "searches_batch", "max_first_token_s", "max_token_s"});
  if (!options.has_load() && (!goal || !(*goal)["searches_batch"].boolean()))
    inherit(options.batch, plan.workload.global_batch);
  if (!goal) return;
  if (!options.has_load()) inherit(options.objective, (*goal)["objective"].choice<Objective>());
  if (const auto limit = goal->find("max_first_token_s"))
    inherit(options.max_first_token_s, limit->number(1e-12, 1e12));
  inherit(options.max_token_s, plan.max_token_s);
}

/// The lengths, unless a trace has its own, and the type of the cache.
void inherit_generation(const Plan& plan, PlanOptions& options) {
  const Inference& inference = inference_of(plan.workload);
  if (!options.has_load() || !options.load.has_trace()) {
    inherit(options.input_len, inference.input_len);
    inherit(options.output_len, inference.output_len);
  }
  if (inference.kv_dtype !=
      checkpoint_cache_dtype(plan.graph).value_or(plan.workload.usual_kv_dtype()))
    inherit(options.kv_dtype, inference.kv_dtype);
}

/// A flag that says how requests arrive replaces all that the plan says of that.
void inherit_arrivals(const Load& load, bool sought_rate, PlanOptions& options) {
  LoadOptions& own = options.load;
  if (own.concurrency || own.has_trace() || own.arrivals == Arrivals::Burst) return;
  if (load.is_open()) {
    if (load.arrivals == Arrivals::Even) inherit(own.arrivals, load.arrivals);
    if (!sought_rate) inherit(own.request_rate, load.rate);
  } else if (own.request_rate || own.arrivals) {
    return;
  } else if (load.trace) {
    own.known_trace = load.trace;
    return;
  } else if (load.arrivals == Arrivals::Closed) {
    own.concurrency = load.users;
  } else {
    own.arrivals = load.arrivals;
  }
  if (load.requests > 0) inherit(own.requests, static_cast<int>(load.requests));
}

void inherit_load(const JsonNode& document, PlanOptions& options) {
  const ServingPlan plan = read_serving_plan(document);
  inherit(options.max_first_token_s, plan.limits.first_token_s);
  inherit(options.max_token_s, plan.limits.token_s);
  if (!options.has_load()) return;
  const auto goal = document.find("goal");
  const auto sought = goal ? goal->find("searches_rate") : std::nullopt;
  const Load& load = plan.load;
  inherit_arrivals(load, sought && sought->boolean(), options);
  LoadOptions& own = options.load;
  if (load.length_spread > 0 && !own.has_trace()) inherit(own.length_spread, load.length_spread);
  if (load.shared_prefix > 0) inherit(own.shared_prefix, load.shared_prefix);
  if (load.seed > 0) inherit(own.seed, static_cast<int>(load.seed & INT32_MAX));
  inherit(own.percentile, plan.limits.percentile);
  if (plan.speculation.draft_tokens == 0) return;
  inherit(own.draft_tokens, plan.speculation.draft_tokens);
  inherit(own.acceptance, plan.speculation.acceptance);
}

void inherit_workload(const JsonNode& document, const Plan& plan, PlanOptions& options) {
  const Workload& workload = plan.workload;
  if (workload.inference) {
    if (is_serving_plan(document)) {
      inherit_load(document, options);
    } else {
      inherit_goal(document, plan, options);
    }
    inherit_generation(plan, options);
    return;
  }
  if (plan.graph.uses_dim(kSeqDim)) inherit(options.seq_len, workload.seq_len);
  inherit(options.global_batch, workload.global_batch);
  inherit(options.optimizer, workload.optimizer);
  if (workload.tp_overlap != usually_overlaps_tp(plan.platform()))
    inherit(options.tp_overlap, workload.tp_overlap);
  options.reference_model = options.reference_model || workload.has_reference;
  inherit(options.mean_len, workload.mean_len);
  if (workload.mean_len) inherit(options.packing, workload.packing);
}

void inherit_from_plan(const JsonNode& document, PlanOptions& options) {
  const Plan plan = read_plan(document);
  const bool has_load = is_serving_plan(document);
  options.is_from_plan = true;
  const Workload& workload = plan.workload;
  // A dtype that was only the old cluster's default is not carried over to a new cluster.
  if (options.cluster.empty() || workload.precision() != usual_dtype(plan.cluster.device))
    inherit(options.dtype, workload.precision());
  if (options.cluster.empty()) {
    options.cluster = options.model;
    options.offered_devices =
        has_load ? read_serving_plan(document).cluster.devices : plan.offered_devices;
  }
  if (!options.headroom.is_stated()) options.headroom = plan.headroom;
  if (plan.graph.has_experts()) {
    inherit(options.expert_imbalance, workload.expert_imbalance);
    inherit(options.expert_capacity, workload.expert_capacity);
  }
  const char* const generation = has_load ? "serve" : "infer";
  inherit(options.task, workload.inference ? generation : "train");
  if (options.generates() != workload.inference.has_value()) return;
  // The native backend is the default of one batch, and no choice that a server should follow.
  if (has_load || !options.has_load() || !plan.target->traits.own_backend)
    inherit(options.target, plan.target->title);
  // The plan's settings come first, so that those of the command line replace them.
  for (const auto& [key, word] : plan.target->stated) {
    // Which modules are recomputed is searched anew, and a flag replaces what belongs to it.
    const bool is_replaced = key == "recompute_experts" ||
                             (key == "tp_overlap" && options.tp_overlap) ||
                             (key.starts_with("fp8_") && options.dtype != workload.precision());
    if (!is_replaced && options.target &&
        parse_software(*options.target, "--target").name == plan.target->name)
      options.settings.insert(options.settings.begin(), fmt::format("{}={}", key, word));
  }
  inherit_workload(document, plan, options);
}

}  // namespace

Json plan_file_json(const Plan& plan, const PlanOptions& options) {
  Json document = plan_json(plan);
  if (!plan.workload.inference) return document;
  const ServingGoal goal = serving_goal(options);
  Json& stated = document["goal"];
  stated = {{"objective", name_of(goal.objective)}, {"searches_batch", goal.searches_batch}};
  if (goal.max_first_token_s) stated["max_first_token_s"] = *goal.max_first_token_s;
  if (goal.max_token_s) stated["max_token_s"] = *goal.max_token_s;
  return document;
}

PlanOptions with_inherited(PlanOptions options) {
  std::error_code ignored;
  if (options.model.is_in_memory() ||
      std::filesystem::is_regular_file(options.model.name(), ignored)) {
    const JsonNode document = options.model.json();
    if (document.has("layout") && document.has("model")) inherit_from_plan(document, options);
  }
  if (options.cluster.empty())
    throw InputError("--cluster is required, unless MODEL is a plan file",
                     "add one, such as --cluster h100:8");
  return options;
}

}  // namespace tp_plan
