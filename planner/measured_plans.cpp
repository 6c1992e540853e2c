#include "planner/measured_plans.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/random.hpp"
#include "cost/frameworks/targets.hpp"
#include "planner/confidence.hpp"
#include "planner/fast_settings.hpp"

namespace tp_plan {
namespace {

std::string text_fingerprint(const std::string& facts) {
  return fmt::format("{:016x}", named_key(0, facts));
}

/// Identifies a model and a workload. It goes by the model's sizes, because a preset and a config
/// of one model differ in their names and keys. Cluster files store the result, so it must never
/// change for a given model and workload.
std::string workload_fingerprint(const Graph& graph, const Workload& workload, const Target& target,
                                 bool tp_overlap) {
  // Tensors over the vocabulary are left out, because targets pad it differently.
  const Operator& loss = graph.loss();
  const int vocabulary =
      loss.kind == OpKind::CrossEntropy ? graph.tensors[loss.inputs[0]].dims.back() : -1;
  std::vector<std::string> facts;
  for (const Tensor& tensor : graph.tensors) {
    if (tensor.role != TensorRole::Parameter || tensor.dims.contains(vocabulary)) continue;
    facts.push_back(fmt::format("{}x{} {} {}", graph.layer_count(tensor.block),
                                element_count(graph.shape_of(tensor.dims)), tensor.frozen,
                                tensor.quantised ? tensor.quantised->method : ""));
  }
  std::ranges::sort(facts);
  facts.push_back(fmt::format("{} {} {} {} {}", workload.seq_len, name_of(workload.precision()),
                              name_of(workload.optimizer), tp_overlap,
                              workload.expert_capacity.value_or(0)));
  if (const auto& inference = workload.inference)
    facts.push_back(fmt::format("{} {}", inference->input_len, name_of(inference->kv_dtype)));
  if (workload.has_reference) facts.emplace_back("reference");
  if (workload.mean_len)
    facts.push_back(fmt::format("{} {}", *workload.mean_len, workload.packing));
  for (const auto& [key, word] : target.stated) {
    if (std::ranges::count(target.rules.settable, key) > 0)
      facts.push_back(fmt::format("{}={}", key, word));
  }
  return text_fingerprint(join(facts));
}

void scale_shares(std::vector<TimeShare>& shares, double factor) {
  for (TimeShare& share : shares) share.seconds *= factor;
}

/// Replaces the predicted times with the measured ones. Their breakdowns keep their proportions.
void take_times(const MeasuredLayout& measured, const Workload& workload, Prediction& prediction) {
  const double factor = measured.seconds > 0 ? measured.seconds / prediction.step_time_s : 1;
  for (double* seconds : {&prediction.step_time_s, &prediction.compute_s,
                          &prediction.exposed_communication_s, &prediction.bubble_s})
    *seconds *= factor;
  scale_shares(prediction.shares, factor);
  prediction.is_timed = measured.seconds > 0;
  if (!prediction.generation || !prediction.is_timed) return;
  GenerationTimes& times = *prediction.generation;
  const auto later = static_cast<double>(inference_of(workload).output_len - 1);
  const bool has_first =
      measured.first_token_s > 0 && measured.first_token_s < measured.seconds && later > 0;
  const double first_s = has_first ? measured.first_token_s : times.first_token_s * factor;
  scale_shares(times.prefill_shares, first_s / std::exchange(times.first_token_s, first_s));
  if (later == 0) return;
  const double token_s = (measured.seconds - first_s) / later;
  scale_shares(times.token_shares, token_s / std::exchange(times.token_s, token_s));
}

template <class... Pin>
bool agree(const Pins& own, const Pins& other, Pin Pins::*... pins) {
  return ((!(own.*pins) || !(other.*pins) || own.*pins == other.*pins) && ...);
}

}  // namespace

MeasuredLayout measured_layout_of(const Plan& plan) {
  const Layout& layout = plan.layout;
  std::string details = fmt::format("{} {}", layout.tp_axes, layout.pipelines_inside);
  for (const auto& [layers, full, selective] : layout.chunks)
    details += fmt::format(" {}/{}/{}", layers, full, selective);
  details +=
      fmt::format(" {}", std::ranges::count_if(plan.tensor_shardings, &TensorSharding::regather));
  // A framework's launch is the same with the overlap or without, if the layout cannot use it.
  const bool tp_overlap =
      plan.target->traits.own_backend ? plan.workload.tp_overlap : overlaps_tp(plan);
  return {{software_of(plan.target).name,
           workload_fingerprint(plan.graph, plan.workload, plan.target, tp_overlap),
           plan.workload.global_batch,
           layout.dp,
           layout.tp(),
           layout.pp,
           layout.cp,
           layout.ep,
           layout.expert_tp,
           plan.micro_batch(),
           layout.virtual_stages(),
           layout.zero,
           layout.zero_shards,
           plan.sequence_parallel() ? "on" : "off",
           std::string(name_of(layout.schedule)),
           std::string(name_of(layout.recompute())),
           std::string(layout.cp > 1 ? name_of(layout.cp_exchange) : ""),
           plan.target->setting("sharding"),
           offload_text(plan.workload),
           plan.workload.chunked_loss ? "chunked" : ""},
          text_fingerprint(details)};
}

void apply_measurements(const Plan& plan, Prediction& prediction) {
  if (!plan.cluster.measured) return;
  const MeasuredLayout own = measured_layout_of(plan);
  bool has_failed = false;
  for (const MeasuredLayout& measured : *plan.cluster.measured) {
    if (measured.launch != own.launch) continue;
    const bool is_same_plan = measured.details == own.details;
    if (measured.failed_bytes > 0) {
      has_failed = has_failed || is_same_plan;
    } else {
      take_times(measured, plan.workload, prediction);
      prediction.has_run = is_same_plan;
    }
  }
  // A plan that has run fitted, and one that ran out of memory did not, whatever their needs.
  const std::int64_t most_bytes = most_needed_bytes(prediction);
  for (StageMemory& stage : prediction.stages) {
    std::int64_t& capacity = stage.capacity_bytes;
    if (prediction.has_run) {
      stage.headroom_bytes += std::min<std::int64_t>(0, stage.spare_bytes());
      stage.host_capacity_bytes = std::max(stage.host_capacity_bytes, stage.host_bytes);
    } else {
      capacity =
          usable_bytes(plan.platform(), has_failed ? std::min(capacity, most_bytes - 1) : capacity);
    }
  }
  prediction.capacity_bytes = prediction.fullest_stage().capacity_bytes;
  prediction.fits = std::ranges::all_of(prediction.stages, &StageMemory::fits);
}

SearchRequest pinned_to(const MeasuredLayout::Launch& launch, SearchRequest request) {
  Pins pins{.dp = launch.dp, .tp = launch.tp, .pp = launch.pp};
  if (request.graph.has_experts()) {
    pins.ep = launch.ep;
    pins.expert_tp = launch.expert_tp;
  }
  if (!request.workload.inference) {
    Workload& workload = request.workload;
    pins.offload = workload.offload =
        enum_from<Offload>(launch.offload.substr(0, launch.offload.find('+')))
            .value_or(Offload::None);
    pins.offload_activations = workload.offload_activations =
        launch.offload.ends_with("activations");
    pins.chunked_loss = workload.chunked_loss = !launch.loss.empty();
    pins.micro_batch = launch.micro_batch;
    pins.cp = launch.cp;
    pins.cp_exchange = enum_from<ContextExchange>(launch.cp_exchange);
    pins.recompute = enum_from<Recompute>(launch.recompute);
    if (launch.tp > 1) pins.sequence_parallel = launch.sequence_parallel == "on";
    if (std::int64_t{launch.dp} * launch.cp > 1) pins.zero = launch.zero;
    const LayoutRules& rules = request.target->rules;
    if (launch.zero > 0 && (rules.any_layout || rules.hybrid_zero))
      pins.zero_group = launch.zero_shards;
    if (launch.pp > 1) {
      pins.schedule = enum_from<Schedule>(launch.schedule);
      pins.virtual_stages = launch.virtual_stages;
    }
  }
  std::erase_if(request.programs, [&](const SharedTarget& program) {
    return program->setting("sharding") != launch.sharding;
  });
  request.pins = pins;
  request.workload.global_batch = launch.batch;
  request.goal.searches_batch = request.wants_front = false;
  request.candidates = 1;
  return request;
}

std::vector<SearchRequest> measured_requests(const SearchRequest& request) {
  const Pins& pins = request.pins;
  if (!request.cluster.measured || pins.was_run || !pins.strategies.empty() ||
      !pins.shardings.empty())
    return {};
  const auto fingerprint = [&](bool tp_overlap) {
    return workload_fingerprint(request.graph, request.workload, request.target, tp_overlap);
  };
  const std::string asked = fingerprint(request.workload.tp_overlap);
  // A layout that ran without tp overlap competes too, unless the overlap was asked for.
  const std::string plain = request.has_usual_tp_overlap ? fingerprint(false) : asked;
  std::vector<SearchRequest> requests;
  for (const MeasuredLayout& measured : *request.cluster.measured) {
    const MeasuredLayout::Launch& launch = measured.launch;
    if (measured.failed_bytes > 0 || (launch.job != asked && launch.job != plain) ||
        launch.target != software_of(request.target).name ||
        (!request.goal.searches_batch && launch.batch != request.workload.global_batch))
      continue;
    SearchRequest own = pinned_to(launch, request);
    if (launch.job != asked) own.workload.tp_overlap = false;
    if (agree(pins, own.pins, &Pins::dp, &Pins::tp, &Pins::pp, &Pins::cp, &Pins::ep,
              &Pins::expert_tp, &Pins::micro_batch, &Pins::cp_exchange, &Pins::recompute,
              &Pins::sequence_parallel, &Pins::zero, &Pins::schedule, &Pins::virtual_stages,
              &Pins::offload, &Pins::offload_activations, &Pins::chunked_loss, &Pins::zero_group) &&
        own.programs.empty() == request.programs.empty() &&
        (!pins.wants_pipeline() || launch.pp > 1) &&
        (pins.zero.value_or(0) == 0 || launch.zero > 0))
      requests.push_back(std::move(own));
  }
  return requests;
}

}  // namespace tp_plan
