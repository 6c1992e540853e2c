#include "program/text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

std::string ref_text(const BufferRef& ref) {
  std::string text = fmt::format("%{}", ref.buffer);
  if (ref.layer_shift != 0) text += fmt::format("[layer{:+}]", ref.layer_shift);
  if (ref.offset != 0) text += fmt::format("+{}", ref.offset);
  if (ref.shard_bytes != 0) text += fmt::format("{{{}}}", ref.turn);
  return text;
}

/// Such as "bf16[16/1, 2/0, 64] partial(2)". The small numbers are mesh axes.
std::string layout_text(const TensorLayout& layout) {
  std::vector<std::string> dims;
  for (const std::int64_t size : layout.shape) dims.push_back(std::to_string(size));
  std::string rest;
  for (int axis = 0; axis < layout.sharding.size(); ++axis) {
    const Placement placement = layout.sharding[axis];
    if (placement.kind == PlacementKind::Split) {
      dims[placement.dim] += fmt::format("/{}", axis);
    } else if (placement.kind == PlacementKind::Partial ||
               placement.kind == PlacementKind::Single) {
      rest += fmt::format(" {}({})", name_of(placement.kind), axis);
    }
  }
  if (layout.token_stride > 0) rest += fmt::format(" stride({})", layout.token_stride);
  return fmt::format("{}[{}]{}", name_of(layout.dtype), join(dims), rest);
}

std::string read_text(const std::vector<Operand>& operands) {
  std::vector<std::string> refs;
  refs.reserve(operands.size());
  for (const Operand& operand : operands) refs.push_back(ref_text(operand.ref));
  return refs.empty() ? "" : " " + join(refs);
}

std::string written_text(const std::vector<Operand>& operands) {
  std::vector<std::string> refs;
  refs.reserve(operands.size());
  for (const Operand& operand : operands)
    refs.push_back(fmt::format("{}{} {}", operand.accumulate ? "+" : "", ref_text(operand.ref),
                               layout_text(operand.layout)));
  return refs.empty() ? "" : " -> " + join(refs);
}

std::string action_text(const Kernel& kernel) {
  return fmt::format("{}{}{}", name_of(kernel.kind), read_text(kernel.inputs),
                     written_text(kernel.outputs));
}

std::string action_text(const Reservation& reservation) {
  return fmt::format("reserve{}{}", read_text(reservation.keeps), written_text(reservation.takes));
}

std::string action_text(const Collective& collective) {
  std::vector<std::string> strides;
  for (const auto& [size, stride] : collective.group.strides)
    strides.push_back(fmt::format("{} ranks {} apart", size, stride));
  const float cover = collective.usage.cover_flops;
  return fmt::format("{} {} -> {}, {} B over {}{}", name_of(collective.kind),
                     ref_text(collective.source), ref_text(collective.destination),
                     std::max(collective.source_bytes(), collective.destination_bytes()),
                     join(strides, " and "),
                     cover > 0 ? fmt::format(", covered by {} FLOPs", cover) : "");
}

std::string peer_text(const Peer& peer) {
  if (peer.turn != 0) return fmt::format("ring{:+}", peer.turn);
  return peer.offset != 0 ? fmt::format("rank{:+}", peer.offset) : "the transposed rank";
}

std::string action_text(const Transfer& transfer) {
  std::vector<std::string> halves;
  if (const std::optional<Message>& sent = transfer.send)
    halves.push_back(fmt::format("send {}, {} B to {}", ref_text(sent->buffer), sent->bytes,
                                 peer_text(sent->peer)));
  if (const std::optional<Message>& got = transfer.receive)
    halves.push_back(fmt::format("receive {}, {} B from {}", ref_text(got->buffer), got->bytes,
                                 peer_text(got->peer)));
  return join(halves, "; ");
}

std::string instruction_text(const Instruction& instruction) {
  std::string text =
      std::visit([](const auto& each) { return action_text(each); }, instruction.action);
  if (instruction.stream != kComputeStream)
    text += fmt::format(", on stream {}", instruction.stream);
  if (!instruction.waits.empty())
    text += fmt::format(", after {}", fmt::join(instruction.waits, " and "));
  return instruction.label.empty() ? text : text + "  # " + instruction.label;
}

std::string loop_heading(const Loop& loop) {
  if (loop.block.empty()) return "once";
  const int first = loop.first_layer + loop.layer_at(0);
  if (loop.count == 1) return fmt::format("{} {}", loop.block, first);
  return fmt::format("{} {} to {}", loop.block, first,
                     loop.first_layer + loop.layer_at(loop.count - 1));
}

std::string buffer_text(const Buffer& buffer) {
  std::string region = buffer.region == Region::Persistent ? "persistent" : "scratch";
  if (buffer.region == Region::Host) region = "on the host";
  if (buffer.region == Region::ActivationSlot)
    region = fmt::format("slot {}", buffer.activation_slot);
  // Only the copies that some instruction uses are placed.
  std::vector<std::int64_t> offsets = buffer.offsets;
  std::erase_if(offsets, [](std::int64_t offset) { return offset < 0; });
  return fmt::format(
      "{}{} B of {}, {}{}  # {}", buffer.copies > 1 ? fmt::format("{} x ", buffer.copies) : "",
      buffer.bytes, name_of(buffer.kind), region,
      offsets.empty() ? "" : fmt::format(" at {}", fmt::join(offsets, " ")), buffer.name);
}

}  // namespace

std::string to_text(std::span<const Loop> loops) {
  std::string text;
  for (const Loop& loop : loops) {
    if (loop.instructions.empty()) continue;
    text += loop_heading(loop) + ":\n";
    for (int index = 0; index < length(loop.instructions); ++index)
      text += fmt::format("  {}: {}\n", index, instruction_text(loop.instructions[index]));
  }
  return text;
}

std::string to_text(const StageProgram& stage_program) {
  std::string text = "buffers:\n";
  for (int index = 0; index < length(stage_program.buffers); ++index)
    text += fmt::format("  %{}: {}\n", index, buffer_text(stage_program.buffers[index]));
  for (int index = 0; index < length(stage_program.tasks); ++index) {
    const Task& task = stage_program.tasks[index];
    const bool is_once_a_step = task.phase == Phase::Prepare || task.phase >= Phase::Reduce;
    text +=
        fmt::format("task {}, {}{}{}:\n{}", index, name_of(task.phase),
                    is_once_a_step ? "" : fmt::format(" of chunk {}", task.chunk),
                    task.pass == Pass::Training ? "" : fmt::format(" in {}", name_of(task.pass)),
                    indented(to_text(task.loops), 2));
  }
  text += "schedule:";
  for (const auto& [task, micro_batch, tie] : stage_program.schedule) {
    text += fmt::format(" {}({})", task, micro_batch);
    if (tie != Tie::None) text += tie == Tie::Beside ? " &" : " +";
  }
  return text + "\n";
}

std::string to_text(const Program& program) {
  std::vector<std::string> axes;
  axes.reserve(program.mesh.axes.size());
  for (int axis = 0; axis < program.mesh.axis_count(); ++axis)
    axes.push_back(fmt::format("{} is {}={}", axis, program.mesh.axes[axis].name,
                               program.mesh.axes[axis].size));
  std::string text = fmt::format("mesh axes: {}\n", axes.empty() ? "none" : join(axes));
  for (int stage = 0; stage < length(program.stage_programs); ++stage)
    text +=
        fmt::format("stage {}:\n{}", stage, indented(to_text(program.stage_programs[stage]), 2));
  return text;
}

}  // namespace tp_plan
