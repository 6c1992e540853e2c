#include "planner/lowering/chunk_lowering.hpp"

#include <algorithm>
#include <ranges>
#include <set>

#include "core/arithmetic.hpp"
#include "planner/fast_settings.hpp"
#include "planner/lowering/boundaries.hpp"
#include "planner/lowering/framework_memory.hpp"
#include "planner/lowering/head_memory.hpp"
#include "planner/lowering/layer_parameters.hpp"
#include "planner/lowering/passes/cover_tp_collectives.hpp"
#include "planner/lowering/passes/delay_gradients.hpp"
#include "planner/lowering/passes/fuse_kernels.hpp"
#include "planner/lowering/passes/prefetch.hpp"
#include "planner/lowering/passes/tp_rings.hpp"
#include "planner/lowering/shared_activations.hpp"
#include "program/text.hpp"

namespace tp_plan {
namespace {

/// Segments along which traffic overlaps with the neighbouring layer.
using Chain = std::vector<SegmentLoops>;

std::vector<PrefetchLoop> take(Chain& chain, PrefetchLoop SegmentLoops::* pass) {
  std::vector<PrefetchLoop> loops;
  for (SegmentLoops& each : chain) loops.push_back(std::move(each.*pass));
  return loops;
}

/// PyTorch does not split the backward pass of a pipeline's first chunk, which sends no gradient.
bool splits_backward_of(int chunk, const Plan& plan) {
  return plan.layout.splits_backward() &&
         (!plan.target->traits.retains_graph || chunk > 0 || plan.layout.pp == 1);
}

class ChunkLowering {
 public:
  ChunkLowering(int chunk, const std::vector<std::vector<Segment>>& chunks, StageState& state,
                ProgramRecorder& emitter)
      : chunk_(chunk),
        chunks_(chunks),
        segments_(chunks[chunk]),
        state_(state),
        emitter_(emitter),
        graph_(emitter.graph),
        layout_(emitter.plan.layout),
        splits_backward_(splits_backward_of(chunk, emitter.plan)),
        boundaries_(segments_, state.loss(), emitter),
        shared_(chunks, chunk, emitter) {}

  ChunkTasks run() && {
    std::vector<Chain> chains;
    for (int index = 0; index < length(segments_); ++index) {
      if (!continues_chain(graph_, segments_, index)) chains.emplace_back();
      chains.back().push_back(lower_segment(index));
    }

    Task forward{Phase::Forward};
    for (Chain& chain : chains) append(forward, take(chain, &SegmentLoops::forward));
    add_task(std::move(forward));
    if (std::optional<OutputEntry>& output = emitter_.stage_program.output; is_last() && output)
      output->task = tasks_.usual[ordinal(Phase::Forward)];
    add_backward(chains);
    add_transfers();
    return tasks_;
  }

 private:
  [[nodiscard]] bool is_last() const { return chunk_ + 1 == length(layout_.chunks); }

  [[nodiscard]] bool awaits_gradient(int chunk) const {
    return graph_.tensors[graph_.blocks[chunks_[chunk].back().run.block].output].has_gradient();
  }

  /// The host has one place for each layer's input, so only one micro-batch may be in flight. The
  /// first layers have no backward pass if nothing before them is trained.
  [[nodiscard]] bool offloads_input(int index) const {
    const Segment& segment = segments_[index];
    return emitter_.plan.workload.offload_activations && layout_.pp == 1 &&
           segment.recompute == Recompute::Full &&
           graph_.tensors[graph_.blocks[segment.run.block].output].has_gradient();
  }

  void offload_input(const Block& block, BlockBuffers& buffers, SegmentLoops& loops) {
    const auto [value, gradient] = buffers.fixed.at(block.input);
    emitter_.set_label(graph_.full_name(block.input));
    const Operand stored = emitter_.declare(value.layout, {.name = {},
                                                           .kind = MemoryKind::Activations,
                                                           .region = Region::Host,
                                                           .copies = loops.forward.loop.count});
    const std::int64_t bytes = largest_shard_bytes(value.layout, emitter_.mesh);
    emitter_.record_into(loops.forward.loop);
    emitter_.emit(host_copy(value.ref, stored.ref, bytes, Purpose::Tensor));
    emitter_.record_into(loops.backward.loop);
    const Operand fetched = emitter_.allocate(value.layout);
    emitter_.emit(host_copy(stored.ref, fetched.ref, bytes, Purpose::Tensor));
    buffers.in_backward[block.input] = {fetched, gradient};
  }

