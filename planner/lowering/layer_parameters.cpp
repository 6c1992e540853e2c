#include "planner/lowering/layer_parameters.hpp"

#include <algorithm>
#include <iterator>

#include "core/arithmetic.hpp"
#include "planner/lowering/optimizer_step.hpp"

namespace tp_plan {

bool uses_buffer(const Loop& loop, int buffer) {
  return std::ranges::any_of(loop.instructions, [&](const Instruction& instruction) {
    return uses_buffer(instruction.action, buffer);
  });
}

LayerParameters::LayerParameters(const LayerRun& run, bool splits_backward, SegmentLoops& loops,
                                 StageState& state, ProgramRecorder& emitter)
    : run_(run),
      splits_backward_(splits_backward),
      loops_(loops),
      state_(state),
      emitter_(emitter),
      buckets_(state.add_parameters(run)) {}

/// Appends to `instructions` what `lower` emits. New buffers get a copy for each layer.
template <class Lower>
void LayerParameters::record(std::vector<Instruction>& instructions, const Lower& lower) {
  Loop loop{"", run_.count, 0, false, std::move(instructions)};
  emitter_.record_into(loop);
  lower();
  instructions = std::move(loop.instructions);
}

void LayerParameters::label() {
  emitter_.set_label(emitter_.options.labels_operators
                         ? emitter_.graph.blocks[run_.block].name + "'s parameters"
                         : "");
}

bool LayerParameters::is_transient(const Operand& operand) const {
  return !is_lasting(emitter_.stage_program.buffers[operand.ref.buffer].region);
}

/// Reserves the memory of a gradient that is not kept between training steps. This takes no time.
void LayerParameters::begin_gradient(const Operand& gradient,
                                     std::vector<Instruction>& instructions) {
  record(instructions, [&] { emitter_.emit(Reservation{.takes = {gradient}}); });
}

/// Reserves the gradients of tied weights, which the head's backward pass is the first to write.
void LayerParameters::begin_shared_gradients() {
  if (run_.block != emitter_.graph.loss().block) return;
  for (const ParameterBucket& bucket : state_.shared_buckets()) {
    if (!bucket.trained || !is_transient(bucket.gradient)) continue;
    begin_gradient(bucket.gradient, loops_.backward.loop.instructions);
    gradient_buffers_.push_back(bucket.gradient.ref.buffer);
  }
}

/// Prepares a trained bucket's gradient and its reduction. Returns what backward adds into.
Operand LayerParameters::lower_gradient(const ParameterBucket& bucket) {
  if (is_transient(bucket.gradient))
    begin_gradient(bucket.gradient,
                   bucket.zero >= 2 ? loops_.backward.behind : loops_.backward.loop.instructions);
  if (bucket.zero < 2) {
    if (state_.reduces_in_backward())
      record(loops_.reduction, [&] { lower_gradient_reduction(bucket, emitter_); });
    return bucket.gradient;
  }
  const Operand whole =
      emitter_.declare(bucket.whole(emitter_.parameter_gradient_dtype()),
                       {.name = {}, .kind = MemoryKind::Gradients, .copies = run_.count});
  emitter_.record_into(loops_.backward.loop);
  emitter_.kernel(KernelKind::Zero, {}, {whole});
  record((splits_backward_ ? loops_.weights : loops_.backward).behind,
         [&] { lower_gradient_scatter(bucket, whole, emitter_); });
  return whole;
}

Operand LayerParameters::gathered(const ParameterBucket& bucket) {
  return emitter_.declare(bucket.whole(bucket.weight.layout.dtype),
                          {.name = {}, .kind = MemoryKind::Weights, .copies = run_.count});
}

void LayerParameters::bind(BlockBuffers& buffers) {
  const Graph& graph = emitter_.graph;
  label();
  begin_shared_gradients();
  for (const ParameterBucket& bucket : buckets_) {
    ValueAndGradient whole{bucket.weight,
                           bucket.trained ? lower_gradient(bucket) : bucket.gradient};
    if (bucket.zero == 3) {
      whole.value = gathered(bucket);
      record(loops_.forward.ahead, [&] { lower_weight_gather(bucket, whole.value, emitter_); });
      const Operand& again = backward_weights_.emplace_back(gathered(bucket));
      if (emitter_.traits.flat_parameters && !can_recompute(graph, run_.block))
        loops_.hold_to_end({graph.blocks[run_.block].input < 0 ? whole.value : again});
      add_views(bucket, {again, whole.gradient}, emitter_, buffers.in_backward);
    }
    add_views(bucket, whole, emitter_, buffers.fixed);
    if (bucket.trained && (bucket.zero >= 2 || is_transient(bucket.gradient)))
      gradient_buffers_.push_back(whole.gradient.ref.buffer);
  }
}

void LayerParameters::exchange_units(bool is_first) {
  std::vector<ParameterBucket> units = buckets_;
  if (is_first) std::ranges::copy(state_.shared_buckets(), std::back_inserter(units));
  for (const ParameterBucket& bucket : units) {
    if (bucket.zero == 1 || bucket.zero == 2)
      record(loops_.forward.ahead, [&] { lower_weight_gather(bucket, bucket.weight, emitter_); });
    if (bucket.trained && bucket.zero < 2)
      record(loops_.backward.behind, [&] { lower_gradient_reduction(bucket, emitter_); });
  }
}

void LayerParameters::gather_for_reference() {
  for (const ParameterBucket& bucket : buckets_) {
    if (bucket.zero < 3) continue;
    record(loops_.forward.ahead, [&] {
      lower_weight_gather(bucket, emitter_.allocate(bucket.whole(bucket.weight.layout.dtype)),
                          emitter_);
    });
  }
}

void LayerParameters::hold_tied_gradients() {
  const Layout& layout = emitter_.plan.layout;
  if (run_.block != emitter_.graph.loss().block || !emitter_.traits.fp32_parameters ||
      layout.micro_batches == 1 || layout.zero > 0)
    return;
  for (const ParameterBucket& bucket : state_.shared_buckets()) {
    if (!bucket.trained) continue;
    emitter_.record_into(loops_.backward.loop);
    const Operand own = emitter_.allocate(bucket.gradient.layout);
    emitter_.emit(Reservation{.takes = {own}});
    loops_.hold_to_end({own});
  }
}

void LayerParameters::gather_for_backward() {
  label();
  for (int i = 0; i < length(backward_weights_); ++i) {
    const Operand& whole = backward_weights_[i];
    if (!uses_buffer(loops_.backward.loop, whole.ref.buffer) &&
        !uses_buffer(loops_.weights.loop, whole.ref.buffer))
      continue;
    record(loops_.backward.ahead, [&] { lower_weight_gather(buckets_[i], whole, emitter_); });
    // FSDP frees all of a layer's weights together.
    if (emitter_.traits.fp32_parameters)
      loops_.backward.loop.instructions.push_back({Reservation{.keeps = {whole}}});
  }
}

bool LayerParameters::are_all_trained() const {
  return std::ranges::all_of(buckets_, &ParameterBucket::trained);
}

}  // namespace tp_plan
