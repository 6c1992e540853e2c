#include "planner/lowering/program_recorder.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"

namespace tp_plan {

Operand ProgramRecorder::allocate(const TensorLayout& layout) {
  return declare(layout, {.name = {}, .copies = loop_->count});
}

void ProgramRecorder::emit(Action&& action) {
  loop_->instructions.emplace_back(std::move(action), label_);
}

Operand ProgramRecorder::declare(const TensorLayout& layout, Buffer buffer) {
  if (buffer.name.empty()) buffer.name = label_;
  buffer.bytes = round_up(largest_shard_bytes(layout, mesh), kBufferAlignment);
  const BufferRef ref{.buffer = length(stage_program.buffers),
                      .on_host = buffer.region == Region::Host};
  stage_program.buffers.push_back(std::move(buffer));
  return {ref, layout};
}

Operand ProgramRecorder::feed(int tensor, const Sharding& sharding) {
  const auto [entry, is_new] = feeds_.try_emplace({tensor, as_stored(sharding)});
  if (!is_new) return entry->second;
  const Tensor& input = graph.tensors[tensor];
  const int batch_dim = input.dims.index_of(kBatchDim);
  entry->second = declare(value_layout(tensor, sharding),
                          {.name = input.name,
                           .kind = MemoryKind::Activations,
                           .region = Region::Persistent,
                           .indexing = batch_dim < 0 ? Indexing::None : Indexing::MicroBatch,
                           .copies = batch_dim < 0 ? 1 : plan.layout.micro_batches});
  stage_program.inputs.push_back(
      {input.name, input.input_kind, entry->second, batch_dim, input.dims.index_of(kSeqDim),
       graph.id_range(tensor), input.ahead,
       std::ranges::all_of(input.uses, [&](Use use) { return graph.ops[use.op].is_loss(); })});
  return entry->second;
}

}  // namespace tp_plan
