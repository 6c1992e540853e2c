#include "planner/lowering/expert_steps.hpp"

#include <cmath>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

/// What forward keeps. The inputs of the activation follow.
enum Kept : std::uint8_t { kChosen, kChoiceWeights, kChoiceRows, kCounts, kResults, kFirstBranch };

constexpr MatmulOptions kProject{0, 1, false, true};
constexpr MatmulOptions kProjectBack{0, 1, false, false};
constexpr MatmulOptions kOuterProduct{0, 1, true, false};

class ExpertLowering {
 public:
  ExpertLowering(const OperatorCall& call, Sink& sink)
      : op_(sink.graph.ops[call.op]),
        sink_(sink),
        x_(call.inputs[0].layout),
        branches_(length(call.inputs) - kFirstExpertMatrix - 1) {
    const Shape matrices = call.inputs.back().layout.shape;
    inner_ = matrices[2];
    const Mesh mesh = sink.mesh.of_experts();
    routing_ = std::make_shared<Routing>(
        BufferRef{}, mesh.group(axis_bit(kExpertAxis) | axis_bit(kExpertTpAxis)),
        static_cast<int>(matrices[0]), sink.mesh.expert_tp);
    size_rows(element_count(largest_shard(x_, sink.mesh)) / width());
  }

  void forward(OperatorCall& call) {
    std::vector<Operand>& kept = call.stash;
    kept = {per_choice(DType::Int32), per_choice(DType::Fp32), per_choice(DType::Int32),
            sink_.allocate_flat(DType::Int32, routing_->experts)};
    sink_.kernel(KernelKind::Route, {call.inputs[1]}, kept, options_);
    if (travels()) {
      const Operand own = std::exchange(
          kept[kCounts], sink_.allocate_flat(DType::Int32, std::int64_t{routing_->group.size()} *
                                                               routing_->experts));
      sink_.emit(Collective{CommKind::AllGather, routing_->group, DType::Int32, routing_->experts,
                            own.ref, kept[kCounts].ref});
    }
    routing_->counts = kept[kCounts].ref;

    const Operand rows = dispatch({call.inputs[0], kept[kChoiceRows]});
    std::vector<Operand> branches;
    for (int branch = 0; branch < branches_; ++branch) {
      branches.push_back(inner_rows());
      routed(KernelKind::Matmul, {rows, call.inputs[kFirstExpertMatrix + branch]},
             {branches.back()}, kProject);
    }
    const Operand results = outer_rows(routing_->held_rows);
    routed(KernelKind::Matmul, {activate(branches), call.inputs.back()}, {results}, kProject);
    kept.push_back(add_parts(send_back(results)));
    sink_.kernel(KernelKind::Combine, {kept[kResults], kept[kChoiceRows], kept[kChoiceWeights]},
                 {call.output});
    kept.insert(kept.end(), branches.begin(), branches.end());
  }

  /// Rows have room for the worst case, so the tokens are sent again rather than kept as rows. Each
  /// exchange sets out before work that can hide it.
  void backward(const OperatorCall& call) {
    const std::vector<Operand>& kept = call.stash;
    const std::vector<Operand>& gradients = call.input_gradients;
    const std::vector branches(kept.begin() + kFirstBranch, kept.end());
    const auto learns = [&](int input) {
      return sink_.graph.tensors[op_.inputs[input]].has_gradient();
    };
    const int down = kFirstExpertMatrix + branches_;
    routing_->counts = kept[kCounts].ref;

    const Operand incoming =
        dispatch({call.output_gradient, kept[kChoiceRows], kept[kChoiceWeights]});
    const Operand rows =
        op_.rule.keeps_input[0] ? dispatch({call.inputs[0], kept[kChoiceRows]}) : Operand{};
    sink_.kernel(KernelKind::RouteBackward,
                 {call.inputs[1], kept[kChosen], kept[kChoiceWeights], kept[kChoiceRows],
                  kept[kResults], call.output_gradient},
                 {per_choice(DType::Fp32), gradients[1]}, options_);
    if (learns(down))
      routed(KernelKind::Matmul, {incoming, activate(branches)}, {gradients[down]}, kOuterProduct);

    std::vector inputs = {inner_rows()};
    routed(KernelKind::Matmul, {incoming, call.inputs[down]}, inputs, kProjectBack);
    inputs.insert(inputs.end(), branches.begin(), branches.end());
    std::vector<Operand> of_branches(branches_);
    std::ranges::generate(of_branches, [&] { return inner_rows(); });
    routed(KernelKind::ActivationBackward, inputs, of_branches, op_.attributes.function);

    const Operand of_rows = outer_rows(routing_->held_rows);
    for (int branch = 0; branch < branches_; ++branch) {
      routed(KernelKind::Matmul, {of_branches[branch], call.inputs[kFirstExpertMatrix + branch]},
             {accumulating(of_rows, branch > 0)}, kProjectBack);
    }
    const Operand returned = send_back(of_rows);
    for (int branch = 0; branch < branches_; ++branch) {
      if (learns(kFirstExpertMatrix + branch))
        routed(KernelKind::Matmul, {of_branches[branch], rows},
               {gradients[kFirstExpertMatrix + branch]}, kOuterProduct);
    }
    sink_.kernel(KernelKind::Combine, {add_parts(returned), kept[kChoiceRows]}, {gradients[0]});
  }

