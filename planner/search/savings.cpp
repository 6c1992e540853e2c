#include "planner/search/savings.hpp"

#include "core/error.hpp"
#include "cost/frameworks/targets.hpp"
#include "planner/target_features.hpp"

namespace tp_plan {
namespace {

/// Why the pins cannot go with the workload's savings; empty if they can.
std::string saving_conflict(const Workload& workload, const Pins& pins) {
  if (workload.offload == Offload::All && (pins.zero == 1 || pins.zero == 2))
    return "--offload all fetches each layer's weights and sends its gradients away, which is ZeRO "
           "3";
  if (!workload.offload_activations) return "";
  if (pins.recompute.value_or(Recompute::Full) != Recompute::Full)
    return "--offload-activations moves the inputs of layers that are fully recomputed";
  return pins.pp > 1 || pins.wants_pipeline() ? "--offload-activations does not work in a pipeline"
                                              : "";
}

SearchRequest with_savings(SearchRequest request, const Workload& workload) {
  request.workload = workload;
  if (workload.offload_activations) {
    request.pins.recompute = Recompute::Full;
    request.pins.pp = 1;
  }
  return request;
}

/// Whether Megatron's selective checkpointing is also tried with the whole block of experts. That
/// pays in long sequences, where full checkpointing would repeat the costlier attention too.
bool may_recompute_experts(const SearchRequest& request) {
  const Target& target = request.target;
  const auto is_pinned_on = [&](const char* key) {
    return target.stated.contains(key) && target.is_on(key);
  };
  return request.graph.has_experts() && target.traits.selective == SelectiveKind::UnfusedNorms &&
         target.setting("recompute_experts") == "false" &&
         !target.stated.contains("recompute_experts") && !is_pinned_on("cuda_graphs") &&
         !is_pinned_on("expert_overlap") &&
         request.pins.recompute.value_or(Recompute::Selective) == Recompute::Selective;
}

SearchRequest with_recomputed_experts(SearchRequest request) {
  Software software = software_of(request.target);
  software.settings["recompute_experts"] = "true";
  Target target = prior_target(software, request.cluster);
  target.coefficients = request.target->coefficients;
  request.target = SharedTarget(std::move(target));
  request.pins.recompute = Recompute::Selective;
  return request;
}

/// The workload's own value first, and then the others if the search may choose.
template <class Value>
std::vector<Value> open_choices(Value own, bool is_open, std::vector<Value> all) {
  return is_open ? all : std::vector{own};
}

}  // namespace

std::vector<SearchRequest> with_each_saving(const SearchRequest& request) {
  const Pins& pins = request.pins;
  const Workload& own = request.workload;
  if (const std::string conflict = saving_conflict(own, pins); !conflict.empty())
    throw InputError(conflict, "leave the other pin out");
  std::vector requests = {with_savings(request, own)};
  if (!request.searches_savings) return requests;
  if (may_recompute_experts(request)) requests.push_back(with_recomputed_experts(requests[0]));
  const bool may_chunk = !pins.chunked_loss && request.graph.loss().kind == OpKind::CrossEntropy &&
                         !request.target->stated.contains("fused_cross_entropy");
  Workload each = own;
  for (const Offload offload : open_choices(own.offload, !pins.offload,
                                            {Offload::None, Offload::Optimizer, Offload::All})) {
    for (const bool activations :
         open_choices(own.offload_activations, !pins.offload_activations, {false, true})) {
      for (const bool chunked : open_choices(own.chunked_loss, may_chunk, {false, true})) {
        each.offload = offload;
        each.offload_activations = activations;
        each.chunked_loss = chunked;
        const bool is_new = offload != own.offload || activations != own.offload_activations ||
                            chunked != own.chunked_loss;
        if (is_new && saving_conflict(each, pins).empty() &&
            missing_feature(request.target, each).empty())
          requests.push_back(with_savings(request, each));
      }
    }
  }
  return requests;
}

}  // namespace tp_plan
