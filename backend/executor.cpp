#include "backend/executor.hpp"

#include <algorithm>

#include "backend/custom_kernels.hpp"
#include "core/arithmetic.hpp"
#include "core/caller.hpp"
#include "core/precision.hpp"

namespace tp_plan {
namespace {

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
      role_(program.role_of(rank)),
      generation_(program.generation),
      device_(device),
      arena_(device.prepare(program, rank)) {
  int timer = 0;
  for (const Body& body : role_.bodies) {
    auto& loops = bound_.emplace_back();
    for (const Loop& loop : body.loops) {
      auto& steps = loops.emplace_back();
      for (const Step& step : loop.steps) {
        KernelCall call{std::get_if<Kernel>(&step.action), &program.mesh, rank, &context_};
        if (call.kernel != nullptr) {
          call.inputs = shards_of(call.kernel->inputs, program.mesh, rank);
          call.outputs = shards_of(call.kernel->outputs, program.mesh, rank);
        }
        steps.push_back({std::move(call), timer++});
      }
    }
  }
}

Executor::Outcome Executor::run(const StepContext& context, const Observer& observer, Pass pass) {
  context_ = context;
  Outcome outcome;
  std::int64_t tokens = generation_ ? generation_->input_len : 0;
  for (const ScheduleEntry& entry : role_.schedule) {
    const Body& body = role_.bodies[entry.body];
    if (body.pass != pass) continue;
    context_.micro_batch = entry.micro_batch;
    if (body.decodes() && entry.micro_batch == 0)
      context_.cached_keys = round_up(++tokens, kCachedKeysMultiple);
    outcome.bytes_moved += can_record(body) ? replay_body(entry, *device_.recorder())
                                            : run_body(entry, observer, false);
  }
  outcome.seconds = device_.take_timers();
  return outcome;
}

std::int64_t Executor::run_body(const ScheduleEntry& entry, const Observer& observer,
                                bool is_recorded) {
  std::int64_t bytes_moved = 0;
  const std::vector<Loop>& loops = role_.bodies[entry.body].loops;
  for (int index = 0; index < length(loops); ++index) {
    const Loop& loop = loops[index];
    for (int round = 0; round < loop.count; ++round) {
      context_.layer = loop.first_layer + loop.layer_at(round);
      for (int step = 0; step < length(loop.steps); ++step) {
        const StepPosition position{entry, loop, loop.layer_at(round), step};
        if (!is_recorded) check_interrupt();
        if (observer) observer(position);
        BoundStep& bound = bound_[entry.body][index][step];
        read_counts(loop.steps[step], position);
        if (!is_recorded) device_.begin_step(loop.steps[step]);
        bytes_moved += issue(loop.steps[step], bound.call, position);
        if (!is_recorded) device_.end_step(bound.timer);
      }
      device_.join_streams();
      routed_.clear();
    }
  }
  return bytes_moved;
}

/// Ranks that share a GPU wait for each other on the host, and custom kernels run there.
bool Executor::can_record(const Body& body) const {
  const auto communicates = [](const Loop& loop) {
    return std::ranges::any_of(loop.steps, &Step::communicates);
  };
  const auto is_custom = [](const Loop& loop) {
    return std::ranges::any_of(loop.steps,
                               [](const Step& step) { return custom_options(step) != nullptr; });
  };
  return body.decodes() && device_.recorder() != nullptr &&
         std::ranges::none_of(body.loops, is_custom) &&
         (communicator_->can_be_recorded() || std::ranges::none_of(body.loops, communicates));
}

std::int64_t Executor::replay_body(const ScheduleEntry& entry, Recorder& recorder) {
  const auto [known, is_new] = recordings_.try_emplace({entry.micro_batch, context_.cached_keys});
  Recording& recording = known->second;
  if (is_new) {
    recording.number = recorder.record([&] { recording.bytes_moved = run_body(entry, {}, true); });
    for (const Loop& loop : role_.bodies[entry.body].loops)
      recording.steps += loop.count * length(loop.steps);
  }
  communicator_->replay(
      [&] { recorder.replay(recording.number, recording.steps, bound_[entry.body][0][0].timer); });
  return recording.bytes_moved;
}

/// Besides a custom kernel, only this makes the host wait for the device within a step.
void Executor::read_counts(const Step& step, const StepPosition& position) {
  const Routing* routing = nullptr;
  if (const auto* kernel = std::get_if<Kernel>(&step.action)) routing = kernel->routing.get();
  if (const auto* collective = std::get_if<Collective>(&step.action))
    routing = collective->routing.get();
  if (routing == nullptr || routing->on_device || routed_.contains(routing)) return;
  std::vector<std::int32_t> counts(routing->counts_bytes() / sizeof(std::int32_t));
  device_.download(std::as_writable_bytes(std::span(counts)),
                   locate(routing->counts, routing->counts_bytes(), position));
  routed_.try_emplace(routing, *routing, std::move(counts), rank_);
}

std::int64_t Executor::issue(const Step& step, KernelCall& call, const StepPosition& position) {
  if (const auto* collective = std::get_if<Collective>(&step.action)) {
    const std::byte* const source =
        locate(collective->source, collective->source_bytes(), position);
    std::byte* const destination =
        locate(collective->destination, collective->destination_bytes(), position);
    if (!collective->routing) return communicator_->run(*collective, source, destination);
    return communicator_->run(routed_.at(collective->routing.get()).exchange(*collective), source,
                              destination);
  }
  if (const auto* transfer = std::get_if<Transfer>(&step.action)) {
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
  return role_.address(role_.resolve(ref, layer, micro_batch), micro_batch) + ref.offset_on(rank_);
}

std::byte* Executor::locate(BufferRef ref, std::int64_t bytes, const StepPosition& position) {
  const std::int64_t start = address(ref, position.layer, position.entry.micro_batch);
  high_water_ = std::max(high_water_, round_up(start + bytes, kBufferAlignment));
  return arena_ + start;
}

void Executor::write(BufferRef ref, int copy, std::span<const std::byte> host) {
  check_interrupt();
  if (!host.empty()) device_.upload(arena_ + address(ref, copy, copy), host);
  ++writes_;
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
  if (elements > 0) device_.download(stored, arena_ + address(ref, layer, micro_batch));
  std::vector<float> values(elements);
  widen(dtype, stored.data(), values);
  return values;
}

std::pair<std::int64_t, StepPosition> Executor::position_after(std::int64_t steps) const {
  const std::int64_t in_training_step = issued_steps(role_);
  std::int64_t left = steps % in_training_step;
  for (const ScheduleEntry& entry : role_.schedule) {
    for (const Loop& loop : role_.bodies[entry.body].loops) {
      const std::int64_t size = length(loop.steps);
      if (left < loop.count * size) {
        return {1 + (steps / in_training_step),
                {entry, loop, loop.layer_at(static_cast<int>(left / size)),
                 static_cast<int>(left % size)}};
      }
      left -= loop.count * size;
    }
  }
  fail_invariant("a step outside the schedule");
}

}  // namespace tp_plan
