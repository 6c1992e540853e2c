#include <fmt/format.h>

#include <cstdlib>
#include <random>
#include <sstream>

#include "commands/plan/json.hpp"
#include "commands/plan/request.hpp"
#include "support/advice.hpp"

// What holds of every answer of `plan`, on jobs that are drawn from a seed. TP_PLAN_JOBS=N draws
// more.

namespace tp_plan::testing {
namespace {

/// Strategies are solved once for several device counts, and batches are chosen by estimates, so
/// two searches that hold the same layout can differ by this much.
constexpr double kSearchTolerance = 0.005;

/// How far a cut's count of a stage's bytes may lie above the simulation. docs/search.md states it.
constexpr double kCutOvercount = 1.35;

class Dice {
 public:
  explicit Dice(int seed) : engine_(seed) {}

  /// The standard's distributions differ between libraries; its engine does not.
  int below(int count) { return static_cast<int>(engine_() % count); }
  std::string one_of(const Words& words) { return words[below(static_cast<int>(words.size()))]; }

 private:
  std::mt19937 engine_;
};

struct DrawnJob {
  std::string target;
  std::string flags;  // the model, the target and the workload
  std::string cluster;
  std::string limit{};
  Words parts{};    // clusters of some of its GPUs
  Words tighter{};  // limits
  Words pins{};
  bool seeks_latency = false;

