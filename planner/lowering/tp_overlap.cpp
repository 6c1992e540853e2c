#include "planner/lowering/tp_overlap.hpp"

#include <span>

#include "core/arithmetic.hpp"
#include "planner/lowering/streams.hpp"
#include "simulator/timeline.hpp"

namespace tp_plan {
namespace {

/// A collective, seen as a ring in which each rank has one piece of the rows.
class PieceRing {
 public:
  PieceRing(const Step& step, RecordingSink& sink)
      : step_(step),
        collective_(std::get<Collective>(step.action)),
        ring_(collective_.group.strides[0]),
        sink_(sink) {}

  /// Whether the step is a product whose rows, in `operand`, are the collective's larger buffer.
  [[nodiscard]] bool cuts(const Step& step, std::vector<Operand> Kernel::* operand,
                          BufferRef buffer) const {
    const auto* kernel = std::get_if<Kernel>(&step.action);
    if (kernel == nullptr || kernel->kind != KernelKind::Matmul || kernel->routing) return false;
    const auto& options = std::get<MatmulOptions>(kernel->options);
    const Operand& rows = (kernel->*operand)[0];
    return rows.ref == buffer && !rows.accumulate && kernel->inputs[1].ref != buffer &&
           options.batch_dims == 0 && options.m_dims > 0 && !options.transpose_a &&
           divides_evenly(kernel->inputs[0].layout, sink_.mesh) &&
           divides_evenly(kernel->outputs[0].layout, sink_.mesh) &&
           largest_shard(rows.layout, sink_.mesh)[0] % ring_.size == 0 &&
           largest_shard_bytes(rows.layout, sink_.mesh) == ring_.size * collective_.chunk_bytes();
  }

  /// A rank starts on its own rows, and then takes each piece as it arrives.
  [[nodiscard]] std::vector<Step> gather_for(std::span<const Step> products) const {
    const BufferRef whole = collective_.destination;
    std::vector steps = {
        labelled(Kernel{KernelKind::Copy, {flat(collective_.source)}, {flat(chunk(whole, 0))}})};
    for (int turn = ring_.size; turn > 0; --turn) {
      if (turn > 1) steps.push_back(pass(chunk(whole, turn), chunk(whole, turn - 1)));
      for (const Step& product : products) steps.push_back(piece_of(product, turn));
    }
    return steps;
  }

  /// Each piece's sum goes around the ring, and reaches its owner last.
  [[nodiscard]] std::vector<Step> scatter_from(const Step& product) const {
    const auto new_chunk = [&] {
      return sink_.allocate_flat(collective_.dtype, collective_.chunk_elements).ref;
    };
    std::vector<Step> steps;
    std::optional<BufferRef> received;
    for (int turn = ring_.size - 1; turn >= 0; --turn) {
      steps.push_back(piece_of(product, turn));
      BufferRef sum = chunk(collective_.source, turn);
      if (received) {
        const BufferRef own = std::exchange(sum, turn == 0 ? collective_.destination : new_chunk());
        steps.push_back(labelled(
            Kernel{KernelKind::Add, {flat(own), flat(*received)}, {flat(sum)}, DimensionMap{0}}));
      }
      if (turn > 0) steps.push_back(pass(sum, received.emplace(new_chunk())));
    }
    return steps;
  }

 private:
  [[nodiscard]] Step labelled(Action action) const { return {std::move(action), step_.label}; }
  [[nodiscard]] Step pass(BufferRef from, BufferRef into) const {
    return labelled(pass_on(ring_, from, into, collective_.chunk_bytes()));
  }
  [[nodiscard]] Operand flat(BufferRef ref) const {
    return {ref,
            {collective_.dtype,
             {collective_.chunk_elements},
             Sharding::filled(sink_.mesh.axis_count(), {})}};
  }
  [[nodiscard]] BufferRef piece(BufferRef whole, std::int64_t bytes, int turn) const {
    return {whole.buffer, whole.layer_shift, whole.offset, bytes, ring_, turn % ring_.size};
  }
  [[nodiscard]] BufferRef chunk(BufferRef whole, int turn) const {
    return piece(whole, collective_.chunk_bytes(), turn);
  }

  [[nodiscard]] Step piece_of(Step product, int turn) const {
    auto& kernel = std::get<Kernel>(product.action);
    for (Operand* rows : {kernel.inputs.data(), kernel.outputs.data()}) {
      rows->layout.shape[0] /= ring_.size;
      rows->ref = piece(rows->ref, largest_shard_bytes(rows->layout, sink_.mesh), turn);
    }
    return product;
  }

  const Step& step_;
  const Collective& collective_;
  RankStride ring_;
  RecordingSink& sink_;
};

const Collective* ring_collective(const Step& step, CommKind kind) {
  const auto* collective = std::get_if<Collective>(&step.action);
  return collective != nullptr && collective->kind == kind && collective->group.strides.size() == 1
             ? collective
             : nullptr;
}

/// Steps that can take the place of the first `count` of some others.
struct Replacement {
  int count = 0;
  std::vector<Step> steps{};
};

Replacement ring_for(std::span<const Step> steps, RecordingSink& sink) {
  if (const Collective* gather = ring_collective(steps[0], CommKind::AllGather)) {
    const PieceRing ring(steps[0], sink);
    int end = 1;
    while (end < length(steps) && ring.cuts(steps[end], &Kernel::inputs, gather->destination))
      ++end;
    if (end > 1) return {end, ring.gather_for(steps.subspan(1, end - 1))};
  }
  if (const Collective* scatter =
          steps.size() > 1 ? ring_collective(steps[1], CommKind::ReduceScatter) : nullptr) {
    const PieceRing ring(steps[1], sink);
    if (ring.cuts(steps[0], &Kernel::outputs, scatter->source))
      return {2, ring.scatter_from(steps[0])};
  }
  return {};
}

/// The step after them counts too, as it may hide the collective as it is.
bool pays(const Replacement& ring, std::span<const Step> steps, const Sink& sink) {
  const auto seconds = [&](std::span<const Step> first) {
    Loop loop{"", 1, 0, false, {first.begin(), first.end()}};
    if (ring.count < length(steps)) loop.steps.push_back(steps[ring.count]);
    place_on_streams(loop, sink.mesh, sink.plan.cluster.overlaps_communication());
    return round_times(loop, sink.mesh, sink.plan.cluster).seconds;
  };
  return seconds(ring.steps) < seconds(steps.first(ring.count));
}

}  // namespace

void overlap_with_products(Loop& loop, RecordingSink& sink) {
  const std::vector<Step> steps = std::exchange(loop.steps, {});
  sink.record_into(loop);
  for (std::span rest(steps); !rest.empty();) {
    sink.set_label(rest[0].label);
    Replacement ring = ring_for(rest, sink);
    if (ring.count == 0 || !(sink.options.force_tp_overlap || pays(ring, rest, sink)))
      ring = {1, {rest[0]}};
    std::ranges::move(ring.steps, std::back_inserter(loop.steps));
    rest = rest.subspan(ring.count);
  }
}

}  // namespace tp_plan
