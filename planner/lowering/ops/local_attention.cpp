#include "planner/lowering/ops/local_attention.hpp"

#include <span>

#include "core/arithmetic.hpp"
#include "cost/own_kernels.hpp"
#include "planner/lowering/ops/unfused_attention.hpp"
#include "program/attention.hpp"

namespace tp_plan {
namespace {

struct AttentionKernel {
  KernelKind kind;
  Operand workspace;
};

/// A GPU's workspace also suffices for a CPU, so that CPU ranks can verify its Program.
AttentionKernel attention_kernel(const OperatorCall& call, const AttentionOptions& options,
                                 bool backward, Emitter& emitter) {
  const TensorLayout& query = call.inputs[0].layout;
  const AttentionSize size = attention_size(largest_shard(query, emitter.mesh), options);
  const DeviceSpec& device = emitter.plan.cluster.device;
  KernelKind kind = backward ? KernelKind::AttentionBackward : KernelKind::Attention;
  std::int64_t floats = (backward ? 2 : 1) * std::min(size.seq, kAttentionTile) * size.key_len;
  if (!emitter.traits.own_backend) {
    floats = ceil_div(fused_workspace_bytes(size, backward), sizeof(float));
  } else if (device.kind == DeviceKind::Gpu) {
    // cuDNN wants 16 bytes of alignment, also of the later half of a ring's log-sum-exps.
    const bool is_aligned = options.part.ring.size == 1 || size.seq % 4 == 0;
    const bool fused =
        device.attention == AttentionMethod::Fused && is_aligned &&
        can_fuse(size, query.dtype, options, device.widest_fused_head) &&
        !(backward && std::ranges::any_of(std::span(call.input_gradients).first(kSinksInput),
                                          &Operand::accumulate));
    if (!fused) kind = backward ? KernelKind::TiledAttentionBackward : KernelKind::TiledAttention;
    const std::int64_t bytes = fused ? own_fused_workspace_bytes(size, backward)
                                     : TiledWorkspace(size, query.dtype, backward).bytes;
    floats = std::max(floats, ceil_div(bytes, sizeof(float)));
  }
  return {kind, emitter.allocate_flat(DType::Fp32, floats)};
}

/// Whether the framework runs attention unfused. Under context parallelism it never does, because
/// frameworks build that on FlashAttention.
bool is_unfused(const OperatorCall& call, const Emitter& emitter) {
  // transformers has no fused kernel for ALiBi.
  const bool lacks_kernel = emitter.traits.eager_modules &&
                            emitter.graph.ops[call.op].as<AttentionAttributes>().scores.alibi != 0;
  const bool is_written_out =
      emitter.traits.eager_modules && emitter.graph.ops[call.op].is_written_out.value_or(false);
  return (!emitter.traits.flash_attention || lacks_kernel || is_written_out) &&
         emitter.plan.layout.cp == 1 && length(call.inputs) <= kSinksInput;
}

}  // namespace

void lower_local_attention(OperatorCall& call, const AttentionOptions& options, Emitter& emitter) {
  if (is_unfused(call, emitter)) {
    lower_unfused_attention(call, options, emitter);
    return;
  }
  call.stash = {emitter.allocate(row_statistics(call.output.layout, 1))};
  const auto [kind, workspace] = attention_kernel(call, options, false, emitter);
  const std::vector<Operand>& in = call.inputs;
  emitter.kernel(kind, {in[0], in[1], in[2]}, {call.output, call.stash[0], workspace}, options);
  lower_sinks(call, options, emitter);
}

void lower_sinks(const OperatorCall& call, const AttentionOptions& options, Emitter& emitter) {
  if (length(call.inputs) > kSinksInput)
    emitter.kernel(KernelKind::AttentionSink,
                   {call.output, call.stash[0], call.inputs[kSinksInput]},
                   {call.output, call.stash[0]}, options);
}

void lower_local_attention_backward(const OperatorCall& call, const AttentionOptions& options,
                                    Emitter& emitter) {
  if (is_unfused(call, emitter)) {
    lower_unfused_attention_backward(call, options, emitter);
    return;
  }
  const auto [kind, workspace] = attention_kernel(call, options, true, emitter);
  const std::vector<Operand>& in = call.inputs;
  const std::vector<Operand>& gradients = call.input_gradients;
  emitter.kernel(kind, {in[0], in[1], in[2], call.output, call.stash[0], call.output_gradient},
                 {workspace, gradients[0], gradients[1], gradients[2]}, options);
  if (length(in) > kSinksInput)
    emitter.kernel(KernelKind::AttentionSinkBackward,
                   {call.output, call.stash[0], in[kSinksInput], call.output_gradient},
                   {gradients[kSinksInput]}, options);
}

}  // namespace tp_plan
