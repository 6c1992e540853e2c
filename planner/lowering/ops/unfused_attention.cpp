#include "planner/lowering/ops/unfused_attention.hpp"

namespace tp_plan {
namespace {

class UnfusedAttention {
 public:
  UnfusedAttention(const OperatorCall& call, const AttentionOptions& options, Emitter& emitter)
      : emitter_(emitter),
        dtype_(call.inputs[0].layout.dtype),
        size_(attention_size(largest_shard(call.inputs[0].layout, emitter.mesh), options)),
        drops_(options.dropout.probability > 0),
        is_slow_(size_.batch * size_.kv_heads * size_.group %
                     emitter.traits.softmax_batch_multiple !=
                 0) {}

  void forward(OperatorCall& call) const {
    Operand weights = scores(dtype_);
    gemm(by_head(call.inputs[0], queries()), by_head(call.inputs[1], size_.key_len), weights, false,
         true);
    // The slow softmax converts to fp32, scales, masks and converts back in separate kernels.
    if (is_slow_) weights = pass({pass({weights}, DType::Fp32)}, DType::Fp32);
    weights = pass({weights}, is_slow_ ? DType::Fp32 : dtype_);
    call.stash = {emitter_.allocate(row_statistics(call.output.layout, 1)), weights};
    if (is_slow_) weights = pass({weights}, dtype_);
    if (drops_) {
      const Operand mask = call.stash.emplace_back(scores(DType::Byte));
      const Operand whole = std::exchange(weights, scores(dtype_));
      emitter_.kernel(KernelKind::Softmax, {whole}, {weights, mask});
    }
    call.stash.push_back(weights);
    gemm(weights, by_head(call.inputs[2], size_.key_len), by_head(call.output, queries()), false,
         false);
    emitter_.emit(Reservation{.takes = {call.stash[0]}});
  }

  void backward(const OperatorCall& call) const {
    const std::vector<Operand>& gradients = call.input_gradients;
    const Operand incoming = by_head(call.output_gradient, queries());
    gemm(call.stash.back(), incoming, by_head(gradients[2], size_.key_len), true, false);
    Operand of_scores = scores(dtype_);
    gemm(incoming, by_head(call.inputs[2], size_.key_len), of_scores, false, true);
    if (drops_) of_scores = pass({of_scores, call.stash[2]}, dtype_);
    if (is_slow_) of_scores = pass({of_scores}, DType::Fp32);
    of_scores = pass({of_scores, call.stash[1]}, of_scores.layout.dtype);
    if (is_slow_) of_scores = pass({pass({of_scores}, DType::Fp32)}, dtype_);
    gemm(of_scores, by_head(call.inputs[1], size_.key_len), by_head(gradients[0], queries()), false,
         false);
    gemm(of_scores, by_head(call.inputs[0], queries()), by_head(gradients[1], size_.key_len), true,
         false);
  }

 private:
  [[nodiscard]] std::int64_t queries() const { return size_.seq * size_.group; }

  [[nodiscard]] TensorLayout matrices(DType dtype, std::int64_t rows, std::int64_t width) const {
    return emitter_.on_each_rank(dtype, {size_.batch * size_.kv_heads, rows, width});
  }

  [[nodiscard]] Operand scores(DType dtype) const {
    return emitter_.allocate(matrices(dtype, queries(), size_.key_len));
  }

  [[nodiscard]] Operand by_head(Operand operand, std::int64_t rows) const {
    operand.layout = matrices(operand.layout.dtype, rows, operand.layout.shape.back());
    return operand;
  }

  [[nodiscard]] Operand pass(std::vector<Operand> inputs, DType dtype) const {
    const Operand result = scores(dtype);
    emitter_.kernel(KernelKind::Softmax, std::move(inputs), {result});
    return result;
  }

  void gemm(const Operand& a, const Operand& b, const Operand& result, bool transpose_a,
            bool transpose_b) const {
    emitter_.kernel(KernelKind::Matmul, {a, b}, {result},
                    MatmulOptions{1, 1, transpose_a, transpose_b});
  }

  Emitter& emitter_;
  DType dtype_;
  AttentionSize size_;
  bool drops_;
  bool is_slow_;
};

}  // namespace

void lower_unfused_attention(OperatorCall& call, const AttentionOptions& options,
                             Emitter& emitter) {
  UnfusedAttention(call, options, emitter).forward(call);
}

void lower_unfused_attention_backward(const OperatorCall& call, const AttentionOptions& options,
                                      Emitter& emitter) {
  UnfusedAttention(call, options, emitter).backward(call);
}

}  // namespace tp_plan
