#include "planner/lowering/ops/sampling.hpp"

#include <algorithm>
#include <utility>

#include "planner/lowering/reshard.hpp"

namespace tp_plan {
namespace {

Operand whole_rows(const Operand& logits, Emitter& emitter) {
  Sharding whole = logits.layout.sharding;
  std::ranges::replace(whole, split_on(logits.layout.shape.size() - 1), Placement{});
  return reshard(logits, whole, emitter);
}

}  // namespace

void lower_sampling(const OperatorCall& call, Emitter& emitter) {
  const bool is_draft = &emitter.graph.ops[call.op] != &emitter.graph.loss();
  const bool draws = emitter.options.samples && !is_draft;
  const Operand logits = draws ? whole_rows(call.inputs[0], emitter) : call.inputs[0];
  const Group shards = emitter.mesh.group(
      axes_with(logits.layout.sharding, split_on(logits.layout.shape.size() - 1)));
  const auto candidates = [&](int count) {
    return emitter.allocate(
        emitter.on_each_rank(DType::Fp32, {count, logits.layout.shape[0], kSampleFields}));
  };
  Operand best = candidates(1);
  emitter.kernel(KernelKind::RowBest,
                 draws ? std::vector{logits, call.state[0]} : std::vector{logits}, {best});
  if (shards.size() > 1) {
    const Operand own = std::exchange(best, candidates(shards.size()));
    emitter.emit(Collective{CommKind::AllGather, shards, DType::Fp32,
                            element_count(own.layout.shape), own.ref, best.ref});
  }
  emitter.kernel(KernelKind::Sample, {best, call.state[0]}, {accumulating(call.state[1])});
  if (is_draft) return;  // it stays on the device
  // An engine schedules the next step, and hands out each sequence's token.
  emitter.stall(emitter.options.pass == Pass::Decode ? StallCause::Token : StallCause::Prompts);
  emitter.stall(StallCause::Sequence, logits.layout.shape[0]);
}

}  // namespace tp_plan
