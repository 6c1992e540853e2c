#include <algorithm>

#include "models/ops/definition.hpp"

namespace tp_plan {
namespace {

void define_embedding(const Definition& def) {
  def.takes(2, 2, "ids and a table", {"padding_id", "offset", "scale", "dropout", "written_out"});
  def.require_ids_at(0);
  def.require_parameter(1);
  const Dims& table = def.input(1).dims;
  def.require(table.size() >= 2, 1, "a table is [rows, features...]");
  const Dims ids = def.add_factors(def.input(0).dims, FactorKind::Free);
  const Dims rows = def.add_factors({table[0]}, FactorKind::Reduced);
  const Dims features = def.add_factors(table.slice(1, table.size()), FactorKind::Free);
  def.rule.inputs = {ids, rows + features};
  def.rule.output = ids + features;
  def.rule.keeps_input[0] = true;
  def.rule.weight = 1;
  const auto last_row = static_cast<double>(def.graph.dims[table[0]].size - 1);
  EmbeddingOptions options;
  def.read_number("padding_id", options.padding_id, 0, last_row);
  def.read_number("offset", options.offset, 0, last_row);
  options.scale = static_cast<float>(def.read_scale().value_or(1));
  def.op.attributes = options;
}

std::int64_t table_rows(const Graph& graph, const Operator& op) {
  return graph.input_shape(op, 1)[0] - op.as<EmbeddingOptions>().offset;
}

/// A table of positions must keep a row for each position.
void shrink_embedding(Operator& op, const ShardMultiples& multiples, Graph& graph) {
  constexpr std::int64_t kSmallOffset = 5;
  auto& options = op.as<EmbeddingOptions>();
  const int dim = graph.tensors[op.inputs[1]].dims[0];
  const bool holds_positions = graph.tensors[op.inputs[0]].input_kind == InputKind::Positions;
  options.offset = std::min(options.offset, kSmallOffset);
  std::int64_t& rows = graph.dims[dim].size;
  while (rows - options.offset < (holds_positions ? graph.dims[kSeqDim].size : 1))
    rows += multiples[dim];
  options.padding_id = std::min(options.padding_id, rows - 1);
}

}  // namespace

const OperatorType kEmbeddingOperator{
    .define = define_embedding,
    .training_flops = no_training_flops,
    .sequence_state = no_sequence_state,
    .shrink = shrink_embedding,
    .first_parameter = 1,
    .ids = IdInput{0, InputKind::Labels, table_rows},
};

}  // namespace tp_plan
