#include "planner/lowering/framework_memory.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "planner/lowering/head_memory.hpp"

namespace tp_plan {
namespace {

/// The number of logits that a rank's loss reads.
double scored_logits(const OperatorCall& call, const Emitter& emitter) {
  return elements_of(call.inputs[0], emitter) *
         (emitter.traits.splits_only_layers ? emitter.plan.layout.tp() : 1);
}

/// The expected number of rows that a rank's experts get.
double routed_rows(const OperatorCall& call, const Emitter& emitter) {
  const Plan& plan = emitter.plan;
  return elements_of(call.output, emitter) / static_cast<double>(call.output.layout.shape.back()) *
         emitter.graph.ops[call.op].as<ExpertsAttributes>().routing.top_k *
         (plan.layout.ep > 1 ? plan.workload.expert_imbalance : 1);
}

double routed_bytes(const OperatorCall& call, const Emitter& emitter) {
  const Shape& down =
      call.inputs[ExpertInputs(emitter.graph, emitter.graph.ops[call.op]).down].layout.shape;
  const Target& target = emitter.plan.target;
  // Under DeepSpeed's ZeRO 3, the views that backward keeps hold on to the gathered experts.
  double gathered = 0;
  if (emitter.plan.layout.zero == 3 && emitter.traits.swaps_weights) {
    for (int input = kFirstExpertMatrix; input < length(call.inputs); ++input)
      gathered += static_cast<double>(largest_shard_bytes(call.inputs[input].layout, emitter.mesh));
  }
  const double row = (target[Coefficient::RoutedBytes] * static_cast<double>(down[1])) +
                     (target[Coefficient::RoutedInnerBytes] * static_cast<double>(down[2]));
  // Those bytes are for rows of 16 bits.
  const Operand& tokens = call.inputs[0];
  const double widening = tokens.layout.dtype == emitter.plan.workload.dtype ? 1 : 2;
  return gathered + (routed_rows(call, emitter) * row * widening);
}

/// The keys and values of the other ranks of cp.
double gathered_key_bytes(const OperatorCall& call, const Emitter& emitter) {
  const bool is_latent = emitter.graph.ops[call.op].kind == OpKind::LatentAttention;
  const double own = is_latent
                         ? elements_of(call.inputs[0], emitter) + elements_of(call.output, emitter)
                         : 2 * elements_of(call.inputs[1], emitter);
  return own * (emitter.plan.layout.cp - 1) *
         static_cast<double>(bytes_per_element(call.output.layout.dtype));
}

/// The extra bytes for each element that an eager module of transformers saves, beyond the input
/// that a fused kernel would save.
double eager_bytes(const Operator& op, DType dtype, const Emitter& emitter) {
  const Graph& graph = emitter.graph;
  const auto own = static_cast<double>(bytes_per_element(dtype));
  if (op.is_written_out == false) return 0;
  if (op.kind == OpKind::RmsNorm || (op.kind == OpKind::LayerNorm && op.is_written_out)) {
    // It keeps its input in fp32, and for the weight's gradient the normalised values too. Gemma
    // multiplies those in fp32.
    const bool learns = op.inputs.size() > 1 && graph.tensors[op.inputs[1]].has_gradient();
    const double normalised = op.as<NormOptions>().weight_offset != 0 ? 4 : own;
    return 4 - own + (learns ? normalised : 0);
  }
  if (op.kind != OpKind::Activation || op.inputs.size() > 1) return 0;
  // GPT-2's GELU is written out in Python, and keeps three of its terms. Autocast computes its
  // power in fp32, and so those terms too.
  if (op.as<ActivationOptions>().function != Nonlinearity::GeluTanh) return 0;
  return 3 * (emitter.traits.autocasts ? 4 : own);
}

/// The eager attention of transformers takes its softmax in fp32, and keeps that beside the 16-bit
/// weights.
double eager_score_bytes(const OperatorCall& call, const Emitter& emitter) {
  if (!emitter.traits.eager_modules || emitter.traits.flash_attention) return 0;
  return sizeof(float) * elements_of(call.output, emitter) /
         static_cast<double>(call.output.layout.shape.back()) *
         static_cast<double>(emitter.plan.workload.seq_len);
}

/// If one matrix makes q, k and v, then v is a view that keeps all three alive beside their rotated
/// copies. Those are laid out by head, so attention's output is copied back into the tokens' order.
double fused_projection_bytes(const OperatorCall& call, const Emitter& emitter) {
  const Graph& graph = emitter.graph;
  const Operator& op = graph.ops[call.op];
  if (!emitter.traits.eager_modules || op.kind != OpKind::Attention) return 0;
  const auto maker = [&](int tensor) {
    return std::ranges::find(graph.ops, tensor, &Operator::output);
  };
  auto values = maker(op.inputs[2]);
  if (values != graph.ops.end() && values->kind == OpKind::Add) values = maker(values->inputs[0]);
  if (values == graph.ops.end() || values->kind != OpKind::Linear ||
      stored_with(*values, graph) == 0 || maker(op.inputs[0])->kind != OpKind::Rotary)
    return 0;
  return ((2 * elements_of(call.inputs[0], emitter)) + elements_of(call.inputs[1], emitter)) *
         static_cast<double>(bytes_per_element(call.output.layout.dtype));
}

double held_bytes(const OperatorCall& call, const Emitter& emitter) {
  const Operator& op = emitter.graph.ops[call.op];
  const Target& target = emitter.plan.target;
  if (op.kind == OpKind::CrossEntropy)
    return emitter.plan.workload.chunked_loss
               ? 0
               : scored_logits(call, emitter) * target[Coefficient::LogitBytes];
  if (op.kind == OpKind::Experts) return routed_bytes(call, emitter);
  if (op.is_sparse()) return 0;
  if (op.attends())
    return emitter.traits.gathers_keys
               ? gathered_key_bytes(call, emitter)
               : eager_score_bytes(call, emitter) + fused_projection_bytes(call, emitter);
  double each = 0;
  if (op.is_norm()) each = target[Coefficient::NormBytes];
  if (emitter.traits.eager_modules && !emitter.traits.fuses_norms)
    each = eager_bytes(op, call.inputs[0].layout.dtype, emitter);
  if (op.kind == OpKind::Activation && op.inputs.size() > 1 && emitter.traits.keeps_activated_gate)
    each = static_cast<double>(bytes_per_element(call.output.layout.dtype));
  if (target_dropout(call.op, emitter) > 0) each += 1;
  return each * elements_of(call.output, emitter);
}

/// Whether the operator is the loss of transformers, which passes over whole logits in fp32.
bool is_stock_loss(const OperatorCall& call, const Emitter& emitter) {
  return emitter.traits.eager_modules && call.held &&
         emitter.graph.ops[call.op].kind == OpKind::CrossEntropy &&
         !emitter.plan.target->is_on("fused_cross_entropy");
}

}  // namespace

bool is_output_head(const Operator& op, const Graph& graph) {
  const Operator& loss = graph.loss();
  return op.kind == OpKind::Linear && op.block == loss.block &&
         graph.tensors[op.output].dims.back() == graph.tensors[loss.inputs[0]].dims.back() &&
         !graph.tensors[op.inputs[1]].is_adapter;
}

double stored_with(const Operator& linear, const Graph& graph) {
  const std::optional<CheckpointView>& stored = graph.tensors[linear.inputs[1]].checkpoint;
  if (!stored) return 0;
  return std::max(0.0, (static_cast<double>(element_count(stored->stored_shape)) /
                        static_cast<double>(element_count(graph.input_shape(linear, 1)))) -
                           1);
}

double elements_of(const Operand& operand, const Emitter& emitter) {
  return static_cast<double>(largest_shard_elements(operand.layout, emitter.mesh));
}

Operand occupy(double bytes, Emitter& emitter) {
  const Operand buffer = emitter.allocate_flat(DType::Byte, std::llround(bytes));
  emitter.emit(Reservation{.takes = {buffer}});
  return buffer;
}

double target_dropout(int op, const Emitter& emitter) {
  const Graph& graph = emitter.graph;
  const Operator& own = graph.ops[op];
  if (!emitter.traits.dropout || emitter.options.pass != Pass::Training) return 0;
  const auto adds = [&](Use use) { return graph.ops[use.op].kind == OpKind::Add; };
  if (own.kind != OpKind::Add)
    return std::ranges::any_of(graph.tensors[own.output].uses, adds) ? 0 : own.dropout;
  double probability = own.dropout;
  for (const int other : graph.blocks[own.block].ops) {
    if (std::ranges::count(own.inputs, graph.ops[other].output) > 0 &&
        graph.ops[other].kind != OpKind::Add)
      probability = std::max(probability, graph.ops[other].dropout);
  }
  return probability;
}

void wait_for_each_expert(const OperatorCall& call, Emitter& emitter) {
  if (emitter.graph.ops[call.op].kind == OpKind::Experts && emitter.traits.eager_modules &&
      !emitter.traits.grouped_experts)
    emitter.stall(StallCause::Routing, call.inputs[kFirstExpertMatrix].layout.shape[0]);
}

void hold_for_backward(OperatorCall& call, Emitter& emitter) {
  if (emitter.traits.own_backend ||
      !emitter.graph.tensors[emitter.graph.ops[call.op].output].has_gradient())
    return;
  if (const double bytes = held_bytes(call, emitter); bytes > 0) call.held = occupy(bytes, emitter);
  if (!is_stock_loss(call, emitter)) return;
  // The logits are cast to fp32, and log-softmax writes them once more. The pair is held as the
  // logits that the Program keeps, the reservation above, and this.
  const Operand wide = occupy(6 * scored_logits(call, emitter), emitter);
  emitter.kernel(KernelKind::RowSums, {call.inputs[0], *call.held}, {accumulating(wide)});
  hold_beside_head(call, {call.inputs[0], wide}, emitter);
}

void release_held(const OperatorCall& call, Emitter& emitter) {
  if (!call.held) return;
  std::vector live = {*call.held};
  if (emitter.graph.ops[call.op].kind == OpKind::CrossEntropy) {
    // Gathered logits have a gathered gradient too.
    const double scored = scored_logits(call, emitter);
    const auto own = static_cast<double>(bytes_per_element(call.inputs[0].layout.dtype));
    live.push_back(occupy((scored * emitter.plan.target[Coefficient::LogitScratchBytes]) +
                              ((scored - elements_of(call.inputs[0], emitter)) * own),
                          emitter));
    if (is_stock_loss(call, emitter))
      emitter.kernel(KernelKind::CrossEntropyBackward, {*call.held}, {accumulating(live.back())});
  }
  if (emitter.graph.ops[call.op].attends()) {
    if (const double bytes = 2 * eager_score_bytes(call, emitter); bytes > 0)
      live.push_back(occupy(bytes, emitter));
  }
  if (emitter.graph.ops[call.op].kind == OpKind::Experts) {
    live.push_back(
        occupy(routed_rows(call, emitter) * static_cast<double>(call.output.layout.shape.back()) *
                   emitter.plan.target[Coefficient::RoutedScratchBytes],
               emitter));
  }
  emitter.emit(Reservation{.keeps = std::move(live)});
}

void stage_head_gradient(const OperatorCall& call, Emitter& emitter) {
  const double each = emitter.plan.target[Coefficient::HeadScratchBytes];
  const Graph& graph = emitter.graph;
  const Operator& op = graph.ops[call.op];
  if (each == 0 || op.kind != OpKind::Linear || op.block != graph.loss().block) return;
  const Layout& layout = emitter.plan.layout;
  const Tensor& weight = graph.tensors[op.inputs[1]];
  double copies = layout.zero == 2 && weight.has_gradient() ? 1 : 0;
  // FSDP makes the copy at every ZeRO stage, and gathers a tied weight again even if it is frozen.
  if (emitter.traits.casts_weights && (weight.has_gradient() || weight.block < 0)) copies = 1;
  // FSDP reduces the head's gradient after each micro-batch, even where the Program keeps it whole.
  // The result needs a shard, or a second whole gradient if nothing is sharded.
  if (emitter.traits.casts_weights && weight.has_gradient() && layout.micro_batches > 1 &&
      (layout.zero < 3 || layout.pp > 1))
    copies += std::min(1.0, 2.0 / layout.zero_shards);
  // DeepSpeed's ZeRO 2 with offload keeps a buffer of the largest gradient's size, and takes each
  // gradient's norm in fp64.
  if (emitter.traits.offloads_gradients && emitter.plan.workload.offload == Offload::Optimizer &&
      layout.zero < 3 && weight.has_gradient())
    copies = (2 + 8) / each;
  if (copies > 0) occupy(copies * each * elements_of(call.inputs[1], emitter), emitter);
}

}  // namespace tp_plan
