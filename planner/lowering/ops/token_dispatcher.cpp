#include "planner/lowering/ops/token_dispatcher.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/arithmetic.hpp"
#include "planner/fast_settings.hpp"

namespace tp_plan {

TokenDispatcher::TokenDispatcher(Emitter& emitter, const Routing& routing,
                                 const RouteOptions& options, const TensorLayout& tokens)
    : emitter_(emitter),
      routing_(routing),
      options_(options),
      kind_(dispatcher_of(emitter.plan)),
      dtype_(tokens.dtype),
      width_(tokens.shape.back()) {}

Operand TokenDispatcher::dispatch(std::vector<Operand> inputs) {
  if (kind_ == Dispatcher::AllGather) {
    const std::int64_t tokens = routing_.sent_rows / options_.top_k;
    inputs[0] = move(CommKind::AllGather, routing_.group, inputs[0], tokens,
                     tokens * routing_.group.size());
    const Operand rows = allocate_rows(routing_.held_rows);
    emitter_.kernel(KernelKind::Dispatch, std::move(inputs), {rows});
    return rows;
  }
  Operand rows = allocate_rows(routing_.sent_rows);
  emitter_.kernel(KernelKind::Dispatch, std::move(inputs), {rows});
  const std::int64_t own_rows = routing_.held_rows / routing_.expert_tp;
  rows = exchange(rows, ceil_div(routing_.held_rows, routing_.expert_tp));
  if (routing_.expert_tp > 1)
    rows = move(CommKind::AllGather, along(kExpertTpAxis), rows, own_rows, routing_.held_rows);
  return sort_by_expert(rows);
}

Operand TokenDispatcher::send_back(Operand held) {
  held = sort_by_expert(held);
  if (kind_ == Dispatcher::AllGather) {
    const std::int64_t tokens = routing_.sent_rows / options_.top_k;
    const Operand all = allocate_rows(tokens * routing_.group.size());
    emitter_.emit(Reservation{.takes = {all}, .keeps = {held}});
    return move(CommKind::ReduceScatter, routing_.group, all, tokens, routing_.sent_rows);
  }
  const std::int64_t own_rows = routing_.held_rows / routing_.expert_tp;
  if (routing_.expert_tp > 1)
    held = move(CommKind::ReduceScatter, along(kExpertTpAxis), held, own_rows, own_rows);
  return exchange(held, routing_.sent_rows);
}

Operand TokenDispatcher::allocate_rows(std::int64_t count) {
  return emitter_.allocate(emitter_.on_each_rank(dtype_, {count, width_}));
}

Operand TokenDispatcher::move(CommKind kind, const Group& group, const Operand& from,
                              std::int64_t chunk_rows, std::int64_t result_rows) {
  const Operand into = allocate_rows(result_rows);
  Collective collective{kind, group, dtype_, chunk_rows * width_, from.ref, into.ref};
  collective.usage = {Purpose::Experts};
  emitter_.emit(collective);
  return into;
}

Operand TokenDispatcher::exchange(const Operand& from, std::int64_t result_rows) {
  const int ep = emitter_.mesh.ep;
  if (ep == 1) return from;
  const auto sent =
      static_cast<double>(std::min(routing_.held_rows / routing_.expert_tp, routing_.sent_rows));
  return move(CommKind::AllToAll, along(kExpertAxis), from,
              static_cast<std::int64_t>(sent * sent_share() / ep), result_rows);
}

/// An all-to-all delivers rows by sender, and a grouped GEMM needs them by expert. The others send
/// the tokens unsorted, so their one permutation is the Dispatch or the Combine.
Operand TokenDispatcher::sort_by_expert(const Operand& rows) {
  if (kind_ != Dispatcher::AllToAll || routing_.group.size() == 1 ||
      routing_.experts <= emitter_.mesh.ep)
    return rows;
  const Operand sorted = emitter_.allocate(rows.layout);
  emitter_.kernel(KernelKind::Copy, {rows}, {sorted});
  return sorted;
}

Group TokenDispatcher::along(ExpertAxis axis) const {
  return emitter_.mesh.of_experts().group(axis_bit(axis));
}

/// The share of a token's top-k copies that travel. DeepEP and HybridEP send a token once to each
/// node, or within one node to each rank, that has any of its experts.
double TokenDispatcher::sent_share() const {
  if (kind_ == Dispatcher::AllToAll) return 1;
  const Group group = along(kExpertAxis);
  const int nodes = group.size() / group.members_per_domain(emitter_.plan.cluster.links[0].devices);
  double places = nodes > 1 ? nodes : group.size();
  double draws = options_.top_k;
  // A router that chooses among its best groups keeps a token to the places of those groups.
  if (places >= options_.groups) {
    places *= static_cast<double>(options_.top_groups) / options_.groups;
  } else {
    draws = std::min(options_.top_k, options_.top_groups);
  }
  return places * (1 - std::pow(1 - (1 / places), draws)) / options_.top_k;
}

}  // namespace tp_plan
