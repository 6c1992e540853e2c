#include "planner/lowering/eager_gemms.hpp"

#include <cmath>

#include "core/arithmetic.hpp"
#include "planner/lowering/framework_memory.hpp"
#include "planner/lowering/mixed_precision.hpp"
#include "planner/lowering/trained_state.hpp"

namespace tp_plan {
namespace {

Operand cast_to(DType dtype, const Operand& from, Emitter& emitter) {
  if (from.layout.dtype == dtype && from.layout.packed_bits == 0) return from;
  TensorLayout layout = from.layout;
  layout.dtype = dtype;
  layout.packed_bits = 0;
  const Operand into = emitter.allocate(layout);
  emitter.kernel(KernelKind::Pack, {from}, {into});
  return into;
}

DType gemm_type(const Operator& op, const Plan& plan) {
  // Autocast does not cover the grouped GEMM of experts.
  const bool is_wide = op.kind == OpKind::Experts
                           ? is_seen_in_fp32(plan, op.inputs[kFirstExpertMatrix])
                           : op.kind == OpKind::Linear && multiplies_in_fp32(plan, op.inputs[1]);
  return is_wide ? DType::Fp32 : plan.workload.dtype;
}

/// Attention and experts compute in one type, whatever they are given.
void cast_activations(OperatorCall& call, Emitter& emitter) {
  const Operator& op = emitter.graph.ops[call.op];
  const DType dtype = gemm_type(op, emitter.plan);
  if (dtype == DType::Fp32) return;
  const auto is_wide = [](const Operand& input) { return input.layout.dtype == DType::Fp32; };
  if ((!op.has_heads() && op.kind != OpKind::Experts) || std::ranges::none_of(call.inputs, is_wide))
    return;
  call.casts = call.inputs;
  for (int input = 0; input < length(op.inputs); ++input) {
    if (is_wide(call.inputs[input]) && !emitter.graph.tensors[op.inputs[input]].selects)
      call.casts[input] = cast_to(dtype, call.inputs[input], emitter);
  }
}

bool is_chunked_head(const Operator& op, const Emitter& emitter) {
  return emitter.plan.workload.chunked_loss && !emitter.traits.own_backend &&
         op.kind == OpKind::Linear && op.block == emitter.graph.loss().block &&
         emitter.graph.tensors[op.output].dims.back() ==
             emitter.graph.tensors[emitter.graph.loss().inputs[0]].dims.back();
}

}  // namespace

void cast_operands(OperatorCall& call, Emitter& emitter) {
  const Plan& plan = emitter.plan;
  const Operator& op = emitter.graph.ops[call.op];
  if (!emitter.traits.fp32_parameters) return;
  if (op.kind != OpKind::Linear) {
    cast_activations(call, emitter);
    return;
  }
  const int weight = op.inputs[1];
  const bool is_wide = is_seen_in_fp32(plan, weight);
  const DType dtype = gemm_type(op, plan);
  Operand input = call.inputs[0];
  // PEFT casts an adapter's input to the adapter's type, even where autocast then casts it back.
  if (is_wide && emitter.graph.tensors[weight].name.ends_with("lora_a.weight"))
    input = cast_to(DType::Fp32, input, emitter);
  call.casts = {cast_to(dtype, input, emitter), call.inputs[1]};
  if (!is_wide || !emitter.traits.autocasts || is_chunked_head(op, emitter)) return;
  // The Program's weight stands for half of the fp32 one, which the cast reads whole.
  call.casts[1] = emitter.allocate(call.inputs[1].layout);
  emitter.kernel(KernelKind::Pack, {call.inputs[1], call.inputs[1]}, {call.casts[1]});
}

void use_casts(OperatorCall& call) { std::ranges::copy(call.casts, call.inputs.begin()); }

void cast_output_gradient(OperatorCall& call, Emitter& emitter) {
  const Operator& op = emitter.graph.ops[call.op];
  const bool multiplies = op.kind == OpKind::Linear || op.kind == OpKind::Experts || op.has_heads();
  if (!emitter.traits.fp32_parameters || !multiplies) return;
  const DType dtype = gemm_type(op, emitter.plan);
  if (call.output_gradient.layout.dtype != dtype)
    call.output_gradient = cast_to(dtype, call.output_gradient, emitter);
}

void dequantise_weights(const OperatorCall& call, Emitter& emitter) {
  const Operator& op = emitter.graph.ops[call.op];
  if (!emitter.traits.dequantises) return;
  for (int input = 0; input < length(op.inputs); ++input) {
    Operand packed = call.inputs[input];
    const Tensor& tensor = emitter.graph.tensors[op.inputs[input]];
    if (tensor.role != TensorRole::Parameter || packed.layout.packed_bits == 0) continue;
    // Experts are widened one at a time.
    const std::int64_t pieces = tensor.of_experts ? std::exchange(packed.layout.shape[0], 1) : 1;
    for (std::int64_t piece = 0; piece < pieces; ++piece)
      cast_to(emitter.plan.workload.dtype, packed, emitter);
  }
}

void redo_logit_tiles(const OperatorCall& call, Emitter& emitter) {
  const Operator& op = emitter.graph.ops[call.op];
  if (!is_chunked_head(op, emitter) || emitter.traits.loss_tile_tokens == 0) return;
  OperatorCall again = call;
  again.output = call.output_gradient;
  kLinearLowering.forward(op, again, emitter);
  // The tiles' gradients are added up in fp32, from a copy of the tokens that have labels.
  const bool learns = emitter.graph.tensors[op.inputs[1]].has_gradient();
  const double sums = (6 * elements_of(call.inputs[0], emitter)) +
                      (learns ? 4 * elements_of(call.inputs[1], emitter) : 0);
  const Operand held = occupy(sums, emitter);
  const Operand result = occupy(2 * elements_of(call.inputs[0], emitter), emitter);
  emitter.emit(Reservation{.keeps = {held, result, call.output_gradient}});
}

void stage_weight_gradient(const OperatorCall& call, Emitter& emitter) {
  const Plan& plan = emitter.plan;
  const Operator& op = emitter.graph.ops[call.op];
  if (!emitter.traits.fp32_parameters ||
      (op.kind != OpKind::Linear && op.kind != OpKind::Embedding) ||
      !emitter.graph.tensors[op.inputs[1]].has_gradient() || plan.layout.zero > 0)
    return;
  const Tensor& weight = emitter.graph.tensors[op.inputs[1]];
  const auto own = static_cast<double>(
      bytes_per_element(TrainedState(plan.graph, plan.workload, emitter.traits, weight).gradient));
  // A GEMM under autocast gives 16 bits, which are then cast. If the parameter has a gradient
  // already, the new one is added to it.
  const bool is_cast = op.kind == OpKind::Linear && own > 2 && emitter.traits.autocasts &&
                       !is_chunked_head(op, emitter);
  const bool adds =
      plan.layout.micro_batches > 1 || (weight.block < 0 && op.kind == OpKind::Embedding);
  const double bytes =
      ((is_cast ? 2 : 0) + (adds ? own : 0)) * elements_of(call.inputs[1], emitter);
  if (bytes > 0) occupy(bytes, emitter);
}

}  // namespace tp_plan