  std::optional<Operand> reserve_embedding(int index, const BlockBuffers& buffers, Loop& backward) {
    const int input = graph_.blocks[segments_[index].run.block].input;
    if (input < 0) return std::nullopt;
    const double bytes = embedding_prefetch_bytes(
        segments_[index], largest_shard_bytes(buffers.fixed.at(input).value.layout, emitter_.mesh),
        emitter_);
    if (bytes == 0) return std::nullopt;
    emitter_.record_into(backward);
    return occupy(bytes, emitter_);
  }

  /// The frozen model's forward pass, which saves nothing. It takes the same time and scratch
  /// memory as a second pass of the trained model does.
  void add_reference_pass(const Block& block, FixedTensors fixed, Loop& forward) {
    if (graph_.tensors[block.output].has_sharding()) fixed.erase(block.output);
    lower_block(block, fixed, {}, forward, emitter_);
  }

  /// FSDP1 frees frozen weights from a hook on the layer's input, which keeps that input alive.
  [[nodiscard]] bool keeps_inputs(const LayerRun& run, const LayerParameters& parameters) const {
    const int input = graph_.blocks[run.block].input;
    return emitter_.traits.flat_parameters && can_recompute(graph_, run.block) &&
           graph_.tensors[input].has_gradient() && !emitter_.plan.workload.offload_activations &&
           !parameters.are_all_trained();
  }

  /// Keeps what the forward pass saved for the backward pass until the weight gradients are done.
  void retain_graph(SegmentLoops& loops) const {
    std::set<BufferRef> saved;
    for (const Instruction& instruction : loops.backward.loop.instructions) {
      for_each_buffer(instruction.action, [&](const BufferRef& ref, bool is_read, bool) {
        if (is_read) saved.insert({.buffer = ref.buffer, .layer_shift = ref.layer_shift});
      });
    }
    Reservation kept;
    for (const BufferRef& ref : saved) {
      const Operand whole{ref, emitter_.on_each_rank(DType::Byte, {1})};
      if (!is_lasting(emitter_.stage_program.buffers[ref.buffer].region) &&
          uses_buffer(loops.forward.loop, ref.buffer))
        kept.keeps.push_back(whole);
    }
    if (!kept.keeps.empty()) loops.weights.loop.instructions.push_back({std::move(kept)});
  }

  /// Stands in for a layer that is not profiled, so that its neighbours' buffers live as usual.
  void hand_on(int index, SegmentLoops& loops) const {
    const Block& block = graph_.blocks[segments_[index].run.block];
    FixedTensors fixed;
    boundaries_.bind(index, fixed);
    shared_.bind(index, fixed);
    Reservation forward;
    Reservation backward;
    for (const auto& [tensor, buffers] : fixed) {
      const Tensor& own = graph_.tensors[tensor];
      if (tensor == block.input) {
        forward.keeps.push_back(buffers.value);
        if (graph_.is_kept(tensor) || segments_[index].recompute == Recompute::Full)
          backward.keeps.push_back(buffers.value);
        if (own.has_gradient()) backward.takes.push_back(buffers.gradient);
      } else if (own.block == segments_[index].run.block && own.has_sharding()) {
        forward.takes.push_back(buffers.value);
        if (own.has_gradient()) backward.keeps.push_back(buffers.gradient);
      }
    }
    loops.forward.loop.instructions.push_back({std::move(forward)});
    loops.backward.loop.instructions.push_back({std::move(backward)});
  }

