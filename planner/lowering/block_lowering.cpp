#include "planner/lowering/block_lowering.hpp"

#include <algorithm>
#include <ranges>
#include <set>
#include <span>

#include "core/arithmetic.hpp"
#include "core/index_map.hpp"
#include "planner/chunked_operators.hpp"
#include "planner/fast_settings.hpp"
#include "planner/lowering/chunked_loss.hpp"
#include "planner/lowering/framework_memory.hpp"
#include "planner/lowering/gradient_flow.hpp"
#include "planner/lowering/layer_variables.hpp"
#include "planner/lowering/ops/balancing_loss.hpp"
#include "planner/lowering/ops/operator_lowering.hpp"
#include "planner/lowering/passes/fuse_kernels.hpp"
#include "planner/lowering/reshard.hpp"
#include "planner/lowering/selective_recompute.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

class BlockLowering {
 public:
  BlockLowering(const FixedTensors& fixed, const BlockLoops& loops, ProgramRecorder& emitter)
      : emitter_(emitter),
        graph_(emitter.graph),
        plan_(emitter.plan),
        loops_(loops),
        chunked_(chunked_operators(graph_, plan_.workload, emitter.traits)),
        values_(graph_.tensors.size()),
        gradients_(graph_.tensors.size()),
        calls_(graph_.ops.size()) {
    emitter.set_label("");
    bind(fixed);
  }

  void bind(const FixedTensors& fixed) {
    for (const auto& [tensor, buffers] : fixed) {
      values_[tensor] = buffers.value;
      gradients_[tensor] = buffers.gradient;
    }
  }

  /// Drops an operator's output. The backward pass then recomputes the operator if it needs
  /// anything that the operator produced.
  void forget(int index) {
    const int tensor = graph_.ops[index].output;
    forgotten_[tensor] = index;
    values_.erase(tensor);
    to_regather_.erase(tensor);
  }

  /// Holds as much memory as a rank's part of the operator's output, until the layer's backward
  /// pass has ended.
  void hold_copy(int index) {
    const Operand& output = calls_.at(index).output;
    const auto element = static_cast<double>(bytes_per_element(output.layout.dtype));
    until_end_.push_back(occupy(elements_of(output, emitter_) * element, emitter_));
  }

  /// Drops only an operator's stash. The backward pass reruns the operator to rebuild the stash,
  /// but its output stays saved.
  void forget_stash(int index) { stashless_.insert(index); }

  /// Recomputes the operators in their order, as PyTorch's activation checkpointing does, whether
  /// or not the backward pass needs the results. Unless it repeats the whole layer, it stops at the
  /// last operator that saves anything, and only casts that one's operands.
  void recompute_all(const Block& block) {
    emitter_.record_into(loops_.backward);
    const std::span<const int> ops = block.ops;
    const std::size_t count =
        emitter_.traits.recomputes_whole_layer ? ops.size() : last_saving(block, graph_);
    if (count == 0 || count == ops.size()) {
      for (const int op : ops.first(count)) recompute(graph_.ops[op].output);
      if (count > 0 && emitter_.traits.eager_modules) {
        // A reentrant checkpoint runs a backward pass of its own, from the output and its gradient.
        until_end_ = {values_.at(block.output), gradients_.at(block.output)};
      }
      return;
    }
    LayerVariables variables(ops.first(count + 1), calls_, emitter_);
    for (const int op : ops.first(count)) recompute(graph_.ops[op].output);
    OperatorCall& last = calls_.at(ops[count]);
    for (int input = 0; input < length(last.inputs); ++input)
      last.inputs[input] = restore({last.op, input});
    until_end_ = std::move(variables).stop(last);
  }

  void end_backward() {
    emitter_.record_into(loops_.backward);
    if (!until_end_.empty()) emitter_.emit(Reservation{.keeps = std::move(until_end_)});
  }

