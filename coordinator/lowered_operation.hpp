#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/launch/placement.hpp"
#include "core/reporter.hpp"
#include "planner/lowering/program_recorder.hpp"
#include "tp_plan/custom.hpp"
#include "tp_plan/operation.hpp"

namespace tp_plan {

/// What all operations of one coordinator are lowered for.
struct Setting {
  Plan plan;  // with its cluster, type and grid, and no graph
  ExecutionContext context;
  Reporter reporter;
};

/// A caller's tensor, and its place in a Program.
struct OperandBinding {
  Distribution tensor;
  Operand operand;
  bool is_gradient = false;
  std::int64_t id_range = 0;  // if it holds ids
  bool holds_labels = false;  // A loss is the mean over these labels.
};

/// The Program of an operation's forward or backward pass, with the caller's tensors bound to it.
struct BoundProgram {
  Program program;
  std::vector<OperandBinding> inputs;
  std::vector<OperandBinding> outputs;
  Requirements requirements;
};

struct LoweredOperation {
  std::weak_ptr<const Setting> setting;
  std::string id;
  std::string kind;
  std::string strategy;
  std::vector<Distribution> inputs;
  Distribution output;
  BoundProgram forward;
  std::optional<BoundProgram> backward;
  /// Set for a custom combination. `forward` then only gathers the partitions for it.
  std::shared_ptr<const CustomPattern> pattern;
};

/// Records a Program of one task, whose inputs and outputs are the caller's tensors.
class ProgramWriter {
 public:
  explicit ProgramWriter(const Plan& plan);

  [[nodiscard]] ProgramRecorder& emitter() { return emitter_; }
  [[nodiscard]] Loop& loop() { return loop_; }
  /// Adds a buffer that starts as zeros, and stays alive after the last instruction.
  Operand keep(const std::string& name, const TensorLayout& layout);
  /// Has the simulator check the Program, and predict its communication, memory and time.
  BoundProgram finish(std::vector<OperandBinding> inputs, std::vector<OperandBinding> outputs) &&;

 private:
  StageProgram stage_program_;
  ProgramRecorder emitter_;
  Loop loop_;
};

LoweredOperation lower_operator(const OperationRequest& request, const Setting& setting);
LoweredOperation lower_combination(const std::string& id, const Distribution& input,
                                   const Combination& how, const Plan& plan);

/// How the gradient of a tensor is distributed.
Distribution gradient_distribution(const Distribution& tensor, const Mesh& mesh);

}  // namespace tp_plan
