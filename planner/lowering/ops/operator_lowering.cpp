#include "planner/lowering/ops/operator_lowering.hpp"

#include <array>

#include "planner/lowering/eager_gemms.hpp"
#include "planner/lowering/framework_memory.hpp"
#include "planner/lowering/head_memory.hpp"

namespace tp_plan {
namespace {

const OperatorLowering& lowering_of(OpKind kind) {
// NOLINTNEXTLINE(cppcoreguidelines-macro-usage)
#define TP_PLAN_ADDRESS(kind, name, family) &k##kind##Lowering,
  static constexpr std::array kLowerings = {TP_PLAN_OPERATORS(TP_PLAN_ADDRESS)};
#undef TP_PLAN_ADDRESS
  return *kLowerings[ordinal(kind)];
}

/// Attention drops probabilities inside its kernel; any other operator drops its output.
bool drops_output(int index, const Emitter& emitter) {
  return dropout_options(index, emitter).probability > 0 && !emitter.graph.ops[index].attends();
}

}  // namespace

void no_parameter_gradients(const Operator&, const OperatorCall&, Emitter&) {}

bool wants_gradient(const Operator& op, int input, bool of_parameters, const Graph& graph) {
  const Tensor& tensor = graph.tensors[op.inputs[input]];
  return tensor.has_gradient() && !passes_gradient(op, input) &&
         (tensor.role == TensorRole::Parameter) == of_parameters;
}

DimensionMap places_in_output(const Rule& rule, int input) {
  DimensionMap map;
  for (const int factor : rule.inputs[input]) map.push_back(rule.output.index_of(factor));
  return map;
}

DropoutOptions dropout_options(int index, const Emitter& emitter) {
  const Operator& op = emitter.graph.ops[index];
  const Dims& dims = emitter.graph.tensors[op.output].dims;
  const double own = emitter.options.dropout ? op.dropout : 0;
  return {!emitter.traits.own_backend ? target_dropout(index, emitter) : own, index,
          dims.index_of(kBatchDim), dims.index_of(kSeqDim),
          emitter.plan.layout.attention_ring().size};
}

TensorLayout row_statistics(const TensorLayout& x, std::int64_t width) {
  const int last = x.shape.size() - 1;
  TensorLayout layout{DType::Fp32, x.shape,
                      with_placement(x.sharding, axes_with(x.sharding, split_on(last)), {})};
  layout.shape[last] = width;
  return layout;
}

void lower_forward(OperatorCall& call, Emitter& emitter) {
  const Operator& op = emitter.graph.ops[call.op];
  wait_for_each_expert(call, emitter);
  cast_operands(call, emitter);
  use_casts(call);
  dequantise_weights(call, emitter);
  if (emitter.traits.eager_modules && is_output_head(op, emitter.graph))
    hold_beside_head(call, call.inputs, emitter);
  lowering_of(op.kind).forward(op, call, emitter);
  add_fused_adapter(call, emitter);
  // A mask is linear, so it may be applied to the terms of a partial sum.
  if (drops_output(call.op, emitter))
    emitter.kernel(KernelKind::Dropout, {call.output}, {call.output},
                   dropout_options(call.op, emitter));
  hold_for_backward(call, emitter);
}

bool passes_gradient(const Operator& op, int input) {
  return op.kind == OpKind::Add && op.rule.inputs[input] == op.rule.output;
}

void lower_input_gradients(OperatorCall& call, Emitter& emitter) {
  const Operator& op = emitter.graph.ops[call.op];
  if (drops_output(call.op, emitter)) {
    const Operand masked = emitter.allocate(call.output_gradient.layout);
    emitter.kernel(KernelKind::Dropout, {call.output_gradient}, {masked},
                   dropout_options(call.op, emitter));
    call.output_gradient = masked;
  }
  use_casts(call);
  dequantise_weights(call, emitter);
  cast_output_gradient(call, emitter);
  redo_logit_tiles(call, emitter);
  // Eager experts free what they saved of their results before their GEMMs' backward pass.
  const bool releases_first = op.kind == OpKind::Experts && emitter.traits.fp32_parameters;
  if (releases_first) release_held(call, emitter);
  lowering_of(op.kind).input_gradients(op, call, emitter);
  if (!releases_first) release_held(call, emitter);
}

void lower_parameter_gradients(const OperatorCall& call, Emitter& emitter) {
  const Operator& op = emitter.graph.ops[call.op];
  lowering_of(op.kind).parameter_gradients(op, call, emitter);
  stage_head_gradient(call, emitter);
  stage_weight_gradient(call, emitter);
}

}  // namespace tp_plan