 private:
  [[nodiscard]] std::int64_t width() const { return x_.shape.back(); }
  [[nodiscard]] bool travels() const { return routing_->group.size() > 1; }

  /// At worst, every token of the group chooses as many of one rank's experts as it can.
  void size_rows(std::int64_t tokens) {
    const Workload& workload = sink_.plan.workload;
    Routing& routing = *routing_;
    const int ep = sink_.mesh.ep;
    const std::int64_t own_experts = ceil_div(routing.experts, ep);
    routing.sent_rows = tokens * op_.attributes.top_k;
    const double even_share = static_cast<double>(routing.sent_rows) / routing.experts;
    options_ = {op_.attributes.top_k, op_.attributes.normalised, tokens};
    if (workload.expert_capacity)
      options_.capacity = std::min(
          tokens, static_cast<std::int64_t>(std::ceil(*workload.expert_capacity * even_share)));
    routing.held_rows = travels() ? routing.group.size() *
                                        std::min(routing.sent_rows, own_experts * options_.capacity)
                                  : routing.sent_rows;
    const double expected = even_share * static_cast<double>(own_experts * routing.group.size()) *
                            (ep > 1 ? workload.expert_imbalance : 1);
    routing.expected_rows = static_cast<std::int64_t>(
        std::min(static_cast<double>(routing.held_rows), std::ceil(expected)));
  }

  Operand per_choice(DType dtype) {
    TensorLayout layout = row_statistics(x_, op_.attributes.top_k);
    layout.dtype = dtype;
    return sink_.allocate(layout);
  }

  [[nodiscard]] TensorLayout on_each_rank(const Shape& shape) const {
    return {x_.dtype, shape, Sharding::filled(sink_.mesh.axis_count(), {})};
  }
  Operand outer_rows(std::int64_t count) { return sink_.allocate(on_each_rank({count, width()})); }
  Operand inner_rows() {
    return sink_.allocate({x_.dtype, {routing_->held_rows, inner_}, {{}, {}, split_on(1)}, true});
  }

  void routed(KernelKind kind, std::vector<Operand> inputs, std::vector<Operand> outputs,
              KernelOptions options) {
    sink_.emit(Kernel{kind, std::move(inputs), std::move(outputs), std::move(options), routing_});
  }

  Operand activate(const std::vector<Operand>& branches) {
    const Operand activated = inner_rows();
    routed(KernelKind::Activation, branches, {activated}, op_.attributes.function);
    return activated;
  }

  Operand exchange(const Operand& from, const Operand& into, bool returns) {
    sink_.emit(Collective{CommKind::AllToAll, routing_->group, x_.dtype, width(), from.ref,
                          into.ref, Reduction::Sum, routing_, returns});
    return into;
  }

  /// The rows that this rank's experts get.
  Operand dispatch(std::vector<Operand> inputs) {
    const Operand sorted = outer_rows(routing_->sent_rows);
    sink_.kernel(KernelKind::Dispatch, std::move(inputs), {sorted});
    return travels() ? exchange(sorted, outer_rows(routing_->held_rows), false) : sorted;
  }

  Operand send_back(const Operand& held) {
    return travels() ? exchange(held, outer_rows(routing_->sent_rows * routing_->expert_tp), true)
                     : held;
  }

  /// Each rank that splits an expert has returned a partial result.
  Operand add_parts(const Operand& returned) {
    if (routing_->expert_tp == 1) return returned;
    const Operand sums = outer_rows(routing_->sent_rows);
    sink_.kernel(
        KernelKind::Sum,
        {{returned.ref, on_each_rank({routing_->expert_tp, routing_->sent_rows, width()})}}, {sums},
        DimensionMap{1, 2});
    return sums;
  }

  const Operator& op_;
  Sink& sink_;
  TensorLayout x_;
  int branches_;
  std::int64_t inner_ = 0;
  std::shared_ptr<Routing> routing_;
  RouteOptions options_;
};

}  // namespace

void lower_experts(OperatorCall& call, Sink& sink) { ExpertLowering(call, sink).forward(call); }

void lower_experts_backward(const OperatorCall& call, Sink& sink) {
  ExpertLowering(call, sink).backward(call);
}

}  // namespace tp_plan
