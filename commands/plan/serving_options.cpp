#include "commands/plan/serving_options.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "commands/plan/dtypes.hpp"
#include "commands/plan/request.hpp"
#include "models/huggingface/quantisation.hpp"
#include "models/inference.hpp"

namespace tp_plan {
namespace {

/// Chooses the lengths that were not stated, within the model's `room` positions. The defaults give
/// four tokens to the prompt for each one generated, which is typical of chat.
Inference choose_lengths(const PlanOptions& options, std::int64_t room, bool is_cpu) {
  const std::int64_t spare = room - options.input_len.value_or(1);
  const std::int64_t left = spare > 0 ? std::min(room / 5, spare) : room / 5;
  const std::int64_t output_len =
      options.output_len.value_or(std::clamp<std::int64_t>(left, 1, is_cpu ? 16 : 256));
  return {options.input_len.value_or(
              std::clamp<std::int64_t>(room - output_len, 1, is_cpu ? 64 : 1024)),
          output_len};
}

}  // namespace

void ask_for_inference(const PlanOptions& options, SearchRequest& request,
                       const Reporter& reporter) {
  Pins& pins = request.pins;
  if (pins.cp > 1)
    throw InputError(fmt::format("--cp {}: inference does not split a sequence", *pins.cp),
                     "leave it out; tp and pp share out a long sequence's cache");
  note_inert_options(options, ActsOn::Training, "inference", reporter);
  if (options.has_load()) {
    note_inert_options(options, ActsOn::OneBatch, "--task serve", reporter);
  } else {
    note_inert_options(options, ActsOn::Load, "one static batch; use --task serve", reporter);
  }
  pins = {.dp = pins.dp,
          .tp = pins.tp,
          .micro_batch = pins.micro_batch,
          .pp = pins.pp,
          .ep = pins.ep,
          .expert_tp = pins.expert_tp};

  Workload& workload = request.workload;
  Inference inference = choose_lengths(options, usable_positions(request.graph),
                                       request.cluster.device.kind == DeviceKind::Cpu);
  inference.kv_dtype = chosen_kv_dtype(options, request.graph, request.cluster.device, workload);
  request.has_usual_kv_dtype = !options.kv_dtype && !checkpoint_cache_dtype(request.graph);
  workload.inference = inference;
  workload.seq_len = inference.seq_len();
  workload.global_batch = options.has_load() ? 1 : options.batch.value_or(1);
  request.graph =
      for_inference(std::move(request.graph), "--task " + options.task.value_or("infer"));
  request.goal = serving_goal(options);
}

}  // namespace tp_plan
