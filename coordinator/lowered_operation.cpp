#include "coordinator/lowered_operation.hpp"

#include <cmath>

#include "coordinator/distributions.hpp"
#include "cost/signature.hpp"
#include "planner/lowering/passes/assign_streams.hpp"
#include "planner/lowering/passes/place_buffers.hpp"
#include "simulator/simulate.hpp"

namespace tp_plan {

ProgramWriter::ProgramWriter(const Plan& plan) : emitter_(plan, {}, stage_program_) {
  emitter_.record_into(loop_);
}

Operand ProgramWriter::keep(const std::string& name, const TensorLayout& layout) {
  return emitter_.declare(layout, {.name = name,
                                   .kind = MemoryKind::Activations,
                                   .region = Region::Persistent,
                                   .indexing = Indexing::None});
}

BoundProgram ProgramWriter::finish(std::vector<OperandBinding> inputs,
                                   std::vector<OperandBinding> outputs) && {
  const Mesh& mesh = emitter_.mesh;
  const Cluster& cluster = emitter_.plan.cluster;
  Requirements needs;
  for (const Instruction& instruction : loop_.instructions) {
    if (!instruction.communicates()) continue;
    const Signature signature = signature_of(instruction.action, mesh, natively(cluster));
    needs.communication.push_back({std::string(signature.name()),
                                   static_cast<int>(signature.sizes.back()),
                                   std::llround(wire_bytes(signature))});
  }
  assign_streams(loop_, mesh, cluster.overlaps_communication());
  stage_program_.output.reset();
  stage_program_.tasks = {{Phase::Forward, {std::move(loop_)}}};
  stage_program_.schedule = {{}};
  place_buffers(stage_program_, 1);
  needs.memory_bytes = stage_program_.arena_bytes();
  Program program{mesh, {std::move(stage_program_)}, mesh.size()};
  needs.predicted_s = predict(program, natively(cluster)).step_time_s;
  return {std::move(program), std::move(inputs), std::move(outputs), std::move(needs)};
}

Distribution gradient_distribution(const Distribution& tensor, const Mesh& mesh) {
  return distribution_of(tensor.name, tensor.dims,
                         gradient_sharding(layout_of(tensor, mesh).sharding), mesh);
}

Operation::Operation(std::shared_ptr<const LoweredOperation> lowered)
    : lowered_(std::move(lowered)) {}

const std::string& Operation::id() const { return lowered_->id; }
const std::string& Operation::kind() const { return lowered_->kind; }
const std::string& Operation::strategy() const { return lowered_->strategy; }
const std::vector<Distribution>& Operation::inputs() const { return lowered_->inputs; }
const Distribution& Operation::output() const { return lowered_->output; }
const Requirements& Operation::forward() const { return lowered_->forward.requirements; }
std::optional<Requirements> Operation::backward() const {
  if (!lowered_->backward) return std::nullopt;
  return lowered_->backward->requirements;
}

}  // namespace tp_plan
