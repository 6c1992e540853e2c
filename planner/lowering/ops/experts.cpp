#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "planner/fast_settings.hpp"
#include "planner/lowering/ops/expert_mlp.hpp"
#include "planner/lowering/ops/token_dispatcher.hpp"

// A mixture of experts: each token is copied into a row for each expert that it chooses, the rows
// travel to the ranks that hold those experts, and their results return to be added up.

namespace tp_plan {
namespace {

/// The indices of what the forward pass stashes. What the experts themselves save comes last.
enum Kept : std::uint8_t { kChosen, kChoiceWeights, kChoiceRows, kCounts, kResults, kOfExperts };

class ExpertLowering {
 public:
  ExpertLowering(const OperatorCall& call, Emitter& emitter)
      : op_(emitter.graph.ops[call.op]),
        emitter_(emitter),
        x_(call.inputs[0].layout),
        places_(emitter.graph, op_) {
    const Shape matrices = call.inputs[places_.down].layout.shape;
    const std::int64_t tokens = largest_shard_elements(x_, emitter.mesh) / width();
    const Mesh mesh = emitter.mesh.of_experts();
    routing_ = std::make_shared<Routing>(
        BufferRef{}, mesh.group(axis_bit(kExpertAxis) | axis_bit(kExpertTpAxis)),
        static_cast<int>(matrices[0]), emitter.mesh.expert_tp);
    options_ = op_.as<ExpertsAttributes>().routing;
    if (emitter.options.pass == Pass::Training) {
      size_rows(tokens);
    } else {
      size_gathered_rows(tokens, mesh.stride_of(kExpertAxis));
    }
    choose_products(call.inputs[kFirstExpertMatrix]);
  }

  /// In inference, each rank gathers the tokens of all replicas that share the experts, and sums
  /// the results of its own experts. No message size then depends on the router.
  void forward_gathered(const OperatorCall& call) {
    const Operand x = gather(call.inputs[0], sent_dtype());
    const Operand scores = gather(call.inputs[1], x_.dtype);
    const std::int64_t tokens = x.layout.shape[0];
    const std::vector<Operand> kept = route_rows(call, scores, tokens);
    if (replicas_.size() == 1) {
      add_own_experts(call, x, kept, call.output);
      return;
    }
    const Operand sums = outer_rows(tokens);
    add_own_experts(call, x, kept, sums);
    emitter_.emit(Collective{CommKind::ReduceScatter, replicas_, x_.dtype,
                             tokens / replicas_.size() * width(), sums.ref, call.output.ref});
  }

  /// Over many ranks, an engine sends each token once to each rank that has any of its experts.
  void forward_exchanged(const OperatorCall& call) {
    const std::int64_t tokens = largest_shard_elements(x_, emitter_.mesh) / width();
    const std::vector<Operand> kept = route_rows(call, call.inputs[1], tokens);
    const int ranks = replicas_.size();
    const double reached = 1 - std::pow(1 - (1.0 / ranks), options_.top_k);
    const auto chunk = std::llround(static_cast<double>(tokens * width()) * reached);
    const auto exchange = [&](const Operand& from, DType dtype) {
      const Operand into = emitter_.allocate(from.layout);
      Collective rows{CommKind::AllToAll, replicas_, DType::Byte, bytes_of_elements(dtype, chunk),
                      from.ref,           into.ref};
      rows.usage = {Purpose::Experts};
      emitter_.emit(rows);
      return into;
    };
    const Operand sent = outer_rows(ceil_div((chunk + 1) * ranks, width()));
    emitter_.kernel(KernelKind::Dispatch, with_choices(call.inputs[0], kept, kInputs), {sent});
    const Operand sums = emitter_.allocate(sent.layout);
    add_own_experts(call, exchange(sent, sent_dtype()), kept, sums);
    const Operand returned = exchange(sums, x_.dtype);
    emitter_.kernel(KernelKind::Combine, with_choices(returned, kept, kResultRows), {call.output});
  }

