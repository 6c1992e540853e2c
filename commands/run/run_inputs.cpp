#include "commands/run/run_inputs.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "backend/runtime/dump.hpp"
#include "commands/common/execution_context.hpp"
#include "core/arithmetic.hpp"
#include "core/host.hpp"
#include "models/huggingface/checkpoint_layouts.hpp"
#include "models/huggingface/config_reader.hpp"

namespace tp_plan {
namespace {

/// A digest of what all processes of a run must agree on. Files may have other names on each host.
std::string settings_digest(const RunOptions& options, const Weights& weights) {
  Json recipe = recipe_json(options.recipe);
  recipe.erase("data");
  const std::vector<double> numbers = {options.loss_scale.value_or(0),
                                       options.temperature.value_or(-1), options.top_p.value_or(0)};
  const std::vector<int> counts = {options.steps.value_or(0), options.eval_every.value_or(0),
                                   options.eval_batches.value_or(0), options.save_every.value_or(0),
                                   options.top_k.value_or(0)};
  const std::vector<bool> switches = {
      options.dump.has_value(),      options.profiles == true,
      options.profiles == false,     options.recipe.data.has_value(),
      options.eval_data.has_value(), options.save.has_value(),
      options.restarts_data};
  return Json{named_key(0, options.tokens ? options.tokens->json().value().dump() : ""),
              weights_digest(weights),
              options.inputs ? weights_digest({options.inputs->name(), ""}) : "",
              options.backend.value_or(""),
              recipe,
              numbers,
              counts,
              switches,
              options.stop_tokens}
      .dump();
}

/// Every process gathers the whole dump, but only in the last step. This fails before the first.
void check_room_for_dump(const Program& program, const ProcessWorld& world) {
  const std::int64_t bytes = dump_bytes(program) * length(world.neighbours());
  if (bytes <= host_memory_bytes()) return;
  throw RunError(fmt::format(
      "--dump needs {} on this host, which has {}\n  leave it out, or use a smaller model or batch",
      format_bytes(bytes), format_bytes(host_memory_bytes())));
}

}  // namespace

Weights open_weights(Graph& graph, const RunOptions& options) {
  if (!options.weights) return Weights(options.recipe.seed);
  for (const Tensor& tensor : graph.tensors) {
    if (!tensor.quantised) continue;
    throw InputError(fmt::format("--weights {}: the plan's model is quantised by {}, and only "
                                 "checkpoints in fp32, bf16 and fp16 are read",
                                 options.weights->name(), tensor.quantised->method),
                     "plan from the unquantised checkpoint, or leave out --weights");
  }
  Weights weights(options.weights->name(), graph.checkpoint_prefix, options.recipe.seed);
  match_checkpoint_layout(
      graph, [&](const CheckpointView& view, int layer) { return weights.holds(view, layer); });
  return weights;
}

std::string weights_digest(const Weights& weights) {
  constexpr std::size_t kSampleBytes = 64;
  if (weights.checkpoint() == nullptr) return "seeded";
  std::uint64_t digest = 0;
  for (const auto& [name, tensor] : weights.checkpoint()->tensors()) {
    digest = named_key(digest, tensor.bytes.substr(tensor.bytes.size() / 2, kSampleBytes));
    MappedFile::release(tensor.bytes);
  }
  return fmt::format("{:016x}", digest);
}

bool has_other_config(const std::string& folder, const Graph& graph) {
  const std::filesystem::path config = std::filesystem::path(folder) / "config.json";
  std::error_code ignored;
  if (!graph.document->contains("config") || !std::filesystem::exists(config, ignored))
    return false;
  const Graph theirs = read_config(JsonNode::load(config), graph.name);
  // The plan's graph may have LoRA adapters, so its config is read again.
  const Graph ours = read_config({graph.document->at("config"), "the plan's config"}, graph.name);
  return nlohmann::json(theirs.document->at("blocks")) !=
         nlohmann::json(ours.document->at("blocks"));
}

RunSettings run_settings(const Plan& plan, const Program& program, Weights weights,
                         const RunOptions& options, const RunSite& site) {
  if (site.world.processes() != nullptr)
    check_launch(plan, site.world, settings_digest(options, weights));
  if (options.dump) check_room_for_dump(program, site.world);
  RunSettings settings{options.recipe.seed, std::move(weights), std::nullopt,
                       options.recipe.optimizer};
  settings.is_timed = options.profiles.value_or(!options.recipe.data);
  if (options.tokens) settings.tokens = options.tokens->json();
  if (options.inputs) settings.inputs = std::make_shared<const Checkpoint>(options.inputs->name());
  if (!options.weights) return settings;
  if (const auto unused = settings.weights.check(program); !unused.empty()) {
    site.reporter.note(
        fmt::format("the plan's model has no use for {} of the checkpoint's weights, such as {}",
                    unused.size(), unused.front()));
  }
  if (has_other_config(options.weights->name(), plan.graph)) {
    site.reporter.note(
        fmt::format("{} differs from the plan's model, {}; the plan's is what runs",
                    (std::filesystem::path(options.weights->name()) / "config.json").string(),
                    plan.graph.name));
  }
  return settings;
}

}  // namespace tp_plan
