#pragma once

#include <memory>
#include <set>
#include <vector>

#include "backend/runtime/ranks.hpp"
#include "coordinator/lowered_operation.hpp"

namespace tp_plan {

/// Runs one Program after another on the same ranks. Inputs and outputs are tensors on the host.
class Execution {
 public:
  Execution(const ExecutionContext& context, Mesh mesh)
      : context_(context), mesh_(std::move(mesh)) {}

  struct Outcome {
    std::vector<DistributedTensor> outputs;
    OperationStatistics statistics;
  };
  /// There is a tensor for each of the Program's inputs. `doing` must be the same in all processes.
  Outcome run(const BoundProgram& bound, const std::vector<const DistributedTensor*>& inputs,
              const std::string& doing);
  /// Gathers the partitions, and has the operation's pattern combine them.
  Outcome run_pattern(const LoweredOperation& operation, const DistributedTensor& input);

  [[nodiscard]] std::vector<int> local_ranks() const;
  [[nodiscard]] DistributedTensor zeros(const Distribution& distribution) const;
  /// Throws if the tensor is not distributed as expected, or if its local partitions are
  /// incomplete.
  void check(const DistributedTensor& tensor, const Distribution& expected,
             const std::string& doing) const;

 private:
  void load(const Program& program);
  void write(Executor& executor, const OperandBinding& binding,
             const DistributedTensor& tensor) const;
  [[nodiscard]] float label_scale(const BoundProgram& bound,
                                  const std::vector<const DistributedTensor*>& inputs) const;

  ExecutionContext context_;
  Mesh mesh_;
  std::unique_ptr<Program> program_;  // which the ranks refer to
  std::unique_ptr<Ranks> ranks_;
  std::set<Group> groups_;  // Those for which the ranks have communicators.
  int runs_ = 0;
};

}  // namespace tp_plan
