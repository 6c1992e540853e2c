#include <cmath>

#include "support/command.hpp"

namespace tp_plan::testing {
namespace {

void check_prediction(const Json& prediction) {
  CHECK(prediction.at("fits") == true);
  CHECK(prediction.at("step_time_s") > 0);
  REQUIRE(prediction.at("stages").size() == 1);
  const Json& stage = prediction["stages"][0];
  CHECK(stage.at("allocated_bytes") <= stage.at("reserved_bytes"));
  CHECK(stage.at("reserved_bytes") <= stage.at("device_bytes"));
}

TEST_CASE("the whole loop, through files") {
  const Scratch scratch;
  const std::string plan = scratch.path("plan.json");
  const std::string stats = scratch.path("stats.json");
  const std::string cluster = scratch.path("cluster.json");
  const Json planned = json_of(
      {"plan", "llama-tiny", "--cluster", "cpu:2", "--seq-len", "16", "--tp", "2", "-o", plan});
  for (const char* key : {"dp", "tp", "pp", "cp", "ep", "virtual_stages", "micro_batch", "zero",
                          "sequence_parallel", "recompute", "schedule"}) {
    CHECK(planned.at("layout").contains(key));
  }
  check_prediction(planned.at("prediction"));
  check_prediction(planned.at("alternatives").at(0).at("prediction"));

  const Json simulated = json_of({"simulate", plan, "--trace", scratch.path("trace.json")});
  CHECK(simulated["prediction"]["stages"] == planned["prediction"]["stages"]);
  CHECK(simulated["prediction"]["step_time_s"].get<double>() ==
        about(planned["prediction"]["step_time_s"].get<double>()));
  CHECK(JsonNode::load(scratch.path("trace.json")).has("traceEvents"));
  CHECK(json_of({"verify", plan}).at("passed") == true);

  const Json ran = json_of(
      {"run", plan, "--steps", "3", "-o", stats, "--dump", scratch.path("model.safetensors")});
  CHECK(ran.at("losses")[0].get<double>() == about(std::log(2048), 0.02));
  CHECK(ran["losses"][2] < ran["losses"][0]);
  CHECK(ran.at("step_time_s").get<double>() ==
        about((ran["steps"][1]["time_s"].get<double>() + ran["steps"][2]["time_s"].get<double>()) /
              2));
  const Checkpoint dump(scratch.path());
  CHECK(dump.tensors().at("logits").shape == std::vector<std::int64_t>{4, 16, 2048});
  CHECK(dump.tensors().at("grad.model.layers.3.self_attn.k_proj.weight").shape ==
        std::vector<std::int64_t>{64, 256});

  const Json before = json_of({"compare", plan, stats});
  CHECK(before.at("predicted_peak_bytes") == before.at("measured_peak_bytes"));
  CHECK(json_of({"calibrate", "cpu:2", stats, "-o", cluster}).at("runs") == 1);
  CHECK(std::abs(json_of({"compare", plan, stats, "--cluster", cluster})
                     .at("relative_error")
                     .get<double>()) < 1e-6);
  check_holds(command({"plan", "llama-tiny", "--cluster", cluster}).out, {"1 measured run"});
}

TEST_CASE("tune writes the plan that it measured fastest, with a calibrated cluster") {
  const Scratch scratch;
  const std::string plan = scratch.path("plan.json");
  const Json tuned = json_of(
      {"tune", source_path("examples/mlp.json"), "--cluster", "cpu:2", "--steps", "2", "-o", plan});
  for (const Json& trial : tuned.at("rounds").back())
    CHECK(trial.at("measured_s") >= tuned.at("measured_s"));
  CHECK(JsonNode::load(plan)["cluster"]["calibration"]["runs"].count(0, 100) >= 2);
  CHECK(json_of({"simulate", plan})["layout"] == tuned["layout"]);
}

TEST_CASE("plan shows the ranking, the breakdowns and the collectives, in 100 columns") {
  const Reply reply = command(
      {"plan", "llama-3-8b", "--cluster", "h100:8", "--tp", "2", "--sequence-parallel", "on"});
  CHECK(reply.status == 0);
  check_holds(reply.out, {"tokens/s", "utilisation", "exposed communication", "optimizer",
                          "decoder × 32", "[seq:tp, batch:dp, hidden]", "reduce_scatter over tp",
                          "over dp", "default --global-batch"});
  check_width(reply.out);
}

TEST_CASE("a model written as a graph file is the same model") {
  const Scratch scratch;
  const Json preset = json_of({"inspect", "gpt2", "-o", scratch.path("graph.json")});
  CHECK(preset.at("parameters") == 124'439'808);
  CHECK(json_of({"inspect", scratch.path("graph.json")}).at("blocks") == preset.at("blocks"));
}

TEST_CASE("the answer no has exit status 1, and writes no file") {
  const Scratch scratch;
  const std::string plan = scratch.path("plan.json");
  const Words too_large = {"plan", "llama-3-8b", "--cluster", "h100:1", "-o", plan};
  CHECK(json_of(too_large, 1)["prediction"]["fits"] == false);
  check_holds(command(too_large).out, {"Nothing fits", "GiB too much", "2 devices"});
  CHECK_FALSE(std::filesystem::exists(plan));

  json_of({"plan", "gpt2-tiny", "--cluster", "h100:2", "--seq-len", "8", "--global-batch", "2",
           "-o", plan});
  check_holds(json_of({"run", plan}, 1).at("error"), {"--backend cpu"});
  check_holds(json_of({"run", plan, "--backend", "cpu", "--lr", "1e30"}, 1).at("error"),
              {"step 2", "--lr"});
  const std::string small = scratch.file(
      "small.json", R"({"preset": "h100", "devices": 2, "device": {"memory": "1 GiB"}})");
  CHECK(json_of({"simulate", plan, "--cluster", small}, 1)["prediction"]["fits"] == false);
}

TEST_CASE("flags with nothing to act on are ignored, and a long rotary sequence only warns") {
  const Words flags = {"plan",
                       "llama-tiny",
                       "--cluster",
                       "h100:1",
                       "--seq-len",
                       "4096",
                       "--sequence-parallel",
                       "on",
                       "--zero",
                       "1",
                       "--pp",
                       "1",
                       "--schedule",
                       "gpipe",
                       "--recompute",
                       "none"};
  CHECK(json_of(flags)["layout"]["sequence_parallel"] == false);
  check_holds(command(flags).err, {"longer than the 2048 tokens"});
}

}  // namespace
}  // namespace tp_plan::testing