  void forward(int index, std::vector<Operand> state = {}) {
    if (is_chunked(index)) return;
    const Operator& op = graph_.ops[index];
    OperatorCall& call = calls_[index] = {index};
    call.inputs.reserve(op.inputs.size());
    call.state = std::move(state);
    for (int input = 0; input < length(op.inputs); ++input)
      call.inputs.push_back(consume({index, input}));
    label(op.output);
    if (op.is_loss()) {
      forward_loss(op, call);
      return;
    }
    const TensorSharding& stored = plan_.tensor_shardings[op.output];
    if (!values_.contains(op.output))
      values_[op.output] = emitter_.allocate(emitter_.value_layout(op.output, stored.sharding));
    const Operand& value = values_[op.output];
    const TensorLayout produced =
        emitter_.value_layout(op.output, output_sharding(op.rule, plan_.strategies[index]));
    call.output = produced == value.layout ? value : emitter_.allocate(produced);
    lower_forward(call, emitter_);
    if (produced != value.layout) emitter_.convert(call.output, value);
    if (stored.regather) to_regather_[op.output] = call.output;
  }

  void backward(int index) {
    const Operator& op = graph_.ops[index];
    if (!has_backward(index)) return;
    emitter_.record_into(loops_.backward);
    if (is_chunked(index)) {
      backward_in_chunks(index);
      return;
    }
    if (op.rule.keeps_output || !calls_.at(index).stash.empty() || calls_.at(index).held)
      recompute(op.output);
    OperatorCall& call = calls_.at(index);
    if (!op.is_loss()) call.output_gradient = receive_gradient(index);
    call.input_gradients.reserve(op.inputs.size());
    for (int input = 0; input < length(op.inputs); ++input) {
      if (op.rule.keeps_input[input]) call.inputs[input] = restore({index, input});
      call.input_gradients.push_back(target({index, input}));
    }
    if (op.is_loss()) mark_logits(op, call.input_gradients[0]);
    label(op.output);
    if (stashless_.contains(index)) {
      call.output = emitter_.allocate(call.output.layout);
      lower_forward(call, emitter_);
    }
    lower_input_gradients(call, emitter_);
    if (op.kind == OpKind::Experts) lower_balancing_loss(call, emitter_);
    deliver(call, false);
    // The gradient of the previous operator's output is now complete. Resharding it at once lets
    // the parameter gradients overlap with that communication.
    if (index != graph_.blocks[op.block].ops.front() && has_backward(index - 1) &&
        !graph_.ops[index - 1].is_loss() && !is_chunked(index - 1))
      receive_gradient(index - 1);
    emitter_.record_into(loops_.parameter_gradients);
    label(op.output);
    lower_parameter_gradients(call, emitter_);
    deliver(call, true);
  }

 private:
  void label(int tensor) {
    if (emitter_.options.labels_operators) emitter_.set_label(graph_.full_name(tensor));
  }
  void label(Use use) {
    if (emitter_.options.labels_operators) emitter_.set_label(use_label(graph_, use));
  }

  [[nodiscard]] bool has_backward(int op) const {
    return graph_.tensors[graph_.ops[op].output].has_gradient();
  }
  [[nodiscard]] int tensor_of(Use use) const { return graph_.ops[use.op].inputs[use.input]; }

  [[nodiscard]] bool is_chunked(int op) const { return std::ranges::count(chunked_, op) > 0; }

  /// The loss runs all chunks. Each operator still delivers its gradients in its own turn, as the
  /// first share of a tensor's gradient overwrites what its buffer holds.
  void backward_in_chunks(int index) {
    if (index == chunked_.back()) {
      for (const Use use : outer_uses(graph_, chunked_))
        chunked_inputs_.push_back({use, {restore(use), chunked_target(use)}});
      lower_chunked_loss(chunked_, chunked_inputs_, values_.at(graph_.loss().output),
                         loops_.backward, emitter_);
    }
    for (const auto& [use, whole] : chunked_inputs_ | std::views::reverse) {
      if (use.op != index || !graph_.returns_gradient(use)) continue;
      label(use);
      deliver_gradient(gradient_path(graph_, use), whole.gradient, total_gradient(tensor_of(use)),
                       emitter_);
    }
  }

