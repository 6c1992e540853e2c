#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "planner/lowering/program_recorder.hpp"

namespace tp_plan {

/// The instructions of one layer, in all the loops that it was lowered into. The buffers from
/// `first_buffer` on are the layer's own, so these loops hold every use of them.
class LayerCode {
 public:
  struct OperandUse {
    const Kernel* kernel;
    Operand* operand;
    bool is_output;
    int index;  // among the kernel's inputs or outputs
  };

  /// The first loop is the forward pass.
  LayerCode(std::vector<Loop*> loops, int first_buffer, const Block& block,
            ProgramRecorder& emitter);

  /// Every use of the operand's buffer, in order, if the buffer is the layer's own and only kernels
  /// use it, all of them whole and dense. Otherwise nothing.
  [[nodiscard]] std::vector<OperandUse> plain_uses(const Operand& operand) const;
  /// Whether there are such uses, and each kernel can also take the operand with a token stride.
  [[nodiscard]] bool can_stride(const Operand& operand) const;

  /// Moves a tensor with plain uses to another place, whose buffer grows to hold it.
  void move(Operand operand, BufferRef place, std::int64_t token_stride);
  /// Removes the instruction at `position`, whose operands the one at `heir` has taken over.
  void erase(Loop& loop, int position, int heir);

  const std::vector<Loop*> loops;
  const Mesh& mesh;

 private:
  std::vector<std::uint64_t>& masks_of(const Loop& loop);

  /// By loop and instruction, a bit for each buffer that it may use. Buffers share the 64 bits.
  std::vector<std::vector<std::uint64_t>> masks_;
  int first_buffer_;
  bool ends_in_loss_;
  StageProgram& stage_program_;
};

/// The instruction's kernel if it is of this kind and not one of experts, or else null.
Kernel* dense_kernel(Instruction& instruction, KernelKind kind);

/// Whether an instruction after `first` and before `last` has an access to this copy of the buffer
/// for which `matters` holds. Accesses have no sizes here.
bool accessed_between(const Loop& loop, int first, int last, BufferRef ref,
                      const std::function<bool(const Access&)>& matters);
bool written_between(const Loop& loop, int first, int last, BufferRef ref);

/// Gives a fused instruction the label of one more of its parts.
void add_label(Instruction& fused, const Instruction& part);

/// The values of one token on the rank with the largest shard.
std::int64_t token_width(const TensorLayout& layout, const Mesh& mesh);

/// Whether `right` is the columns that come next after `left`, in one matrix.
bool follows_in_token(const Operand& left, const Operand& right, const Mesh& mesh);

/// The columns from `first` on, of which each rank has these `features` for a token.
Operand as_columns(Operand first, const Shape& features);

}  // namespace tp_plan
