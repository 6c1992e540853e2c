#include "support/child.hpp"
#include "support/mpirun.hpp"

namespace tp_plan::testing {
namespace {

std::string output_of(const Words& words) {
  const Reply reply = Child(words).finish();
  REQUIRE_MESSAGE(reply.status == 0, join(words, " "), ": ", reply.out, reply.err);
  return reply.out;
}

TEST_CASE("the examples build against an installed project that has been moved, and run") {
  const Scratch scratch;
  const std::string prefix = scratch.path("moved");
  output_of({TP_PLAN_CMAKE, "--install", TP_PLAN_BUILD_DIR, "--prefix", scratch.path("first")});
  std::filesystem::rename(scratch.path("first"), prefix);
  std::filesystem::copy(source_path("examples/cpp"), scratch.path("source"));
  output_of(
      {TP_PLAN_CMAKE, "-G", TP_PLAN_GENERATOR, "-S", scratch.path("source"), "-B",
       scratch.path("build"), "-DCMAKE_PREFIX_PATH=" + prefix,
       std::string("-DCMAKE_CXX_COMPILER=") + TP_PLAN_COMPILER,
       std::string("-DCMAKE_CXX_FLAGS=") + TP_PLAN_COMPILER_FLAGS + " -O0 -Wall -Wextra -Werror"});
  output_of({TP_PLAN_CMAKE, "--build", scratch.path("build")});

  const std::string mlp = scratch.path("build/example-mlp");
  const std::string plan = scratch.path("plan.json");
  check_holds(output_of({mlp, "threads"}), {"matches the unsharded MLP"});
  check_holds(output_of({scratch.path("build/example-custom"),
                         source_path("examples/custom-operator.json")}),
              {"wave", "is 5 6 7"});
  output_of({scratch.path("build/example-workflows"), plan});
  const std::string program = prefix + "/bin/tp-plan";
  CHECK(Json::parse(output_of({program, "simulate", plan, "--json"}))["prediction"]["fits"] ==
        true);

  if (!has_mpi()) return;
  check_holds(output_of(mpirun(3) + Words{mlp, "mpi"}), {"matches the unsharded MLP"});
  output_of({program, "plan", "llama-tiny", "--cluster", "cpu:2", "--seq-len", "16", "-o", plan});
  check_holds(output_of(mpirun(2) + Words{program, "run", plan, "--json"}), {"losses"});
}

}  // namespace
}  // namespace tp_plan::testing
