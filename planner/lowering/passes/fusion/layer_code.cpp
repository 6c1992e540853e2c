#include "planner/lowering/passes/fusion/layer_code.hpp"

#include <algorithm>
#include <span>
#include <utility>

#include "core/arithmetic.hpp"
#include "program/matmul_inputs.hpp"

namespace tp_plan {
namespace {

/// A GEMM's operand can have any distance between its rows, so those must be the tokens.
bool has_tokens_as_rows(const LayerCode::OperandUse& use) {
  const Kernel& kernel = *use.kernel;
  const auto& options = std::get<MatmulOptions>(kernel.options);
  if (options.batch_dims > 0) return false;
  if (use.is_output || use.index == MatmulInputs(kernel).addend) return options.m_dims == 2;
  const int k_dims = kernel.inputs[0].layout.shape.size() - options.m_dims;
  if (use.index == 0) return (options.transpose_a ? k_dims : options.m_dims) == 2;
  return use.index == 1 && !options.transpose_b && k_dims == 2;
}

/// The operands whose token stride the kernels of backend/cuda/ heed.
bool takes_token_stride(const LayerCode::OperandUse& use) {
  const Kernel& kernel = *use.kernel;
  const bool is_first_input = !use.is_output && use.index == 0;
  if (kernel.routing) return false;
  if (is_attention(kernel.kind))
    return use.is_output ? is_attention_backward(kernel.kind) && use.index > 0 : use.index < 3;
  switch (kernel.kind) {
    case KernelKind::Matmul: return has_tokens_as_rows(use);
    case KernelKind::Activation:
    case KernelKind::ActivationBackward: return true;
    case KernelKind::Rotary:
    case KernelKind::CrossEntropyBackward: return use.index == 0;
    case KernelKind::Norm: return is_first_input && kernel.outputs.size() == 2;
    case KernelKind::NormBackward: return use.index == 0 && kernel.inputs.size() == 4;
    case KernelKind::Sum:
    case KernelKind::RowMax:
    case KernelKind::RowSums:
    case KernelKind::RowBest:
    case KernelKind::CacheWrite:
    case KernelKind::CachedAttention: return is_first_input;
    default: return false;
  }
}

std::uint64_t bit_of(int buffer) {
  return std::uint64_t{1} << (static_cast<unsigned>(buffer) % 64);
}

void note_operand_uses(Kernel& kernel, int buffer, std::vector<LayerCode::OperandUse>& uses) {
  for (const bool is_output : {false, true}) {
    std::vector<Operand>& operands = is_output ? kernel.outputs : kernel.inputs;
    for (int index = 0; index < length(operands); ++index) {
      if (operands[index].ref.buffer == buffer)
        uses.emplace_back(&kernel, &operands[index], is_output, index);
    }
  }
}

}  // namespace

LayerCode::LayerCode(std::vector<Loop*> loops, int first_buffer, const Block& block,
                     ProgramRecorder& emitter)
    : loops(std::move(loops)),
      mesh(emitter.mesh),
      first_buffer_(first_buffer),
      ends_in_loss_(&emitter.graph.ops[block.ops.back()] == &emitter.graph.loss()),
      stage_program_(emitter.stage_program) {
  for (const Loop* loop : this->loops) {
    std::vector<std::uint64_t>& masks = masks_.emplace_back(loop->instructions.size());
    for (int position = 0; position < length(masks); ++position) {
      for_each_buffer(loop->instructions[position].action, [&](const BufferRef& ref, bool, bool) {
        masks[position] |= bit_of(ref.buffer);
      });
    }
  }
}

std::vector<std::uint64_t>& LayerCode::masks_of(const Loop& loop) {
  return masks_[std::ranges::find(loops, &loop) - loops.begin()];
}

std::vector<LayerCode::OperandUse> LayerCode::plain_uses(const Operand& operand) const {
  const int buffer = operand.ref.buffer;
  if (buffer < first_buffer_ || stage_program_.buffers[buffer].region != Region::Scratch ||
      operand.layout.token_stride > 0)
    return {};
  constexpr std::size_t kUsualUses = 8;
  std::vector<OperandUse> uses;
  uses.reserve(kUsualUses);
  for (int loop = 0; loop < length(loops); ++loop) {
    const std::span masks(masks_[loop]);
    const auto may_use = [bit = bit_of(buffer)](std::uint64_t mask) { return (mask & bit) != 0; };
    for (auto mask = masks.begin();
         (mask = std::find_if(mask, masks.end(), may_use)) != masks.end(); ++mask) {
      Instruction& instruction = loops[loop]->instructions[mask - masks.begin()];
      if (auto* const kernel = std::get_if<Kernel>(&instruction.action)) {
        note_operand_uses(*kernel, buffer, uses);
      } else if (uses_buffer(instruction.action, buffer)) {
        return {};
      }
    }
  }
  const auto is_plain = [&](const OperandUse& use) {
    return use.operand->ref == BufferRef{buffer} && use.operand->layout == operand.layout &&
           !use.operand->later_half_below;
  };
  if (!std::ranges::all_of(uses, is_plain)) uses.clear();
  return uses;
}

bool LayerCode::can_stride(const Operand& operand) const {
  const TensorLayout& layout = operand.layout;
  if (layout.shape.size() < 3 || layout.sharding.contains({PlacementKind::Single})) return false;
  const std::vector<OperandUse> uses = plain_uses(operand);
  return !uses.empty() && std::ranges::all_of(uses, takes_token_stride);
}

void LayerCode::move(Operand operand, BufferRef place, std::int64_t token_stride) {
  const auto redirect = [&](Operand& each) {
    if (each.ref.buffer != operand.ref.buffer) return;
    each.ref = place;
    each.layout.token_stride = token_stride;
  };
  for (const OperandUse& use : plain_uses(operand)) redirect(*use.operand);
  for (std::vector<std::uint64_t>& masks : masks_) {
    for (std::uint64_t& mask : masks) {
      if ((mask & bit_of(operand.ref.buffer)) != 0) mask |= bit_of(place.buffer);
    }
  }
  if (std::optional<OutputEntry>& output = stage_program_.output) {
    redirect(output->operand);
    std::ranges::for_each(output->chunks, redirect);
  }
  const Shape shard = largest_shard(operand.layout, mesh);
  std::int64_t& bytes = stage_program_.buffers[place.buffer].bytes;
  bytes = std::max(bytes, round_up(operand.layout.bytes_of(shard[0] * shard[1] * token_stride),
                                   kBufferAlignment));
}

void LayerCode::erase(Loop& loop, int position, int heir) {
  std::vector<std::uint64_t>& masks = masks_of(loop);
  masks[heir] |= masks[position];
  masks.erase(masks.begin() + position);
  loop.instructions.erase(loop.instructions.begin() + position);
  std::optional<OutputEntry>& output = stage_program_.output;
  if (ends_in_loss_ && output && &loop == loops[0] && position < output->instruction)
    --output->instruction;
}

Kernel* dense_kernel(Instruction& instruction, KernelKind kind) {
  auto* const kernel = std::get_if<Kernel>(&instruction.action);
  return kernel != nullptr && kernel->kind == kind && !kernel->routing ? kernel : nullptr;
}

bool accessed_between(const Loop& loop, int first, int last, BufferRef ref,
                      const std::function<bool(const Access&)>& matters) {
  bool found = false;
  for (int position = first + 1; position < last; ++position) {
    for_each_buffer(loop.instructions[position].action,
                    [&](const BufferRef& own, bool reads, bool writes) {
                      found = found || (own.same_copy(ref) && matters({own, 0, reads, writes}));
                    });
  }
  return found;
}

bool written_between(const Loop& loop, int first, int last, BufferRef ref) {
  return accessed_between(loop, first, last, ref,
                          [](const Access& access) { return access.writes; });
}

void add_label(Instruction& fused, const Instruction& part) {
  if (part.label != fused.label) fused.label += " + " + part.label;
}

std::int64_t token_width(const TensorLayout& layout, const Mesh& mesh) {
  return element_count(largest_shard(layout, mesh).slice(2, layout.shape.size()));
}

bool follows_in_token(const Operand& left, const Operand& right, const Mesh& mesh) {
  if (left.layout.token_stride == 0 || left.layout.token_stride != right.layout.token_stride)
    return false;
  BufferRef end = left.ref;
  end.offset += left.layout.bytes_of(token_width(left.layout, mesh));
  return end == right.ref;
}

Operand as_columns(Operand first, const Shape& features) {
  TensorLayout& layout = first.layout;
  layout.shape = layout.shape.slice(0, 2) + features;
  for (Placement& placement : layout.sharding) {
    if (placement.kind == PlacementKind::Split && placement.dim >= 2) placement = {};
  }
  if (layout.token_stride == element_count(features)) layout.token_stride = 0;
  return first;
}

}  // namespace tp_plan
