#include "planner/lowering/ops/context_parallel_attention.hpp"

#include <span>

#include "core/arithmetic.hpp"
#include "planner/lowering/ops/head_exchange.hpp"
#include "planner/lowering/ops/local_attention.hpp"
#include "planner/obstacles.hpp"

namespace tp_plan {
namespace {

/// Ring attention. In each turn a rank holds one rank's keys and values, and passes them on while
/// it attends to them. It works on the two halves of its zigzag tokens, because under a causal mask
/// a half sees either all or nothing of any other half.
class RingAttention {
 public:
  RingAttention(const AttentionOptions& options, Emitter& emitter)
      : options_(options), emitter_(emitter), ring_(emitter.plan.layout.attention_ring()) {}

  void forward(OperatorCall& call) const {
    const Operand total = is_half(call.output.layout.dtype) ? in_fp32(call.output) : call.output;
    call.stash = {emitter_.allocate(row_statistics(total.layout, 1))};
    for_each_turn(call, [&](int turn, const std::vector<Operand>& inputs) {
      for (const Square& square : squares(turn)) {
        OperatorCall part = part_of(call, inputs, square, turn);
        part.output = emitter_.allocate(half(call.output, square.queries).layout);
        lower_local_attention(part, options_for(turn, square), emitter_);
        const bool merges = turn > 0 || square.queries != square.keys;
        emitter_.kernel(KernelKind::MergeAttention, {part.output, part.stash[0]},
                        {accumulating(half(total, square.queries), merges),
                         accumulating(half(call.stash[0], square.queries), merges)});
      }
    });
    if (total.ref != call.output.ref) emitter_.kernel(KernelKind::Copy, {total}, {call.output});
  }

  /// The gradients of keys and values follow them around the ring, and then take one more hop back
  /// to their owner.
  void backward(const OperatorCall& call) const {
    std::vector<Operand> totals;
    for (const Operand& gradient : std::span(call.input_gradients).first(kSinksInput)) {
      totals.push_back(in_fp32(gradient));
      emitter_.kernel(KernelKind::Zero, {}, {totals.back()});
    }
    for_each_turn(call, [&](int turn, const std::vector<Operand>& inputs) {
      std::vector<std::pair<Operand, Operand>> terms;  // added last, when the totals have arrived
      for (const Square& square : squares(turn)) {
        OperatorCall part = part_of(call, inputs, square, turn);
        part.output = half(call.output, square.queries);
        part.stash = {half(call.stash[0], square.queries)};
        part.output_gradient = half(call.output_gradient, square.queries);
        for (const int input : {0, 1, 2}) {
          const int which = input == 0 ? square.queries : square.keys;
          part.input_gradients.push_back(
              emitter_.allocate(half(call.input_gradients[input], which).layout));
          terms.emplace_back(part.input_gradients.back(), half(totals[input], which));
        }
        if (length(part.inputs) > kSinksInput)
          part.input_gradients.push_back(accumulating(call.input_gradients[kSinksInput]));
        lower_local_attention_backward(part, options_for(turn, square), emitter_);
      }
      for (const auto& [term, total] : terms)
        emitter_.kernel(KernelKind::Copy, {term}, {accumulating(total)});
      totals = passed_on(totals);
    });
    for (const int input : {0, 1, 2})
      emitter_.kernel(KernelKind::Copy, {totals[input]}, {call.input_gradients[input]});
  }

 private:
  /// A half of the queries paired with a half of the keys. Each is given as an
  /// Operand::later_half_below: 0 is the earlier half, and the ring's size is the later half.
  struct Square {
    int queries;
    int keys;
  };

  /// The pairs of halves to compute in a turn. Under a causal mask, the later queries see the
  /// earlier keys of every rank. In addition, the two earlier halves are paired if the keys come
  /// from a lower rank, and the two later halves if they come from a higher one.
  [[nodiscard]] InlineVector<Square, 4> squares(int turn) const {
    const int later = ring_.size;
    if (!options_.causal) return {{0, 0}, {later, later}, {later, 0}, {0, later}};
    if (turn == 0) return {{0, 0}, {later, later}, {later, 0}};
    return {{later, 0}, {turn, turn}};
  }

  [[nodiscard]] AttentionOptions options_for(int turn, const Square& square) const {
    AttentionOptions options = options_;
    options.causal = options_.causal && turn == 0 && square.queries == square.keys;
    options.part = {ring_, turn};
    return options;
  }

  static Operand half(Operand whole, int later_half_below) {
    whole.layout.shape[0] /= 2;
    whole.later_half_below = later_half_below;
    return whole;
  }

  /// The call for one square. Attention sinks must count once for each query, so they go only with
  /// the square in which the queries meet their own keys.
  static OperatorCall part_of(const OperatorCall& call, const std::vector<Operand>& inputs,
                              const Square& square, int turn) {
    OperatorCall part{call.op,
                      {half(inputs[0], square.queries), half(inputs[1], square.keys),
                       half(inputs[2], square.keys)}};
    if (length(inputs) > kSinksInput && turn == 0 && square.queries == square.keys)
      part.inputs.push_back(inputs[kSinksInput]);
    return part;
  }

  [[nodiscard]] Operand in_fp32(const Operand& like) const {
    return emitter_.allocate({DType::Fp32, like.layout.shape, like.layout.sharding});
  }

  /// Passes the keys and values, or their gradients, to the next rank. The queries' operand stays.
  [[nodiscard]] std::vector<Operand> passed_on(std::vector<Operand> operands) const {
    for (const int input : {1, 2}) {
      const Operand sent =
          std::exchange(operands[input], emitter_.allocate(operands[input].layout));
      emitter_.emit(pass_on(ring_, sent.ref, operands[input].ref,
                            largest_shard_bytes(sent.layout, emitter_.mesh)));
    }
    return operands;
  }

