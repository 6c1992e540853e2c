#include <algorithm>
#include <barrier>

#include "backend/runtime/trainer.hpp"
#include "commands/verify/verification.hpp"
#include "cuda/machine.hpp"
#include "doubles/control.hpp"
#include "planner/lowering/lower.hpp"
#include "support/child.hpp"
#include "support/random_plan.hpp"

// Planted faults must be caught, and real ones must end in one clear message.

namespace tp_plan::testing {
namespace {

using doubles::Fault;

Program four_rank_program() {
  HandPlan hand(small_gpt2(), {2, {2}, 1}, 2, 8);
  hand.split("up", {"ffn"}).split("activation", {"ffn"}).split("down", {"ffn"});
  return lower(for_gpus(hand.plan));
}

/// Why a run on the machine is not the CPU's `reference`; nothing if it is.
std::string objection(const Program& program, const HostTensors& reference,
                      const doubles::Machine& machine) {
  doubles::reset(machine);
  try {
    const HostTensors results = results_of(program, {.gpus = &open_cuda_module()});
    return compare_tensors(reference, results).passed() ? "" : "wrong numbers";
  } catch (const RunError& error) {
    return error.what();
  }
}

void check_caught(const Program& planted, Fault fault, const Words& parts) {
  const HostTensors reference = results_of(four_rank_program());
  for (std::uint64_t seed = 1; seed <= 3; ++seed) {
    CAPTURE(seed);
    REQUIRE(objection(four_rank_program(), reference, {.seed = seed}).empty());
    const std::string found = objection(planted, reference, {.seed = seed, .fault = fault});
    CHECK_FALSE(found.empty());
    check_holds(found, parts);
  }
}

std::vector<Instruction>& forward_layer(StageProgram& stage_program) {
  return std::ranges::max_element(stage_program.tasks.front().loops, {}, &Loop::count)
      ->instructions;
}

TEST_CASE("one missing event wait is caught, whichever stream runs first") {
  Program program = four_rank_program();
  std::ranges::find_if(forward_layer(program.stage_programs[0]), [](const Instruction& step) {
    return !step.communicates() && !step.waits.empty();
  })->waits.clear();
  check_caught(program, Fault::None, {"race"});
  check_caught(four_rank_program(), Fault::DroppedEventWait, {"race"});
}

TEST_CASE("a host that cannot pin what is offloaded, and a GEMM on the host, are named") {
  Plan plan = for_gpus(HandPlan(small_gpt2(1), {}, 1, 4).plan);
  plan.workload.offload = Offload::All;
  Program program = lower(plan);
  check_holds(objection(program, {}, {.pinnable_bytes = 1024}),
              {"cudaHostAlloc", "cannot pin", "--offload none"});
  check_machine();
  StageProgram& stage_program = program.stage_programs[0];
  const BufferRef on_host = stage_program.buckets.back().weight.ref;
  for (Instruction& step : stage_program.tasks.front().loops.back().instructions) {
    if (action_name(step.action) == "matmul") std::get<Kernel>(step.action).inputs[0].ref = on_host;
  }
  check_holds(objection(program, {}, {}), {"cublas", "is in the host's memory"});
}

TEST_CASE("a wrong leading dimension is caught") {
  check_caught(four_rank_program(), Fault::WrongLeadingDimension, {});
}

TEST_CASE("collectives that some ranks issue in another order are caught") {
  // Ranks 1 and 2 take their two groups the other way round, so each waits for a rank that waits.
  Program program = four_rank_program();
  program.stage_programs = std::vector(program.ranks(), program.stage_programs[0]);
  program.ranks_per_stage = 1;
  for (int rank = 0; rank < program.ranks(); ++rank) {
    std::vector<Instruction>& steps = forward_layer(program.stage_programs[rank]);
    Instruction extra{std::ranges::find_if(steps, &Instruction::communicates)->action};
    for (const AxisSet axes :
         rank == 1 || rank == 2 ? std::array<AxisSet, 2>{2, 1} : std::array<AxisSet, 2>{1, 2}) {
      std::get<Collective>(extra.action).group = program.mesh.group(axes);
      steps.push_back(extra);
    }
  }
  check_caught(program, Fault::None, {"deadlock"});
}

TEST_CASE("a step allocates nothing, and the host does not wait until all of it is issued") {
  const Program program = four_rank_program();
  doubles::reset({});
  Ranks ranks(program, {.gpus = &open_cuda_module()});
  const doubles::Counts before = doubles::counts();
  const std::int64_t steps = issued_instructions(program.stage_programs[0]);
  std::int64_t waits_so_far = -1;
  std::barrier all_at_last_step(4, [&]() noexcept { waits_so_far = doubles::counts().host_waits; });
  ranks.together([&](Executor& executor) {
    executor.run({}, [&, begun = std::int64_t{0}](const InstructionPosition&) mutable {
      if (++begun == steps) all_at_last_step.arrive_and_wait();
    });
  });
  CHECK(waits_so_far == before.host_waits);
  CHECK(doubles::counts().allocations == before.allocations);
  CHECK(doubles::counts().live_handles == before.live_handles);
  CHECK(doubles::counts().collectives > before.collectives);
}

TEST_CASE("no thread goes past a collective before all have come to it") {
  const Program program = four_rank_program();
  doubles::reset({});
  Ranks ranks(program, {.gpus = &open_cuda_module()});
  std::atomic<int> arrivals = 0;
  std::atomic<int> ahead = 0;
  ranks.together([&](Executor& executor) {
    executor.run({}, [&, passed = 0](const InstructionPosition& position) mutable {
      if (arrivals < 4 * passed) ++ahead;
      if (!position.loop.instructions[position.instruction].communicates()) return;
      ++passed;
      ++arrivals;
    });
  });
  CHECK(arrivals > 0);
  CHECK(ahead == 0);
}

struct GpuPlan {
  GpuPlan() {
    json_of({"plan", scratch.file("config.json", R"({"model_type": "llama", "hidden_size": 32,
                 "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 64,
                 "vocab_size": 64})"),
             "--cluster", "h100:4", "--seq-len", "16", "--global-batch", "2", "--tp", "2", "-o",
             plan});
  }