  [[nodiscard]] std::string on(const std::string& gpus) const {
    return flags + limit + " --cluster " + gpus;
  }
};

void draw_cluster(Dice& dice, DrawnJob& job) {
  const Words gpus = {"h100", "a100-40gb", "l40s", "rtx-4090", "l4"};
  const std::string gpu = dice.one_of(gpus);
  if (dice.below(5) == 0) {
    const std::string other = dice.one_of({"h200", "a100"});
    job.cluster = fmt::format("{}:8+{}:{}", gpu, other, 1 + dice.below(8));
    job.parts = split(job.cluster, '+');
    return;
  }
  const int count =
      std::stoi(dice.one_of({"2", "3", "5", "6", "7", "8", "10", "12", "13", "20", "24"}));
  job.cluster = fmt::format("{}:{}", gpu, count);
  job.parts = {fmt::format("{}:{}", gpu, count - 1),
               fmt::format("{}:{}", gpu, 1 + dice.below(count - 1))};
}

DrawnJob draw_fine_tuning(int seed) {
  Dice dice(seed);
  const std::string gpu = dice.one_of({"h100", "a100-40gb", "l40s", "rtx-4090"});
  const int count = std::stoi(dice.one_of({"1", "2", "3", "4", "8"}));
  DrawnJob job{"transformers", "", fmt::format("{}:{}", gpu, count)};
  if (count > 1) job.parts = {fmt::format("{}:{}", gpu, count - 1)};
  job.flags = dice.one_of({"llama-3.2-3b", "llama-3-8b", "qwen3-32b", "qwen3-30b-a3b"});
  job.flags += " --target transformers --seq-len " + dice.one_of({"512", "4096", "16384"});
  job.flags += " --global-batch " + dice.one_of({"8", "24"});
  job.flags += dice.one_of({"", " --lora-rank 16", " --lora-rank 16 --base-weights nf4",
                            " --optimizer adam8bit", " --set master_weights=false",
                            " --lora-rank 8 --mean-len 300 --packing off"});
  job.pins = {"--set sharding=" + dice.one_of({"ddp", "fsdp", "deepspeed"}),
              "--offload " + dice.one_of({"none", "optimizer", "all"}),
              dice.one_of({"--chunked-loss off", "--offload-activations on", "--micro-batch 1"})};
  return job;
}

DrawnJob draw_job(int seed) {
  const Words trainers = {"native", "megatron", "torchtitan", "deepspeed",
                          "fsdp",   "nanotron", "generic"};
  const Words engines = {"native", "vllm", "trtllm", "fastertransformer"};
  Dice dice(seed);
  const std::size_t turn = seed % (trainers.size() + engines.size());
  const bool serves = turn >= trainers.size();
  DrawnJob job{serves ? engines[turn - trainers.size()] : trainers[turn], "", ""};
  job.flags = fmt::format("{} --target {}",
                          dice.one_of({"llama-3.2-3b", "llama-3-8b", "qwen3-8b", "llama-2-13b",
                                       "qwen3-32b", "qwen3-30b-a3b"}),
                          job.target);
  draw_cluster(dice, job);
  job.pins = {"--tp " + dice.one_of({"1", "2", "4"}), "--pp " + dice.one_of({"1", "2", "3"}),
              "--dp " + dice.one_of({"1", "2", "3"})};
  if (!serves) {
    job.flags += " --seq-len " + dice.one_of({"1024", "4096", "8192"});
    job.flags += " --global-batch " + dice.one_of({"12", "32", "63", "120"});
    job.pins.push_back(dice.one_of(
        {"--recompute full", "--recompute none", "--recompute selective", "--micro-batch 1"}));
    job.pins.push_back(dice.one_of({"--zero 1", "--zero 3", "--sequence-parallel on", "--cp 2"}));
    return job;
  }
  job.flags += " --task infer --input-len " + dice.one_of({"100", "1024", "3000"});
  const int aim = dice.below(4);
  job.seeks_latency = aim == 0;
  if (aim == 0) job.flags += " --batch " + dice.one_of({"1", "12", "45"});
  if (aim == 1) job.flags += " --objective throughput";
  if (aim > 1) {
    const char* const flag = aim == 2 ? " --max-token-time " : " --max-first-token ";
    const int milliseconds = (aim == 2 ? 20 : 1000) * (1 + dice.below(4));
    job.limit = fmt::format("{}{}ms", flag, milliseconds);
    job.tighter = {fmt::format("{}{}ms", flag, milliseconds * 4 / 5)};
  }
  if (aim > 0) job.pins.push_back(fmt::format("--batch {}", 1 + dice.below(200)));
  return job;
}

/// Null if the job is refused.
Json answer_to(const std::string& line) {
  const Reply reply = command(typed("plan " + line + " --json"));
  if (reply.status == 2) return nullptr;
  Json answer = Json::parse(reply.out);
  REQUIRE_MESSAGE(answer.contains("prediction"), reply.err);
  answer["is_safe"] = reply.status == 0 && answer["prediction"]["near_limit"] == false;
  answer["status"] = reply.status;
  return answer;
}

/// Null if no plan suits the job. A rival needs neither runners-up nor remedies, which take long.
Json best_answer_to(const std::string& line) {
  PlanOptions options = options_in(line);
  options.candidates = 1;
  try {
    const PlanOutcome outcome = find_plan(make_request(options));
    return outcome.closest ? Json() : plan_document(outcome);
  } catch (const InputError&) {
    return nullptr;
  }
}

void check_does_not_beat(const std::string& line, const Json& winner, bool seeks_latency) {
  INFO("against ", line);
  const Json rival = best_answer_to(line);
  if (rival.is_null()) return;
  REQUIRE_FALSE(winner.is_null());
  CHECK(winner["status"] == 0);
  if (rival["prediction"]["near_limit"] == true) return;
  CHECK(winner["is_safe"] == true);
  const auto merit = [&](const Json& answer) {
    return seeks_latency ? 1 / answer["prediction"]["total_s"].get<double>() : tokens_per_s(answer);
  };
  CHECK(merit(rival) <= merit(winner) * (1 + kSearchTolerance));
}

int job_count() {
  const char* const wanted = std::getenv("TP_PLAN_JOBS");  // NOLINT(concurrency-mt-unsafe)
  return wanted != nullptr ? std::stoi(wanted) : 33;
}

std::vector<DrawnJob> drawn_jobs() {
  std::vector<DrawnJob> jobs;
  for (int seed = 0; seed < job_count(); ++seed) {
    jobs.push_back(draw_job(seed));
    if (seed % 3 == 0) jobs.push_back(draw_fine_tuning(seed));
  }
  return jobs;
}

TEST_CASE("the winner is safe, unbeaten and exported, and remedies work, on drawn jobs") {
  const std::vector<DrawnJob> jobs = drawn_jobs();
  const Scratch scratch;
  const std::string file = scratch.path("plan.json");
  int planned_jobs = 0;
  for (const DrawnJob& job : jobs) {
    const std::string line = job.on(job.cluster);
    INFO(line);
    const Json winner = answer_to(fmt::format("{} -o {}", line, file));
    Words rivals;
    for (const std::string& pin : job.pins) rivals.push_back(fmt::format("{} {}", line, pin));
    for (const std::string& part : job.parts) rivals.push_back(job.on(part));
    for (const std::string& limit : job.tighter)
      rivals.push_back(fmt::format("{}{} --cluster {}", job.flags, limit, job.cluster));
    for (const std::string& rival : rivals) check_does_not_beat(rival, winner, job.seeks_latency);
    if (winner.is_null()) continue;
    check_remedies(winner);
    if (winner["status"] != 0) continue;
    ++planned_jobs;
    if (winner["is_safe"] == true)
      CHECK(spare_bytes(winner) >= winner["prediction"]["headroom_bytes"].get<double>());
    if (std::ranges::count(Words{"transformers", "megatron", "torchtitan", "deepspeed", "vllm"},
                           job.target) > 0) {
      const Reply exported = command({"export", file});
      CHECK_MESSAGE(exported.status == 0, exported.err);
    }
  }
  CHECK(planned_jobs > std::ssize(jobs) / 2);
}

TEST_CASE("no bound of the search exceeds the simulation, on drawn jobs") {
  // Only the own backend has some of the bounds: on experts, and where memory is tight.
  Words lines = {"qwen3-30b-a3b --cluster h100:12 --seq-len 1024 --global-batch 63",
                 "llama-3.2-3b --cluster h100:8 --seq-len 8192 --global-batch 120",
                 // In a mesh a larger group can be the cheaper one.
                 "qwen3-30b-a3b --cluster mi300x:16 --target megatron --global-batch 32",
                 "qwen3-32b --cluster mi300x:8 --target torchtitan --global-batch 12",
                 "llama-3-8b --cluster b300:8 --target megatron --dtype nvfp4",
                 // Passes in pairs, and schedules in a V.
                 "qwen3-30b-a3b --cluster h100:32 --target megatron --global-batch 256",
                 "gpt-oss-20b --cluster h100:16 --target generic --set expert_overlap=on",
                 "llama-3-8b --cluster h100:16 --target torchtitan --schedule zbv",
                 "qwen3-8b --cluster a100-40gb:8 --schedule dualpipev --global-batch 64",
                 // Layers of several kinds take turns.
                 "qwen3.5-35b-a3b --cluster h100:16 --global-batch 32",
                 "gpt-oss-20b --cluster h100:8 --global-batch 16",
                 "gemma-3-27b --cluster h100:16 --global-batch 16 --target generic",
                 "nemotron-3-nano --cluster h100:8 --global-batch 16",
                 "llama-3-8b --cluster rtx-4090:4 --offload all --chunked-loss on",
                 "llama-3-8b --cluster h100:2 --offload optimizer --offload-activations on"};
  lines.emplace_back(
      "llama-2-13b --cluster rtx-4090:5 --target transformers --set master_weights=false --seq-len "
      "8192 --global-batch 63");
  for (const DrawnJob& job : drawn_jobs()) lines.push_back(job.on(job.cluster));
  BoundChecker checker;
  for (const std::string& line : lines) {
    INFO(line);
    try {
      SearchRequest request = make_request(options_in(line));
      request.checker = &checker;
      search(request);
    } catch (const InputError&) {
      continue;  // Its target refuses it, so there is no search.
    }
  }
  for (std::size_t index = 0; index < kEnumSize<Bound>; ++index) {
    const auto bound = static_cast<Bound>(index);
    const BoundChecker::Record& record = checker.record(bound);
    INFO(name_of(bound), ", at its worst for ", record.worst_plan);
    CHECK(record.checks > 0);
    CHECK(record.worst_ratio <=
          (bound == Bound::StageBytes ? kCutOvercount : 1 + kSearchTolerance));
  }
}

}  // namespace
}  // namespace tp_plan::testing
