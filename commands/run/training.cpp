#include <fmt/format.h>

#include "backend/datasets/token_files.hpp"
#include "commands/common/execution_context.hpp"
#include "commands/run/job_length.hpp"
#include "commands/run/run_inputs.hpp"
#include "commands/run/training_loop.hpp"
#include "models/huggingface/peft_layout.hpp"
#include "models/inference.hpp"

namespace tp_plan {
namespace {

void check_needs(const RunOptions& options, const Plan& plan) {
  const Recipe& recipe = options.recipe;
  const auto need = [](bool is_given, const std::string& flag, bool is_met, const char* needed) {
    if (is_given && !is_met)
      throw InputError(fmt::format("{}: has no effect without {}", flag, needed),
                       "give both, or neither");
  };
  for (const char* flag : {"--pack", "--truncate", "--token-dtype"})
    need(recipe.given.contains(flag), flag, recipe.data || options.eval_data, "--data");
  need(recipe.given.contains("--shuffle") && recipe.data_options.shuffles, "--shuffle",
       recipe.data.has_value(), "--data");
  need(recipe.given.contains("--epochs"), "--epochs", recipe.data.has_value(), "--data");
  need(options.eval_every.has_value(), "--eval-every", options.eval_data.has_value(),
       "--eval-data");
  need(options.eval_batches.has_value(), "--eval-batches", options.eval_data.has_value(),
       "--eval-data");
  need(options.save_every.has_value(), "--save-every", options.save.has_value(), "--save");
  need(options.overwrites, "--overwrite", options.save.has_value(), "--save");
  const auto is_binary = [](const std::optional<Input>& file) {
    return file && token_file_prefix(file->name());
  };
  need(recipe.given.contains("--token-dtype"), "--token-dtype",
       is_binary(recipe.data) || is_binary(options.eval_data), "data in a .bin");
  need(recipe.given.contains("--truncate") && recipe.data_options.truncates, "--truncate",
       recipe.data_options.packs != true, "--pack off");
  for (const char* flag :
       {"--adam-beta1", "--adam-beta2", "--adam-eps", "--weight-decay", "--decay-vectors"})
    need(recipe.given.contains(flag), flag, plan.workload.optimizer != Optimizer::Sgd,
         "a plan for AdamW or Muon");
  need(options.restarts_data, "--restart-data", options.resume.has_value(), "--resume");
  need(recipe.given.contains("--min-lr") && recipe.least_rate > 0, "--min-lr",
       recipe.schedule().decay != Decay::Constant, "--lr-decay");
  need(options.loss_scale.has_value(), "--loss-scale", plan.workload.dtype == DType::Fp16,
       "--dtype fp16");
  if (recipe.data && options.tokens)
    throw InputError("--data and --tokens both give the batches", "leave out one");
  if (options.inputs && (recipe.data || options.tokens))
    throw InputError("--inputs gives the whole batch", "leave out --data and --tokens");
  for (const Tensor& tensor : plan.graph.tensors) {
    const bool is_drawn =
        tensor.role == TensorRole::Input &&
        (tensor.input_kind == InputKind::Labels || tensor.input_kind == InputKind::Features);
    if (is_drawn && !plan.graph.module.empty() && (recipe.data || options.tokens))
      throw InputError(
          fmt::format("the traced module also reads {}, which tokens do not give", tensor.name),
          "give a batch with --inputs, or train it with tp_plan.parallelize");
  }
  if (recipe.balancing_loss > 0 && !plan.graph.has_experts())
    throw InputError("--balancing-loss: the model has no experts", "leave it out");
  if (recipe.least_rate > recipe.optimizer.learning_rate)
    throw InputError(fmt::format("--min-lr {}: is above --lr {}", recipe.least_rate,
                                 recipe.optimizer.learning_rate),
                     "lower it");
}

/// The balancing loss is taken in the backward pass, which leaves out what nothing trained
/// precedes.
void check_balances(const Program& program) {
  for (const StageProgram& stage_program : program.stage_programs) {
    for (const CountedInstruction& counted : counted_instructions(stage_program)) {
      const auto* kernel = std::get_if<Kernel>(&counted.instruction->action);
      if (kernel != nullptr && kernel->kind == KernelKind::Balance) return;
    }
  }
  throw InputError("--balancing-loss: the plan trains nothing that changes the routing",
                   "leave it out, or freeze less");
}

[[noreturn]] void refuse_padding(const std::string& source, const Plan& plan) {
  throw InputError(source + ": a short sequence needs padding, which this model would attend to",
                   fmt::format("give every sequence {} tokens", plan.workload.seq_len));
}

std::shared_ptr<const Dataset> open_data(const Input& file, const DataOptions& options,
                                         std::uint64_t seed, const Plan& plan,
                                         const Program& program, const RunSite& site) {
  const TokenInput input(program);
  if (!input.predicts_next)
    throw InputError(file.name() + ": cannot be used, as the model does not predict its next token",
                     "leave it out, to train on seeded inputs");
  if (file.is_in_memory())
    throw InputError("-: data is read in any order, so it cannot come through a pipe",
                     "save it in a file");
  site.reporter.progress("checking " + file.name());
  auto data = std::make_shared<const Dataset>(file.name(), options, input.seq_len, input.vocabulary,
                                              seed, site.world);
  if (site.world.processes() != nullptr) check_launch(plan, site.world, data->fingerprint());
  if (data->has_short_samples() && !sees_only_the_past(plan.graph))
    refuse_padding(file.name(), plan);
  return data;
}

}  // namespace

Measurements train(const Plan& plan, RunOptions options, const RunSite& site) {
  std::optional<SavedRun> saved;
  if (options.resume)
    options = resumed_options(options, saved.emplace(options.resume->name()), plan, site.reporter);
  Recipe& recipe = options.recipe;
  Plan here = for_context(plan, site.context, options.dtype, site.reporter);
  check_needs(options, here);
  check_save_folder(options, !peft_views(here.graph).empty());
  if (saved) {
    site.reporter.progress("checking the checkpoint");
    saved->verify(site.world);
  }
  Weights weights = open_weights(here.graph, options);
  Program program = program_to_run(here,
                                   {.dropout = recipe.dropout,
                                    .balancing_loss = recipe.balancing_loss,
                                    .decays_vectors = recipe.decays_vectors},
                                   site.context, site.reporter);
  if (recipe.balancing_loss > 0) check_balances(program);
  RunSettings settings = run_settings(here, program, std::move(weights), options, site);

  if (recipe.data)
    settings.data = open_data(*recipe.data, recipe.data_options, recipe.seed, here, program, site);
  DataOptions in_order = recipe.data_options;
  in_order.shuffles = false;
  const std::shared_ptr<const Dataset> held_out =
      options.eval_data ? open_data(*options.eval_data, in_order, 0, here, program, site) : nullptr;
  if (saved) settings.start = resumed_progress(*saved, here, settings, options);
  if (options.loss_scale) settings.start.loss_scaler = {*options.loss_scale};
  const int last = settle_job_length(options, here.workload.global_batch, settings);
  if (recipe.given.contains("--warmup-steps") &&
      recipe.warmup_steps >= settings.schedule.total_steps)
    site.reporter.note("the job ends within its warm-up, so the learning rate stays below --lr");

  site.reporter.progress(options.weights ? "loading weights" : "drawing weights");
  TimedRun run(std::move(here), std::move(program), settings, site.context);
  auto& trainer = dynamic_cast<Trainer&>(run.runner());
  if (trainer.is_padded() && !sees_only_the_past(plan.graph))
    refuse_padding(options.tokens.value_or("").name(), plan);
  if (saved)
    saved->load({trainer.program(), settings.weights, peft_views(run.plan().graph)},
                trainer.ranks());
  std::optional<RunSaver> saver;
  if (options.save) saver.emplace(*options.save, run.plan(), settings, options, trainer, site);
  if (recipe.data && !saver)
    site.reporter.note("without --save, the trained weights will not be kept");
  return run_training_loop(
      run, {last, settings.data.get(), held_out.get(), saver ? &*saver : nullptr}, options, site);
}

}  // namespace tp_plan