  /// The one message with which a run on the machine fails.
  [[nodiscard]] std::string failure(const doubles::Machine& machine) const {
    doubles::reset(machine);
    const Reply reply = command({"run", plan, "-o", stats});
    CHECK(reply.status == 1);
    CHECK(reply.err.find("error:") == reply.err.rfind("error:"));
    CHECK_FALSE(std::filesystem::exists(stats));
    return reply.err;
  }

  Scratch scratch;
  std::string plan = scratch.path("plan.json");
  std::string stats = scratch.path("stats.json");
};

TEST_CASE_FIXTURE(GpuPlan, "a machine that cannot run the plan is refused before any work") {
  const auto refused = [&](const doubles::Machine& machine, const Words& parts) {
    check_holds(failure(machine), parts);
    CHECK(doubles::counts().allocations == 0);
  };
  refused({.has_driver = false}, {"no NVIDIA driver", "--backend cpu"});
  refused({.gpus = 0}, {"no GPU", "CUDA_VISIBLE_DEVICES"});
  refused({.gpus = 2}, {"needs 4 GPUs, but this machine has 2"});
  refused({.memory_bytes = 16 << 20}, {"on GPU 0", "free", "--cluster local"});
  refused({.major = 7}, {"compute capability 7.0"});
}

TEST_CASE_FIXTURE(GpuPlan, "an error inside NCCL ends all ranks") {
  check_holds(failure({.fault = Fault::NcclAsyncError}), {"rank ", "NCCL", "in step 1"});
  check_machine();
}

TEST_CASE_FIXTURE(GpuPlan, "ranks that wait to connect give up when a peer cannot join") {
  check_holds(failure({.fault = Fault::NcclPeerFailsToJoin}), {"rank 1", "ncclCommInitRankConfig"});
  check_machine();
}

TEST_CASE_FIXTURE(GpuPlan, "a stalled GPU ends the run after the timeout, with the step and peer") {
  const Reply reply = Child({"DOUBLES_FAULT=StalledGpu", TP_PLAN_PROGRAM, "run", plan, "--timeout",
                             "4", "-o", stats})
                          .finish();
  CHECK(reply.status == 1);
  check_holds(reply.err, {"no progress for 4 s", "rank 0 was in step 1", "with rank 1"});
  CHECK_FALSE(std::filesystem::exists(stats));
}

TEST_CASE_FIXTURE(GpuPlan, "fused attention runs only if it passes its check") {
  const auto run = [&](Fault fault) {
    doubles::reset({.fault = fault});
    const Reply reply = command({"run", plan, "--steps", "1", "--json"});
    REQUIRE_MESSAGE(reply.status == 0, reply.err);
    CHECK((reply.err.find("attention runs tiled") == std::string::npos) == (fault == Fault::None));
    return Json::parse(reply.out);
  };
  const Json fused = run(Fault::None);
  CHECK(fused.at("attention") == "fused");
  for (const Fault fault : {Fault::WrongFusedAttention, Fault::NoFusedAttention}) {
    const Json tiled = run(fault);
    CHECK(tiled.at("attention") == "tiled");
    CHECK(tiled.at("losses")[0].get<double>() == about(fused.at("losses")[0].get<double>(), 1e-3));
  }
}

}  // namespace
}  // namespace tp_plan::testing
