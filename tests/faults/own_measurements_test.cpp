#include <fmt/format.h>

#include "support/advice.hpp"

namespace tp_plan::testing {
namespace {

/// A plan, and the cluster as calibrated on how that plan ran.
class MeasuredJob {
 public:
  explicit MeasuredJob(std::string job, const std::string& pins = "")
      : job_(std::move(job)), before(planned(job_ + pins + " --cluster h100:16 -o " + plan_)) {}

  void report(const std::string& outcome) const {
    json_of(typed(fmt::format("calibrate {} {} -o {}", plan_, outcome, cluster_)));
  }
  void report_run(const Json& measured) const {
    Json layout = before["layout"];
    for (const char* key :
         {"tp_axes", "micro_batches", "zero_shards", "pipelines_inside", "chunks"})
      layout.erase(key);
    const Json run = {{"model", typed(job_)[0]},
                      {"cluster", {{"gpu", "h100"}, {"gpus", 16}}},
                      {"workload", {{"seq_len", 4096}, {"global_batch", 128}}},
                      {"layout", layout},
                      {"software", {{"target", "megatron"}}},
                      {"measured", measured}};
    json_of({"calibrate", "h100:16", scratch_.file("runs.jsonl", run.dump()), "-o", cluster_});
  }
  [[nodiscard]] Json replanned(const std::string& flags = "") const {
    return planned(job_ + flags + " --cluster " + cluster_);
  }
  [[nodiscard]] Json simulated(int status = 0) const {
    return json_of({"simulate", plan_, "--cluster", cluster_}, status);
  }

 private:
  Scratch scratch_;
  std::string job_;
  std::string plan_ = scratch_.path("plan.json");
  std::string cluster_ = scratch_.path("cluster.json");

 public:
  const Json before;
};

const std::string kMegatronJob = "llama-3-8b --target megatron";

TEST_CASE("a measured layout is predicted as it was measured") {
  for (const std::string& job : {kMegatronJob, std::string("llama-3-8b")}) {
    const MeasuredJob measured(job);
    measured.report("--step-time 3.9s");
    const Json after = measured.simulated();
    CHECK(step_s(after) == about(3.9));
    CHECK(after["prediction"]["basis"] == "measured");
    CHECK(after["prediction"]["time_range_s"][1] > 3.9);
  }
  const MeasuredJob from_runs(kMegatronJob);
  from_runs.report_run({{"step_time_s", 3.3}});
  CHECK(step_s(from_runs.simulated()) == about(3.3));

  const MeasuredJob served("llama-3-8b --task infer --target vllm --batch 32");
  served.report("--step-time 5s");
  const Json times = served.simulated()["prediction"];
  CHECK(times["total_s"].get<double>() == about(5));
  CHECK(times["first_token_s"].get<double>() + (255 * times["token_s"].get<double>()) == about(5));
}

TEST_CASE("a layout that was measured faster than the model's best is recommended") {
  const MeasuredJob measured(kMegatronJob, " --tp 8 --pp 2");
  const double best_s = step_s(planned(kMegatronJob + " --cluster h100:16"));
  REQUIRE(step_s(measured.before) > 1.2 * best_s);
  measured.report(fmt::format("--step-time {}s", best_s));
  const Json after = measured.replanned();
  CHECK(step_s(after) <= best_s);
  CHECK(step_s(measured.replanned(" --tp 8")) <= best_s * (1 + 1e-9));
}

TEST_CASE("a layout that ran out of memory is never recommended, nor is a fuller one") {
  const auto check_avoided = [](const MeasuredJob& measured) {
    const Json failed = measured.simulated(1);
    CHECK(failed["prediction"]["fits"] == false);
    const Json after = measured.replanned(" --headroom 0");
    Json plans = after["alternatives"];
    plans.push_back(after);
    for (const Json& plan : plans) {
      CHECK(plan["layout"] != measured.before["layout"]);
      CHECK(spare_bytes(plan) > spare_bytes(failed));
    }
  };
  for (const std::string& job : {kMegatronJob, std::string("llama-3-8b")}) {
    const MeasuredJob measured(job);
    measured.report("--out-of-memory");
    check_avoided(measured);
  }
  const MeasuredJob from_runs(kMegatronJob);
  from_runs.report_run({{"status", "oom"}});
  check_avoided(from_runs);
}

TEST_CASE("an outcome is of one plan") {
  const Scratch scratch;
  const Words out = {"-o", scratch.path("cluster.json")};
  planned("gpt2 --cluster h100:1 -o " + scratch.path("plan.json"));
  const Words of_plan = {"calibrate", scratch.path("plan.json"), "--step-time"};
  check_holds(command(of_plan + Words{"19.4"} + out).err, {"--step-time", "unit"});
  CHECK(command(of_plan + Words{"1s", "--out-of-memory"} + out).status == 2);
  CHECK(command(of_plan + Words{"1s", "-o", scratch.path("plan.json")}).status == 2);
  check_holds(command(typed("calibrate h100:8 --step-time 1s") + out).err, {"h100:8", "plan file"});
}

TEST_CASE("one measured time moves the other layouts of its job with it") {
  const MeasuredJob measured(kMegatronJob);
  const double slower_s = 1.3 * step_s(measured.before);
  measured.report(fmt::format("--step-time {}s", slower_s));
  CHECK(step_s(measured.replanned()) == about(slower_s, 0.005));
}

TEST_CASE("running out of memory bounds every program of the target") {
  const MeasuredJob measured("llama-3-8b --target deepspeed", " --pp 2");
  measured.report("--out-of-memory");
  const auto most_needed = [](const Json& answer) {
    double most = 0;
    for (const Json& stage : answer["prediction"]["stages"])
      most = std::max(most, stage["needed_bytes"].get<double>());
    return most;
  };
  const Json other = measured.replanned(" --pp 1 --tp 1");
  CHECK(other["workload"]["program"] == "transformers");
  CHECK(most_needed(other) < most_needed(measured.before));
}

}  // namespace
}  // namespace tp_plan::testing
