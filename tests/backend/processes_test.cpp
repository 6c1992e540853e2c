#include <fmt/format.h>

#include <csignal>
#include <iostream>
#include <numeric>
#include <set>

#include "commands/verify/verification.hpp"
#include "io/files.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/plan_file.hpp"
#include "support/child.hpp"
#include "support/mpirun.hpp"
#include "support/random_plan.hpp"

// The real program, alone and under mpirun.

namespace tp_plan::testing {
namespace {

struct FourRanks {
  FourRanks() {
    json_of(
        {"plan", "llama-tiny", "--cluster", "cpu:4", "--seq-len", "16", "--tp", "2", "-o", plan});
  }

  [[nodiscard]] Words endless_run() const {
    return {TP_PLAN_PROGRAM, "run", plan, "--steps", "100000", "--lr", "0", "-o", stats};
  }

  /// Sends `signal` to rank 2 in the middle of training.
  [[nodiscard]] Reply disturbed(int signal, const Words& flags = {}) const {
    const std::string note_pid = fmt::format(
        R"(echo $$ >{}/pid.${{OMPI_COMM_WORLD_RANK:-$PMI_RANK}}; exec "$@")", scratch.path());
    Child job(mpirun(4) + Words{"sh", "-c", note_pid, "sh"} + endless_run() + flags);
    job.wait_for_message(": loss");
    const auto pid_of = [&](int rank) {
      return std::stoi(read_text(scratch.path(fmt::format("pid.{}", rank))));
    };
    kill(pid_of(2), signal);
    Reply reply = job.finish();
    CHECK(reply.status != 0);
    CHECK_FALSE(std::filesystem::exists(stats));
    return reply;
  }

