#include "cuda/machine.hpp"
#include "doubles/control.hpp"
#include "support/operations.hpp"

namespace tp_plan::testing {
namespace {

TEST_CASE("a coordinator's operations give the CPU's numbers on three GPUs") {
  for (const auto& [dtype, tolerance] : {std::pair{"fp32", 1e-5}, std::pair{"bf16", 0x1p-6}}) {
    doubles::reset({});
    {
      Coordinator cpus(ProcessGroup::threads(3), {.dtype = dtype, .cluster = "h100:3"});
      Coordinator gpus(ProcessGroup::nccl(3), {.dtype = dtype, .note = [](const std::string&) {}});
      for (const OperationCase& tested : operation_cases()) {
        INFO(tested.kind);
        check_same(execute_case(gpus, tested, Split::Row, Split::Automatic),
                   execute_case(cpus, tested, Split::Row, Split::Automatic), tolerance);
      }
      CHECK(doubles::counts().collectives > 0);
    }
    check_machine();
  }
}

TEST_CASE("more ranks than GPUs are refused") {
  doubles::reset({.gpus = 2});
  CHECK_THROWS_WITH_AS(Coordinator{ProcessGroup::nccl(3)}, doctest::Contains("this machine has 2"),
                       RunError);
}

}  // namespace
}  // namespace tp_plan::testing
