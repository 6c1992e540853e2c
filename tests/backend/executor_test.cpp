#include <malloc.h>

#include <cmath>

#include "backend/runtime/trainer.hpp"
#include "planner/lowering/lower.hpp"
#include "simulator/replay.hpp"
#include "simulator/simulate.hpp"
#include "support/support.hpp"

namespace tp_plan::testing {
namespace {

Plan split_mlp() {
  HandPlan hand(small_gpt2(), {2, {2}, 3}, 6, 8);
  return hand.split("up", {"ffn"}).split("activation", {"ffn"}).split("down", {"ffn"}).plan;
}

/// Notes the steps that reach the device, and does no work.
class Recorder final : public Device, public Communicator {
 public:
  void make_current() override {}
  std::byte* prepare(const Program& program, int rank) override {
    arena_.resize(program.stage_program_of(rank).arena_bytes());
    return arena_.data();
  }
  std::byte* host_region() override { return nullptr; }
  void upload(std::byte* /*data*/, std::span<const std::byte> /*host*/) override {}
  void download(std::span<std::byte> /*host*/, const std::byte* /*data*/) override {}
  void begin_instruction(const Instruction& step) override { current_ = &step; }
  void end_instruction(int /*timer*/) override {}
  void launch(const KernelCall& /*call*/) override { steps.push_back(current_); }
  void join_streams() override {}
  std::vector<double> take_timers() override { return {}; }
  void copy(std::byte* /*to*/, const std::byte* /*from*/, std::int64_t /*bytes*/) override {}
  void reduce(const PeerReduction& /*reduction*/) override {}
  void wait_for_stream() override {}
  std::int64_t finished_instructions() override { return std::ssize(steps); }
  void abandon() override {}
  std::int64_t run(const Collective& /*collective*/, const std::byte* /*from*/,
                   std::byte* /*to*/) override {
    return note();
  }
  std::int64_t run(const Transfer& /*transfer*/, const std::byte* /*from*/,
                   std::byte* /*to*/) override {
    return note();
  }

  std::int64_t run(const UnevenExchange& /*exchange*/, const std::byte* /*from*/,
                   std::byte* /*to*/) override {
    return note();
  }

  std::vector<const Instruction*> steps;

 private:
  std::int64_t note() {
    steps.push_back(current_);
    return 0;
  }

  std::vector<std::byte> arena_;
  const Instruction* current_ = nullptr;
};

TEST_CASE("the executed trace is the Program, as the simulator replays it") {
  const Plan plan = split_mlp();
  const Program program = lower(plan);
  std::vector<std::vector<const Instruction*>> replayed(program.ranks());
  const auto observe = [&](const ReplayEvent& event) {
    if (event.instruction != nullptr) replayed[event.rank].push_back(event.instruction);
  };
  REQUIRE_FALSE(
      replay(program, plan.platform(), {true, observe, program.micro_batches}).finding.has_value());
  for (int rank = 0; rank < program.ranks(); ++rank) {
    Recorder recorder;
    Executor executor(program, rank, recorder);
    executor.connect(recorder);
    executor.run({}, {});
    CHECK((recorder.steps == replayed[rank]));
    for (const auto& [step, calls, task] : counted_instructions(program.stage_programs[0]))
      CHECK(std::ranges::count(recorder.steps, step) == calls);
  }
}

TEST_CASE("ranks move the bytes that were predicted, and their times add up") {
  const Plan plan = split_mlp();
  double predicted = 0;
  for (const TimeShare& share : predict(lower(plan), plan.platform()).shares)
    predicted += share.wire_bytes;
  const StepStatistics step = Trainer(lower(plan), {}).step().statistics;
  double moved = 0;
  for (const RankStatistics& rank : step.ranks) {
    moved += static_cast<double>(rank.bytes_moved) / 4;
    CHECK(rank.compute_s > 0);
    CHECK(rank.communication_s > 0);
    CHECK(rank.compute_s + rank.communication_s + rank.wait_s >= step.time_s * (1 - 1e-9));
  }
  CHECK(moved == about(predicted));
}

TEST_CASE("training repeats to the bit, lowers the loss, and follows the seed") {
  const auto losses = [](std::uint64_t seed, bool dropout) {
    Trainer trainer(lower(split_mlp(), {.dropout = dropout}), {seed, Weights(seed)});
    return std::vector{trainer.step().statistics.loss, trainer.step().statistics.loss};
  };
  CHECK((losses(1, true) == losses(1, true)));
  CHECK(losses(1, false)[1] < losses(1, false)[0]);
  CHECK(losses(1, false)[0] != losses(2, false)[0]);
  CHECK(losses(1, false)[0] != losses(1, true)[0]);
}

TEST_CASE("dropout keeps the stated share, and the mean") {
  constexpr int kDraws = 100'000;
  const DropoutMask factor({0.25}, {});
  const DropoutMask next_step({0.25}, {.step = 2});
  double dropped = 0;
  double dropped_twice = 0;
  double sum = 0;
  for (int i = 0; i < kDraws; ++i) {
    dropped += factor(i) == 0 ? 1 : 0;
    dropped_twice += factor(i) == 0 && next_step(i) == 0 ? 1 : 0;
    sum += factor(i);
  }
  CHECK(dropped / kDraws == about(0.25, 0.02));
  CHECK(dropped_twice / kDraws == about(0.25 * 0.25, 0.05));
  CHECK(sum / kDraws == about(1, 0.01));
}

TEST_CASE("200 training steps hold no more memory than the first few") {
  Trainer trainer(lower(split_mlp(), {.dropout = true}), {});
  const auto bytes_after = [&](int steps) {
    for (int step = 0; step < steps; ++step) trainer.step();
    const struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
  };
  constexpr std::size_t kCachedByMalloc = 4096;  // one least block a step would come to 6,400 bytes
  const std::size_t early = bytes_after(20);
  CHECK(bytes_after(200) <= early + kCachedByMalloc);
}

TEST_CASE("a rank that fails releases the ranks that wait for it") {
  const Program program = lower(split_mlp());
  Ranks ranks(program, {});
  const auto work = [&](Executor& executor) {
    if (executor.rank() == 3) throw RunError("it broke");
    executor.run({}, {});
  };
  CHECK_THROWS_WITH(ranks.together(work),
                    doctest::Contains("rank 3: it broke\n  rank 3 was in step 1"));
}

}  // namespace
}  // namespace tp_plan::testing
