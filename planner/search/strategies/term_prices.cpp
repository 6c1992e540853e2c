#include "planner/search/strategies/term_prices.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "core/arithmetic.hpp"
#include "cost/price.hpp"
#include "planner/chunked_operators.hpp"
#include "planner/fast_settings.hpp"
#include "planner/kv_cache.hpp"
#include "planner/lowering/ops/operator_lowering.hpp"
#include "planner/lowering/optimizer_step.hpp"
#include "planner/lowering/reshard.hpp"

namespace tp_plan {

namespace {

/// A number that tells a pair of shardings from all others on its mesh.
std::uint64_t pair_key(const Sharding& from, const Sharding& to) {
  constexpr std::uint64_t kPlacements = kEnumSize<PlacementKind> + kMaxRank;
  std::uint64_t key = 0;
  for (const Sharding* sharding : {&from, &to}) {
    for (const Placement placement : *sharding)
      key = (key * kPlacements) + ordinal(placement.kind) + placement.dim;
  }
  return key;
}

}  // namespace

TermPrices::TermPrices(const Plan& plan, Pass pass, double runs)
    : Emitter(plan, {.pass = pass}), runs_(runs), layers_(graph.blocks.size()) {
  for (const LayerRun& run : graph.layers) layers_[run.block] += run.count;
}

void TermPrices::emit(Action&& action) {
  const Signature signature = signature_of(action, mesh, plan.platform());
  const double seconds = price_seconds(signature, plan.platform());
  sum_ += {seconds, 0, signature.communicates() ? seconds : 0};
}

TermPrices::Conversions& TermPrices::conversions_of(const TensorLayout& layout) {
  const auto shape_of = [](const TensorLayout& each) {
    return std::tie(each.dtype, each.shape, each.on_experts, each.packed_bits, each.token_stride);
  };
  if (latest_ != nullptr && shape_of(latest_->layout) == shape_of(layout)) return *latest_;
  TensorLayout unsharded = layout;
  unsharded.sharding = {};
  latest_ = &conversions_.try_emplace(unsharded, unsharded, &arena_).first->second;
  return *latest_;
}

Cost TermPrices::hop_cost(Conversions& known, const Sharding& from, const Hop& hop) {
  constexpr std::uint64_t kKinds = kEnumSize<CommKind> + 1;
  const auto [entry, is_new] =
      known.hops.try_emplace((pair_key(from, hop.result) * kKinds) +
                             (hop.communication ? ordinal(*hop.communication) + 1 : 0));
  if (!is_new) return entry->second;
  TensorLayout layout = known.layout;
  layout.sharding = from;
  const Cost before = std::exchange(sum_, {});
  lower_hop(hop, allocate(layout), allocate({layout.dtype, layout.shape, hop.result}), *this);
  return entry->second = std::exchange(sum_, before);
}

Cost TermPrices::route_cost(Conversions& known, const Sharding& from, const Sharding& to) {
  const auto [entry, is_new] = known.routes.try_emplace(pair_key(from, to));
  Cost& cost = entry->second;
  if (!is_new) return cost;
  const TensorLayout& layout = known.layout;
  const Hop hop = next_hop(from, to, mesh);
  cost = hop_cost(known, from, hop);
  if (hop.result == to) return cost;
  // What lies between two hops is dense, and not quantised.
  if (known.plain == nullptr) known.plain = &conversions_of({layout.dtype, layout.shape, {}});
  cost += route_cost(*known.plain, hop.result, to);
  return cost;
}

void TermPrices::convert(const Operand& from, const Operand& into) {
  sum_ += route_cost(conversions_of(from.layout), from.layout.sharding, into.layout.sharding);
}

void TermPrices::keep(const TensorLayout& layout) {
  sum_.bytes += static_cast<double>(round_up(largest_shard_bytes(layout, mesh), kBufferAlignment));
}

Cost TermPrices::take(int block, double runs) {
  return in_all(std::exchange(sum_, {}), block, runs);
}

Cost TermPrices::in_all(const Cost& once, int block, double runs) const {
  const double layers = block < 0 ? 1 : layers_[block];
  return {once.seconds * layers * runs, once.bytes * layers, once.communication_s * layers * runs};
}

std::vector<Operand> TermPrices::allocate_state(const Operator& op, const Strategy& strategy) {
  const Operand small =
      allocate_flat(DType::Int32, 1);  // lengths and sampled tokens cost nothing to speak of
  if (op.is_loss()) return {small, small};
  std::vector state = {small};
  for (const TensorLayout& layout : cache_layouts(plan, op, strategy))
    state.push_back(allocate(layout));
  return state;
}

Cost TermPrices::operation(int index, const Strategy& strategy) {
  const Operator& op = graph.ops[index];
  const Sharding produced = output_sharding(op.rule, strategy);
  OperatorCall call{index};
  call.inputs.reserve(op.inputs.size());
  call.input_gradients.reserve(op.inputs.size());
  call.output = allocate(value_layout(op.output, produced));
  call.output_gradient = allocate(gradient_layout(op.output, produced));
  for (int input = 0; input < length(op.inputs); ++input) {
    const int tensor = op.inputs[input];
    const Sharding wanted = input_sharding(op.rule, strategy, input);
    call.inputs.push_back(allocate(value_layout(tensor, wanted)));
    const bool accumulates =
        graph.tensors[tensor].has_gradient() && gradient_path(graph, {index, input}).accumulates;
    call.input_gradients.push_back(
        accumulating(allocate(gradient_layout(tensor, wanted)), accumulates));
  }
  if (options.pass != Pass::Training) call.state = allocate_state(op, strategy);
  lower_forward(call, *this);
  if (graph.tensors[op.output].has_gradient()) {
    lower_input_gradients(call, *this);
    lower_parameter_gradients(call, *this);
    for (const Operand& stashed : call.stash) keep(stashed.layout);
    if (call.held) keep(call.held->layout);
  }
  const Cost cost = take(op.block, runs_);
  if (!op.is_loss() || options.pass != Pass::Training) return cost;
  kernel(KernelKind::Zero, {}, {call.output});
  lower_sum_in_place(call.output, *this);
  return cost + take(-1, 1);
}

template <class Edge>
std::vector<Cost> TermPrices::row(const Edge& edge, const std::vector<TensorSharding>& stored,
                                  int block, Rows<Edge>& known) {
  const auto [entry, is_new] = known.try_emplace({edge, stored});
  if (is_new) {
    entry->second.reserve(stored.size());
    for (const TensorSharding& each : stored) {
      // It makes no difference to a consumer whether its tensor is regathered.
      const bool repeats = std::is_same_v<Edge, Input> && !entry->second.empty() &&
                           stored[entry->second.size() - 1].sharding == each.sharding;
      entry->second.push_back(repeats ? entry->second.back() : price(edge, each));
    }
  }
  std::vector<Cost> costs = entry->second;
  for (Cost& cost : costs) cost = in_all(cost, block, runs_);
  return costs;
}

std::vector<Cost> TermPrices::production(const Operator& op, const Sharding& produced,
                                         const std::vector<TensorSharding>& stored) {
  const Tensor& tensor = graph.tensors[op.output];
  const Output output{value_layout(op.output, produced),
                      gradient_layout(op.output, produced),
                      tensor.dims,
                      tensor.has_gradient(),
                      graph.is_kept(op.output) && !graph.is_remade(op) &&
                          !is_made_in_chunks(graph, plan.workload, traits, op.output),
                      op.is_norm(),
                      op.rule.keeps_output};
  return row(output, stored, op.block, productions_);
}

Cost TermPrices::price(const Output& output, const TensorSharding& stored) {
  const Sharding sharding = as_stored(stored.sharding);
  const bool moves = output.value.sharding != sharding;
  if (stored.regather && !moves) return kForbidden;
  if (!traits.own_backend &&
      stored.regather != (moves && output.of_norm && output.is_kept && regathers_inputs(plan) &&
                          !splits_tokens(plan, output.dims, stored.sharding)))
    return kForbidden;
  if (moves) {
    sum_ = route_cost(conversions_of(output.value), output.value.sharding, sharding);
    if (stored.regather) sum_ += sum_;
  }
  if (const Sharding gradient = gradient_sharding(stored.sharding);
      output.has_gradient && gradient != output.gradient.sharding)
    sum_ += route_cost(conversions_of(output.gradient), gradient, output.gradient.sharding);

  const bool keeps_value = output.is_kept && !stored.regather;
  if (keeps_value)
    keep(moves ? TensorLayout{output.value.dtype, output.value.shape, sharding} : output.value);
  if ((stored.regather || output.kept_by_producer) && (moves || !keeps_value)) keep(output.value);
  return std::exchange(sum_, {});
}

std::vector<Cost> TermPrices::consumption(Use use, const Sharding& wanted,
                                          const std::vector<TensorSharding>& stored) {
  const Operator& op = graph.ops[use.op];
  const int tensor = op.inputs[use.input];
  if (graph.tensors[tensor].of_experts) return std::vector<Cost>(stored.size());
  const Input input{value_layout(tensor, wanted), gradient_layout(tensor, wanted),
                    gradient_path(graph, use), graph.returns_gradient(use),
                    op.rule.keeps_input[use.input]};
  std::vector<Cost> costs = row(input, stored, op.block, consumptions_);
  if (!traits.wraps_module || op.kind != OpKind::Linear) return costs;
  // The projections of one tensor share the all-reduce of its gradient.
  const auto sharers = std::ranges::count_if(graph.tensors[tensor].uses, [&](Use other) {
    return graph.ops[other.op].block == op.block && graph.ops[other.op].kind == OpKind::Linear;
  });
  for (Cost& cost : costs) {
    const double saved = cost.communication_s * (1 - (1.0 / static_cast<double>(sharers)));
    cost += {-saved, 0, -saved};
  }
  return costs;
}

Cost TermPrices::price(const Input& input, const TensorSharding& stored) {
  const Sharding wanted = as_stored(input.value.sharding);
  if (const Sharding sharding = as_stored(stored.sharding); sharding != wanted) {
    sum_ = route_cost(conversions_of(input.value), sharding, wanted);
    if (input.is_kept) sum_ += sum_;
  }
  if (!input.returns_gradient) return std::exchange(sum_, {});

  TensorLayout layout = input.gradient;
  layout.sharding = gradient_sharding(stored.sharding);
  Operand gradient = allocate(layout);
  const GradientPath& path = input.path;
  TensorLayout share = input.gradient;
  if (path.passed) share.dtype = plan.workload.dtype;
  deliver_gradient(path,
                   path.passed ? allocate(share) : gradient_target(path, share, gradient, *this),
                   gradient, *this);
  return std::exchange(sum_, {});
}

Cost TermPrices::storage(int tensor, const Sharding& stored) {
  if (graph.tensors[tensor].role == TensorRole::Parameter) {
    const ParameterBucket bucket = allocate_bucket(
        {{tensor, stored}}, 0, *this, [&](const TensorLayout& layout, MemoryKind, Region region) {
          Operand operand = allocate(layout);
          operand.ref.on_host = region == Region::Host;
          if (!operand.ref.on_host) keep(layout);
          return operand;
        });
    if (!bucket.trained) return take(graph.tensors[tensor].block, 1);
    const Operand squared_norm = allocate(squared_norm_layout(*this));
    lower_gradient_reduction(bucket, *this);
    lower_square_sum(bucket, squared_norm, *this);
    lower_update(bucket, squared_norm, *this);
  } else if (graph.is_kept(tensor)) {
    keep(value_layout(tensor, stored));
  }
  return take(graph.tensors[tensor].block, 1);
}

Cost TermPrices::totals() {
  if (options.pass != Pass::Training) return {};
  const Operand squared_norm = allocate(squared_norm_layout(*this));
  kernel(KernelKind::Zero, {}, {squared_norm});
  lower_norm_sum(squared_norm, *this);
  return take(-1, 1);
}

}  // namespace tp_plan