  Operand chunked_target(Use use) {
    if (!graph_.returns_gradient(use)) return {};
    if (graph_.tensors[tensor_of(use)].role == TensorRole::Parameter) return target(use);
    return emitter_.allocate(emitter_.gradient_layout(tensor_of(use), wanted(use)));
  }

  [[nodiscard]] Sharding wanted(Use use) const {
    if (is_chunked(use.op)) return unchunked_sharding(plan_, use);
    return input_sharding(graph_.ops[use.op].rule, plan_.strategies[use.op], use.input);
  }

  Operand consume(Use use) {
    const int tensor = tensor_of(use);
    if (graph_.tensors[tensor].role == TensorRole::Input)
      return values_.contains(tensor) ? values_.at(tensor) : emitter_.feed(tensor, wanted(use));
    if (graph_.tensors[tensor].of_experts) return values_.at(tensor);
    label(use);
    return reshard(values_.at(tensor), wanted(use), emitter_);
  }

  /// The backward pass saves a tensor only in its own sharding (or in its producer's, to regather
  /// it), so the resharding for each consumer is repeated.
  Operand restore(Use use) {
    bring_back(tensor_of(use));
    return consume(use);
  }

  void bring_back(int tensor) {
    recompute(tensor);
    if (const auto kept = to_regather_.extract(tensor)) {
      label(tensor);
      values_[tensor] = reshard(kept.mapped(), plan_.tensor_shardings[tensor].sharding, emitter_);
    }
  }

  void recompute(int tensor) {
    const auto forgotten = forgotten_.extract(tensor);
    if (!forgotten) return;
    for (const int input : graph_.ops[forgotten.mapped()].inputs) bring_back(input);
    forward(forgotten.mapped());
    to_regather_.erase(tensor);
  }

  Operand target(Use use) {
    const int tensor = tensor_of(use);
    const Tensor& described = graph_.tensors[tensor];
    if (described.holds_ids() || described.selects) return {};
    label(use);
    const TensorLayout layout = emitter_.gradient_layout(tensor, wanted(use));
    if (!described.has_gradient())
      return emitter_.allocate(layout);  // a fused kernel writes it anyway
    const Operand& total = total_gradient(tensor);
    GradientPath path = gradient_path(graph_, use);
    if (pooled_uses(use).empty())
      return path.passed ? Operand{} : gradient_target(path, layout, total, emitter_);
    if (!pooled_.contains(tensor)) {
      if (!path.accumulates) emitter_.kernel(KernelKind::Zero, {}, {total});
      emitter_.kernel(KernelKind::Zero, {}, {pooled_[tensor] = emitter_.allocate(layout)});
    }
    path.accumulates = true;
    return path.passed ? Operand{} : gradient_target(path, layout, pooled_[tensor], emitter_);
  }

  /// In a traced module, all uses in a layer that leave a whole tensor with a partial gradient
  /// share one all-reduce. Empty unless this use is one of several such.
  [[nodiscard]] std::vector<Use> pooled_uses(Use use) const {
    const auto is_pooled = [&](Use each) {
      return graph_.ops[each.op].block == graph_.ops[use.op].block &&
             graph_.returns_gradient(each) && wanted(each).back().kind == PlacementKind::Replicated;
    };
    if (!emitter_.traits.wraps_module || plan_.layout.tp() == 1 || !is_pooled(use) ||
        plan_.tensor_shardings[tensor_of(use)].sharding.back().kind != PlacementKind::Identical)
      return {};
    std::vector<Use> uses;
    std::ranges::copy_if(graph_.tensors[tensor_of(use)].uses, std::back_inserter(uses), is_pooled);
    return uses.size() > 1 ? uses : std::vector<Use>{};
  }

