#pragma once

#include "support/support.hpp"
#include "tp_plan/coordinator.hpp"

// The coordinator's operations, on sizes that do not divide.

namespace tp_plan::testing {

struct OperationCase {
  std::string kind;
  std::vector<DenseTensor> inputs;
  Options attributes{};
  int ids = -1;  // the input that holds them
};

/// Its values follow from its name.
DenseTensor random_tensor(const std::string& name, const std::vector<Extent>& dims);
/// The largest difference over the largest expected value.
double error_of(const Values& actual, const Values& expected);

/// Registers "snake", y = x + sin²(a·x) for "…i,i->…i", and "softmax", over the last dimension.
void register_test_kernels();
const std::vector<OperationCase>& operation_cases();

/// The output as "y", and the inputs' gradients by their names. It checks that what was moved and
/// held is what the operation had said.
using OperationResults = std::map<std::string, Values>;
OperationResults execute_case(Coordinator& coordinator, const OperationCase& tested,
                              const Partitioning& inputs, const Partitioning& strategy,
                              const std::optional<Partitioning>& output = {});
void check_same(const OperationResults& actual, const OperationResults& expected,
                double tolerance = 1e-5);

}  // namespace tp_plan::testing
