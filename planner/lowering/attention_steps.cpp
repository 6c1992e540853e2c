#include "planner/lowering/attention_steps.hpp"

#include <span>
#include "core/arithmetic.hpp"
#include "core/attention.hpp"
#include "core/own_kernels.hpp"
#include "planner/lowering/unfused_attention.hpp"

namespace tp_plan {
namespace {

struct AttentionKernel {
  KernelKind kind;
  Operand workspace;
};

/// A GPU's workspace also suffices for a CPU, so that CPU ranks can verify its Program.
AttentionKernel attention_kernel(const OperatorCall& call, const AttentionOptions& options,
                                 bool backward, Sink& sink) {
  const TensorLayout& query = call.inputs[0].layout;
  const AttentionSize size = attention_size(largest_shard(query, sink.mesh), options);
  const DeviceSpec& device = sink.plan.cluster.device;
  KernelKind kind = backward ? KernelKind::AttentionBackward : KernelKind::Attention;
  std::int64_t floats = (backward ? 2 : 1) * std::min(size.seq, kAttentionTile) * size.seq;
  if (sink.is_foreign()) {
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
  return {kind, sink.allocate_flat(DType::Fp32, floats)};
}

/// Context parallelism came after FlashAttention, and rests on it.
bool is_unfused(const OperatorCall& call, const Sink& sink) {
  // transformers has no fused kernel for ALiBi.
  const bool lacks_kernel =
      sink.traits.eager_modules && sink.graph.ops[call.op].attributes.scores.alibi != 0;
  return (!sink.traits.flash_attention || lacks_kernel) && sink.plan.layout.cp == 1 &&
         length(call.inputs) <= kSinksInput;
}

}  // namespace

void lower_local_attention(OperatorCall& call, const AttentionOptions& options, Sink& sink) {
  if (is_unfused(call, sink)) {
    lower_unfused_attention(call, options, sink);
    return;
  }
  call.stash = {sink.allocate(row_statistics(call.output.layout, 1))};
  const auto [kind, workspace] = attention_kernel(call, options, false, sink);
  const std::vector<Operand>& in = call.inputs;
  sink.kernel(kind, {in[0], in[1], in[2]}, {call.output, call.stash[0], workspace}, options);
  lower_sinks(call, options, sink);
}

void lower_sinks(const OperatorCall& call, const AttentionOptions& options, Sink& sink) {
  if (length(call.inputs) > kSinksInput)
    sink.kernel(KernelKind::Sink, {call.output, call.stash[0], call.inputs[kSinksInput]},
                {call.output, call.stash[0]}, options);
}

void lower_local_attention_backward(const OperatorCall& call, const AttentionOptions& options,
                                    Sink& sink) {
  if (is_unfused(call, sink)) {
    lower_unfused_attention_backward(call, options, sink);
    return;
  }
  const auto [kind, workspace] = attention_kernel(call, options, true, sink);
  const std::vector<Operand>& in = call.inputs;
  const std::vector<Operand>& gradients = call.input_gradients;
  sink.kernel(kind, {in[0], in[1], in[2], call.output, call.stash[0], call.output_gradient},
              {workspace, gradients[0], gradients[1], gradients[2]}, options);
  if (length(in) > kSinksInput)
    sink.kernel(KernelKind::SinkBackward,
                {call.output, call.stash[0], in[kSinksInput], call.output_gradient},
                {gradients[kSinksInput]}, options);
}

}  // namespace tp_plan
