#include <cmath>

#include "commands/plan/request.hpp"
#include "core/arithmetic.hpp"
#include "planner/confidence.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/lowering/schedules/pipeline_schedule.hpp"
#include "simulator/replay.hpp"
#include "support/support.hpp"

namespace tp_plan::testing {
namespace {

/// A real pipeline in which every chunk's task is one kernel of a set time, and links are free.
struct UniformPipeline {
  UniformPipeline(Schedule schedule, int pp, int virtual_stages, int micro_batches,
                  const std::map<Phase, double>& seconds, Messaging messaging = Messaging::InTurn,
                  double message_s = 0)
      : plan(HandPlan(small_llama(6, 2, pp * virtual_stages), {1, {}, micro_batches, pp, schedule},
                      micro_batches, 2)
                 .plan) {
    plan.layout.chunks.assign(static_cast<std::size_t>(pp) * virtual_stages, {1});
    plan.layout.chunks.front().layers = plan.layout.chunks.back().layers = 2;
    program = lower(plan);
    reschedule(messaging);
    Cluster& cluster = plan.cluster;
    cluster.host_cores = 0;
    cluster.links = {{.name = "free",
                      .bandwidth = INFINITY,
                      .latency_s = 0,
                      .hop_latency_s = 0,
                      .efficiencies = {}}};
    for (StageProgram& stage_program : program.stage_programs) {
      for (Task& task : stage_program.tasks) {
        if (task.loops.size() == 1 && !task.loops[0].instructions.empty() &&
            task.loops[0].instructions[0].communicates()) {
          const Action& message = task.loops[0].instructions[0].action;
          cluster.timings[signature_of(message, program.mesh, natively(cluster))] = message_s;
          continue;
        }
        const Operand sized{{0}, {DType::Fp32, {1 + static_cast<std::int64_t>(task.phase)}, {}}};
        const Instruction work{Kernel{KernelKind::Zero, {}, {sized}}};
        task.loops = {{"", 1, 0, false, {work}}};
        cluster.timings[signature_of(work.action, program.mesh, natively(cluster))] =
            seconds.contains(task.phase) ? seconds.at(task.phase) : 0;
      }
    }
  }

  /// Orders the tasks as for software that passes its messages in this way.
  void reschedule(Messaging messaging) {
    program.messaging = messaging;
    const auto stages = pipeline_schedule(plan.layout, {messaging});
    for (int stage = 0; stage < length(stages); ++stage) {
      StageProgram& own = program.stage_programs[stage];
      for (int index = 0; const ScheduledTask& scheduled : stages[stage]) {
        const auto task = std::ranges::find_if(own.tasks, [&](const Task& each) {
          return each.phase == scheduled.phase && each.chunk == scheduled.chunk;
        });
        own.schedule[++index] = {static_cast<int>(task - own.tasks.begin()), scheduled.micro_batch,
                                 scheduled.tie};
      }
    }
  }

  [[nodiscard]] double step_s() const {
    const Replay played = replay(program, plan.platform());
    REQUIRE_FALSE(played.finding.has_value());
    return std::ranges::max(played.ranks, {}, &RankTimes::end_s).end_s;
  }

  /// The most forwards that `until` has not yet followed.
  [[nodiscard]] int in_flight(int stage, Phase until = Phase::Backward) const {
    const StageProgram& stage_program = program.stage_programs[stage];
    int now = 0;
    int most = 0;
    for (const ScheduleEntry& entry : stage_program.schedule) {
      const Phase phase = stage_program.tasks[entry.task].phase;
      now += (phase == Phase::Forward ? 1 : 0) - (phase == until ? 1 : 0);
      most = std::max(most, now);
    }
    return most;
  }