  void forward(OperatorCall& call) {
    std::vector<Operand>& kept = call.stash;
    kept = {per_choice(DType::Int32), per_choice(DType::Fp32), per_choice(DType::Int32),
            emitter_.allocate_flat(DType::Int32, routing_->experts)};
    std::vector scores = {call.inputs[1]};
    if (places_.choice_bias >= 0) scores.push_back(call.inputs[places_.choice_bias]);
    emitter_.kernel(KernelKind::Route, scores, kept, options_);
    scale_choices(call, kept);
    emitter_.stall(StallCause::Routing);
    if (travels()) {
      const Operand own = std::exchange(
          kept[kCounts], emitter_.allocate_flat(DType::Int32, std::int64_t{routing_->group.size()} *
                                                                  routing_->experts));
      emitter_.emit(Collective{CommKind::AllGather, routing_->group, DType::Int32,
                               routing_->experts, own.ref, kept[kCounts].ref});
    }
    routing_->counts = kept[kCounts].ref;

    const Operand rows = dispatch(with_choices(call.inputs[0], kept, kInputs));
    ExpertMlp mlp(call, held_rows());
    kept.push_back(add_parts(send_back(mlp.forward(rows))));
    emitter_.kernel(KernelKind::Combine, with_choices(kept[kResults], kept, kResultRows),
                    {call.output});
    std::ranges::copy(mlp.saved(), std::back_inserter(kept));
    // Other frameworks apply the routing weights to the activations, so they do not need the
    // results in the backward pass, and save the dispatched rows instead.
    if (!emitter_.traits.own_backend) kept[kResults] = rows;
  }

  /// Buffers of rows are sized for the worst case, so the native backend dispatches the tokens
  /// again rather than saving the rows. Each exchange is issued before work that can overlap with
  /// it.
  void backward(const OperatorCall& call) {
    const std::vector<Operand>& kept = call.stash;
    const std::vector<Operand>& gradients = call.input_gradients;
    routing_->counts = kept[kCounts].ref;
    ExpertMlp mlp(call, held_rows());
    mlp.restore(std::span(kept).subspan(kOfExperts));
    const auto route_backward = [&](const Operand& of_rows, const Operand& of_tokens) {
      const Operand of_weights = per_choice(DType::Fp32);
      const bool is_scaled = places_.scales >= 0;
      emitter_.kernel(
          KernelKind::RouteBackward,
          {call.inputs[1], kept[kChosen], kept[kChoiceWeights], kept[kChoiceRows], of_rows,
           of_tokens},
          {of_weights, is_scaled ? emitter_.allocate(gradients[1].layout) : gradients[1]},
          options_);
      if (is_scaled) scale_choices_backward(call, of_weights);
    };

    const Operand incoming = dispatch(with_choices(call.output_gradient, kept, kResultRows));
    Operand rows = !emitter_.traits.own_backend ? kept[kResults] : Operand{};
    if (emitter_.traits.own_backend && op_.rule.keeps_input[0])
      rows = dispatch(with_choices(call.inputs[0], kept, kInputs));
    if (!op_.as<ExpertsAttributes>().weighs_inputs)
      route_backward(kept[kResults], call.output_gradient);
    const Operand returned = send_back(mlp.backward(incoming));
    mlp.finish_backward(rows);
    const Operand summed = add_parts(returned);
    if (op_.as<ExpertsAttributes>().weighs_inputs) route_backward(summed, call.inputs[0]);
    emitter_.kernel(KernelKind::Combine, with_choices(summed, kept, kInputs), {gradients[0]});
  }

 private:
  enum Side : std::uint8_t { kInputs, kResultRows };

