#include "models/ops/operator_type.hpp"

#include <array>

#include "models/ops/definition.hpp"

namespace tp_plan {

double no_training_flops(const Graph&, const Operator&) { return 0; }

std::vector<SequenceState> no_sequence_state(const Graph&, const Operator&, std::int64_t) {
  return {};
}

SequenceState ring_of(const Graph& graph, const Operator& op, int input, std::int64_t capacity,
                      StateType type) {
  const Shape shape = graph.input_shape(op, input);
  return {shape.slice(2, shape.size() - 1) + Shape{capacity, shape.back()}, input, type};
}

void nothing_to_shrink(Operator&, const ShardMultiples&, Graph&) {}

const OperatorType& type_of(OpKind kind) {
// NOLINTNEXTLINE(cppcoreguidelines-macro-usage)
#define TP_PLAN_ADDRESS(kind, name, family) &k##kind##Operator,
  static constexpr std::array kTypes = {TP_PLAN_OPERATORS(TP_PLAN_ADDRESS)};
#undef TP_PLAN_ADDRESS
  return *kTypes[ordinal(kind)];
}

void define_operator(Operator& op, const Graph& graph, const JsonNode& node) {
  const Definition def(op, graph, node);
  type_of(op.kind).define(def);
  for (int input = 0; def.has_input(input); ++input) {
    const bool reads_choices = op.is_sparse() && !def.has_input(input + 1);
    def.require(!def.input(input).selects || reads_choices || op.kind == OpKind::Share, input,
                "it holds an indexer's choices, which only sparse attention reads");
  }
  def.read_number("dropout", op.dropout, 0, 0.999);
  if (const auto stated = node.find("written_out")) op.is_written_out = stated->boolean();
  if (op.is_loss()) {
    def.require(def.input(0).role != TensorRole::Input && def.input(0).dims.contains(kBatchDim), 0,
                "a loss reads what the model computed for each sample of the batch");
  }
}

}  // namespace tp_plan
