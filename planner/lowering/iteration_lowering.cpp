#include "planner/lowering/iteration_lowering.hpp"

#include <utility>

#include "core/arithmetic.hpp"
#include "models/ops/operator_type.hpp"
#include "planner/kv_cache.hpp"
#include "planner/lowering/ops/operator_lowering.hpp"
#include "planner/lowering/reshard.hpp"
#include "planner/search/training/step_estimate.hpp"
#include "program/kernel_sizes.hpp"

namespace tp_plan {
namespace {

/// Keeps only what the prices of the instructions depend on.
class SignatureRecorder final : public Emitter {
 public:
  SignatureRecorder(const Plan& plan, Pass pass) : Emitter(plan, {.pass = pass}) {}

  void add_operator(int index, std::vector<Signature>& signatures) {
    signatures_ = &signatures;
    const Operator& op = graph.ops[index];
    const Strategy& strategy = plan.strategies[index];
    OperatorCall call{index};
    for (int input = 0; input < length(op.inputs); ++input)
      call.inputs.push_back(consume(op.inputs[input], input_sharding(op.rule, strategy, input)));
    call.state.assign(op.is_loss() ? 2 : 1, allocate_flat(DType::Int32, 1));
    for (const TensorLayout& layout : cache_layouts(plan, op, strategy))
      call.state.push_back(allocate(layout));
    call.output = allocate(value_layout(op.output, output_sharding(op.rule, strategy)));
    lower_forward(call, *this);
    if (!op.is_loss()) reshard(call.output, plan.tensor_shardings[op.output].sharding, *this);
  }

  [[nodiscard]] TensorLayout stored(int tensor) const {
    return value_layout(tensor, plan.tensor_shardings[tensor].sharding);
  }

  Operand allocate(const TensorLayout& layout) override { return {{next_buffer_++}, layout}; }
  void emit(Action&& action) override {
    signatures_->push_back(signature_of(action, mesh, plan.platform()));
  }

 private:
  Operand consume(int tensor, const Sharding& wanted) {
    if (graph.tensors[tensor].role == TensorRole::Input || graph.tensors[tensor].of_experts)
      return allocate(value_layout(tensor, wanted));
    return reshard(allocate(stored(tensor)), wanted, *this);
  }

  std::vector<Signature>* signatures_ = nullptr;
  int next_buffer_ = 0;
};

IterationPart part_of(const Graph& graph, const Operator& op) {
  if (op.block == graph.loss().block) return IterationPart::DecodeHead;
  if (op.kind == OpKind::Experts) return IterationPart::Experts;
  return type_of(op.kind).sequence_state(graph, op, 1).empty() ? IterationPart::Tokens
                                                               : IterationPart::Decoding;
}

IterationPart as_in_decoding(IterationPart part) {
  if (part == IterationPart::Prompts) return IterationPart::Decoding;
  return part == IterationPart::PromptsHead ? IterationPart::DecodeHead : part;
}

/// A sequence's drafted tokens read its cache together, as the heads of a group do.
void add_queries(int queries, std::vector<Signature>& signatures) {
  for (Signature& signature : signatures) {
    if (signature.communicates() || !reads_cache(std::get<KernelKind>(signature.kind))) continue;
    AttentionSizes sizes = AttentionSizes::of(signature.sizes);
    sizes.group *= queries;
    signature.sizes = sizes.cached_list();
  }
}

}  // namespace

IterationLowering::IterationLowering(Plan server, int queries)
    : plan_(std::move(server)), queries_(queries) {
  const Graph& graph = plan_.graph;
  plan_.layout.micro_batches = 1;
  for (const Operator& op : graph.ops) parts_.push_back(part_of(graph, op));
  for (const std::vector<Segment>& stage : segments_of(graph, plan_.layout.chunks))
    sent_.push_back(graph.blocks[stage.back().run.block].output);
  sent_.pop_back();
}

void IterationLowering::resize(IterationPart part, std::int64_t count, std::int64_t length) {
  const bool is_prompts = part == IterationPart::Prompts;
  plan_.graph.dims[kSeqDim].size = is_prompts ? length : count;
  plan_.graph.dims[kBatchDim].size = plan_.layout.dp * (is_prompts ? count : 1);
  // A decode step reads its prompt and the one token that follows it.
  Inference& inference = plan_.workload.inference.value();
  inference.input_len = is_prompts ? length : length - 1;
  inference.output_len = 2;
  plan_.workload.seq_len = inference.seq_len();
}

PartSignatures IterationLowering::lower(IterationPart part, std::int64_t count,
                                        std::int64_t length) {
  resize(part, count, length);
  const Graph& graph = plan_.graph;
  const bool has_prompts = part == IterationPart::Prompts || part == IterationPart::PromptsHead;
  SignatureRecorder recorder(plan_, has_prompts ? Pass::Prefill : Pass::Decode);
  PartSignatures all(graph.blocks.size());
  for (int index = 0; index < tp_plan::length(graph.ops); ++index) {
    if (parts_[index] == as_in_decoding(part))
      recorder.add_operator(index, all[graph.ops[index].block]);
  }
  if (part == IterationPart::Decoding && queries_ > 1) {
    for (std::vector<Signature>& layer : all) add_queries(queries_, layer);
  }
  if (part != IterationPart::Tokens) return all;
  for (int stage = 0; stage < tp_plan::length(sent_); ++stage) {
    const std::int64_t bytes = largest_shard_bytes(recorder.stored(sent_[stage]), recorder.mesh);
    const Action send = Transfer{stage_message(plan_.layout, stage, bytes, plan_.cluster), {}};
    all.push_back({signature_of(send, {}, plan_.platform())});
  }
  return all;
}

}  // namespace tp_plan
