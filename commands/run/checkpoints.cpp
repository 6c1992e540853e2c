#include "commands/run/checkpoints.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <utility>

#include "commands/run/model_files.hpp"
#include "commands/run/run_inputs.hpp"
#include "io/files.hpp"
#include "models/huggingface/peft_layout.hpp"

namespace tp_plan {
namespace {

namespace fs = std::filesystem;

/// What two plans must share for one to go on with the other's state.
Json trained_model(const Plan& plan) {
  const Graph& graph = plan.graph;
  Json model = {{"parameters", parameter_count(graph)},
                {"trained_parameters", trained_parameter_count(graph)},
                {"optimizer", name_of(plan.workload.optimizer)}};
  for (const Operator& op : graph.ops) {
    if (op.kind == OpKind::Linear && graph.tensors[op.output].name.ends_with(".lora_b"))
      model["lora_alpha_over_rank"] = op.as<GemmAttributes>().scale;
    if (op.kind == OpKind::Experts && graph.tensors[op.inputs.back()].is_adapter)
      model["lora_alpha_over_rank"] = op.as<ExpertsAttributes>().adapter_scale;
  }
  return model;
}

std::string data_fingerprint(const RunSettings& settings) {
  if (settings.data) return settings.data->fingerprint();
  if (!settings.tokens) return "seeded tokens";
  return fmt::format("one batch of --tokens, {:016x}",
                     named_key(0, settings.tokens->value().dump()));
}

std::string base_digest(const RunSettings& settings) {
  return settings.weights.checkpoint() != nullptr ? weights_digest(settings.weights)
                                                  : fmt::format("seed {}", settings.seed);
}

/// The small files that the folder's last checkpoint came with, and that the next one lacks.
std::vector<std::string> outdated_files(const std::string& folder,
                                        const std::map<std::string, std::string>& files) {
  std::vector<std::string> names;
  try {
    const SavedRun saved(folder);
    for (const JsonNode& name : saved.state()["model_files"].items()) {
      if (!files.contains(name.text())) names.push_back(fs::path(name.text()).filename());
    }
  } catch (const InputError&) {
    return {};  // A damaged checkpoint can still be overwritten.
  }
  return names;
}

void refuse_to_replace(const std::string& folder, const std::map<std::string, std::string>& files) {
  for (const auto& [name, text] : files) {
    const fs::path path = fs::path(folder) / name;
    if (std::error_code ignored; fs::exists(path, ignored) && MappedFile(path).bytes() != text)
      throw InputError(fmt::format("--save {}: holds a {}, which would be replaced", folder, name),
                       "name a new folder, or add --overwrite");
  }
}

Json progress_json(const TrainingProgress& progress) {
  return {{"steps", progress.steps},
          {"updates", progress.updates},
          {"samples", progress.samples},
          {"loss_scale", progress.loss_scaler.scale},
          {"clean_steps", progress.loss_scaler.clean_steps}};
}

TrainingProgress read_progress(const JsonNode& node) {
  return {node["steps"].count(0, kMostRunSteps),
          node["updates"].count(0, kMostRunSteps),
          node["samples"].integer(0, INT64_MAX / 2),
          {node["loss_scale"].number(0, 1e30),
           node["clean_steps"].count(0, LossScaler::kGrowthInterval - 1)}};
}

}  // namespace

RunOptions resumed_options(RunOptions options, const SavedRun& saved, const Plan& plan,
                           const Reporter& reporter) {
  options.recipe = resumed_recipe(options.recipe, saved.state()["recipe"]);
  if (options.tokens) options.recipe.data.reset();
  if (!saved.has_only_adapters()) {
    const std::string folder = options.resume.value_or("").name();
    if (has_other_config(folder, plan.graph))
      throw InputError(
          fmt::format("--resume {}: its config.json is not that of the plan's model", folder),
          "plan from that folder; or start the other model from it with --weights");
    // A job that is restarted by a scheduler keeps the flags of its first start.
    if (options.weights)
      reporter.note("--weights is not read, as the checkpoint has the whole model");
    options.weights = options.resume;
  } else if (const auto base = saved.state()["base"].find("folder"); base && !options.weights) {
    options.weights = base->text();
  }
  return options;
}

TrainingProgress resumed_progress(const SavedRun& saved, const Plan& plan,
                                  const RunSettings& settings, const RunOptions& options) {
  const JsonNode& state = saved.state();
  const Json own = trained_model(plan);
  for (const auto& [key, value] : state["model"].members()) {
    if (const Json planned = own.value(key, Json()); planned != value.value())
      value.fail(fmt::format("is {}, but the plan's is {}", value.value().dump(), planned.dump()),
                 "plan the same model, with the same --optimizer, --freeze and LoRA flags; or "
                 "start anew from it with --weights");
  }
  if (saved.has_only_adapters() && state["base"]["digest"].text() != base_digest(settings))
    state["base"].fail(
        "the adapters were trained on other weights than these",
        "give that model's folder as --weights, or for drawn weights the same --seed");
  TrainingProgress progress = read_progress(state["progress"]);
  if (options.restarts_data) {
    progress.samples = 0;
  } else if (const std::string data = data_fingerprint(settings); state["data"].text() != data) {
    state["data"].fail(
        fmt::format("the run was on {}, and this one is on {}", state["data"].text(), data),
        "give the same data, packing, --shuffle and --seed; or add --restart-data to begin other "
        "data");
  }
  return progress;
}

void check_save_folder(const RunOptions& options, bool only_adapters) {
  if (!options.save || !holds_saved_run(*options.save, only_adapters) || options.overwrites) return;
  std::error_code ignored;
  if (options.resume && fs::equivalent(options.resume->name(), *options.save, ignored)) return;
  throw InputError(
      fmt::format("--save {}: holds the checkpoint of another run", *options.save),
      fmt::format(
          "add --resume {} to go on with it, or --overwrite to replace it, or name a new folder",
          *options.save));
}

RunSaver::RunSaver(std::string folder, const Plan& plan, const RunSettings& settings,
                   const RunOptions& options, Trainer& trainer, const RunSite& site)
    : folder_(std::move(folder)), graph_(plan.graph), trainer_(trainer), world_(site.world) {
  const bool only_adapters =
      tensors_.emplace(trainer.program(), settings.weights, peft_views(graph_)).has_only_adapters();
  const std::optional<std::string> source =
      options.weights ? std::optional(options.weights->name()) : std::nullopt;
  files_ = model_files(plan, source, only_adapters, site.reporter);
  if (holds_saved_run(folder_, only_adapters)) {
    outdated_ = outdated_files(folder_, files_);
  } else if (!options.overwrites) {
    refuse_to_replace(folder_, files_);
  }
  Recipe recipe = options.recipe;
  if (recipe.data) recipe.data = fs::absolute(recipe.data->name()).string();
  Json state = {{"model", trained_model(plan)},
                {"recipe", recipe_json(recipe)},
                {"data", data_fingerprint(settings)}};
  state["model_files"] = Json::array();
  for (const auto& [name, text] : files_) state["model_files"].push_back(name);
  if (only_adapters)
    state["base"] = {{"folder", source ? Json(fs::absolute(*source).string()) : Json()},
                     {"digest", base_digest(settings)}};
  lasting_state_ = std::make_shared<const Json>(std::move(state));
}

void RunSaver::save() {
  if (!tensors_) fail_invariant("a saver without tensors");
  Json state = *lasting_state_;
  state["progress"] = progress_json(trainer_.progress());
  save_run(folder_, *tensors_, state, files_, trainer_.ranks(), world_);
  for (const std::string& name : std::exchange(outdated_, {})) {
    if (std::error_code ignored; world_.index() == 0) fs::remove(fs::path(folder_) / name, ignored);
  }
  // The file that the frozen weights came from may be the one that was just replaced, and other
  // hosts of a network file system can no longer read that.
  if (!tensors_->has_only_adapters())
    tensors_.emplace(trainer_.program(), Weights(folder_, graph_.checkpoint_prefix),
                     AdapterViews());
}

}  // namespace tp_plan
