#include "backend/runtime/executor.hpp"

#include <algorithm>

#include "backend/runtime/custom_kernels.hpp"
#include "core/arithmetic.hpp"
#include "core/caller.hpp"
#include "core/precision.hpp"

namespace tp_plan {
namespace {

/// A graph takes the device's memory for each launch that it holds, and no plan has room for many.
constexpr std::int64_t kMostRecordedInstructions = 20'000;

std::vector<Shard> shards_of(const std::vector<Operand>& operands, const Mesh& mesh, int rank) {
  std::vector<Shard> shards;
  shards.reserve(operands.size());
  for (const Operand& operand : operands) {
    shards.push_back(
        {nullptr, &operand.layout, local_box(operand.layout, mesh, rank), operand.accumulate});
  }
  return shards;
}

}  // namespace

Executor::Executor(const Program& program, int rank, Device& device)
    : rank_(rank),
      ring_place_(program.attention_ring.coordinate(rank)),
      stage_program_(program.stage_program_of(rank)),
      program_(program),
      device_(device),
      arena_(device.prepare(program, rank)),
      host_(device.host_region()) {
  int timer = 0;
  for (const Task& task : stage_program_.tasks) {
    auto& loops = bound_.emplace_back();
    for (const Loop& loop : task.loops) {
      auto& instructions = loops.emplace_back();
      for (const Instruction& instruction : loop.instructions) {
        KernelCall call{std::get_if<Kernel>(&instruction.action), &program.mesh, rank, &context_};
        if (call.kernel != nullptr) {
          call.inputs = shards_of(call.kernel->inputs, program.mesh, rank);
          call.outputs = shards_of(call.kernel->outputs, program.mesh, rank);
        }
        instructions.push_back({std::move(call), timer++});
      }
    }
  }
}

void Executor::connect(Communicator& communicator) {
  communicator_ = &communicator;
  suits_graph_.clear();
  for (const Task& task : stage_program_.tasks)
    suits_graph_.push_back(suits_graph(task, program_, communicator.can_be_recorded()));
}

Executor::Outcome Executor::run(const StepContext& context, const Observer& observer,
                                const SchedulePart& part) {
  context_ = context;
  device_.begin_step(context);
  {
    const std::scoped_lock lock(mutex_);
    selected_ = select_entries(program_, stage_program_, part, context.evaluates);
    issued_before_ = issued_;
    step_ = context.step;
  }
  const std::int64_t instructions = instructions_of(selected_);
  issued_ += instructions;
  // The first training step is never recorded, as it loads the kernels and connects NCCL.
  const bool records =
      device_.recorder() != nullptr &&
      (part.pass == Pass::Decode || (!context.is_timed && !observer && issued_before_ > 0 &&
                                     instructions <= kMostRecordedInstructions));
  Outcome outcome;
  for (std::span<const SelectedEntry> left = selected_; !left.empty();) {
    const std::size_t recorded = records ? graph_length(left) : 0;
    outcome.bytes_moved += recorded > 0 ? replay(left.first(recorded), *device_.recorder())
                                        : run_task(left.front(), observer, false);
    left = left.subspan(std::max<std::size_t>(1, recorded));
  }
  outcome.seconds = device_.take_timers();
  return outcome;
}

std::span<const Loop> Executor::loops_of(const SelectedEntry& selected) const {
  return std::span(stage_program_.tasks[selected.entry->task].loops).subspan(selected.first_loop);
}

std::int64_t Executor::instructions_of(std::span<const SelectedEntry> entries) const {
  std::int64_t instructions = 0;
  for (const SelectedEntry& selected : entries) {
    for (const Loop& loop : loops_of(selected))
      instructions += loop.count * std::ssize(loop.instructions);
  }
  return instructions;
}

std::int64_t Executor::run_task(const SelectedEntry& selected, const Observer& observer,
                                bool is_recorded) {
  const ScheduleEntry& entry = *selected.entry;
  context_.micro_batch = entry.micro_batch;
  context_.cached_keys = selected.cached_keys;
  std::int64_t bytes_moved = 0;
  const std::vector<Loop>& loops = stage_program_.tasks[entry.task].loops;
  for (int index = selected.first_loop; index < length(loops); ++index) {
    const Loop& loop = loops[index];
    for (int round = 0; round < loop.count; ++round) {
      context_.layer = loop.first_layer + loop.layer_at(round);
      for (int instruction = 0; instruction < length(loop.instructions); ++instruction) {
        const InstructionPosition position{entry, loop, loop.layer_at(round), instruction};
        if (!is_recorded) check_interrupt();
        if (observer) observer(position);
        BoundInstruction& bound = bound_[entry.task][index][instruction];
        read_counts(loop.instructions[instruction], position);
        device_.begin_instruction(loop.instructions[instruction]);
        bytes_moved += issue(loop.instructions[instruction], bound.call, position);
        device_.end_instruction(bound.timer);
      }
      device_.join_streams();
      routed_.clear();
    }
  }
  return bytes_moved;
}

/// Each decode step is a graph of its own, which later steps use again.
std::size_t Executor::graph_length(std::span<const SelectedEntry> entries) const {
  if (stage_program_.tasks[entries.front().entry->task].decodes()) entries = entries.first(1);
  const auto suits = [&](const SelectedEntry& each) { return suits_graph_[each.entry->task]; };
  return std::ranges::find_if_not(entries, suits) - entries.begin();
}

std::int64_t Executor::replay(std::span<const SelectedEntry> entries, Recorder& recorder) {
  check_interrupt();
  const ScheduleEntry& first = *entries.front().entry;
  const auto [known, is_new] = recordings_.try_emplace(
      {first.task, first.micro_batch, entries.front().cached_keys, context_.evaluates});
  Recording& recording = known->second;
  if (is_new) {
    recording.number = recorder.record([&] {
      for (const SelectedEntry& each : entries) recording.bytes_moved += run_task(each, {}, true);
    });
  }
  // Only a decode step's graph is ever timed.
  const int timer = stage_program_.tasks[first.task].decodes() ? bound_[first.task][0][0].timer : 0;
  communicator_->replay([&] {
    recorder.replay(recording.number, static_cast<int>(instructions_of(entries)), timer);
  });
  return recording.bytes_moved;
}

/// Reads how many tokens go to each expert. Apart from custom kernels, this is the only point in a
/// training step where the host waits for the device.
void Executor::read_counts(const Instruction& instruction, const InstructionPosition& position) {
  const Routing* routing = nullptr;
  if (const auto* kernel = std::get_if<Kernel>(&instruction.action))
    routing = kernel->routing.get();
  if (const auto* collective = std::get_if<Collective>(&instruction.action))
    routing = collective->routing.get();
  if (routing == nullptr || routing->on_device || routed_.contains(routing)) return;
  std::vector<std::int32_t> counts(routing->counts_bytes() / sizeof(std::int32_t));
  device_.download(std::as_writable_bytes(std::span(counts)),
                   locate(routing->counts, routing->counts_bytes(), position));
  routed_.try_emplace(routing, *routing, std::move(counts), rank_);
}

std::int64_t Executor::issue(const Instruction& instruction, KernelCall& call,
                             const InstructionPosition& position) {
  if (const auto* collective = std::get_if<Collective>(&instruction.action)) {
    const std::byte* const source =
        locate(collective->source, collective->source_bytes(), position);
    std::byte* const destination =
        locate(collective->destination, collective->destination_bytes(), position);
    if (collective->kind == CommKind::HostCopy) {
      device_.copy(destination, source, collective->chunk_bytes());
      return 0;
    }
    if (!collective->routing) return communicator_->run(*collective, source, destination);
    return communicator_->run(routed_.at(collective->routing.get()).exchange(*collective), source,
                              destination);
  }
  if (const auto* transfer = std::get_if<Transfer>(&instruction.action)) {
    const auto data = [&](const std::optional<Message>& message) {
      return message ? locate(message->buffer, message->bytes, position) : nullptr;
    };
    return communicator_->run(*transfer, data(transfer->send), data(transfer->receive));
  }
  const auto bind = [&](const std::vector<Operand>& operands, std::vector<Shard>& shards) {
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const std::optional<int>& below = operands[i].later_half_below;
      const std::int64_t bytes = shards[i].bytes();
      shards[i].data = locate(operands[i].ref, below ? 2 * bytes : bytes, position) +
                       (below > ring_place_ ? bytes : 0);
    }
  };
  bind(call.kernel->inputs, call.inputs);
  bind(call.kernel->outputs, call.outputs);
  if (call.kernel->routing && !call.kernel->routing->on_device) {
    routed_.at(call.kernel->routing.get()).launch(call, device_);
  } else if (call.kernel->kind == KernelKind::Custom) {
    run_custom_kernel(call, device_);
  } else {
    device_.launch(call);
  }
  return 0;
}