  Plan plan;
  Program program;
};

void for_each_size(const std::function<void(int, int)>& visit) {
  for (const int pp : {2, 3, 4, 8}) {
    for (const int micro_batches : {pp, 2 * pp, 5 * pp}) {
      INFO(pp, " stages, ", micro_batches, " micro-batches");
      visit(pp, micro_batches);
    }
  }
}

const std::map<Phase, double> kJoined = {{Phase::Forward, 10}, {Phase::Backward, 23}};

TEST_CASE("GPipe and 1F1B idle for pp - 1 micro-batches, and hold all or pp - stage") {
  for_each_size([](int pp, int count) {
    const UniformPipeline gpipe(Schedule::GPipe, pp, 1, count + 1, kJoined);
    const UniformPipeline alternating(Schedule::OneFOneB, pp, 1, count + 1, kJoined);
    CHECK(gpipe.step_s() == (count + pp) * 33);
    CHECK(alternating.step_s() == (count + pp) * 33);
    for (int stage = 0; stage < pp; ++stage) {
      CHECK(gpipe.in_flight(stage) == count + 1);
      CHECK(alternating.in_flight(stage) == pp - stage);
    }
  });
}

TEST_CASE("interleaving idles for pp - 1 chunks, and the first stage holds pp(v + 1) - 1") {
  for_each_size([](int pp, int count) {
    for (const int own : {2, 3}) {
      const UniformPipeline pipeline(Schedule::Interleaved, pp, own, count, kJoined);
      CHECK(pipeline.step_s() == ((count * own) + pp - 1) * 33);
      CHECK(pipeline.in_flight(0) == std::min(count * own, (pp * (own + 1)) - 1));
      for (int stage = 0; stage < pp; ++stage)
        CHECK(pipeline.in_flight(stage) == forwards_in_flight(pipeline.plan.layout, stage));
    }
  });
}

TEST_CASE("zero bubble (ZB-H1) idles for (pp - 1)(F + B - W), and no stage holds more than pp") {
  for_each_size([](int pp, int count) {
    const UniformPipeline pipeline(
        Schedule::ZeroBubble, pp, 1, count,
        {{Phase::Forward, 10}, {Phase::Backward, 13}, {Phase::WeightGradient, 8}});
    CHECK(pipeline.step_s() == (count * 31) + ((pp - 1) * (10 + 13 - 8)));
    for (int stage = 0; stage < pp; ++stage) {
      CHECK(pipeline.in_flight(stage) == pp - stage);
      CHECK(pipeline.in_flight(stage, Phase::WeightGradient) == pp);
    }
  });
}

const std::map<Phase, double> kEqualThirds = {
    {Phase::Forward, 10}, {Phase::Backward, 10}, {Phase::WeightGradient, 10}};

TEST_CASE(
    "with equal passes, a stage of ZB-V never idles once it has begun, and holds 2 pp chunks") {
  for_each_size([](int pp, int count) {
    for (const Messaging messaging : {Messaging::InTurn, Messaging::Overlapped}) {
      const UniformPipeline pipeline(Schedule::ZeroBubbleV, pp, 2, count + pp - 1, kEqualThirds,
                                     messaging);
      CHECK(pipeline.step_s() == ((count + pp - 1) * 60) + ((pp - 1) * 10));
      for (int stage = 0; stage < pp; ++stage)
        CHECK(pipeline.in_flight(stage, Phase::WeightGradient) == 2 * pp);
    }
  });
}

TEST_CASE("DualPipeV idles for (pp - 1)(F&B + B - 3W), and holds 2 pp + 1 chunks") {
  // DeepSeek's B is the whole backward pass, and without an overlap their F&B is F + B. Their
  // formula is exact where F = B - W, and a longer B adds less than it says.
  constexpr double kForward = 10;
  for_each_size([&](int pp, int count) {
    for (const auto& [inputs, weights] : {std::pair{10.0, 10.0}, {10.0, 7.0}, {13.0, 8.0}}) {
      const UniformPipeline pipeline(
          Schedule::DualPipeV, pp, 2, count + pp,
          {{Phase::Forward, kForward}, {Phase::Backward, inputs}, {Phase::WeightGradient, weights}},
          Messaging::Overlapped);
      const double whole = inputs + weights;
      const double idle_s = pipeline.step_s() - (2 * (count + pp) * (kForward + whole));
      const double published_s = (pp - 1) * (kForward + (2 * whole) - (3 * weights));
      CHECK(idle_s <= published_s);
      CHECK(idle_s >= published_s - ((pp - 1) * (inputs - kForward)));
      for (int stage = 0; stage < pp; ++stage) CHECK(pipeline.in_flight(stage) == (2 * pp) + 1);
    }
  });
}

TEST_CASE("a further micro-batch pays for messages that block, and not for those that overlap") {
  constexpr int kStages = 4;
  const auto added_s = [](Schedule schedule, int own, Messaging messaging, double message_s) {
    const auto step_s = [&](int count) {
      return UniformPipeline(schedule, kStages, own, count, kJoined, messaging, message_s).step_s();
    };
    return (step_s(6 * kStages) - step_s(4 * kStages)) / (2 * kStages);
  };
  // A stage in the middle has a send and a receive on either side, which a batch runs at once.
  CHECK(added_s(Schedule::OneFOneB, 1, Messaging::InTurn, 1) == 33 + 4);
  CHECK(added_s(Schedule::OneFOneB, 1, Messaging::Batched, 1) == 33 + 2);
  CHECK(added_s(Schedule::Interleaved, 2, Messaging::Batched, 1) >= 66 + 4);
  CHECK(added_s(Schedule::Interleaved, 2, Messaging::Overlapped, 1) == 66);
  // The link still carries them one at a time.
  CHECK(added_s(Schedule::Interleaved, 2, Messaging::Overlapped, 100) >= 2 * 100);
}

TEST_CASE("overlapped messages still delay the filling and the draining of a pipeline") {
  const UniformPipeline pipeline(Schedule::GPipe, 4, 1, 8, kJoined, Messaging::Overlapped, 2);
  CHECK(pipeline.step_s() == ((8 + 3) * 33) + (2 * 3 * 2));
}

Candidate best_for(const PlanOptions& options) {
  return search(make_request(options)).ranked.at(0);
}

TEST_CASE("a heavy head gets fewer layers beside it, and layers need not divide") {
  const Plan plan = best_for({.model = "llama-3.2-1b",
                              .cluster = "h100:3",
                              .pins = {.pp = 3, .schedule = Schedule::OneFOneB}})
                        .plan;
  REQUIRE(plan.layout.chunks.size() == 3);
  CHECK(plan.layout.chunks[2].layers < plan.layout.chunks[1].layers - 1);
}

TEST_CASE("stages on faster GPUs get more layers") {
  const Candidate best = best_for({.model = "llama-3-8b",
                                   .cluster = "h100:8+a100:8",
                                   .pins = {.tp = 1, .pp = 2, .schedule = Schedule::OneFOneB}});
  CHECK(best.plan.layout.chunks.at(0).layers > 2 * best.plan.layout.chunks.at(1).layers);
}

TEST_CASE("tied embeddings are held and counted by the first and the last stage") {
  const Program program =
      lower(best_for({.model = "gpt2", .cluster = "h100:3", .pins = {.pp = 3}}).plan);
  std::vector<int> copies;
  copies.reserve(program.stage_programs.size());
  for (const StageProgram& stage_program : program.stage_programs) {
    copies.push_back(std::ranges::count_if(stage_program.buckets, [](const BucketEntry& bucket) {
      return bucket.parameters[0].view.name.ends_with("wte.weight");
    }));
  }
  CHECK(copies == std::vector{1, 0, 1});
}

TEST_CASE("in a V, the first stage has the loss and the only copy of tied embeddings") {
  const Program program = lower(best_for({.model = "gpt2",
                                          .cluster = "h100:3",
                                          .pins = {.pp = 3, .schedule = Schedule::ZeroBubbleV}})
                                    .plan);
  for (int stage = 0; stage < 3; ++stage) {
    const StageProgram& own = program.stage_programs[stage];
    CHECK(own.loss.has_value() == (stage == 0));
    CHECK(std::ranges::count_if(own.buckets, [](const BucketEntry& bucket) {
            return bucket.parameters[0].view.name.ends_with("wte.weight");
          }) == (stage == 0 ? 1 : 0));
  }
}

TEST_CASE("each stage recomputes only as many layers as its memory demands") {
  SearchRequest request = make_request({.model = "gpt3-175b",
                                        .cluster = "a100:64",
                                        .global_batch = 64,
                                        .pins = {.tp = 8,
                                                 .micro_batch = 2,
                                                 .sequence_parallel = true,
                                                 .pp = 8,
                                                 .schedule = Schedule::OneFOneB}});
  request.cluster.device.memory_bytes = std::int64_t{60} << 30U;
  const Candidate best = search(request).ranked.at(0);
  const std::vector<Chunk>& chunks = best.plan.layout.chunks;
  CHECK(chunks.front().full > 0);
  CHECK(chunks.front().full < chunks.front().layers - 1);
  CHECK(chunks.back().full == 0);

  Plan less = best.plan;
  for (Chunk& chunk : less.layout.chunks) {
    if (chunk.full > 0) chunk = {chunk.layers, chunk.full - 1, chunk.selective + 1};
  }
  CHECK(margin_bytes(less, predict(lower(less), less.platform())) < 0);
}

TEST_CASE("ZeRO's traffic and the gradients' reduction run beside the layers' work") {
  for (const int zero : {0, 1, 2, 3}) {
    CAPTURE(zero);
    const Plan plan = best_for({.model = "llama-3.2-3b",
                                .cluster = "h100:8",
                                .seq_len = 2048,
                                .global_batch = 16,
                                .pins = {.dp = 8, .micro_batch = 2, .zero = zero}})
                          .plan;
    const Prediction prediction = predict(lower(plan), natively(as_timed(plan.cluster)));
    double sent_s = 0;
    for (const TimeShare& share : prediction.shares)
      sent_s += share.communicates ? share.seconds : 0;
    CHECK(prediction.exposed_communication_s < 0.6 * sent_s);
  }
}

TEST_CASE("over a slow network, ZeRO shards within a node") {
  const Layout layout = best_for({.model = "llama-3-8b",
                                  .cluster = source_path("examples/ethernet-cluster.json"),
                                  .global_batch = 1024,
                                  .pins = {.dp = 16, .zero = 3}})
                            .plan.layout;
  CHECK(layout.zero_shards == 8);
}

}  // namespace
}  // namespace tp_plan::testing
