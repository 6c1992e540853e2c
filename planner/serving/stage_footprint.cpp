#include "planner/serving/stage_footprint.hpp"

#include <algorithm>
#include <map>

#include "core/arithmetic.hpp"
#include "models/drafting.hpp"
#include "planner/lowering/passes/engine_memory.hpp"
#include "planner/lowering/program_recorder.hpp"
#include "planner/serving/engine.hpp"
#include "planner/weight_storage.hpp"

namespace tp_plan {
namespace {

/// Beside a layer's widest operator lie its input, the residual, and the norm's input and output.
constexpr double kLiveHiddenStates = 4;

std::int64_t shard_bytes(int tensor, const Emitter& emitter) {
  return largest_shard_bytes(
      emitter.value_layout(tensor, emitter.plan.tensor_shardings[tensor].sharding), emitter.mesh);
}

/// PyTorch takes a large tensor's memory in pieces of 2 MiB, and reuses the rest only above 1 MiB.
std::int64_t as_allocated(std::int64_t bytes) {
  constexpr std::int64_t kMiB = 1 << 20;
  const std::int64_t whole = round_up(bytes, 2 * kMiB);
  return bytes >= 10 * kMiB && whole - bytes <= kMiB ? whole : bytes;
}

/// The weights of one layer. Matrices that multiply one input are joined in one tensor.
double layer_weight_bytes(int block, const Emitter& emitter) {
  const Graph& graph = emitter.graph;
  std::map<int, std::int64_t> joined;
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (tensor.role != TensorRole::Parameter || tensor.block != block) continue;
    const bool joins = !tensor.of_experts && is_hidden_matrix(graph, tensor);
    joined[joins ? graph.ops[tensor.uses[0].op].inputs[0] : index] += shard_bytes(index, emitter);
  }
  std::int64_t bytes = 0;
  for (const auto& [input, own] : joined) bytes += as_allocated(own);
  return static_cast<double>(bytes);
}

/// The parameters that several kinds of layer use, such as a tied embedding.
double shared_weight_bytes(const std::vector<Segment>& segments, const Emitter& emitter) {
  const Graph& graph = emitter.graph;
  const auto is_here = [&](Use use) {
    return std::ranges::any_of(segments, [&](const Segment& segment) {
      return segment.run.block == graph.ops[use.op].block;
    });
  };
  std::int64_t bytes = 0;
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (tensor.role == TensorRole::Parameter && tensor.block < 0 &&
        std::ranges::any_of(tensor.uses, is_here))
      bytes += shard_bytes(index, emitter);
  }
  return static_cast<double>(bytes);
}

double bytes_of_token(int tensor, const Emitter& emitter) {
  const Tensor& described = emitter.graph.tensors[tensor];
  if (described.role == TensorRole::Parameter || !described.has_sharding()) return 0;
  return static_cast<double>(shard_bytes(tensor, emitter)) /
         static_cast<double>(emitter.graph.dims[kSeqDim].size);
}

/// Each of a token's experts has a row in two buffers. They take turns to hold the results of the
/// first matrices, of the activation function, and of the last matrix.
double expert_bytes_of_token(const Operator& op, const Emitter& emitter) {
  const Graph& graph = emitter.graph;
  const int first = op.inputs[kFirstExpertMatrix];
  const std::int64_t inner =
      largest_shard(emitter.value_layout(first, {}), emitter.mesh)[graph.expert_inner_dim(first)];
  const std::int64_t hidden = graph.input_shape(op, 0).back();
  const int matrices = ExpertInputs(graph, op).down - kFirstExpertMatrix;
  return static_cast<double>(op.as<ExpertsAttributes>().routing.top_k *
                             (std::max(inner, hidden) + std::max(matrices * inner, hidden)) *
                             bytes_per_element(emitter.plan.workload.dtype));
}

/// A decode step multiplies by the matrices that expand the latent from the other side, so engines
/// keep them twice. vLLM's second copy is never quantised.
double absorbed_bytes(const Operator& op, const Emitter& emitter) {
  const Plan& plan = emitter.plan;
  std::int64_t bytes = 0;
  for (const int tensor : {op.inputs[kKeyMatrix], op.inputs[kValueMatrix]}) {
    TensorLayout layout = emitter.value_layout(tensor, plan.tensor_shardings[tensor].sharding);
    if (engine_of(plan.target) == Engine::Vllm) layout.packed_bits = 0;
    bytes += largest_shard_bytes(layout, emitter.mesh);
  }
  return static_cast<double>(bytes);
}

StageFootprint layer_footprint(int block, const Emitter& emitter) {
  const Graph& graph = emitter.graph;
  StageFootprint layer{.weight_bytes = layer_weight_bytes(block, emitter)};
  if (graph.blocks[block].input >= 0)
    layer.hidden_token_bytes = bytes_of_token(graph.blocks[block].input, emitter);
  if (block == graph.loss().block) {
    layer.words = static_cast<double>(graph.input_shape(graph.loss(), 0).back());
    return layer;
  }
  double widest = 0;
  for (const int index : graph.blocks[block].ops) {
    const Operator& op = graph.ops[index];
    double bytes = bytes_of_token(op.output, emitter);
    if (op.kind == OpKind::LatentAttention) layer.weight_bytes += absorbed_bytes(op, emitter);
    if (op.kind == OpKind::LatentAttention && !op.is_sparse())
      layer.expanded_token_bytes = 2 * bytes;
    if (op.kind == OpKind::Experts) layer.expert_token_bytes = expert_bytes_of_token(op, emitter);
    for (const int input : op.inputs) bytes += bytes_of_token(input, emitter);
    widest = std::max(widest, bytes);
  }
  layer.layer_token_bytes = widest + (kLiveHiddenStates * layer.hidden_token_bytes);
  return layer;
}

void add_layers(StageFootprint& stage, const StageFootprint& layer, int count) {
  stage.layers += count;
  stage.weight_bytes += count * layer.weight_bytes;
  for (const auto member : {&StageFootprint::layer_token_bytes, &StageFootprint::hidden_token_bytes,
                            &StageFootprint::expert_token_bytes,
                            &StageFootprint::expanded_token_bytes, &StageFootprint::words})
    stage.*member = std::max(stage.*member, layer.*member);
}

}  // namespace

std::vector<StageFootprint> stage_footprints(const Plan& server, bool drafts) {
  const Graph& graph = server.graph;
  StageProgram unused;
  const ProgramRecorder emitter(server, {}, unused);
  std::map<int, StageFootprint> layers;
  for (const int block : graph.blocks_in_order()) layers[block] = layer_footprint(block, emitter);

  std::vector<std::vector<Segment>> chunks = segments_of(graph, server.layout.chunks);
  if (drafts && drafting_layers(graph) == 0 && graph.layers.size() > 1)
    chunks.back().push_back({.run = {graph.layers.end()[-2].block, 1, 0}});
  std::vector<StageFootprint> stages;
  for (const std::vector<Segment>& segments : chunks) {
    StageFootprint& stage = stages.emplace_back(StageFootprint{.segments = segments});
    stage.weight_bytes =
        shared_weight_bytes(segments, emitter) + added_weight_bytes(segments, emitter);
    for (const Segment& segment : segments)
      add_layers(stage, layers[segment.run.block], segment.run.count);
  }
  stages[0].weight_bytes += static_cast<double>(tower_bytes(server));
  return stages;
}

}  // namespace tp_plan