std::int64_t Executor::address(BufferRef ref, int layer, int micro_batch) const {
  return stage_program_.address(stage_program_.resolve(ref, layer, micro_batch), micro_batch) +
         ref.offset_on(rank_);
}

std::byte* Executor::locate(BufferRef ref, std::int64_t bytes,
                            const InstructionPosition& position) {
  const std::int64_t start = address(ref, position.layer, position.entry.micro_batch);
  std::int64_t& mark = ref.on_host ? host_high_water_ : high_water_;
  mark = std::max(mark, round_up(start + bytes, kBufferAlignment));
  return base_of(ref) + start;
}

void Executor::write(BufferRef ref, int copy, std::span<const std::byte> host) {
  check_interrupt();
  if (!host.empty()) device_.upload(base_of(ref) + address(ref, copy, copy), host);
  ++host_copies_;
}

void Executor::write(const Operand& operand, int copy, std::span<const float> values) {
  const DType dtype = operand.layout.dtype;
  if (!is_half(dtype)) {
    write(operand.ref, copy, std::as_bytes(values));
    return;
  }
  std::vector<std::byte> stored(values.size() * bytes_per_element(dtype));
  narrow(dtype, values, stored.data());
  write(operand.ref, copy, stored);
}

std::vector<float> Executor::read(BufferRef ref, int layer, int micro_batch, DType dtype,
                                  std::int64_t elements) const {
  std::vector<std::byte> stored(elements * bytes_per_element(dtype));
  if (elements > 0) device_.download(stored, base_of(ref) + address(ref, layer, micro_batch));
  ++host_copies_;
  std::vector<float> values(elements);
  widen(dtype, stored.data(), values);
  return values;
}

std::pair<int, std::optional<InstructionPosition>> Executor::position_after(
    std::int64_t instructions) const {
  const std::scoped_lock lock(mutex_);
  std::int64_t left = std::max<std::int64_t>(0, instructions - issued_before_);
  for (const SelectedEntry& selected : selected_) {
    for (const Loop& loop : loops_of(selected)) {
      const std::int64_t size = length(loop.instructions);
      if (left < loop.count * size) {
        return {step_, InstructionPosition{*selected.entry, loop,
                                           loop.layer_at(static_cast<int>(left / size)),
                                           static_cast<int>(left % size)}};
      }
      left -= loop.count * size;
    }
  }
  return {step_, std::nullopt};
}

}  // namespace tp_plan
