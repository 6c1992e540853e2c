#include "planner/lowering/hand_over.hpp"

#include <utility>
#include <vector>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

/// Another framework passes the tensor itself, so there the buffer only changes hands.
void add_receipt(Task task, const std::vector<Operand>& given, ChunkTasks& receiver,
                 ProgramRecorder& emitter) {
  const std::size_t phase = ordinal(task.phase);
  const std::vector<Operand>& taken = receiver.kept[phase];
  ensure(given.size() == taken.size(), "both chunks list the same tensors");
  emitter.set_label(task.phase == Phase::ReceiveInput ? "the pipeline's activations"
                                                      : "the pipeline's gradients");
  emitter.record_into(task.loops.emplace_back());
  for (int index = 0; index < length(given); ++index) {
    const Operand from{given[index].ref, taken[index].layout};
    if (emitter.traits.own_backend) {
      emitter.kernel(KernelKind::Copy, {from}, {taken[index]});
    } else {
      emitter.emit(Reservation{.takes = {taken[index]}, .keeps = {from}});
    }
  }
  receiver.usual[phase] = receiver.last[phase] = length(emitter.stage_program.tasks);
  emitter.stage_program.tasks.push_back(std::move(task));
}

}  // namespace

void add_hand_over(int chunk, ChunkTasks& earlier, ChunkTasks& later, ProgramRecorder& emitter) {
  add_receipt({Phase::ReceiveInput, {}, chunk + 1}, earlier.kept[ordinal(Phase::SendOutput)], later,
              emitter);
  add_receipt({Phase::ReceiveGradient, {}, chunk}, later.kept[ordinal(Phase::SendGradient)],
              earlier, emitter);
}

}  // namespace tp_plan