  SegmentLoops lower_segment(int index) {
    const LayerRun& run = segments_[index].run;
    const Block& block = graph_.blocks[run.block];
    const auto loop = [&](bool reversed) {
      return PrefetchLoop{{block.name, run.count, run.first_layer, reversed}};
    };
    SegmentLoops loops{loop(false), loop(true), loop(true)};
    if (const auto* wanted = emitter_.options.profiled_blocks;
        wanted != nullptr && !(*wanted)[run.block]) {
      hand_on(index, loops);
      return loops;
    }
    LayerParameters parameters(run, splits_backward_, loops, state_, emitter_);
    BlockBuffers buffers{state_.shared(), {}};
    boundaries_.bind(index, buffers.fixed);
    shared_.bind(index, buffers.fixed);
    parameters.bind(buffers);
    if (emitter_.traits.wraps_module) parameters.exchange_units(index == 0);
    if (offloads_input(index)) offload_input(block, buffers, loops);
    const std::optional<Operand> embedding = reserve_embedding(index, buffers, loops.backward.loop);
    const int first_buffer = length(emitter_.stage_program.buffers);
    lower_block(block, buffers, segments_[index].recompute,
                {loops.forward.loop, loops.backward.loop,
                 (splits_backward_ ? loops.weights : loops.backward).loop},
                emitter_);
    fuse_kernels({&loops.forward.loop, &loops.backward.loop, &loops.weights.loop}, first_buffer,
                 block, emitter_);
    if (splits_backward_ && emitter_.traits.retains_graph) retain_graph(loops);
    if (embedding) loops.backward.loop.instructions.push_back({Reservation{.keeps = {*embedding}}});
    if (emitter_.plan.workload.has_reference) {
      parameters.gather_for_reference();
      add_reference_pass(block, buffers.fixed, loops.forward.loop);
    }
    if (keeps_inputs(run, parameters)) {
      const auto [value, gradient] = buffers.fixed.at(block.input);
      loops.hold_to_end({value, gradient});
    }
    parameters.hold_tied_gradients();
    run_layer_passes(block, loops, parameters.gradient_buffers());
    parameters.gather_for_backward();
    std::ranges::move(loops.held_to_end, std::back_inserter(held_to_end_));
    return loops;
  }

  template <class Rewrite>
  void rewrite_loop(LoweringPass pass, const Loop& loop, const Rewrite& rewrite) const {
    run_pass(pass, emitter_.options.observer, [&] { return to_text(loop); }, rewrite);
  }

  void run_layer_passes(const Block& block, SegmentLoops& loops,
                        const std::vector<int>& gradient_buffers) {
    // Backends find the loss's input by its place among the instructions, so that loop stays as it
    // is.
    const bool overlaps = (emitter_.traits.own_backend ? emitter_.plan.workload.tp_overlap
                                                       : overlaps_tp(emitter_.plan)) &&
                          !graph_.ops[block.ops.back()].is_loss();
    for (Loop* loop : {&loops.forward.loop, &loops.backward.loop}) {
      if (!overlaps) break;
      if (!emitter_.traits.own_backend) {
        rewrite_loop(LoweringPass::CoverTpCollectives, *loop,
                     [&] { cover_tp_collectives(*loop, emitter_.plan); });
      } else {
        rewrite_loop(LoweringPass::TpRings, *loop, [&] { make_tp_rings(*loop, emitter_); });
      }
    }
    if (emitter_.traits.eager_modules) {
      rewrite_loop(LoweringPass::DelayGradients, loops.backward.loop,
                   [&] { delay_gradients(loops.backward.loop, gradient_buffers); });
    }
  }

  void append(Task& task, std::vector<PrefetchLoop> chain) const {
    std::vector<Loop> loops;
    const auto in_own_rounds = [&] {
      std::vector<Loop> plain;
      std::ranges::transform(chain, std::back_inserter(plain), &PrefetchLoop::in_own_rounds);
      return plain;
    };
    run_pass(
        LoweringPass::Prefetch, emitter_.options.observer,
        [&] { return to_text(loops.empty() ? in_own_rounds() : loops); },
        [&] { loops = prefetch(std::move(chain), emitter_.stage_program.buffers); });
    std::ranges::move(loops, std::back_inserter(task.loops));
  }

  void add_task(Task task, bool only_for_last = false) {
    const int index = length(emitter_.stage_program.tasks);
    if (!only_for_last) tasks_.usual[ordinal(task.phase)] = index;
    tasks_.last[ordinal(task.phase)] = index;
    task.chunk = chunk_;
    emitter_.stage_program.tasks.push_back(std::move(task));
  }

