#include "cost/hardware/cluster_file.hpp"
#include "io/files.hpp"
#include "support/command.hpp"

namespace tp_plan::testing {
namespace {

std::string papers() { return source_path("examples/megatron-papers.jsonl"); }

std::vector<Json> runs_in(const std::string& path) {
  std::vector<Json> runs;
  for (const std::string& line : split(read_text(path), '\n')) {
    if (!line.empty()) runs.push_back(Json::parse(line));
  }
  return runs;
}

std::string lines_of(const std::vector<Json>& runs) {
  std::string text;
  for (const Json& run : runs) text += run.dump() + "\n";
  return text;
}

TEST_CASE("the runs of the Megatron papers are predicted") {
  const Json compared = json_of({"compare", papers()});
  REQUIRE(compared["sources"].size() == 2);
  CHECK(compared["all"]["runs"] == 14);
  CHECK(compared["all"]["false_alarms"] == 0);
  for (const Json& source : compared["sources"]) CHECK(source["time"]["error"] < 0.035);
  check_holds(command({"compare", papers()}).out,
              {"175B selective", "13.8 s", "Korthikanti et al. 2022"});
}

TEST_CASE("compare predicts what plan does for the same layout") {
  const Scratch scratch;
  const Json compared = json_of({"compare", papers()})["runs"][3];
  const Json planned = json_of({"plan",
                                scratch.file("config.json", runs_in(papers())[3]["model"].dump()),
                                "--cluster",
                                "a100:64",
                                "--target",
                                "megatron@2022",
                                "--dtype",
                                "fp16",
                                "--global-batch",
                                "64",
                                "--tp",
                                "8",
                                "--pp",
                                "8",
                                "--virtual-stages",
                                "3",
                                "--micro-batch",
                                "1",
                                "--sequence-parallel",
                                "on",
                                "--recompute",
                                "selective"});
  CHECK(planned["layout"] == compared["layout"]);
  CHECK(planned["prediction"]["step_time_s"] == compared["step_time_s"]);
  CHECK(planned["prediction"]["stages"] == compared["stages"]);
}

TEST_CASE("a run that cannot be predicted gets its reason, and stops no other") {
  const Scratch scratch;
  const Json good = runs_in(papers())[0];
  const auto changed = [&](const char* pointer, const Json& value) {
    Json run = good;
    run[Json::json_pointer(pointer)] = value;
    return run;
  };
  const std::string path = scratch.file(
      "runs.jsonl",
      "{\"id\": \"cut off\n" +
          lines_of({changed("/cluster/gpu", "a10000"), changed("/layout/tp", 7),
                    changed("/software/target", "mystery"), changed("/model/model_type", "mamba"),
                    changed("/software/target", "vllm"), good}));
  const Json runs = json_of({"compare", path})["runs"];
  REQUIRE(runs.size() == 7);
  const std::vector<Words> reasons = {{"runs.jsonl:1"},
                                      {"runs.jsonl:2", "cluster.gpu", "a100"},
                                      {"runs.jsonl:3", "tp 7"},
                                      {"software.target", "generic"},
                                      {"mamba"},
                                      {"does not train"}};
  for (std::size_t index = 0; index < reasons.size(); ++index)
    check_holds(runs[index]["error"], reasons[index]);
  CHECK(runs[6]["step_time_s"] > 0);
  CHECK(command({"compare", scratch.file("empty.jsonl", "\n")}).status == 2);
}

TEST_CASE("a run that happened is priced though it breaks a rule or does not fit") {
  const Scratch scratch;
  Json run = runs_in(papers())[0];
  run["software"]["target"] = "fsdp";  // which has no tp
  run["cluster"]["gpu"] = "l4";
  const Json predicted =
      json_of({"compare", scratch.file("runs.jsonl", lines_of({run}))})["runs"][0];
  CHECK(predicted["layout"]["tp"] == 8);
  CHECK(predicted["fits"] == false);
  CHECK(predicted["step_time_s"] > 1);
}

TEST_CASE("a layout key that is left out is searched") {
  const Scratch scratch;
  Json run = runs_in(papers())[3];
  const auto step_s = [&] {
    return json_of(
               {"compare", scratch.file("runs.jsonl", lines_of({run}))})["runs"][0]["step_time_s"]
        .get<double>();
  };
  run["layout"]["virtual_stages"] = 1;
  const double plain_s = step_s();
  run["layout"].erase("virtual_stages");
  CHECK(step_s() < 0.97 * plain_s);
}

TEST_CASE("three runs of a slower cluster correct the predictions of its others") {
  const Scratch scratch;
  std::vector<Json> own;
  std::vector<Json> others;
  for (Json run : runs_in(papers())) {
    run["measured"]["step_time_s"] = 1.25 * run["measured"]["step_time_s"].get<double>();
    (own.size() < 3 ? own : others).push_back(run);
  }
  const std::string cluster = scratch.path("cluster.json");
  const Json fit =
      json_of({"calibrate", "a100:64", scratch.file("own.jsonl", lines_of(own)), "-o", cluster});
  CHECK(fit["whole_runs"]["time"]["after"] < fit["whole_runs"]["time"]["before"]);
  CHECK_FALSE(fit["changes"].empty());
  const std::string rest = scratch.file("others.jsonl", lines_of(others));
  const Json before = json_of({"compare", rest});
  const Json after = json_of({"compare", rest, "--cluster", cluster});
  CHECK(before["all"]["time"]["error"] > 0.15);
  CHECK(after["all"]["time"]["error"] < 0.06);
  CHECK(before["runs"][0]["basis"] == "published");
  CHECK(after["runs"][0]["basis"] == "measured");
  // They say nothing of how other software runs there.
  CHECK(json_of({"plan", "gpt2", "--cluster", cluster, "--target",
                 "fsdp"})["prediction"]["basis"] == "published");
}

TEST_CASE("runs that agree carry the pace any distance, and usual scatter does not move it") {
  const Scratch scratch;
  const auto calibrated = [&](const std::vector<double>& factors) {
    std::vector<Json> runs = runs_in(papers());
    runs.resize(factors.size());
    const Json predicted = json_of({"compare", papers()})["runs"];
    for (std::size_t index = 0; index < runs.size(); ++index)
      runs[index]["measured"]["step_time_s"] =
          factors[index] * predicted[index]["step_time_s"].get<double>();
    const std::string path = scratch.path("cluster.json");
    const Json fit =
        json_of({"calibrate", "a100:64", scratch.file("runs.jsonl", lines_of(runs)), "-o", path});
    return std::pair(Json::parse(read_text(path))["targets"]["megatron"]["pace"].get<double>(),
                     fit["warnings"].dump());
  };
  CHECK(calibrated({1.8, 1.8, 1.8}).first == about(1.8, 0.03));
  CHECK(calibrated({1.05, 0.96, 1.04}).first == about(1, 0.01));
  check_holds(calibrated({1000, 1000, 1000}).second, {"in seconds"});
}

TEST_CASE("no run makes a network faster than its nominal rate") {
  const Scratch scratch;
  std::vector<Json> runs = runs_in(papers());
  for (Json& run : runs) {
    if (run["cluster"]["gpus"] > 8)
      run["measured"]["step_time_s"] = 0.7 * run["measured"]["step_time_s"].get<double>();
  }
  const std::string path = scratch.path("cluster.json");
  json_of({"calibrate", "a100:64", scratch.file("runs.jsonl", lines_of(runs)), "-o", path});
  const Link network = load_cluster(path).links.back();
  CHECK(network.efficiency(CommKind::ReduceScatter) <= 1.001);
}

TEST_CASE(
    "a run may have interleaved any number of micro-batches, and spell its words its own way") {
  const Scratch scratch;
  std::vector<Json> runs;
  for (const int batch : {3, 8, 12, 16, 18}) {
    Json& run = runs.emplace_back(runs_in(papers())[2]);
    run["workload"]["global_batch"] = batch;
    run["layout"]["schedule"] = "1f1b";
    run["cluster"]["network"] = "InfiniBand";
    run["software"]["grad_dtype"] = "float32";
    run["measured"]["memory"] = {{"gib", nullptr}};
  }
  double shorter_s = 0;
  const Json compared = json_of({"compare", scratch.file("runs.jsonl", lines_of(runs))});
  for (const Json& run : compared["runs"]) {
    REQUIRE_MESSAGE(run.contains("step_time_s"), run.dump());
    CHECK(run["step_time_s"] > std::exchange(shorter_s, run["step_time_s"].get<double>()));
  }
}

TEST_CASE("a run that ran out of memory makes the like of it a refusal") {
  const Scratch scratch;
  Json run = Json::parse(R"({"model": "llama-3-8b", "cluster": {"gpu": "h100", "gpus": 8},
      "workload": {"seq_len": 4096, "global_batch": 64}, "software": {"target": "megatron"},
      "layout": {"dp": 8, "micro_batch": 1, "zero": 1, "recompute": "selective"},
      "measured": {"status": "oom"}})");
  const std::string path = scratch.file("runs.jsonl", lines_of({run}));
  const Json before = json_of({"compare", path})["runs"][0];
  REQUIRE(before["fits"] == true);
  CHECK(before["near_limit"] == true);
  json_of({"calibrate", "h100:8", path, "-o", scratch.path("cluster.json")});
  CHECK(json_of({"compare", path, "--cluster", scratch.path("cluster.json")})["runs"][0]["fits"] ==
        false);
}

TEST_CASE("a prediction says what it rests on, with a range that is wider on less") {
  const auto prediction = [](const std::string& cluster) {
    return json_of({"plan", "gpt2", "--cluster", cluster, "--target", "megatron"})["prediction"];
  };
  const auto width = [](const Json& own) {
    CHECK(own["time_range_s"][0] < own["step_time_s"]);
    return own["time_range_s"][1].get<double>() / own["step_time_s"].get<double>();
  };
  CHECK(prediction("a10:2")["basis"] == "datasheet");
  CHECK(width(prediction("a10:2")) > width(prediction("h100:2")));
  CHECK(width(prediction("h100:2")) > 1.05);
}

TEST_CASE("a target refuses what it cannot express, and names what it can") {
  const auto check_refusal = [](Words words, const Words& parts) {
    words.insert(words.begin(), "plan");
    const Reply reply = command(words);
    CHECK(reply.status == 2);
    check_holds(reply.err, parts);
  };
  check_refusal(
      {"llama-3-70b", "--cluster", "h100:6", "--task", "infer", "--target", "vllm", "--tp", "6"},
      {"does not divide the 64 heads", "--tp 2 --pp 3", "--tp 1 --pp 6", "or --tp 4\n"});
  check_refusal(
      {"phi-3-medium", "--cluster", "h100:4", "--task", "infer", "--target", "vllm", "--tp", "4"},
      {"10 KV heads"});
  check_refusal({"llama-3.2-1b", "--cluster", "h100:2", "--target", "torchtitan", "--pp", "2"},
                {"tied"});
  check_refusal({"gpt2", "--cluster", "h100:4", "--target", "deepspeed", "--pp", "2", "--dp", "2",
                 "--zero", "3"},
                {"at most ZeRO 1"});
  check_refusal({"llama-3-8b", "--cluster", "h100:4", "--target", "torchtitan", "--zero", "1"},
                {"--zero 1", "0 or 2 or 3"});
  check_refusal({"gpt2", "--cluster", "h100:4", "--target", "vllm"}, {"--task train", "infer"});
  check_refusal({"mixtral-8x7b", "--cluster", "h100:32", "--target", "megatron", "--tp", "2",
                 "--sequence-parallel", "off"},
                {"need sequence parallelism"});
  check_refusal(
      {"gpt2-xl", "--cluster", "h100:5", "--task", "infer", "--target", "vllm", "--tp", "5"},
      {"50304"});
  check_refusal({"gpt2", "--cluster", "cpu:2", "--target", "megatron"}, {"runs on GPUs"});
}

TEST_CASE("another target's plan is kept whole, and is verified and run as native's") {
  const Scratch scratch;
  const std::string plan = scratch.path("plan.json");
  const std::string stats = scratch.path("stats.json");
  const Json planned = json_of({"plan", "gpt2-tiny", "--cluster", "a100:4", "--target",
                                "megatron@2022", "--tp", "2", "--pp", "2", "--recompute",
                                "selective", "--seq-len", "16", "--global-batch", "4", "-o", plan});
  CHECK(planned["workload"]["target"] == "megatron@2022");
  CHECK(json_of({"simulate", plan})["prediction"] == planned["prediction"]);
  for (const Words& words :
       {Words{"verify", plan}, Words{"run", plan, "--backend", "cpu", "--steps", "2", "-o", stats},
        Words{"compare", plan, stats, "--cluster", "cpu:4"}}) {
    const Reply reply = command(words);
    CHECK_MESSAGE(reply.status == 0, reply.err);
    check_holds(reply.err, {"lowered again for native"});
  }
}

TEST_CASE("a run may state its NVLink domain, its ZeRO group and its fp8 recipe") {
  const Scratch scratch;
  const Json usual = Json::parse(R"({"model": "llama-3-8b", "cluster": {"gpu": "gb200", "gpus": 16},
      "workload": {"seq_len": 4096, "global_batch": 16, "dtype": "fp8"},
      "layout": {"dp": 16, "micro_batch": 1, "zero": 3}, "software": {"target": "torchtitan"}})");
  std::vector runs(4, usual);
  runs[1]["cluster"]["nvlink_domain"] = 4;
  runs[2]["layout"]["zero_group"] = 4;
  runs[3]["software"]["fp8_recipe"] = "Float8 rowwise";
  const Words words = {"compare", scratch.file("runs.jsonl", lines_of(runs))};
  CHECK(command(words).err.empty());
  const Json predicted = json_of(words)["runs"];
  CHECK(predicted[1]["step_time_s"] > predicted[0]["step_time_s"]);
  CHECK(predicted[2]["layout"]["zero_shards"] == 4);
  CHECK(predicted[3]["step_time_s"] > predicted[0]["step_time_s"]);
}

TEST_CASE("the fit without a source knows nothing of that source") {
  const Scratch scratch;
  const auto fit = [&](double slowdown) {
    std::vector<Json> runs = runs_in(papers());
    for (Json& run : runs) {
      if (run["source"] == "Narayanan et al. 2021")
        run["measured"]["step_time_s"] = slowdown * run["measured"]["step_time_s"].get<double>();
    }
    return json_of({"calibrate", "presets", scratch.file("runs.jsonl", lines_of(runs)), "-o",
                    scratch.path("fit.json")})["without_source"];
  };
  const Json::json_pointer share("/gpus/a100-sxm-80gb/device/sustained_share");
  const Json usual = fit(1);
  const Json slow = fit(1.2);
  CHECK(slow["Narayanan et al. 2021"][share].get<double>() ==
        about(usual["Narayanan et al. 2021"][share].get<double>(), 0.01));
  CHECK(slow["Korthikanti et al. 2022"][share].get<double>() <
        0.9 * usual["Korthikanti et al. 2022"][share].get<double>());
}

}  // namespace
}  // namespace tp_plan::testing