  /// A decode step is replayed as a graph, so it must not need the host. The grouped kernel has no
  /// quantised form.
  void choose_products(const Operand& matrices) {
    const bool decodes = emitter_.options.pass == Pass::Decode;
    const bool has_choice = emitter_.traits.own_backend && !emitter_.gemm_dtype(op_) &&
                            emitter_.plan.cluster.device.kind == DeviceKind::Gpu;
    is_grouped_ =
        decodes || (has_choice && is_faster_grouped(*routing_, matrices, x_.dtype, emitter_));
    // NCCL takes the sizes of an exchange on the host. And where ranks divide the experts, most
    // rows go unused, which only the host can keep the activation from.
    routing_->on_device = decodes || (is_grouped_ && !travels() && options_.holders.size == 1);
  }

  /// The counts must have their buffer by now.
  ExpertRows held_rows() { return {emitter_, routing_, x_.dtype, is_grouped_}; }

  /// An engine quantises the tokens for the experts' GEMMs before it sends them.
  [[nodiscard]] DType sent_dtype() const {
    return emitter_.traits.own_backend ? x_.dtype : emitter_.gemm_dtype(op_).value_or(x_.dtype);
  }

  /// Chooses the experts of so many tokens in inference.
  std::vector<Operand> route_rows(const OperatorCall& call, const Operand& logits,
                                  std::int64_t tokens) {
    std::vector scores = {logits};
    if (places_.choice_bias >= 0) scores.push_back(call.inputs[places_.choice_bias]);
    const auto choices = [&](DType dtype) {
      return emitter_.allocate(emitter_.on_each_rank(dtype, {tokens, options_.top_k}));
    };
    std::vector kept = {choices(DType::Int32), choices(DType::Fp32), choices(DType::Int32),
                        emitter_.allocate_flat(DType::Int32, routing_->experts)};
    emitter_.kernel(KernelKind::Route, scores, kept, options_);
    scale_choices(call, kept);
    routing_->counts = kept[kCounts].ref;
    return kept;
  }

  /// Writes each token's sum over this rank's experts.
  void add_own_experts(const OperatorCall& call, const Operand& x, const std::vector<Operand>& kept,
                       const Operand& sums) {
    const ExpectedRows expected{routing_->expected_rows};
    const Operand rows = outer_rows(routing_->held_rows);
    emitter_.kernel(KernelKind::Dispatch, with_choices(x, kept, kInputs), {rows}, expected);
    const Operand results = ExpertMlp(call, held_rows()).forward(rows);
    emitter_.kernel(KernelKind::Combine, with_choices(results, kept, kResultRows), {sums},
                    expected);
  }

  /// The inputs of a Dispatch or a Combine. The routing weights apply either to the experts' inputs
  /// or to their results, so only one side gets them.
  [[nodiscard]] std::vector<Operand> with_choices(const Operand& values,
                                                  const std::vector<Operand>& kept,
                                                  Side side) const {
    if (op_.as<ExpertsAttributes>().weighs_inputs == (side == kInputs))
      return {values, kept[kChoiceRows], kept[kChoiceWeights]};
    return {values, kept[kChoiceRows]};
  }

  void scale_choices(const OperatorCall& call, const std::vector<Operand>& kept) {
    if (places_.scales >= 0)
      emitter_.kernel(KernelKind::ScaleChoices, {kept[kChosen], call.inputs[places_.scales]},
                      {accumulating(kept[kChoiceWeights])});
  }

  /// RouteBackward knows only the scaled weights, so this finds the logits' gradient in its place.
  void scale_choices_backward(const OperatorCall& call, const Operand& of_weights) {
    const Operand& of_logits = call.input_gradients[1];
    const Shape& shape = of_logits.layout.shape;
    const Operand terms = emitter_.allocate(row_statistics(of_logits.layout, shape.back()));
    emitter_.kernel(
        KernelKind::ScaleChoicesBackward,
        {call.inputs[1], call.stash[kChosen], call.inputs[places_.scales], of_weights},
        {of_logits, terms,
         emitter_.allocate(row_statistics(of_logits.layout, std::int64_t{2} * options_.top_k))},
        options_);
    if (emitter_.graph.tensors[op_.inputs[places_.scales]].has_gradient())
      emitter_.kernel(KernelKind::Sum, {terms}, {call.input_gradients[places_.scales]},
                      DimensionMap{shape.size() - 1});
  }