  Operand& total_gradient(int tensor) {
    if (!gradients_.contains(tensor)) {
      gradients_[tensor] = emitter_.allocate(
          emitter_.gradient_layout(tensor, plan_.tensor_shardings[tensor].sharding));
    }
    return gradients_[tensor];
  }

  void deliver(const OperatorCall& call, bool parameters) {
    for (int input = length(call.inputs) - 1; input >= 0; --input) {
      const Use use{call.op, input};
      const Tensor& tensor = graph_.tensors[tensor_of(use)];
      if (!tensor.has_gradient() || (tensor.role == TensorRole::Parameter) != parameters) continue;
      label(use);
      const GradientPath path = gradient_path(graph_, use);
      const Operand& share = path.passed ? call.output_gradient : call.input_gradients[input];
      Operand& total = gradients_.at(tensor_of(use));
      const std::vector<Use> pool = pooled_uses(use);
      if (pool.empty()) {
        deliver_gradient(path, share, total, emitter_);
        continue;
      }
      const GradientPath adding{.accumulates = true};
      deliver_gradient(adding, share, pooled_.at(tensor_of(use)), emitter_);
      if (pool[0].op == use.op && pool[0].input == input)
        deliver_gradient(adding, pooled_.at(tensor_of(use)), total, emitter_);
    }
  }

  /// Reshards an output's gradient to what its producer needs, unless that has been done.
  Operand receive_gradient(int index) {
    const Operator& op = graph_.ops[index];
    label(op.output);
    Operand& gradient = gradients_.at(op.output);
    gradient = reshard(
        gradient, gradient_sharding(output_sharding(op.rule, plan_.strategies[index])), emitter_);
    return gradient;
  }

  /// An auxiliary loss may be sharded unlike the main one, so it is summed apart and then added.
  void forward_loss(const Operator& op, OperatorCall& call) {
    const bool trains = emitter_.options.pass == Pass::Training;
    const bool is_auxiliary = trains && &op != &graph_.loss();
    const Operand total = values_.at(graph_.loss().output);
    if (trains && !is_auxiliary) mark_output(op, call);
    mark_logits(op, call.inputs[0]);
    call.output = total;
    if (is_auxiliary) {
      call.output = emitter_.allocate(
          emitter_.value_layout(op.output, output_sharding(op.rule, plan_.strategies[call.op])));
      emitter_.kernel(KernelKind::Zero, {}, {call.output});
    }
    lower_forward(call, emitter_);
    if (call.held) mark_logits(op, *call.held);
    if (is_auxiliary)
      emitter_.kernel(
          KernelKind::Product, {reshard(call.output, total.layout.sharding, emitter_)},
          {accumulating(total)},
          ProductOptions{{DimensionMap{}}, {}, static_cast<float>(op.as<LossAttributes>().weight)});
  }

  void mark_output(const Operator& loss, const OperatorCall& call) {
    const Dims& dims = graph_.tensors[loss.inputs[0]].dims;
    emitter_.stage_program.output = {
        .operand = call.inputs[0],
        .instruction = emitter_.instructions_recorded(),
        .batch_dim = dims.index_of(kBatchDim),
        .labels = loss.kind == OpKind::CrossEntropy ? call.inputs[1].ref : BufferRef{},
        .seq_dim = dims.index_of(kSeqDim)};
  }

  void mark_logits(const Operator& loss, const Operand& operand) {
    if (loss.kind == OpKind::CrossEntropy)
      emitter_.stage_program.buffers[operand.ref.buffer].kind = MemoryKind::Logits;
  }

