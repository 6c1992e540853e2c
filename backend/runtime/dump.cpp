#include "backend/runtime/dump.hpp"

#include <algorithm>
#include <utility>

#include "backend/runtime/batch.hpp"
#include "backend/runtime/token_places.hpp"

namespace tp_plan {
namespace {

std::string output_name(const OutputEntry& output) {
  return output.labels.buffer >= 0 ? "logits" : "output";
}

HostTensor zeros(const Shape& shape) {
  return {{shape.begin(), shape.end()}, std::vector<float>(element_count(shape))};
}

/// Copies `held` to its places in `whole`. It starts at the box's element `first`, which may be
/// negative, and may end anywhere.
void scatter(std::span<const float> held, std::int64_t first, const Box& box,
             const GlobalIndexing& indexing, HostTensor& whole, Zigzag order = {}) {
  std::int64_t row = -first;
  for_each_row(box, [&](const Shape& index, std::int64_t count) {
    const std::int64_t start = indexing.offset + dot(index, indexing.strides);
    for (std::int64_t i = std::max<std::int64_t>(0, -row);
         i < std::min(count, std::ssize(held) - row); ++i)
      whole.values[order(start + (i * indexing.strides.back()))] = held[row + i];
    row += count;
  });
}

/// Copies this rank's shards into `dump`, divided by `scale`.
void gather_parameters(const Program& program, const Executor& executor, const Weights& weights,
                       std::string_view prefix, float scale, HostTensors& dump) {
  const int rank = executor.rank();
  for (const BucketEntry& bucket : executor.stage_program().buckets) {
    if (!bucket.gradient || bucket.is_duplicate) continue;
    const Operand& held = prefix == kGradientPrefix ? *bucket.gradient : bucket.master;
    for (int copy = 0; copy < layer_count(executor.stage_program(), bucket); ++copy) {
      std::vector<float> values =
          executor.read(held.ref, copy, 0, DType::Fp32, held.layout.shape[0]);
      for (float& value : values) value /= scale;
      for (const ParameterEntry& parameter : bucket.parameters) {
        std::int64_t first = first_held(bucket, held, rank) - parameter.start;
        for_each_stored_part(parameter, reported_box(bucket, parameter, program.mesh, rank),
                             [&](std::int64_t expert, const Box& part) {
                               const std::string name = weights.stored_name(
                                   parameter, parameter.first_layer + copy, expert);
                               scatter(values, first, part,
                                       {parameter.view.offset_at(parameter.first_layer + copy),
                                        parameter.view.strides},
                                       dump.at(std::string(prefix) + name));
                               first -= part.size();
                             });
      }
    }
  }
}

/// Copies the positions that `held` has of the output, from each cp rank's position `first` on.
void gather_output(const Program& program, const Executor& executor, const InstructionPosition& at,
                   const Operand& held, std::int64_t first, HostTensors& dump) {
  const OutputEntry& output = executor.stage_program().output.value();
  const Box box = reported_box(held.layout, program.mesh, executor.rank());
  const Shard shard{nullptr, &held.layout, box};
  std::vector<float> values =
      executor.read(held.ref, at.layer, at.entry.micro_batch, shard.dtype(),
                    spanned_bytes(shard) / bytes_per_element(shard.dtype()));
  const TokenPlaces places(shard);
  for (std::int64_t i = 0; i < box.size(); ++i) values[i] = values[places(i)];
  values.resize(box.size());
  const Shape& shape = output.operand.layout.shape;
  const auto place = [&](std::span<const float> part, const Box& where) {
    scatter(part, 0, where, global_indexing(shape, output.batch_dim, at.entry.micro_batch),
            dump.at(output_name(output)),
            zigzag_of(shape, output.batch_dim, output.seq_dim, program.attention_ring.size));
  };
  if (output.chunks.empty() || values.empty()) {
    place(values, box);
    return;
  }
  // The chunk's rows are placed one by one, since those past the end of the sequence are padding.
  const int dim = output.seq_dim;
  const std::int64_t count = output.chunk_positions;
  const std::int64_t ranks = held.layout.shape[dim] / count;
  const std::int64_t own = box.offset[dim] / count;
  const std::int64_t shift = (own * shape[dim] / ranks) + first - (own * count);
  const float* row = values.data();
  for_each_row(box, [&](Shape index, std::int64_t width) {
    index[dim] += shift;
    Shape extent = Shape::filled(index.size(), 1);
    extent[index.size() - 1] = width;
    if (index[dim] < (own + 1) * shape[dim] / ranks) place({row, row + width}, {index, extent});
    row += width;
  });
}

void observe_output(const Program& program, const Executor& executor, const InstructionPosition& at,
                    HostTensors& dump) {
  const StageProgram& stage_program = executor.stage_program();
  if (!stage_program.output) return;
  const OutputEntry& output = *stage_program.output;
  if (output.chunks.empty()) {
    if (at.entry.task == output.task &&
        &at.loop == &stage_program.tasks[output.task].loops.back() &&
        at.instruction == output.instruction)
      gather_output(program, executor, at, output.operand, 0, dump);
    return;
  }
  const auto* kernel = std::get_if<Kernel>(&at.loop.instructions[at.instruction].action);
  if (kernel == nullptr || kernel->kind != KernelKind::RowMax) return;
  const auto chunk = std::ranges::find(output.chunks, kernel->inputs[0].ref, &Operand::ref);
  if (chunk != output.chunks.end())
    gather_output(program, executor, at, *chunk,
                  (chunk - output.chunks.begin()) * output.chunk_positions, dump);
}

}  // namespace

HostTensors empty_parameters(const Program& program, const Weights& weights,
                             std::string_view prefix) {
  HostTensors all;
  for (const StageProgram& stage_program : program.stage_programs) {
    for_each_stored(stage_program, [&](const BucketEntry& bucket, const ParameterEntry& parameter,
                                       int layer, std::int64_t expert) {
      const std::string name = std::string(prefix) + weights.stored_name(parameter, layer, expert);
      if (bucket.gradient && !all.contains(name)) all[name] = zeros(parameter.view.stored_shape);
    });
  }
  return all;
}

void gather_weights(const Program& program, const Executor& executor, const Weights& weights,
                    HostTensors& all) {
  gather_parameters(program, executor, weights, kWeightPrefix, 1, all);
}

HostTensors empty_dump(const Program& program, const Weights& weights) {
  HostTensors dump = empty_parameters(program, weights, kGradientPrefix);
  for (const StageProgram& stage_program : program.stage_programs) {
    if (!stage_program.output) continue;
    const Shape& shape = stage_program.output->operand.layout.shape;
    const int batch = stage_program.output->batch_dim;
    dump[output_name(*stage_program.output)] =
        zeros(Shape{shape[batch] * program.micro_batches} + shape.slice(0, batch) +
              shape.slice(batch + 1, shape.size()));
  }
  return dump;
}

std::int64_t dump_bytes(const Program& program) {
  std::int64_t values = 0;
  for (const StageProgram& stage_program : program.stage_programs) {
    for (const BucketEntry& bucket : stage_program.buckets) {
      for (const ParameterEntry& parameter : bucket.parameters)
        values += bucket.gradient
                      ? element_count(parameter.layout.shape) * layer_count(stage_program, bucket)
                      : 0;
    }
    if (stage_program.output)
      values += element_count(stage_program.output->operand.layout.shape) * program.micro_batches;
  }
  return values * bytes_per_element(DType::Fp32);
}

Executor::Observer dump_observer(const Program& program, const Executor& executor,
                                 const Weights& weights, const StepContext& context,
                                 HostTensors& dump) {
  return [&, has_gradients = false](const InstructionPosition& at) mutable {
    observe_output(program, executor, at, dump);
    const Task& task = executor.stage_program().tasks[at.entry.task];
    if (task.phase == Phase::Update && !std::exchange(has_gradients, true))
      gather_parameters(program, executor, weights, kGradientPrefix, context.gradient_scale, dump);
  };
}

}  // namespace tp_plan