  [[nodiscard]] std::int64_t width() const { return x_.shape.back(); }
  [[nodiscard]] bool travels() const { return routing_->group.size() > 1; }

  /// At worst, every token of the group chooses as many of one rank's experts as it can.
  void size_rows(std::int64_t tokens) {
    const Workload& workload = emitter_.plan.workload;
    Routing& routing = *routing_;
    const int ep = emitter_.mesh.ep;
    const std::int64_t own_experts = ceil_div(routing.experts, ep);
    routing.sent_rows = tokens * op_.as<ExpertsAttributes>().routing.top_k;
    const double even_share = static_cast<double>(routing.sent_rows) / routing.experts;
    limit_capacity(tokens, even_share);
    routing.held_rows = travels() ? routing.group.size() *
                                        std::min(routing.sent_rows, own_experts * options_.capacity)
                                  : routing.sent_rows;
    const double expected = even_share * static_cast<double>(own_experts * routing.group.size()) *
                            (ep > 1 ? workload.expert_imbalance : 1);
    routing.expected_rows = static_cast<std::int64_t>(
        std::min(static_cast<double>(routing.held_rows), std::ceil(expected)));
    // Other frameworks allocate only for the rows that arrive, not for the worst case.
    if (!emitter_.traits.own_backend) routing.held_rows = routing.expected_rows;
  }

  void limit_capacity(std::int64_t tokens, double even_share) {
    const std::optional<double>& capacity = emitter_.plan.workload.expert_capacity;
    options_.capacity =
        capacity ? std::min(tokens, static_cast<std::int64_t>(std::ceil(*capacity * even_share)))
                 : tokens;
  }

  /// Sizes the rows for inference. The tokens have been gathered, so the routing covers only this
  /// rank and its own experts.
  void size_gathered_rows(std::int64_t own_tokens, RankStride holders) {
    Routing& routing = *routing_;
    const Layout& layout = emitter_.plan.layout;
    const int tp = layout.tp();
    const int gap = layout.pipelines_inside ? layout.pp : layout.expert_gap;
    replicas_ = group_along({{routing.group.size() / tp, tp * gap}});
    const std::int64_t tokens = own_tokens * replicas_.size();
    const double even_share = static_cast<double>(tokens * options_.top_k) / routing.experts;
    limit_capacity(tokens, even_share);
    options_.holders = holders;
    // A trained router prefers some experts, the more so the more there are. The own backend is
    // also run with random weights, so its price assumes no preference.
    constexpr double kConcentration = 192;
    const double concentration = emitter_.traits.own_backend ? 0 : kConcentration / routing.experts;
    routing = {.counts = {},
               .group = {},
               .experts = static_cast<int>(ceil_div(routing.experts, holders.size)),
               .concentration = concentration};
    routing.held_rows = std::min(tokens * options_.top_k, routing.experts * options_.capacity);
    // Among few rows, chance alone makes the busiest rank busier than the imbalance says.
    const double mean = even_share * routing.experts;
    const double by_chance = mean + std::sqrt(mean * std::log(holders.size));
    const double expected = std::max(
        by_chance, mean * (holders.size > 1 ? emitter_.plan.workload.expert_imbalance : 1));
    routing.expected_rows =
        std::min(routing.held_rows, static_cast<std::int64_t>(std::ceil(expected)));
    if (!emitter_.traits.own_backend) routing.held_rows = routing.expected_rows;
  }

