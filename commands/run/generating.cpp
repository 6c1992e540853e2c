#include <fmt/format.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "backend/runtime/batch.hpp"
#include "backend/runtime/generator.hpp"
#include "commands/common/execution_context.hpp"
#include "commands/common/timed_run.hpp"
#include "commands/run/run_inputs.hpp"

namespace tp_plan {
namespace {

/// As transformers finds them: in the folder's settings for generation, or else in the config.
std::vector<std::int32_t> end_tokens(const Graph& graph, const RunOptions& options) {
  std::vector<JsonNode> sources;
  for (const char* name : {"generation_config.json", "config.json"}) {
    if (!options.weights) break;
    const std::filesystem::path path = std::filesystem::path(options.weights->name()) / name;
    if (std::error_code ignored; std::filesystem::exists(path, ignored))
      sources.push_back(JsonNode::load(path));
  }
  if (graph.document->contains("config"))
    sources.emplace_back(graph.document->at("config"), "the plan's config");
  for (const JsonNode& source : sources) {
    std::optional<JsonNode> stated = source.find("eos_token_id");
    if (!stated) stated = source.find("text_config").value_or(source).find("eos_token_id");
    if (!stated) continue;
    std::vector<std::int32_t> ids;
    for (const JsonNode& id : stated->value().is_array() ? stated->items() : std::vector{*stated})
      ids.push_back(id.count(0, INT32_MAX));
    return ids;
  }
  throw InputError("--stop-token eos: the model's config has no eos_token_id",
                   "give the token's id");
}

std::vector<std::int32_t> stop_tokens(const Graph& graph, std::int64_t vocabulary,
                                      const RunOptions& options) {
  std::vector<std::int32_t> ids;
  for (const std::string& word : options.stop_tokens) {
    if (folded(word) == "eos") {
      std::ranges::copy(end_tokens(graph, options), std::back_inserter(ids));
    } else {
      ids.push_back(
          static_cast<std::int32_t>(JsonNode(word, "--stop-token").integer(0, vocabulary - 1)));
    }
  }
  return ids;
}

}  // namespace

Measurements generate(const Plan& plan, const RunOptions& options, const RunSite& site) {
  Plan here = for_context(plan, site.context, options.dtype, site.reporter);
  Weights weights = open_weights(here.graph, options);
  const double temperature = options.temperature.value_or(options.top_k || options.top_p ? 1 : 0);
  if (temperature == 0 && (options.top_k || options.top_p))
    throw InputError("--top-k and --top-p: have no effect at --temperature 0",
                     "raise the temperature, or leave them out");
  Program program = program_to_run(here, {.samples = temperature > 0}, site.context, site.reporter);
  RunSettings settings = run_settings(here, program, std::move(weights), options, site);
  settings.sampling = {temperature, options.top_k.value_or(0), options.top_p.value_or(1)};
  settings.stop_tokens = stop_tokens(plan.graph, TokenInput(program).vocabulary, options);
  site.reporter.progress(options.weights ? "loading weights" : "drawing weights");
  TimedRun run(std::move(here), std::move(program), std::move(settings), site.context);

  HostTensors dump;
  const int steps = options.steps.value_or(2);
  site.reporter.progress(fmt::format("step 1 of {}", steps));
  for (int step = 1; step <= steps; ++step) {
    const StepStatistics& statistics = run.step(options.dump && step == steps ? &dump : nullptr);
    site.reporter.progress(fmt::format("step {} of {}: generated in {}", step, steps,
                                       format_seconds(statistics.time_s)));
  }
  dump.erase(kSampledLogitsTensor);
  dump.erase(kDraftLogitsTensor);
  if (options.dump && site.world.index() == 0) write_safetensors(*options.dump, dump);
  Measurements measurements = run.measurements();
  if (options.tokens)
    measurements.generated = dynamic_cast<const Generator&>(run.runner()).generated();
  return measurements;
}

}  // namespace tp_plan
