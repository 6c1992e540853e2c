#include "commands/common/plans.hpp"
#include "commands/plan/replanning.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "cost/measurements.hpp"
#include "models/load_model.hpp"
#include "planner/plan_file.hpp"
#include "planner/serving/serving_file.hpp"
#include "support/advice.hpp"

// Files as earlier releases wrote them. The samples never change: a new version gets a new folder.

namespace tp_plan::testing {
namespace {

std::string sample(const std::string& format, const std::string& version = "v1") {
  return source_path("tests/formats/" + version + "/" + format + ".json");
}

/// Everything in the old file is still there when it is written again.
void check_whole(const std::string& format, const Json& rewritten,
                 const std::string& version = "v1") {
  const Json old_leaves = JsonNode::load(sample(format, version)).value().flatten();
  const Json new_leaves = rewritten.flatten();
  for (const auto& leaf : old_leaves.items()) {
    if (leaf.key() == "/format_version" || leaf.key() == "/cluster/format_version") continue;
    CHECK_MESSAGE(new_leaves.value(leaf.key(), Json("(lost)")) == leaf.value(), format, leaf.key());
  }
}

TEST_CASE("version 1 files open whole") {
  check_whole("plan", plan_json(load_plan(sample("plan"))));
  check_whole("cluster", cluster_json(load_cluster(sample("cluster"))));
  check_whole("stats", measurements_json(read_measurements(JsonNode::load(sample("stats")))));
  check_whole("graph", *load_model(sample("graph")).document);
}

TEST_CASE("a version 2 plan opens whole, and means the same") {
  const std::string plan = sample("plan", "v2");
  check_whole("plan", plan_json(load_plan(plan)), "v2");
  const JsonNode stats = JsonNode::load(sample("stats-of-plan", "v2"));
  CHECK(plan_fingerprint(load_plan(plan)) == stats["plan_fingerprint"].text());
  CHECK(json_of({"run", plan, "--steps", "2"})["losses"][1].get<double>() ==
        about(stats["losses"].value()[1].get<double>(), 1e-5));
}

TEST_CASE(
    "a version 3 plan with experts, cp and adapters on mixed GPUs opens whole, and means the "
    "same") {
  const std::string plan = sample("plan", "v3");
  check_whole("plan", plan_json(load_plan(plan)), "v3");
  check_whole("cluster", cluster_json(load_cluster(sample("cluster", "v3"))), "v3");
  const JsonNode stats = JsonNode::load(sample("stats-of-plan", "v3"));
  check_whole("stats-of-plan", measurements_json(read_measurements(stats)), "v3");
  const Json step = json_of({"run", plan, "--backend", "cpu", "--steps", "1"})["steps"][0];
  for (const char* key : {"loss", "gradient_norm"})
    CHECK(step[key].get<double>() == about(stats["steps"].value()[0][key].get<double>(), 1e-4));
}

TEST_CASE("a plan of a traced module opens whole, and means the same") {
  const std::string plan = sample("plan-of-a-module", "v10");
  check_whole("plan-of-a-module", plan_json(load_plan(plan)), "v10");
  CHECK(json_of({"run", plan, "--steps", "1"})["losses"][0].get<double>() ==
        about(0.00849325, 1e-4));
}

TEST_CASE("a version 2 cluster opens whole") {
  check_whole("cluster", cluster_json(load_cluster(sample("cluster", "v4"))), "v4");
}

TEST_CASE("a version 3 cluster opens whole, and still knows the layouts that were measured") {
  const std::string cluster = sample("cluster", "v5");
  check_whole("cluster", cluster_json(load_cluster(cluster)), "v5");
  const std::string job =
      "llama-3-8b --target megatron --pp 2 --cp 1 --zero 1 --schedule 1f1b --recompute none "
      "--micro-batch 1 --cluster " +
      cluster;
  CHECK(step_s(planned(job + " --dp 2 --tp 4 --sequence-parallel on --tp-overlap off")) ==
        about(4.2));
  CHECK(planned(job + " --dp 8 --tp 1", 1)["prediction"]["fits"] == false);
}

TEST_CASE("a plan names its target's program, or is given the one that it was exported to") {
  const std::string plan = sample("plan-with-program", "v5");
  check_whole("plan-with-program", plan_json(load_plan(plan)), "v5");
  const Plan earlier = load_plan(sample("plan-without-program", "v4"));
  check_whole("plan-without-program", plan_json(earlier), "v4");
  CHECK(plan_json(earlier)["workload"]["program"] == "megatron-deepspeed");
}

TEST_CASE("a plan's goal opens whole, and serves a new search") {
  const std::string plan = sample("plan-with-goal", "v4");
  const PlanOptions options = with_inherited({.model = plan});
  CHECK(options.max_token_s == 0.005);
  check_whole("plan-with-goal", plan_file_json(load_plan(plan), options), "v4");
}

TEST_CASE("a plan for inference and its stats open whole, and mean the same") {
  const std::string plan = sample("inference-plan", "v3");
  check_whole("inference-plan", plan_json(load_plan(plan)), "v3");
  const JsonNode stats = JsonNode::load(sample("stats-of-inference-plan", "v3"));
  check_whole("stats-of-inference-plan", measurements_json(read_measurements(stats)), "v3");
  CHECK(plan_fingerprint(load_plan(plan)) == stats["plan_fingerprint"].text());
  CHECK(json_of({"verify", plan}).at("passed") == true);
}

TEST_CASE("a plan in a block-scaled type on a mesh opens whole, and means the same") {
  const std::string file = sample("plan-in-mxfp4-on-a-mesh", "v6");
  check_whole("plan-in-mxfp4-on-a-mesh",
              plan_file_json(load_plan(file), with_inherited({.model = file})), "v6");
  const Plan plan = load_plan(file);
  CHECK(plan.cluster.device.is_amd());
  CHECK(plan.cluster.links[0].mesh_links == 7);
  CHECK(std::ranges::count_if(plan.graph.tensors, [](const Tensor& tensor) {
          return tensor.quantised && tensor.quantised->products == DType::Mxfp4;
        }) == 7);
}

TEST_CASE("a plan with offload and a target's settings opens whole, and means the same") {
  const std::string file = sample("plan-with-offload", "v7");
  check_whole("plan-with-offload", plan_file_json(load_plan(file), with_inherited({.model = file})),
              "v7");
  const Plan plan = load_plan(file);
  CHECK(plan.workload.offload == Offload::All);
  CHECK(plan.workload.offload_activations);
  CHECK(plan.workload.has_reference);
  CHECK(plan.workload.mean_len == 40);
  CHECK(plan.target->program == "fsdp");
  CHECK(plan.target->traits.upcasts_unpacked);
  CHECK(plan.cluster.device.host.memory_bytes == 48 * kGibibyte);
}

TEST_CASE("a plan with a schedule in a V opens, and runs") {
  const std::string file = sample("plan-in-a-v", "v7");
  const Layout layout = load_plan(file).layout;
  CHECK(layout.schedule == Schedule::DualPipeV);
  CHECK(layout.chunks_by_stage() == std::vector<std::vector<int>>{{0, 3}, {1, 2}});
  CHECK(command({"verify", file}).status == 0);
}

TEST_CASE("a version 4 plan, for serving with separate pools, opens whole, and means the same") {
  const JsonNode file = JsonNode::load(sample("serving-plan", "v8"));
  const ServingPlan plan = read_serving_plan(file);
  Json rewritten = serving_plan_json(plan);
  rewritten["goal"] = file["goal"].value();  // the command adds it, and only a new search reads it
  check_whole("serving-plan", rewritten, "v8");
  CHECK(plan.devices() == 4);
  CHECK(plan.decode.limits == EngineLimits{1024, 32, 0.8});
  CHECK(plan.load.rate == 5);
  CHECK(plan.speculation.draft_tokens == 2);
  CHECK(plan.limits.percentile == 99);
}

TEST_CASE("version 1 checkpoints go on as the runs did that were never stopped") {
  const std::string folder = source_path("tests/formats/v9/");
  const auto check_goes_on = [&](const Words& run, const std::vector<double>& expected) {
    const Json losses = json_of(run + Words{"--data", folder + "train.jsonl"})["losses"];
    REQUIRE(losses.size() == expected.size());
    for (std::size_t step = 0; step < expected.size(); ++step)
      CHECK(losses[step].get<double>() == about(expected[step], 1e-5));
  };
  check_goes_on({"run", sample("plan", "v9"), "--resume", folder + "checkpoint"},
                {2.7237988, 2.5939724, 2.3596878});
  check_goes_on({"run", sample("plan-with-adapters", "v9"), "--resume", folder + "adapters",
                 "--weights", folder + "checkpoint"},
                {2.7214475, 2.5969648, 2.5367253});
}

TEST_CASE("version 1 files still mean the same") {
  CHECK(json_of({"inspect", sample("graph")}).at("parameters") == 1720);
  CHECK(json_of({"verify", sample("plan")}).at("passed") == true);
  CHECK(json_of({"compare", sample("plan"), sample("stats"), "--cluster", sample("cluster")})
            .at("measured_s") == JsonNode::load(sample("stats"))["step_time_s"].value());
  const Json losses = JsonNode::load(sample("stats"))["losses"].value();
  CHECK(json_of({"run", sample("plan"), "--steps", "2"})["losses"][1].get<double>() ==
        about(losses[1].get<double>(), 1e-5));
}

}  // namespace
}  // namespace tp_plan::testing