  /// Gathers the tokens of all replicas, viewed as [rows, features].
  Operand gather(const Operand& own, DType dtype) {
    const std::int64_t elements = largest_shard_elements(own.layout, emitter_.mesh);
    const std::int64_t features = own.layout.shape.back();
    const TensorLayout layout = on_each_rank({elements / features * replicas_.size(), features});
    if (replicas_.size() == 1) return {own.ref, layout};
    const Operand all = emitter_.allocate(layout);
    const bool is_packed = dtype != x_.dtype;
    emitter_.emit(Collective{CommKind::AllGather, replicas_, is_packed ? DType::Byte : dtype,
                             is_packed ? bytes_of_elements(dtype, elements) : elements, own.ref,
                             all.ref});
    return all;
  }

  Operand per_choice(DType dtype) {
    TensorLayout layout = row_statistics(x_, op_.as<ExpertsAttributes>().routing.top_k);
    layout.dtype = dtype;
    return emitter_.allocate(layout);
  }

  [[nodiscard]] TensorLayout on_each_rank(const Shape& shape) const {
    return emitter_.on_each_rank(x_.dtype, shape);
  }
  Operand outer_rows(std::int64_t count) {
    return emitter_.allocate(on_each_rank({count, width()}));
  }

  Operand exchange(const Operand& from, const Operand& into, bool returns) {
    Collective rows{CommKind::AllToAll, routing_->group, x_.dtype, width(), from.ref,
                    into.ref,           Reduction::Sum,  routing_, returns};
    rows.usage = {Purpose::Experts};
    emitter_.emit(rows);
    return into;
  }

  TokenDispatcher dispatcher() { return {emitter_, *routing_, options_, x_}; }

  /// Sends the tokens to their experts, and returns the rows that this rank's experts get.
  Operand dispatch(std::vector<Operand> inputs) {
    if (!emitter_.traits.own_backend) return dispatcher().dispatch(std::move(inputs));
    const Operand sorted = outer_rows(routing_->sent_rows);
    emitter_.kernel(KernelKind::Dispatch, std::move(inputs), {sorted});
    return travels() ? exchange(sorted, outer_rows(routing_->held_rows), false) : sorted;
  }

  Operand send_back(const Operand& held) {
    if (!emitter_.traits.own_backend) return dispatcher().send_back(held);
    return travels() ? exchange(held, outer_rows(routing_->sent_rows * routing_->expert_tp), true)
                     : held;
  }

  /// Sums the partial results that the ranks which split an expert have returned.
  Operand add_parts(const Operand& returned) {
    if (routing_->expert_tp == 1 || !emitter_.traits.own_backend) return returned;
    const Operand sums = outer_rows(routing_->sent_rows);
    emitter_.kernel(
        KernelKind::Sum,
        {{returned.ref, on_each_rank({routing_->expert_tp, routing_->sent_rows, width()})}}, {sums},
        DimensionMap{1, 2});
    return sums;
  }

  const Operator& op_;
  Emitter& emitter_;
  TensorLayout x_;
  ExpertInputs places_;
  std::shared_ptr<Routing> routing_;
  RouteOptions options_;
  bool is_grouped_ = false;
  Group replicas_;  // used only in inference
};

void experts_forward(const Operator&, OperatorCall& call, Emitter& emitter) {
  ExpertLowering lowering(call, emitter);
  if (emitter.options.pass == Pass::Training) {
    lowering.forward(call);
  } else if (exchanges_tokens(emitter.plan)) {
    lowering.forward_exchanged(call);
  } else {
    lowering.forward_gathered(call);
  }
}

/// This computes the weights' gradients too, as their operands are too large to keep for later.
void experts_gradients(const Operator&, OperatorCall& call, Emitter& emitter) {
  ExpertLowering(call, emitter).backward(call);
}

}  // namespace

const OperatorLowering kExpertsLowering{
    .forward = experts_forward,
    .input_gradients = experts_gradients,
    .parameter_gradients = no_parameter_gradients,
};

}  // namespace tp_plan
