#include "backend/trainer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstring>

#include "backend/dump.hpp"
#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

/// What a rank tells the others after a step. The seconds of its timers follow.
struct RankReport {
  double time_s = 0;
  double loss = 0;
  double squared_gradient_norm = 0;
  std::int64_t bytes_moved = 0;
  std::int64_t peak_memory_bytes = 0;
};

std::string report_of(const Executor& executor, const Executor::Outcome& outcome, double time_s) {
  const auto total = [&](const std::optional<BufferRef>& ref) {
    return ref ? executor.read(*ref, 0, 0, DType::Fp32, 1)[0] : 0;
  };
  const RankReport report{time_s, total(executor.role().loss),
                          total(executor.role().squared_gradient_norm), outcome.bytes_moved,
                          executor.high_water_bytes()};
  return std::string(reinterpret_cast<const char*>(&report), sizeof report)
      .append(reinterpret_cast<const char*>(outcome.seconds.data()),
              outcome.seconds.size() * sizeof(double));
}

/// `reports` are those of all ranks, in order.
StepResult combine(std::string_view reports, const Program& program, const StepContext& context,
                   bool on_gpus) {
  const auto take = [&](void* into, std::size_t bytes) {
    ensure(bytes <= reports.size(), "a rank's report is cut short");
    std::memcpy(into, reports.data(), bytes);
    reports.remove_prefix(bytes);
  };
  StepResult result{{}, std::vector<std::vector<double>>(program.roles.size())};
  StepStatistics& statistics = result.statistics;
  for (int rank = 0; rank < program.ranks(); ++rank) {
    const Role& role = program.role_of(rank);
    const std::vector<CountedStep> steps = counted_steps(role);
    RankReport report;
    std::vector<double> seconds(steps.size());
    take(&report, sizeof report);
    take(seconds.data(), seconds.size() * sizeof(double));

    statistics.time_s = std::max(statistics.time_s, report.time_s);
    if (role.loss) statistics.loss = report.loss;
    if (role.squared_gradient_norm)
      statistics.gradient_norm = std::sqrt(report.squared_gradient_norm) / context.gradient_scale;
    RankStatistics& own =
        statistics.ranks.emplace_back(0, 0, 0, report.bytes_moved, report.peak_memory_bytes);
    std::vector<double>& of_role = result.seconds[program.role_index(rank)];
    if (of_role.empty()) of_role = seconds;
    for (int i = 0; i < length(steps); ++i) {
      const bool communicates = steps[i].step->communicates();
      (communicates ? own.communication_s : own.compute_s) += seconds[i];
      // A GPU waits for its partners inside NCCL's kernel, so the last to come has the true time.
      of_role[i] = on_gpus && communicates ? std::min(of_role[i], seconds[i])
                                           : std::max(of_role[i], seconds[i]);
    }
  }
  for (RankStatistics& rank : statistics.ranks)
    rank.wait_s = std::max(0.0, statistics.time_s - rank.compute_s - rank.communication_s);
  return result;
}

/// A mean over n terms gives each a gradient of about 1/n, which fp16 would flush to zero.
float gradient_scale(const Program& program, const Batch& batch) {
  for (const Role& role : program.roles) {
    if (!role.output || role.output->operand.layout.dtype != DType::Fp16) continue;
    const std::int64_t terms =
        role.output->labels.buffer >= 0
            ? batch.label_count()
            : element_count(role.output->operand.layout.shape) * program.micro_batches;
    return static_cast<float>(std::bit_floor(static_cast<std::uint64_t>(terms)));
  }
  return 1;
}

}  // namespace

Trainer::Trainer(Program program, TrainingSettings settings, const Site& site)
    : program_(std::move(program)),
      settings_(std::move(settings)),
      site_(site),
      batch_(program_, settings_.seed, settings_.tokens),
      context_{settings_.seed, settings_.optimizer, 1 / static_cast<float>(batch_.label_count()),
               gradient_scale(program_, batch_)},
      ranks_(program_, site) {
  ranks_.separately([this](Executor& executor) { load(executor); });
}

void Trainer::load(Executor& executor) const {
  const Role& role = executor.role();
  const auto box_of = [&](const TensorLayout& layout) {
    return local_box(layout, program_.mesh, executor.rank());
  };
  for (const BucketEntry& bucket : role.buckets) {
    for (int copy = 0; copy < layer_count(role, bucket); ++copy) {
      std::vector<float> values(bucket.elements);
      for (const ParameterEntry& parameter : bucket.parameters) {
        std::ranges::copy(settings_.weights.shard(parameter, parameter.first_layer + copy,
                                                  box_of(parameter.layout)),
                          values.begin() + parameter.start);
      }
      const auto write = [&](const Operand& operand) {
        executor.write(operand, copy,
                       std::span(values).subspan(first_held(bucket, operand, executor.rank()),
                                                 operand.layout.shape[0]));
      };
      write(bucket.weight);
      if (bucket.master.ref.buffer != bucket.weight.ref.buffer) write(bucket.master);
    }
  }
  for (const InputEntry& input : role.inputs) {
    for (int copy = 0; copy < role.buffers[input.operand.ref.buffer].copies; ++copy)
      executor.write(input.operand.ref, copy,
                     batch_.shard(input, copy, box_of(input.operand.layout)));
  }
}

HostTensors Trainer::trained_weights() {
  HostTensors all = empty_parameters(program_, settings_.weights, kWeightPrefix);
  ranks_.separately(
      [&](Executor& executor) { gather_weights(program_, executor, settings_.weights, all); });
  for (auto& [name, tensor] : all) site_.job->add_up(tensor.values);
  return all;
}

StepResult Trainer::step(HostTensors* dump) {
  Job& job = *site_.job;
  if (dump != nullptr) *dump = empty_dump(program_, settings_.weights);
  std::vector<std::string> reports(program_.ranks());
  job.exchange("", fmt::format("to begin step {}", context_.step));
  const auto start = std::chrono::steady_clock::now();
  ranks_.together([&](Executor& executor) {
    const Executor::Outcome outcome = executor.run(
        context_, dump != nullptr
                      ? dump_observer(program_, executor, settings_.weights, context_, *dump)
                      : Executor::Observer());
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    reports[executor.rank()] = report_of(executor, outcome, elapsed.count());
  });
  const std::vector<std::string> all =
      job.exchange(join(reports, ""), fmt::format("to end step {}", context_.step));
  StepResult result = combine(join(all, ""), program_, context_, site_.gpus != nullptr);
  ++context_.step;
  if (dump == nullptr) return result;
  for (auto& [name, tensor] : *dump) job.add_up(tensor.values);  // each has zeros for the others
  (*dump)["loss"] = {{}, {static_cast<float>(result.statistics.loss)}};
  return result;
}

}  // namespace tp_plan
