#pragma once

#include <map>
#include <vector>

#include "planner/lowering/emitter.hpp"

namespace tp_plan {

/// An operator's operands, each already sharded as its strategy wants.
struct OperatorCall {
  int op = 0;
  std::vector<Operand> inputs{};
  Operand output{};
  std::vector<Operand> stash{};  // what forward saves for backward besides operands

  Operand output_gradient{};
  std::vector<Operand> input_gradients{};
  /// In inference: the lengths, and then an attention's caches or the loss's sampled tokens.
  std::vector<Operand> state{};
  std::optional<Operand> held{};  // extra memory that another framework saves for backward
  /// Another framework's copies of inputs in the type that it computes in, by input.
  std::map<int, Operand> casts{};
  std::vector<Operand> temporaries{};  // what its Python code holds until the module returns
};

/// The instructions of one kind of operator. The operands come sharded as its strategy wants, and
/// dropout and the collectives around it are added by the functions below.
struct OperatorLowering {
  void (*forward)(const Operator& op, OperatorCall& call, Emitter& emitter);
  /// The gradients that earlier operators wait for. A fused kernel writes those of parameters too.
  void (*input_gradients)(const Operator& op, OperatorCall& call, Emitter& emitter);
  /// The remaining gradients of parameters. A zero-bubble schedule defers these.
  void (*parameter_gradients)(const Operator& op, const OperatorCall& call, Emitter& emitter);
};

// NOLINTNEXTLINE(cppcoreguidelines-macro-usage)
#define TP_PLAN_DECLARE(kind, name, family) extern const OperatorLowering k##kind##Lowering;
TP_PLAN_OPERATORS(TP_PLAN_DECLARE)
#undef TP_PLAN_DECLARE

void no_parameter_gradients(const Operator& op, const OperatorCall& call, Emitter& emitter);

/// Whether a kernel must write this input's gradient in the given part of the backward pass: that
/// for parameters, or that for other inputs.
bool wants_gradient(const Operator& op, int input, bool of_parameters, const Graph& graph);

/// Where the dimensions of an input stand in the output.
DimensionMap places_in_output(const Rule& rule, int input);

DropoutOptions dropout_options(int index, const Emitter& emitter);

/// `width` fp32 numbers for each row of `x`, sharded like the rows.
TensorLayout row_statistics(const TensorLayout& x, std::int64_t width);

/// Reads `inputs`, and writes `output` and `stash`. A loss adds to its output.
void lower_forward(OperatorCall& call, Emitter& emitter);

/// Whether the input's gradient is the output's gradient itself, so that no kernel writes it.
bool passes_gradient(const Operator& op, int input);

/// The backward pass has two parts. Earlier operators wait only for the first, so the second can
/// overlap with the first one's communication. The first also applies dropout to `output_gradient`.
void lower_input_gradients(OperatorCall& call, Emitter& emitter);
void lower_parameter_gradients(const OperatorCall& call, Emitter& emitter);

}  // namespace tp_plan