  void add_backward(std::vector<Chain>& chains) {
    Task backward{Phase::Backward};
    Task reducing{Phase::Backward};
    Task weights{Phase::WeightGradient};
    for (const SharedActivations::Entry& entry : shared_.ending()) {
      if (!graph_.tensors[entry.tensor].has_gradient()) continue;
      emitter_.record_into(backward.loops.emplace_back());
      emitter_.set_label(graph_.full_name(entry.tensor));
      emitter_.kernel(KernelKind::Zero, {}, {entry.buffers.gradient});
    }
    reducing.loops = backward.loops;
    for (Chain& chain : chains | std::views::reverse) {
      std::ranges::reverse(chain);
      if (state_.reduces_in_backward()) {
        std::vector<PrefetchLoop> reductions;
        for (SegmentLoops& each : chain)
          reductions.push_back({each.backward.loop, {}, std::move(each.reduction)});
        append(reducing, std::move(reductions));
      }
      append(backward, take(chain, &SegmentLoops::backward));
      append(weights, take(chain, &SegmentLoops::weights));
    }
    std::ranges::move(held_to_end_, std::back_inserter(backward.loops));
    if (chunk_ > 0 && awaits_gradient(chunk_ - 1)) {
      // Copy the gradient to a buffer of its own, so that the other layers' gradients can be freed
      // while this one waits to be sent.
      input_gradient_ = boundaries_.input().gradient;
      if (segments_[0].run.count > 1) {
        emitter_.record_into(backward.loops.emplace_back());
        emitter_.set_label("the stage's input");
        input_gradient_ = emitter_.allocate(input_gradient_.layout);
        emitter_.kernel(KernelKind::Copy, {boundaries_.input().gradient}, {input_gradient_});
      }
    }
    if (!state_.reduces_in_backward() || layout_.micro_batches > 1) add_task(std::move(backward));
    if (state_.reduces_in_backward()) add_task(std::move(reducing), true);
    if (layout_.splits_backward()) add_task(std::move(weights));
  }

  /// Adds the task that sends or receives `own`, which is the activation between two chunks or its
  /// gradient, together with any shared activations.
  void add_transfer(Phase phase, const Operand& own) {
    const int other_chunk = partner_chunk(phase, chunk_);
    const bool sends = phase == Phase::SendOutput || phase == Phase::SendGradient;
    const bool forward = phase == Phase::SendOutput || phase == Phase::ReceiveInput;
    std::vector<Operand> operands;
    if (forward || awaits_gradient(std::min(chunk_, other_chunk))) operands.push_back(own);
    for (const auto& entry : other_chunk < chunk_ ? shared_.arriving() : shared_.leaving()) {
      if (forward) {
        operands.push_back(entry.buffers.value);
      } else if (graph_.tensors[entry.tensor].has_gradient()) {
        operands.push_back(entry.buffers.gradient);
      }
    }
    if (layout_.stage_of(other_chunk) == layout_.stage_of(chunk_)) {
      tasks_.kept[ordinal(phase)] = std::move(operands);
      return;
    }
    Task task{phase};
    const int tag = message_tag(phase, chunk_);
    for (const Operand& operand : operands) {
      Instruction& instruction = task.loops.emplace_back().instructions.emplace_back(
          stage_transfer(sends, operand, {chunk_, other_chunk}, tag, emitter_));
      instruction.label = forward ? "the pipeline's activations" : "the pipeline's gradients";
    }
    add_task(std::move(task));
  }

  void add_transfers() {
    if (chunk_ > 0) {
      add_transfer(Phase::ReceiveInput, boundaries_.input().value);
      add_transfer(Phase::SendGradient, input_gradient_);
    }
    if (is_last()) return;
    add_transfer(Phase::SendOutput, boundaries_.output().value);
    add_transfer(Phase::ReceiveGradient, boundaries_.output().gradient);
  }

  int chunk_;
  const std::vector<std::vector<Segment>>& chunks_;
  const std::vector<Segment>& segments_;
  StageState& state_;
  ProgramRecorder& emitter_;
  const Graph& graph_;
  const Layout& layout_;
  bool splits_backward_;
  Boundaries boundaries_;
  SharedActivations shared_;
  std::vector<Loop> held_to_end_;
  Operand input_gradient_;
  ChunkTasks tasks_;
};

}  // namespace

ChunkTasks lower_chunk(int chunk, const std::vector<std::vector<Segment>>& chunks,
                       StageState& state, ProgramRecorder& emitter) {
  return ChunkLowering(chunk, chunks, state, emitter).run();
}

}  // namespace tp_plan