  template <class Work>
  void for_each_turn(const OperatorCall& call, const Work& work) const {
    std::vector<Operand> inputs = call.inputs;
    for (int turn = 0; turn < ring_.size; ++turn) {
      std::vector<Operand> next = turn + 1 < ring_.size ? passed_on(inputs) : inputs;
      work(turn, inputs);
      inputs = std::move(next);
    }
  }

  const AttentionOptions& options_;
  Emitter& emitter_;
  RankStride ring_;
};

/// Attention by heads. The backward pass saves the operands as they are after the exchange.
class ExchangedAttention {
 public:
  ExchangedAttention(const OperatorCall& call, const AttentionOptions& options, Emitter& emitter)
      : options_(options), emitter_(emitter), exchange_(call.inputs[0].layout, emitter) {
    if (exchange_.tp_shards() > 1)
      options_.part = {.exchanged_dim = exchange_.dim(), .exchanging = emitter.plan.layout.cp};
  }

  void forward(OperatorCall& call) const {
    OperatorCall inner{call.op};
    inner.inputs = call.inputs;
    for (const int input : {0, 1, 2})
      inner.inputs[input] = exchange_.to_heads(call.inputs[input], dim_in(call.inputs[input]));
    inner.output = exchange_.room_for(call.output, exchange_.dim(), PlacementKind::Identical);
    lower_local_attention(inner, options_, emitter_);
    exchange_.to_tokens(inner.output, call.output, exchange_.dim());
    call.stash = {inner.stash[0], inner.inputs[0], inner.inputs[1], inner.inputs[2], inner.output};
  }

  void backward(const OperatorCall& call) const {
    const std::vector<Operand>& kept = call.stash;
    const std::vector<Operand>& gradients = call.input_gradients;
    OperatorCall inner{call.op,
                       call.inputs,
                       kept[4],
                       {kept[0]},
                       exchange_.to_heads(call.output_gradient, exchange_.dim()),
                       gradients};
    for (const int input : {0, 1, 2}) {
      inner.inputs[input] = kept[input + 1];
      inner.input_gradients[input] =
          exchange_.room_for(gradients[input], dim_in(gradients[input]), PlacementKind::Partial);
    }
    lower_local_attention_backward(inner, options_, emitter_);
    for (const int input : {0, 1, 2})
      exchange_.to_tokens(inner.input_gradients[input], gradients[input], dim_in(gradients[input]));
  }

 private:
  /// Keys and values lack the dimension of query heads within a group.
  [[nodiscard]] int dim_in(const Operand& operand) const {
    return exchange_.dim() + 1 < operand.layout.shape.size() ? exchange_.dim() : -1;
  }

  AttentionOptions options_;
  Emitter& emitter_;
  HeadExchange exchange_;
};

/// The call as Ulysses sees it where cp exceeds the KV heads: each is repeated, and serves a
/// smaller group. Only frameworks do that, so the repeated heads are merely priced.
OperatorCall with_repeated_heads(OperatorCall call, Emitter& emitter) {
  constexpr int kHeads = 2;
  const std::int64_t cp = emitter.plan.layout.cp;
  const auto regroup = [&](Operand& operand) {
    Shape& shape = operand.layout.shape;
    if (shape.size() > kHeads + 2) shape[kHeads + 1] /= cp / std::exchange(shape[kHeads], cp);
  };
  for (Operand* operand : {call.inputs.data(), &call.output, &call.output_gradient})
    regroup(*operand);
  const bool is_backward = !call.input_gradients.empty();
  if (is_backward) regroup(call.input_gradients[0]);
  for (const int input : {1, 2}) {
    Operand& own = is_backward ? call.input_gradients[input] : call.inputs[input];
    TensorLayout layout = own.layout;
    layout.shape[kHeads] = cp;
    const Operand repeated = emitter.allocate(layout);
    emitter.kernel(KernelKind::Pack, is_backward ? std::vector<Operand>{} : std::vector{own},
                   {is_backward ? own : repeated});
    own = repeated;
  }
  return call;
}

bool lacks_heads(const OperatorCall& call, const Emitter& emitter) {
  const TensorLayout& query = call.inputs[0].layout;
  return exchanged_dim(query.shape, query.sharding, emitter.mesh, emitter.plan.layout.cp) < 0;
}

}  // namespace

void lower_attention(OperatorCall& call, const AttentionOptions& options, Emitter& emitter) {
  const Layout& layout = emitter.plan.layout;
  if (layout.cp == 1) {
    lower_local_attention(call, options, emitter);
  } else if (layout.cp_exchange == ContextExchange::Ring) {
    RingAttention(options, emitter).forward(call);
  } else if (lacks_heads(call, emitter)) {
    OperatorCall repeated = with_repeated_heads({call.op, call.inputs, call.output}, emitter);
    ExchangedAttention(repeated, options, emitter).forward(repeated);
    call.stash = std::move(repeated.stash);
  } else {
    ExchangedAttention(call, options, emitter).forward(call);
  }
}

void lower_attention_backward(const OperatorCall& call, const AttentionOptions& options,
                              Emitter& emitter) {
  const Layout& layout = emitter.plan.layout;
  if (layout.cp == 1) {
    lower_local_attention_backward(call, options, emitter);
  } else if (layout.cp_exchange == ContextExchange::Ring) {
    RingAttention(options, emitter).backward(call);
  } else {
    const OperatorCall seen =
        lacks_heads(call, emitter) ? with_repeated_heads(call, emitter) : call;
    ExchangedAttention(seen, options, emitter).backward(seen);
  }
}

}  // namespace tp_plan
