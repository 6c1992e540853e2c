#include "calibration/readers/megatron_run.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "calibration/readers/megatron_arguments.hpp"
#include "calibration/readers/megatron_config.hpp"
#include "core/error.hpp"

namespace tp_plan {
namespace {

Json logged_workload(const MegatronArguments& arguments) {
  Json workload = {{"task", "train"},
                   {"seq_len", arguments.required("seq_length")},
                   {"global_batch", arguments.required("global_batch_size")},
                   {"dtype", arguments.dtype()}};
  const std::string optimizer = arguments.word("optimizer");
  if (!optimizer.empty() && optimizer != "adam")
    workload["optimizer"] = optimizer.ends_with("muon") ? "muon" : optimizer;
  if (const auto depth = arguments.count("mtp_num_layers"); depth > 0) workload["mtp"] = *depth;
  if (const auto capacity = arguments.number("moe_expert_capacity_factor"))
    workload["expert_capacity"] = *capacity;
  return workload;
}

/// Whether the "block" method leaves some layers of a chunk as they are.
bool recomputes_in_part(const MegatronArguments& arguments, std::int64_t chunks) {
  return arguments.recompute() == "full" && arguments.word("recompute_method") == "block" &&
         arguments.count("recompute_num_layers") < arguments.required("num_layers") / chunks;
}

bool has_own_stages(const MegatronArguments& arguments) {
  return !arguments.word("pipeline_model_parallel_layout").empty() ||
         arguments.count("decoder_first_pipeline_num_layers") ||
         arguments.count("decoder_last_pipeline_num_layers");
}

Json logged_layout(const MegatronArguments& arguments, std::vector<std::string>& caveats) {
  const std::int64_t pp = arguments.required("pipeline_model_parallel_size");
  const std::int64_t cp = arguments.count("context_parallel_size").value_or(1);
  const std::int64_t tp = arguments.required("tensor_model_parallel_size");
  const std::int64_t dp = arguments.required("data_parallel_size");
  const std::int64_t chunks = std::clamp<std::int64_t>(
      arguments.count("virtual_pipeline_model_parallel_size").value_or(1), 1, 1 << 16);
  Json layout = {{"dp", dp},
                 {"tp", tp},
                 {"pp", pp},
                 {"cp", cp},
                 {"schedule", "1f1b"},
                 {"virtual_stages", chunks},
                 {"micro_batch", arguments.required("micro_batch_size")},
                 {"sequence_parallel", tp > 1 && arguments.is_on("sequence_parallel")},
                 {"zero", dp > 1 || cp > 1 ? arguments.zero() : 0},
                 {"recompute", arguments.recompute()}};
  if (arguments.zero() > 0 && arguments.count("num_distributed_optimizer_instances") > 1)
    layout["zero_group"] = arguments.zero_group();
  if (cp > 1) layout["cp_exchange"] = arguments.word("cp_comm_type") == "['a2a']" ? "a2a" : "ring";
  if (arguments.has_experts())
    layout.update({{"ep", arguments.count("expert_model_parallel_size").value_or(1)},
                   {"expert_tp", arguments.count("expert_tensor_parallel_size").value_or(tp)}});
  if (arguments.is_on("optimizer_cpu_offload")) layout["offload"] = "optimizer";
  if (recomputes_in_part(arguments, pp * chunks)) {
    layout.erase("recompute");
    caveats.emplace_back(
        "It recomputed only some layers. The prediction recomputes as few as memory demands.");
  }
  if (has_own_stages(arguments))
    caveats.emplace_back(
        "It chose the layers of each stage itself. The prediction has the best such split.");
  return layout;
}

Json logged_software(const TrainingRecord& log, const MegatronArguments& arguments) {
  Json software = {{"target", log.targets.front()}};
  // A release without these arguments is older than its log's date may suggest.
  constexpr int kFirstLoggedYear = 2021;
  constexpr int kBeforeCore = 2023;
  std::optional<int> year = log.year;
  if (!arguments.has("context_parallel_size") && !arguments.is_on("deepspeed"))
    year = std::min(year.value_or(kBeforeCore), kBeforeCore);
  if (year) software["year"] = std::max(*year, kFirstLoggedYear);
  for (const auto& [key, word] : log.settings)
    software[key] = word == "true" || word == "false" ? Json(word == "true") : Json(word);
  return software;
}

Json logged_outcome(const TrainingRecord& log) {
  if (!log.steps) return {{"status", "oom"}};
  Json measured = {{"status", "ok"}, {"step_time_s", log.steps->unit_s}};
  constexpr double kBytesInGiB = 1 << 30;
  if (log.memory)
    measured["memory"] = {{"gib", log.memory->bytes / kBytesInGiB}, {"counter", "allocated"}};
  return measured;
}

}  // namespace

RunLine logged_run(TrainingRecord& log, const std::string& gpu) {
  if (log.arguments.empty())
    throw InputError(
        fmt::format("{}: is {}{}, which does not state its model and layout", log.path, log.title,
                    log.format == kMegatronLogReader.format ? " without its arguments" : ""),
        "name the plan that was launched before it, as in `tp-plan compare plan.json train.log`");
  const MegatronArguments arguments(log);
  const std::int64_t gpus = arguments.required("world_size");
  Json run = Json::object();
  run["model"] = megatron_model_config(arguments);
  run["cluster"] = {{"gpu", gpu}, {"gpus", gpus}};
  if (log.gpus_per_node > 0) run["cluster"]["gpus_per_node"] = log.gpus_per_node;
  run["workload"] = logged_workload(arguments);
  run["layout"] = logged_layout(arguments, log.caveats);
  run["software"] = logged_software(log, arguments);
  run["measured"] = logged_outcome(log);
  const std::string name = std::filesystem::path(log.path).stem().string();
  return {name, name, JsonNode(std::move(run), log.path)};
}

}  // namespace tp_plan
