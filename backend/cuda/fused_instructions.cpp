#include "backend/cuda/fused_instructions.hpp"

#include <algorithm>

#include "program/attention.hpp"

namespace tp_plan::cuda {
namespace {

FusedShape fused_shape(const Kernel& kernel, const Shape& query) {
  const auto& options = std::get<AttentionOptions>(kernel.options);
  const AttentionSize size = attention_size(query, options);
  const DType dtype = kernel.inputs[0].layout.dtype;
  ensure(can_fuse(size, dtype, options), "attention was not lowered for a GPU");
  const auto gradient_stride = [&](int output) {
    return is_attention_backward(kernel.kind) ? kernel.outputs[output].layout.token_stride : 0;
  };
  return {dtype,
          size.batch,
          size.seq,
          size.kv_heads * size.group,
          size.kv_heads,
          size.head_size,
          options.seq_dim == 0,
          options.causal,
          static_cast<float>(options.scale),
          size.value_size,
          options.rules.window,
          kernel.inputs[0].layout.token_stride,
          kernel.inputs[1].layout.token_stride,
          kernel.inputs[2].layout.token_stride,
          gradient_stride(1),
          gradient_stride(2),
          gradient_stride(3),
          options.key_len};
}

Direction direction_of(const Kernel& kernel) {
  return is_attention_backward(kernel.kind) ? Direction::Backward : Direction::Forward;
}

int workspace_index(const Kernel& kernel) { return is_attention_backward(kernel.kind) ? 0 : 2; }

}  // namespace

FusedInstructions::FusedInstructions(const Program& program, int rank, cudaStream_t stream) {
  std::int64_t most_bytes = 0;
  bool planned_enough = true;
  for (const CountedInstruction& counted : counted_instructions(program.stage_program_of(rank))) {
    const auto* kernel = std::get_if<Kernel>(&counted.instruction->action);
    if (kernel == nullptr || !is_attention(kernel->kind) || is_tiled_attention(kernel->kind))
      continue;
    if (!attention_) attention_ = make_fused_attention(stream);
    const Box query = local_box(kernel->inputs[0].layout, program.mesh, rank);
    const std::int64_t bytes =
        attention_->prepare(fused_shape(*kernel, query.extent), direction_of(*kernel));
    const TensorLayout& workspace = kernel->outputs[workspace_index(*kernel)].layout;
    most_bytes = std::max(most_bytes, bytes);
    planned_enough = planned_enough && bytes <= largest_shard_bytes(workspace, program.mesh);
  }
  if (!planned_enough) larger_workspace_ = allocate(most_bytes);
}

void FusedInstructions::run(const KernelCall& call) {
  const Kernel& kernel = *call.kernel;
  const std::vector<Shard>& in = call.inputs;
  const std::vector<Shard>& out = call.outputs;
  std::byte* const workspace =
      larger_workspace_ ? larger_workspace_.get() : out[workspace_index(kernel)].data;
  const FusedOperands operands =
      direction_of(kernel) == Direction::Forward
          ? FusedOperands{in[0].data, in[1].data, in[2].data, out[0].data, out[1].data, workspace}
          : FusedOperands{in[0].data, in[1].data, in[2].data,  in[3].data,  in[4].data,
                          workspace,  in[5].data, out[1].data, out[2].data, out[3].data};
  attention_->run(fused_shape(kernel, in[0].box.extent), direction_of(kernel), operands);
}

}  // namespace tp_plan::cuda
