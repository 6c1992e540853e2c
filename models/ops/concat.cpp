#include <map>

#include "models/ops/definition.hpp"

namespace tp_plan {
namespace {

void define_concat(const Definition& def) {
  constexpr int kMostPieces = 256;
  def.takes(2, kMostPieces, fmt::format("from 2 to {} tensors", kMostPieces),
            {"dims", "along", "dropout"});
  def.require_ids_at(-1);
  const Dims dims = def.read_dims("dims");
  const Dims along = def.read_run("along", dims);
  const ConcatOptions options{along[0], dims.size() - 1 - along.back()};
  def.op.attributes = options;
  const Dims all = def.rule.output = def.add_factors(dims, FactorKind::Free);
  for (const int factor : along) def.rule.factors[factor].kind = FactorKind::Unsplittable;
  // None of these is ever split, so pieces with the same dimensions can share their factors.
  std::map<Dims, Dims> factors;
  double length = 0;
  for (int input = 0; def.has_input(input); ++input) {
    const Dims& own = def.input(input).dims;
    const int end = own.size() - options.inner_dims;
    def.require(end >= options.outer_dims &&
                    own.slice(0, options.outer_dims) == dims.slice(0, options.outer_dims) &&
                    last_dims(own, options.inner_dims) == last_dims(dims, options.inner_dims),
                input, "it must have the dimensions of `dims` that are not in `along`");
    const Dims piece = own.slice(options.outer_dims, end);
    def.require(!piece.contains(kBatchDim) && !piece.contains(kSeqDim), input,
                "the workload sets the sizes of batch and seq, so they cannot be joined");
    if (!factors.contains(piece)) factors[piece] = def.add_factors(piece, FactorKind::Unsplittable);
    def.rule.inputs.push_back(all.slice(0, options.outer_dims) + factors[piece] +
                              last_dims(all, options.inner_dims));
    length += static_cast<double>(element_count(def.graph.shape_of(piece)));
  }
  const Dims joined = dims.slice(along[0], along.back() + 1);
  if (joined.contains(kSeqDim) ||
      length != static_cast<double>(element_count(def.graph.shape_of(joined))))
    def.node["along"].fail("is not as long as the pieces together",
                           fmt::format("name dimensions of {} elements in all", length));
}

/// Makes room for all pieces, so that each of them still reaches the result.
void shrink_concat(Operator& op, const ShardMultiples& multiples, Graph& graph) {
  const auto [outer_dims, inner_dims] = op.as<ConcatOptions>();
  const auto between = [&](int tensor) {
    const Dims& dims = graph.tensors[tensor].dims;
    return dims.slice(outer_dims, dims.size() - inner_dims);
  };
  std::int64_t length = 0;
  for (const int input : op.inputs) length += element_count(graph.shape_of(between(input)));
  const Dims joined = between(op.output);
  if (joined.size() == 1 && length > graph.dims[joined[0]].size)
    graph.dims[joined[0]].size = round_up(length, 2 * multiples[joined[0]]);
}

}  // namespace

const OperatorType kConcatOperator{
    .define = define_concat,
    .training_flops = no_training_flops,
    .sequence_state = no_sequence_state,
    .shrink = shrink_concat,
    .first_parameter = std::nullopt,
    .ids = std::nullopt,
};

}  // namespace tp_plan
