#include "planner/lowering/ops/biased_attention.hpp"

#include "planner/lowering/ops/einsum.hpp"
#include "planner/lowering/ops/local_attention.hpp"

namespace tp_plan {
namespace {

/// The native backend holds all scores of one operator at a time, and backward makes them again.
class BiasedAttention {
 public:
  BiasedAttention(const OperatorCall& call, const AttentionOptions& options, Emitter& emitter)
      : call_(call), options_(options), emitter_(emitter), rule_(emitter.graph.ops[call.op].rule) {
    const Dims& query = rule_.inputs[0];
    const int tokens = options.seq_dim;
    factors_ = Dims{query[1 - tokens]} + query.slice(2, query.size() - 1) +
               Dims{query[tokens], rule_.inputs[1][tokens]};
    layout_ = call.output.layout;
    layout_.shape = {};
    for (const int factor : factors_)
      layout_.shape.push_back(emitter.graph.dims[rule_.factors[factor].dim].size);
    for (Placement& placement : layout_.sharding) {
      if (placement.kind == PlacementKind::Split)
        placement = split_on(factors_.index_of(rule_.output[placement.dim]));
    }
  }

  void forward() const {
    lower_gemm({dropped(weights()), factors_}, input(2), {call_.output, rule_.output}, {},
               emitter_);
  }

  void backward() const {
    const Factored incoming{call_.output_gradient, rule_.output};
    const Operand kept = weights();
    lower_gemm({dropped(kept), factors_}, incoming, gradient(2), {}, emitter_);
    const Operand of_weights = scores(DType::Fp32);
    lower_gemm(incoming, input(2), {of_weights, factors_}, {}, emitter_);
    const Operand of_scores = scores(layout_.dtype);
    emitter_.kernel(KernelKind::RowwiseBackward, {kept, dropped(of_weights)}, {of_scores}, rows());
    lower_gemm({of_scores, factors_}, input(1), gradient(0), {options_.scale}, emitter_);
    lower_gemm({of_scores, factors_}, input(0), gradient(1), {options_.scale}, emitter_);
    sum_into_bias(of_scores);
  }

  /// PyTorch's fused kernel writes the gradients of all scores, if the bias wants one.
  void reserve_bias_gradient() const {
    if (!learns_bias()) return;
    const Operand of_scores = scores(layout_.dtype);
    emitter_.kernel(KernelKind::Zero, {}, {of_scores});
    sum_into_bias(of_scores);
  }

 private:
  [[nodiscard]] Factored input(int index) const {
    return {call_.inputs[index], rule_.inputs[index]};
  }
  [[nodiscard]] Factored gradient(int index) const {
    return {call_.input_gradients[index], rule_.inputs[index]};
  }
  [[nodiscard]] RowOptions rows() const { return {RowFunction::Softmax, {factors_.size() - 1}}; }
  [[nodiscard]] bool learns_bias() const {
    return emitter_.graph.returns_gradient({call_.op, kBiasInput});
  }

  [[nodiscard]] Operand scores(DType dtype) const {
    return emitter_.allocate({dtype, layout_.shape, layout_.sharding});
  }

  [[nodiscard]] Operand weights() const {
    const Operand products = scores(DType::Fp32);
    lower_gemm(input(0), input(1), {products, factors_}, {options_.scale}, emitter_);
    emitter_.kernel(KernelKind::Elementwise, {call_.inputs[kBiasInput]}, {accumulating(products)},
                    ElementwiseOptions{{}, {rule_.inputs[kBiasInput]}, factors_});
    const Operand result = scores(layout_.dtype);
    emitter_.kernel(KernelKind::Rowwise, {products}, {result}, rows());
    return result;
  }

  [[nodiscard]] Operand dropped(const Operand& whole) const {
    if (options_.dropout.probability == 0) return whole;
    const Operand result = scores(whole.layout.dtype);
    emitter_.kernel(KernelKind::Dropout, {whole}, {result},
                    DropoutOptions{options_.dropout.probability, options_.dropout.salt, 0});
    return result;
  }

  void sum_into_bias(const Operand& of_scores) const {
    if (learns_bias())
      emitter_.kernel(KernelKind::Product, {of_scores}, {call_.input_gradients[kBiasInput]},
                      ProductOptions{{factors_}, rule_.inputs[kBiasInput]});
  }

  const OperatorCall& call_;
  const AttentionOptions& options_;
  Emitter& emitter_;
  const Rule& rule_;
  Dims factors_;  // of the scores: batch, heads, (group,) queries, keys
  TensorLayout layout_;
};

OperatorCall without_bias(OperatorCall call) {
  call.inputs.pop_back();
  return call;
}

}  // namespace

void lower_biased_attention(OperatorCall& call, const AttentionOptions& options, Emitter& emitter) {
  if (emitter.traits.own_backend) {
    BiasedAttention(call, options, emitter).forward();
    return;
  }
  OperatorCall plain = without_bias(call);
  lower_local_attention(plain, options, emitter);
  call.stash = std::move(plain.stash);
}

void lower_biased_attention_backward(const OperatorCall& call, const AttentionOptions& options,
                                     Emitter& emitter) {
  const BiasedAttention attention(call, options, emitter);
  if (emitter.traits.own_backend) {
    attention.backward();
    return;
  }
  lower_local_attention_backward(without_bias(call), options, emitter);
  emitter.emit(Reservation{.keeps = {call.inputs[kBiasInput]}});
  attention.reserve_bias_gradient();
}

}  // namespace tp_plan
