#pragma once

#include <map>
#include <string>
#include <utility>

#include "planner/lowering/emitter.hpp"
#include "program/program.hpp"

namespace tp_plan {

/// An emitter that records buffers into a stage program, and instructions into one loop at a time.
class ProgramRecorder final : public Emitter {
 public:
  ProgramRecorder(const Plan& plan, const LoweringOptions& options, StageProgram& stage_program)
      : Emitter(plan, options), stage_program(stage_program) {}

  /// New buffers get a copy for each of the loop's layers.
  void record_into(Loop& loop) { loop_ = &loop; }
  /// Sets the label of the instructions and buffers that follow.
  void set_label(std::string label) { label_ = std::move(label); }
  [[nodiscard]] int instructions_recorded() const {
    return static_cast<int>(loop_->instructions.size());
  }

  Operand allocate(const TensorLayout& layout) override;
  void emit(Action&& action) override;

  /// Adds `buffer` to the stage program, sized for `layout`. If it has no name, it takes the label.
  Operand declare(const TensorLayout& layout, Buffer buffer);
  /// A graph input for every micro-batch, which the backend supplies in this sharding.
  Operand feed(int tensor, const Sharding& sharding);

  StageProgram& stage_program;

 private:
  Loop* loop_ = nullptr;
  std::string label_;
  std::map<std::pair<int, Sharding>, Operand> feeds_;
};

}  // namespace tp_plan
