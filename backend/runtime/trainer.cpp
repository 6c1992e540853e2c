#include "backend/runtime/trainer.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "backend/checkpoint/weight_loading.hpp"
#include "backend/runtime/dump.hpp"
#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

/// The first loss scale, or nothing unless the Program is in fp16. A mean over n terms gives each a
/// gradient of about 1/n, which fp16 would flush to zero.
std::optional<double> first_loss_scale(const Program& program, std::int64_t labels) {
  for (const StageProgram& stage_program : program.stage_programs) {
    if (!stage_program.output || stage_program.output->operand.layout.dtype != DType::Fp16)
      continue;
    const std::int64_t terms =
        stage_program.output->labels.buffer >= 0
            ? std::max<std::int64_t>(1, labels)
            : element_count(stage_program.output->operand.layout.shape) * program.micro_batches;
    return static_cast<double>(std::bit_floor(static_cast<std::uint64_t>(terms)));
  }
  return std::nullopt;
}

std::int64_t labels_in(const std::vector<std::byte>& shard) {
  const std::span ids(reinterpret_cast<const std::int32_t*>(shard.data()),
                      shard.size() / sizeof(std::int32_t));
  return std::ssize(ids) - std::ranges::count(ids, kNoLabel);
}

int copies_of(const InputEntry& input, const StageProgram& stage_program) {
  return stage_program.buffers[input.operand.ref.buffer].copies;
}

}  // namespace

Trainer::Trainer(Program whole, RunSettings given, const ExecutionContext& execution)
    : Runner(std::move(whole), std::move(given), execution),
      batch_(program(), settings().seed, settings().tokens, settings().inputs),
      progress_(settings().start),
      ranks_(program(), execution) {
  ranks_.separately(
      [this](Executor& executor) { load_weights(settings().weights, program().mesh, executor); });
}

Trainer::Shards Trainer::shards_of(Batch& batch) const {
  Shards shards;
  for (auto [rank, end] = ranks_.own(); rank < end; ++rank) {
    const StageProgram& stage_program = program().stage_program_of(rank);
    auto& bytes = shards.bytes.emplace_back();
    for (InputEntry input : stage_program.inputs) {
      std::optional<Batch> own;
      if (input.kind == InputKind::Tokens && input.ahead > 0 && !settings().later_tokens.empty())
        own.emplace(program(), settings().seed,
                    settings().later_tokens.at(std::exchange(input.ahead, 0) - 1));
      const bool counts = stage_program.output &&
                          stage_program.output->labels == input.operand.ref &&
                          holds_first_copy(input.operand.layout, program().mesh, rank);
      const Box box = local_box(input.operand.layout, program().mesh, rank);
      for (int copy = 0; copy < copies_of(input, stage_program); ++copy) {
        bytes.push_back((own ? *own : batch).shard(input, copy, box));
        if (counts) shards.labels += labels_in(bytes.back());
      }
    }
  }
  return shards;
}

void Trainer::load(const std::function<Shards()>& read) {
  Shards shards;
  world().together("to read their batch", [&] { shards = read(); });
  labels_ = world().sum(shards.labels, "to count their labels");
  ranks_.separately([&](Executor& executor) {
    auto bytes = shards.bytes[executor.rank() - ranks_.own().first].begin();
    for (const InputEntry& input : executor.stage_program().inputs) {
      for (int copy = 0; copy < copies_of(input, executor.stage_program()); ++copy)
        executor.write(input.operand.ref, copy, *bytes++);
    }
  });
}

void Trainer::load_next_batch() {
  if (!settings().data) {
    if (!std::exchange(holds_batch_, true)) load([this] { return shards_of(batch_); });
    return;
  }
  const auto read_from = [this](std::int64_t first) {
    Batch batch(program(), settings().seed, *settings().data, first);
    return shards_of(batch);
  };
  load([&] { return next_batch_.valid() ? next_batch_.get() : read_from(progress_.samples); });
  progress_.samples += TokenInput(program()).samples;
  next_batch_ = std::async(std::launch::async, read_from, progress_.samples);
}

/// Dividing by the labels of the whole batch keeps ranks with few or none from skewing the mean.
StepContext Trainer::step_context() const {
  StepContext context{.seed = settings().seed,
                      .optimizer = settings().optimizer,
                      .label_scale = 1 / static_cast<float>(std::max<std::int64_t>(1, labels_)),
                      .step = progress_.steps + 1,
                      .update = progress_.updates + 1,
                      .is_timed = settings().is_timed};
  context.optimizer.learning_rate =
      settings().schedule.rate(settings().optimizer.learning_rate, progress_.updates);
  return context;
}

HeldOutLoss Trainer::evaluate(const Dataset& data, std::int64_t first) {
  holds_batch_ = false;
  load([&] {
    Batch batch(program(), settings().seed, data, first, data.size());
    return shards_of(batch);
  });
  StepContext context = step_context();
  context.step = progress_.steps;
  context.gradient_scale = 0;  // A backward pass that the loss needs then adds nothing.
  context.is_timed = false;
  context.evaluates = true;
  const StepResult result = measure(ranks_, context.step, [&](Executor& executor, const auto&) {
    return executor.run(context, {});
  });
  return {result.statistics.loss * static_cast<double>(labels_), labels_};
}

HostTensors Trainer::trained_weights() {
  HostTensors all = empty_parameters(program(), settings().weights, kWeightPrefix);
  ranks_.separately(
      [&](Executor& executor) { gather_weights(program(), executor, settings().weights, all); });
  for (auto& [name, tensor] : all) world().add_up(tensor.values);
  return all;
}

StepResult Trainer::step(HostTensors* dump) {
  load_next_batch();
  StepContext context = step_context();
  LossScaler& scaler = progress_.loss_scaler;
  const std::optional<double> first_scale = first_loss_scale(program(), labels_);
  if (first_scale) {
    if (scaler.scale == 0) scaler.scale = *first_scale;
    context.gradient_scale = static_cast<float>(scaler.scale);
  }
  if (dump != nullptr) *dump = empty_dump(program(), settings().weights);
  StepResult result = measure(ranks_, context.step, [&](Executor& executor, const auto&) {
    return executor.run(context, dump != nullptr ? dump_observer(program(), executor,
                                                                 settings().weights, context, *dump)
                                                 : Executor::Observer());
  });
  StepStatistics& statistics = result.statistics;
  const bool overflowed = !std::isfinite(statistics.gradient_norm);
  statistics.is_skipped = first_scale && scaler.adapt(overflowed) && overflowed;
  statistics.gradient_norm =
      statistics.is_skipped ? 0 : statistics.gradient_norm / context.gradient_scale;
  statistics.learning_rate = context.optimizer.learning_rate;
  statistics.loss_scale = context.gradient_scale;
  statistics.labels = labels_;
  ++progress_.steps;
  if (!overflowed) ++progress_.updates;
  if (dump == nullptr) return result;
  for (auto& [name, tensor] : *dump)
    world().add_up(tensor.values);  // Each process has zeros in place of the others' shards.
  (*dump)["loss"] = {{}, {static_cast<float>(result.statistics.loss)}};
  return result;
}

}  // namespace tp_plan
