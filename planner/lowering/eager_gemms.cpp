#include "planner/lowering/eager_gemms.hpp"

#include <algorithm>
#include <utility>

#include "core/arithmetic.hpp"
#include "planner/lowering/framework_memory.hpp"
#include "planner/lowering/head_memory.hpp"
#include "planner/lowering/mixed_precision.hpp"
#include "planner/weight_storage.hpp"

namespace tp_plan {
namespace {

/// The result takes `share` of its size.
Operand cast_to(DType dtype, const Operand& from, Emitter& emitter, double share = 1) {
  if (from.layout.dtype == dtype && from.layout.packed_bits == 0) return from;
  TensorLayout layout = from.layout;
  layout.dtype = dtype;
  layout.packed_bits =
      share == 1 ? 0
                 : static_cast<float>(8 * share * static_cast<double>(bytes_per_element(dtype)));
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
  if (!op.has_heads() && op.kind != OpKind::Experts) return;
  for (int input = 0; input < length(op.inputs); ++input) {
    if (call.inputs[input].layout.dtype == DType::Fp32 &&
        !emitter.graph.tensors[op.inputs[input]].selects)
      call.casts[input] = cast_to(dtype, call.inputs[input], emitter);
  }
}

bool is_chunked_head(const Operator& op, const Emitter& emitter) {
  return emitter.plan.workload.chunked_loss && !emitter.traits.own_backend &&
         is_output_head(op, emitter.graph);
}

/// PEFT casts an adapter's input to the adapter's type, even where autocast then casts it back.
/// It leaves that to autocast beside a quantised module, or if it is told to.
bool casts_adapter_input(const Operator& op, const Plan& plan) {
  const Graph& graph = plan.graph;
  const auto is_quantised_module = [&](Use use) {
    const Operator& reader = graph.ops[use.op];
    return reader.kind == OpKind::Linear && weight_storage(plan, reader.inputs[1]).packed_bits > 0;
  };
  const Traits& traits = plan.target->traits;
  if (!graph.tensors[op.inputs[1]].name.ends_with("lora_a.weight")) return false;
  return !traits.autocasts ||
         (traits.widens_adapter_inputs &&
          std::ranges::none_of(graph.tensors[op.inputs[0]].uses, is_quantised_module));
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
  if (is_wide && casts_adapter_input(op, plan)) {
    input = cast_to(DType::Fp32, input, emitter);
    call.temporaries = {call.inputs[0], input};
  }
  // Projections that are one module share one cast of their input.
  input = cast_to(dtype, input, emitter, 1 / (1 + stored_with(op, emitter.graph)));
  if (input.ref != call.inputs[0].ref) call.casts[0] = input;
  if (!call.temporaries.empty()) emitter.emit(Reservation{.keeps = call.temporaries});
  if (!is_wide || !emitter.traits.autocasts || is_chunked_head(op, emitter)) return;
  // The Program's weight stands for half of the fp32 one, which the cast reads whole.
  call.casts[1] = emitter.allocate(call.inputs[1].layout);
  emitter.kernel(KernelKind::Pack, {call.inputs[1], call.inputs[1]}, {call.casts[1]});
}

void use_casts(OperatorCall& call) {
  for (const auto& [input, cast] : call.casts) call.inputs[input] = cast;
}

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

void add_fused_adapter(const OperatorCall& call, Emitter& emitter) {
  const Graph& graph = emitter.graph;
  const Operator& op = graph.ops[call.op];
  if (!emitter.traits.eager_modules || !graph.tensors[op.output].name.ends_with(".adapted")) return;
  const Operator& base = *std::ranges::find(graph.ops, op.inputs[0], &Operator::output);
  const double others = stored_with(base, graph);
  if (others == 0) return;
  const auto own = static_cast<double>(largest_shard_bytes(call.output.layout, emitter.mesh));
  const Operand rest = occupy(2 * others * own, emitter);
  emitter.emit(Reservation{.keeps = {call.inputs[0], call.inputs[1], call.output, rest}});
}

void redo_logit_tiles(const OperatorCall& call, Emitter& emitter) {
  const Operator& op = emitter.graph.ops[call.op];
  if (!is_chunked_head(op, emitter) || emitter.traits.loss_tile_tokens == 0) return;
  OperatorCall again = call;
  again.output = call.output_gradient;
  kLinearLowering.forward(op, again, emitter);
  // The tiles' gradients are added up in fp32, from a copy of the tokens that have labels.
  // For an fp32 weight that has no gradient yet, that sum becomes its gradient.
  const Plan& plan = emitter.plan;
  const bool is_own_sum = is_seen_in_fp32(plan, op.inputs[1]) && plan.layout.micro_batches == 1;
  const bool learns = emitter.graph.tensors[op.inputs[1]].has_gradient() && !is_own_sum;
  const bool is_cast = learns && !is_seen_in_fp32(plan, op.inputs[1]);
  const double sums = (8 * elements_of(call.inputs[0], emitter)) +
                      (learns ? 4 * elements_of(call.inputs[1], emitter) : 0);
  std::vector live = {call.output_gradient, occupy(sums + prefetched_bytes(emitter), emitter)};
  if (is_cast) live.push_back(call.input_gradients[1]);
  emitter.emit(Reservation{.keeps = std::move(live)});
}

void stage_weight_gradient(const OperatorCall& call, Emitter& emitter) {
  const Plan& plan = emitter.plan;
  const Operator& op = emitter.graph.ops[call.op];
  if (!emitter.traits.fp32_parameters ||
      (op.kind != OpKind::Linear && op.kind != OpKind::Embedding) ||
      !emitter.graph.tensors[op.inputs[1]].has_gradient())
    return;
  const bool is_wide = is_seen_in_fp32(plan, op.inputs[1]);
  const auto own =
      static_cast<double>(bytes_per_element(is_wide ? DType::Fp32 : plan.workload.dtype));
  // A GEMM under autocast gives 16 bits, which are then cast. If the parameter has a gradient
  // already, the new one is added to it. The two gradients of a tied weight are added into a third.
  double each = op.kind == OpKind::Linear && is_wide && emitter.traits.autocasts &&
                        !is_chunked_head(op, emitter)
                    ? 2
                    : 0;
  if (op.kind == OpKind::Embedding && emitter.graph.tensors[op.inputs[1]].block < 0) {
    each += 2 * own;
  } else if (plan.layout.micro_batches > 1 && plan.layout.zero == 0 &&
             plan.workload.offload == Offload::None) {
    each += own;
  }
  if (each > 0) occupy(each * elements_of(call.inputs[1], emitter), emitter);
}

}  // namespace tp_plan
