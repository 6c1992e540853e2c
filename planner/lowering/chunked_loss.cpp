#include "planner/lowering/chunked_loss.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

/// Enough for the GEMMs to outlast their passes over the head's matrix and its gradient.
constexpr std::int64_t kChunkTokens = 2048;
/// So that short sequences save memory too.
constexpr std::int64_t kFewestChunks = 4;

std::int64_t own_positions(const Plan& plan) {
  return ceil_div(plan.graph.dims[kSeqDim].size, std::int64_t{plan.layout.cp});
}

/// The positions of each cp rank's tokens that one chunk takes.
std::int64_t chunk_positions(const Plan& plan, const std::vector<int>& ops) {
  const std::int64_t most = std::max<std::int64_t>(1, kChunkTokens / plan.micro_batch());
  const std::int64_t chunks = std::max(kFewestChunks, ceil_div(own_positions(plan), most));
  const bool is_split = std::ranges::any_of(ops, [&](int index) {
    const Operator& op = plan.graph.ops[index];
    return splits_tokens(plan, factor_dims(op.rule), plan.strategies[index]) ||
           splits_tokens(plan, plan.graph.tensors[op.output].dims,
                         plan.tensor_shardings[op.output].sharding);
  });
  return round_up(ceil_div(own_positions(plan), chunks),
                  std::int64_t{is_split ? plan.layout.tp() : 1});
}

/// The same plan for a sequence of one chunk, in which only `ops` have a backward pass. Each of
/// `inputs` becomes a tensor of its own, and these follow the graph's tensors in that order.
Plan plan_of_chunk(Plan plan, const std::vector<int>& ops, const std::vector<ChunkedInput>& inputs,
                   std::int64_t positions) {
  Graph& graph = plan.graph;
  for (const auto& [use, whole] : inputs) {
    plan.tensor_shardings.push_back({unchunked_sharding(plan, use)});
    int& read = graph.ops[use.op].inputs[use.input];
    Tensor own = graph.tensors[read];
    own.uses = {use};
    own.is_shared = false;
    if (own.role == TensorRole::Activation) own.role = TensorRole::Carried;
    read = length(graph.tensors);
    graph.tensors.push_back(std::move(own));
  }
  for (const int index : graph.blocks[graph.loss().block].ops) {
    if (std::ranges::count(ops, index) == 0) graph.tensors[graph.ops[index].output].frozen = true;
  }
  plan.workload.chunked_loss = false;
  plan.workload.seq_len = graph.dims[kSeqDim].size = positions * plan.layout.cp;
  return plan;
}

/// Takes a chunk's positions out of an input, and makes room for their gradient.
ValueAndGradient take_chunk(int tensor, const ChunkedInput& input, PositionOptions positions,
                            ProgramRecorder& emitter) {
  const Tensor& described = emitter.graph.tensors[tensor];
  if (described.role == TensorRole::Parameter) return input.whole;
  const Plan& plan = emitter.plan;
  const auto [op, index] = input.use;
  // A graph's inputs are never resharded, so they are taken as their reader wants them.
  const Sharding sharding =
      described.role == TensorRole::Input
          ? input_sharding(plan.graph.ops[op].rule, plan.strategies[op], index)
          : plan.tensor_shardings[tensor].sharding;
  ValueAndGradient chunk{emitter.allocate(emitter.value_layout(tensor, sharding)), {}};
  positions.seq_dim = described.dims.index_of(kSeqDim);
  emitter.kernel(KernelKind::TakePositions, {input.whole.value}, {chunk.value}, positions);
  if (described.has_gradient())
    chunk.gradient = emitter.allocate(emitter.gradient_layout(tensor, sharding));
  return chunk;
}

void put_chunk_gradient(int tensor, const ChunkedInput& input, const Operand& gradient,
                        PositionOptions positions, ProgramRecorder& emitter) {
  const Tensor& described = emitter.graph.tensors[tensor];
  if (described.role == TensorRole::Parameter || !described.has_gradient()) return;
  if (positions.first == 0) emitter.kernel(KernelKind::Zero, {}, {input.whole.gradient});
  positions.seq_dim = described.dims.index_of(kSeqDim);
  emitter.kernel(KernelKind::PutPositions, {gradient}, {accumulating(input.whole.gradient)},
                 positions);
}

}  // namespace

std::vector<Use> outer_uses(const Graph& graph, const std::vector<int>& ops) {
  std::vector<Use> uses;
  for (const int op : ops) {
    for (int input = 0; input < length(graph.ops[op].inputs); ++input) {
      const auto makes = [&](int other) {
        return graph.ops[other].output == graph.ops[op].inputs[input];
      };
      if (std::ranges::none_of(ops, makes)) uses.push_back({op, input});
    }
  }
  return uses;
}

Sharding unchunked_sharding(const Plan& plan, Use use) {
  const Operator& op = plan.graph.ops[use.op];
  Sharding sharding = input_sharding(op.rule, plan.strategies[use.op], use.input);
  const int seq_dim = plan.graph.tensors[op.inputs[use.input]].dims.index_of(kSeqDim);
  for (int axis = plan.layout.first_tp_axis(); seq_dim >= 0 && axis < sharding.size(); ++axis) {
    if (sharding[axis] == split_on(seq_dim)) sharding[axis] = {PlacementKind::Replicated};
  }
  return sharding;
}

void lower_chunked_loss(const std::vector<int>& ops, const std::vector<ChunkedInput>& inputs,
                        const Operand& loss, Loop& loop, ProgramRecorder& emitter) {
  const Graph& graph = emitter.graph;
  const std::int64_t count = chunk_positions(emitter.plan, ops);
  const Plan plan = plan_of_chunk(emitter.plan, ops, inputs, count);
  ProgramRecorder of_chunk(plan, emitter.options, emitter.stage_program);
  of_chunk.record_into(loop);
  const auto labelled_tensor = [&](int input) {
    of_chunk.set_label(emitter.options.labels_operators ? use_label(graph, inputs[input].use) : "");
    return length(graph.tensors) + input;
  };
  std::optional<OutputEntry>& output = emitter.stage_program.output;
  std::vector<Operand> logits;
  for (std::int64_t first = 0; first < own_positions(emitter.plan); first += count) {
    const PositionOptions positions{.first = first, .count = count};
    BlockBuffers buffers{{{graph.loss().output, {loss, {}}}}, {}};
    for (int input = 0; input < length(inputs); ++input) {
      const int tensor = labelled_tensor(input);
      buffers.fixed[tensor] = take_chunk(tensor, inputs[input], positions, of_chunk);
    }
    lower_block({.name = {}, .ops = ops}, buffers, Recompute::None, {loop, loop, loop}, of_chunk);
    logits.push_back(output.value().operand);
    for (int input = 0; input < length(inputs); ++input) {
      const int tensor = labelled_tensor(input);
      put_chunk_gradient(tensor, inputs[input], buffers.fixed[tensor].gradient, positions,
                         of_chunk);
    }
  }
  OutputEntry& entry = output.value();
  entry.operand.ref = {};
  entry.operand.layout.shape = graph.input_shape(graph.loss(), 0);
  entry.labels = inputs.back().whole.value.ref;
  entry.chunk_positions = count;
  entry.chunks = std::move(logits);
}

}  // namespace tp_plan
