#include "planner/lowering/passes/tp_rings.hpp"

#include <span>

#include "core/arithmetic.hpp"
#include "planner/lowering/passes/assign_streams.hpp"
#include "simulator/timeline.hpp"

namespace tp_plan {
namespace {

/// A collective, seen as a ring in which each rank has one piece of the rows.
class PieceRing {
 public:
  PieceRing(const Instruction& instruction, ProgramRecorder& emitter)
      : instruction_(instruction),
        collective_(std::get<Collective>(instruction.action)),
        ring_(collective_.group.strides[0]),
        emitter_(emitter) {}

  /// Whether the instruction is a GEMM whose rows, in `operand`, are the collective's larger
  /// buffer.
  [[nodiscard]] bool cuts(const Instruction& instruction, std::vector<Operand> Kernel::* operand,
                          BufferRef buffer) const {
    const auto* kernel = std::get_if<Kernel>(&instruction.action);
    if (kernel == nullptr || kernel->kind != KernelKind::Matmul || kernel->routing) return false;
    const auto& options = std::get<MatmulOptions>(kernel->options);
    const Operand& rows = (kernel->*operand)[0];
    return rows.ref == buffer && !rows.accumulate && kernel->inputs[1].ref != buffer &&
           options.batch_dims == 0 && options.m_dims > 0 && !options.transpose_a &&
           !options.has_addend && kernel->inputs[0].layout.token_stride == 0 &&
           kernel->outputs[0].layout.token_stride == 0 &&
           divides_evenly(kernel->inputs[0].layout, emitter_.mesh) &&
           divides_evenly(kernel->outputs[0].layout, emitter_.mesh) &&
           largest_shard(rows.layout, emitter_.mesh)[0] % ring_.size == 0 &&
           largest_shard_bytes(rows.layout, emitter_.mesh) ==
               ring_.size * collective_.chunk_bytes();
  }

  /// A rank starts on its own rows, and then takes each piece as it arrives.
  [[nodiscard]] std::vector<Instruction> gather_for(std::span<const Instruction> gemms) const {
    const BufferRef whole = collective_.destination;
    std::vector instructions = {
        labelled(Kernel{KernelKind::Copy, {flat(collective_.source)}, {flat(chunk(whole, 0))}})};
    for (int turn = ring_.size; turn > 0; --turn) {
      if (turn > 1) instructions.push_back(pass(chunk(whole, turn), chunk(whole, turn - 1)));
      for (const Instruction& gemm : gemms) instructions.push_back(piece_of(gemm, turn));
    }
    return instructions;
  }

  /// Each piece's sum goes around the ring, and reaches its owner last.
  [[nodiscard]] std::vector<Instruction> scatter_from(const Instruction& gemm) const {
    const auto new_chunk = [&] {
      return emitter_.allocate_flat(collective_.dtype, collective_.chunk_elements).ref;
    };
    std::vector<Instruction> instructions;
    std::optional<BufferRef> received;
    for (int turn = ring_.size - 1; turn >= 0; --turn) {
      instructions.push_back(piece_of(gemm, turn));
      BufferRef sum = chunk(collective_.source, turn);
      if (received) {
        const BufferRef own = std::exchange(sum, turn == 0 ? collective_.destination : new_chunk());
        instructions.push_back(labelled(
            Kernel{KernelKind::Add, {flat(own), flat(*received)}, {flat(sum)}, DimensionMap{0}}));
      }
      if (turn > 0) instructions.push_back(pass(sum, received.emplace(new_chunk())));
    }
    return instructions;
  }

 private:
  [[nodiscard]] Instruction labelled(Action action) const {
    return {std::move(action), instruction_.label};
  }
  [[nodiscard]] Instruction pass(BufferRef from, BufferRef into) const {
    return labelled(pass_on(ring_, from, into, collective_.chunk_bytes()));
  }
  [[nodiscard]] Operand flat(BufferRef ref) const {
    return {ref,
            {collective_.dtype,
             {collective_.chunk_elements},
             Sharding::filled(emitter_.mesh.axis_count(), {})}};
  }
  [[nodiscard]] BufferRef piece(BufferRef whole, std::int64_t bytes, int turn) const {
    return {whole.buffer, whole.layer_shift, whole.offset, bytes, ring_, turn % ring_.size};
  }
  [[nodiscard]] BufferRef chunk(BufferRef whole, int turn) const {
    return piece(whole, collective_.chunk_bytes(), turn);
  }

  [[nodiscard]] Instruction piece_of(Instruction gemm, int turn) const {
    auto& kernel = std::get<Kernel>(gemm.action);
    for (Operand* rows : {kernel.inputs.data(), kernel.outputs.data()}) {
      rows->layout.shape[0] /= ring_.size;
      rows->ref = piece(rows->ref, largest_shard_bytes(rows->layout, emitter_.mesh), turn);
    }
    return gemm;
  }

  const Instruction& instruction_;
  const Collective& collective_;
  RankStride ring_;
  ProgramRecorder& emitter_;
};

const Collective* ring_collective(const Instruction& instruction, CommKind kind) {
  const auto* collective = std::get_if<Collective>(&instruction.action);
  return collective != nullptr && collective->kind == kind && collective->group.strides.size() == 1
             ? collective
             : nullptr;
}

/// Instructions that can replace the next `count` instructions of a loop.
struct Replacement {
  int count = 0;
  std::vector<Instruction> instructions{};
};

Replacement ring_for(std::span<const Instruction> instructions, ProgramRecorder& emitter) {
  if (const Collective* gather = ring_collective(instructions[0], CommKind::AllGather)) {
    const PieceRing ring(instructions[0], emitter);
    int end = 1;
    while (end < length(instructions) &&
           ring.cuts(instructions[end], &Kernel::inputs, gather->destination))
      ++end;
    if (end > 1) return {end, ring.gather_for(instructions.subspan(1, end - 1))};
  }
  if (const Collective* scatter = instructions.size() > 1
                                      ? ring_collective(instructions[1], CommKind::ReduceScatter)
                                      : nullptr) {
    const PieceRing ring(instructions[1], emitter);
    if (ring.cuts(instructions[0], &Kernel::outputs, scatter->source))
      return {2, ring.scatter_from(instructions[0])};
  }
  return {};
}

/// Whether the ring is faster than the instructions that it replaces. The next instruction is timed
/// too, as it may already overlap with the plain collective.
bool pays(const Replacement& ring, std::span<const Instruction> instructions,
          const Emitter& emitter) {
  const auto seconds = [&](std::span<const Instruction> first) {
    Loop loop{"", 1, 0, false, {first.begin(), first.end()}};
    if (ring.count < length(instructions)) loop.instructions.push_back(instructions[ring.count]);
    assign_streams(loop, emitter.mesh, emitter.plan.cluster.overlaps_communication());
    return round_times(loop, emitter.mesh, emitter.plan.platform()).seconds;
  };
  return seconds(ring.instructions) < seconds(instructions.first(ring.count));
}

}  // namespace

void make_tp_rings(Loop& loop, ProgramRecorder& emitter) {
  const std::vector<Instruction> instructions = std::exchange(loop.instructions, {});
  emitter.record_into(loop);
  for (std::span rest(instructions); !rest.empty();) {
    emitter.set_label(rest[0].label);
    Replacement ring = ring_for(rest, emitter);
    if (ring.count == 0 || !(emitter.options.force_tp_overlap || pays(ring, rest, emitter)))
      ring = {1, {rest[0]}};
    std::ranges::move(ring.instructions, std::back_inserter(loop.instructions));
    rest = rest.subspan(ring.count);
  }
}

}  // namespace tp_plan