  ProgramRecorder& emitter_;
  const Graph& graph_;
  const Plan& plan_;
  const BlockLoops& loops_;
  std::vector<int> chunked_;  // the operators of a chunked loss
  std::vector<ChunkedInput> chunked_inputs_;
  IndexMap<Operand> values_;       // by tensor, in the tensor's own sharding
  IndexMap<Operand> gradients_;    // by tensor
  std::map<int, Operand> pooled_;  // partial gradients that await their all-reduce
  std::map<int, Operand> to_regather_;
  std::map<int, int> forgotten_;  // maps each dropped tensor to the operator that produces it
  std::set<int> stashless_;
  std::vector<Operand> until_end_;  // what a framework holds until the backward pass has ended
  IndexMap<OperatorCall> calls_;
};

void forget_selectively(const Block& block, BlockLowering& lowering, const Emitter& emitter) {
  const SelectiveKind kind = selective_kind(emitter.graph, emitter.traits);
  int gemms = 0;
  for (const int index : block.ops) {
    const Operator& op = emitter.graph.ops[index];
    switch (kind) {
      case SelectiveKind::Attention:
        if (op.attends()) lowering.forget_stash(index);
        break;
      case SelectiveKind::UnfusedNorms:
      case SelectiveKind::NormsAndExperts:
        if (is_dropped_module(kind, index, block, emitter.graph)) lowering.forget(index);
        break;
      case SelectiveKind::NormsAndActivations:
        if ((op.is_norm() || op.kind == OpKind::Activation) && emitter.graph.is_kept(op.output))
          lowering.forget(index);
        break;
      case SelectiveKind::Gemms:  // saves attention and every second GEMM
        if (op.kind == OpKind::Linear ? ++gemms % 2 == 0 : !op.attends()) lowering.forget(index);
        break;
      case SelectiveKind::AllButGemms:
        if (feeds_overlapped_gemm(op, emitter)) lowering.hold_copy(index);
        if (!is_saved_gemm(op, block, emitter.graph)) lowering.forget(index);
        break;
    }
  }
}

}  // namespace

void lower_block(const Block& block, const BlockBuffers& buffers, Recompute recompute,
                 const BlockLoops& loops, ProgramRecorder& emitter) {
  BlockLowering lowering(buffers.fixed, loops, emitter);
  constexpr std::size_t kInstructionsEach = 3;
  for (Loop* loop : {&loops.forward, &loops.backward})
    loop->instructions.reserve(kInstructionsEach * block.ops.size());
  emitter.record_into(loops.forward);
  for (const int op : block.ops) lowering.forward(op);
  for (const int op : block.ops) {
    if (emitter.graph.is_remade(emitter.graph.ops[op])) lowering.forget(op);
  }
  if (recompute == Recompute::Selective) forget_selectively(block, lowering, emitter);
  if (recompute == Recompute::Full) {
    for (const int op : block.ops) lowering.forget(op);
  }
  lowering.bind(buffers.in_backward);
  if (recompute == Recompute::Full &&
      (emitter.traits.recomputes_whole_layer || emitter.traits.eager_modules) &&
      emitter.graph.tensors[block.output].has_gradient())
    lowering.recompute_all(block);
  for (const int op : block.ops | std::views::reverse) lowering.backward(op);
  lowering.end_backward();
}

void lower_block(const Block& block, const FixedTensors& fixed, const OperatorStates& states,
                 Loop& loop, ProgramRecorder& emitter) {
  const BlockLoops loops{loop, loop, loop};
  BlockLowering lowering(fixed, loops, emitter);
  const int first_buffer = length(emitter.stage_program.buffers);
  emitter.record_into(loop);
  for (const int op : block.ops)
    lowering.forward(op, states.contains(op) ? states.at(op) : std::vector<Operand>{});
  fuse_kernels({&loop}, first_buffer, block, emitter);
}

std::string use_label(const Graph& graph, Use use) {
  const Operator& op = graph.ops[use.op];
  return graph.tensors[op.inputs[use.input]].name + " for " + graph.full_name(op.output);
}

}  // namespace tp_plan