  Scratch scratch;
  std::string plan = scratch.path("plan.json");
  std::string stats = scratch.path("stats.json");
};

HostTensors read_dump(const Scratch& folder) {
  HostTensors tensors;
  const Checkpoint file(folder.path());
  for (const auto& [name, stored] : file.tensors()) {
    HostTensor& tensor = tensors[name];
    tensor.shape = stored.shape;
    tensor.values.resize(std::accumulate(stored.shape.begin(), stored.shape.end(), std::int64_t{1},
                                         std::multiplies<>()));
    stored.read(0, 1, tensor.values);
  }
  return tensors;
}

TEST_CASE_FIXTURE(FourRanks, "mpirun gives the numbers that threads give") {
  if (!has_mpi()) return;
  for (const DType dtype : {DType::Fp32, DType::Bf16}) {
    const Words run = {"run",   plan, "--steps", "2", "--dtype", std::string(name_of(dtype)),
                       "--dump"};
    const Scratch by_threads;
    const Scratch by_processes;
    const Json threads = json_of(run + Words{by_threads.path("model.safetensors")});
    const Reply reply = Child(mpirun(4) + Words{TP_PLAN_PROGRAM} + run +
                              Words{by_processes.path("model.safetensors"), "--json"})
                            .finish();
    REQUIRE_MESSAGE(reply.status == 0, reply.err);
    // Only the order of the sums over all four ranks may differ.
    const double tolerance = dtype == DType::Fp32 ? 1e-6 : 0x1p-8;
    const Json losses = Json::parse(reply.out).at("losses");
    for (const int step : {0, 1})
      CHECK(losses[step].get<double>() ==
            about(threads.at("losses")[step].get<double>(), tolerance));
    CHECK(compare_tensors(read_dump(by_threads), read_dump(by_processes)).deviations[0].error <=
          tolerance);
  }
}

TEST_CASE("decoding verifies with a process for each rank") {
  if (!has_mpi()) return;
  const Scratch scratch;
  const std::string plan = scratch.path("plan.json");
  json_of({"plan", "llama-tiny", "--cluster", "cpu:4", "--task", "infer", "--batch", "5", "--dp",
           "2", "--pp", "2", "-o", plan});
  const Reply reply = Child(mpirun(4) + Words{TP_PLAN_PROGRAM, "verify", plan}).finish();
  CHECK_MESSAGE(reply.status == 0, reply.out, reply.err);
}

TEST_CASE("random plans verify on MPI's collectives") {
  if (!has_mpi()) return;
  const Scratch scratch;
  std::set<std::string> kinds;
  for (unsigned seed = 0; seed < 4; ++seed) {
    const Layout layout{1, seed < 3 ? std::vector{2, 2} : std::vector{3}, 1};
    Plan plan = randomly_sharded({small_llama(), layout, 3, 5}, seed);
    if (seed == 3) plan.workload.offload = Offload::All;
    const Program program = lower(plan);
    for (const CountedInstruction& counted : counted_instructions(program.stage_programs[0])) {
      if (counted.instruction->communicates())
        kinds.emplace(action_name(counted.instruction->action));
    }
    const std::string path = scratch.file("plan.json", plan_json(plan).dump());
    const Reply reply =
        Child(mpirun(layout.devices()) + Words{TP_PLAN_PROGRAM, "verify", path}).finish();
    CHECK_MESSAGE(reply.status == 0, reply.out, reply.err);
  }
  CHECK(kinds.size() == kEnumSize<CommKind>);
}

TEST_CASE("and so do pipelines with ZeRO") {
  if (!has_mpi()) return;
  const Scratch scratch;
  std::set<int> zero_stages;
  for (unsigned seed = 0; zero_stages.size() < 3; ++seed) {
    const Plan plan = random_combined_plan(seed, 6);
    const Layout& layout = plan.layout;
    if (layout.pp == 1 || layout.zero == 0 || !zero_stages.insert(layout.zero).second) continue;
    const std::string path = scratch.file("plan.json", plan_json(plan).dump());
    const Reply reply =
        Child(mpirun(layout.devices()) + Words{TP_PLAN_PROGRAM, "verify", path}).finish();
    CHECK_MESSAGE(reply.status == 0, reply.out, reply.err);
  }
}

TEST_CASE("and the schedules in a V, whose first stage has the loss") {
  if (!has_mpi()) return;
  const Scratch scratch;
  for (const Schedule schedule : {Schedule::ZeroBubbleV, Schedule::DualPipeV}) {
    const Layout layout{2, {}, 4, 2, schedule, {{1}, {2}, {1}, {2}}};
    const std::string path =
        scratch.file("plan.json", plan_json(HandPlan(small_gpt2(4), layout, 8, 8).plan).dump());
    const Reply reply = Child(mpirun(4) + Words{TP_PLAN_PROGRAM, "verify", path}).finish();
    CHECK_MESSAGE(reply.status == 0, reply.out, reply.err);
  }
}

TEST_CASE("and experts with a ring of attention") {
  if (!has_mpi()) return;
  const Scratch scratch;
  const Layout layout{.dp = 2, .tp_axes = {}, .cp = 2, .ep = 2, .expert_tp = 2};
  const std::string path =
      scratch.file("plan.json", plan_json(HandPlan(small_experts(), layout, 3, 8).plan).dump());
  const Reply reply = Child(mpirun(4) + Words{TP_PLAN_PROGRAM, "verify", path}).finish();
  CHECK_MESSAGE(reply.status == 0, reply.out, reply.err);
}

TEST_CASE_FIXTURE(FourRanks, "a wrong number of processes is one message") {
  if (!has_mpi()) return;
  const Reply reply = Child(mpirun(3) + endless_run()).finish();
  CHECK(reply.status == 2);
  check_holds(reply.err, {"the plan has 4 ranks, but the launcher started 3", "mpirun -np 4"});
  CHECK(reply.err.find("error:") == reply.err.rfind("error:"));
}

TEST_CASE_FIXTURE(FourRanks, "a process with other tokens is refused") {
  if (!has_mpi()) return;
  const auto run = [&](const std::string& last) {
    const std::string rows =
        "[[1, 2], [1, 2], [1, 2], [1, 2], [1, 2], [1, 2], [1, 2], [1, " + last + "]]";
    return Words{TP_PLAN_PROGRAM, "run", plan, "--tokens", scratch.file(last + ".json", rows)};
  };
  const Reply reply = Child(mpirun(3) + run("2") + Words{":", "-np", "1"} + run("3")).finish();
  CHECK(reply.status == 2);
  check_holds(reply.err, {"ranks 0 and 3 have different flags, tokens or weights"});
}

TEST_CASE_FIXTURE(FourRanks, "a killed rank ends the others, which name it") {
  if (has_mpi()) check_holds(disturbed(SIGKILL).err, {"no answer from rank 2", "step "});
}

TEST_CASE_FIXTURE(FourRanks, "a stopped rank ends the others after the timeout") {
  if (!has_mpi()) return;
  check_holds(disturbed(SIGSTOP, {"--timeout", "5"}).err,
              {"no progress for 5 s", "no answer from rank 2", "step "});
}

TEST_CASE_FIXTURE(FourRanks, "an interrupt of one process ends all") {
  if (has_mpi()) check_holds(disturbed(SIGINT).err, {"interrupted", "rank 0 was", "rank 3 was"});
}

TEST_CASE_FIXTURE(FourRanks, "Ctrl-C ends threads, and keeps the earlier file") {
  write_atomically(stats, "earlier");
  Child run(endless_run());
  run.wait_for_message(": loss");
  kill(run.pid(), SIGINT);
  const Reply reply = run.finish();
  CHECK(reply.status == 128 + SIGINT);
  check_holds(reply.err, {"error: interrupted"});
  CHECK(read_text(stats) == "earlier");
  CHECK(std::distance(std::filesystem::directory_iterator(scratch.path()), {}) == 2);
}

TEST_CASE_FIXTURE(FourRanks, "a loss that is not finite is reported") {
  const Reply reply = command({"run", plan, "--steps", "9", "--lr", "1e30", "-o", stats});
  CHECK(reply.status == 1);
  check_holds(reply.err, {"has loss", "lower --lr"});
  CHECK_FALSE(std::filesystem::exists(stats));
}

}  // namespace
}  // namespace tp_plan::testing
