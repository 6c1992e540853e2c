#include "cost/error_range.hpp"
#include "cost/fits.hpp"
#include "cost/frameworks/targets.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "cost/hardware/cluster_presets.hpp"
#include "cost/hardware/network.hpp"
#include "cost/link_price.hpp"
#include "cost/price.hpp"
#include "io/files.hpp"
#include "support/advice.hpp"

namespace tp_plan::testing {
namespace {

/// The rate at which each member of a group sends, in a collective so large that only that counts.
double sending_rate(const Cluster& cluster, CommKind kind, std::int64_t ranks) {
  const Signature signature{kind, DType::Bf16, {ranks}, std::int64_t{1} << 40U};
  return wire_bytes(signature) / library_seconds(signature, cluster);
}

TEST_CASE("a group in a mesh has one link for each other member") {
  Cluster cluster = load_cluster("mi300x:8");
  const double link = 64e9 * cluster.links[0].default_efficiency;
  for (const std::int64_t ranks : {2, 4, 8}) {
    for (const CommKind kind : {CommKind::AllReduce, CommKind::AllGather, CommKind::AllToAll})
      CHECK(sending_rate(cluster, kind, ranks) ==
            about(static_cast<double>(ranks - 1) * link, 1e-3));
  }
  const Signature pair{CommKind::AllReduce, DType::Bf16, {2}, std::int64_t{1} << 30U};
  CHECK(engine_all_reduce_seconds(pair, cluster) > wire_bytes(pair) / 64e9);
  // Half of a board still has only three links from each GPU.
  set_network(cluster, std::nullopt, std::nullopt, 4);
  CHECK(sending_rate(cluster, CommKind::AllGather, 4) == about(3 * link, 1e-3));
}

TEST_CASE("a cluster file states a mesh, or takes it away") {
  const Cluster switched =
      cluster_from(R"({"preset": "mi300x", "devices": 8, "links": {"node": {"mesh_links": 0}}})");
  const double rate = 448e9 * switched.links[0].default_efficiency;
  CHECK(sending_rate(switched, CommKind::AllGather, 2) == about(rate, 1e-3));
  CHECK(read_cluster({cluster_json(switched), "written"}).links == switched.links);
  const Cluster meshed =
      cluster_from(R"({"preset": "h100", "devices": 8, "links": {"node": {"kind": "xgmi"}}})");
  CHECK(meshed.links[0].mesh_links == 7);
  check_refused([] { load_cluster("h100:8+mi300x:8"); }, {"AMD and NVIDIA"});
}

TEST_CASE("AMD's GPUs take no timings from the fits, and have a wider range") {
  const JsonNode none(Json::object(), "no fit");
  for (const char* name : {"mi300x", "mi325x", "mi350x", "mi355x"}) {
    const Cluster cluster = preset_cluster(name, 8);
    CHECK(cluster.device == preset_cluster(name, 8, none, run_fit()).device);
    CHECK(cluster.links[0] == preset_cluster(name, 8, none, none).links[0]);
    const Cluster nvidia = load_cluster("b300:8");
    const SharedTarget target = fitted_target({.name = "megatron"});
    CHECK(error_range({cluster, target}, JobKind::Dense).time >
          1.5 * error_range({nvidia, target}, JobKind::Dense).time);
  }
}

TEST_CASE("the published steps of MI300X lie within the stated range") {
  const auto file = shared_path("measurements/training_2026.jsonl");
  if (!file) return;
  const Scratch scratch;
  int runs = 0;
  for (const std::string& line : split(read_text(*file), '\n')) {
    if (line.find(R"("gpu":"mi300x")") == std::string::npos) continue;
    const Json run = json_of({"compare", scratch.file("run.jsonl", line)})["runs"][0];
    CHECK(run["step_time_s"].get<double>() ==
          about(Json::parse(line)["measured"]["step_time_s"].get<double>(), 0.15));
    ++runs;
  }
  CHECK(runs == 4);
}

TEST_CASE("a plan for AMD's GPUs is for a framework, and is exported but not run") {
  const Scratch scratch;
  const std::string plan = scratch.path("plan.json");
  const std::string recipe = scratch.path("recipe.py");
  const Reply trained = command(typed("plan llama-3-8b --cluster mi300x:8 -o " + plan));
  REQUIRE(trained.status == 0);
  check_holds(trained.err, {"AMD", "torchtitan"});
  check_holds(trained.out, {"tp-plan export", "rocm-smi"});
  REQUIRE(command({"export", plan, "-o", recipe}).status == 0);
  check_holds(read_text(recipe), {"for ROCm"});
  CHECK(read_text(recipe).find("Hopper") == std::string::npos);
  for (const Words& words : {Words{"run", plan}, typed("tune gpt2 --cluster mi300x:2"),
                             typed("plan gpt2 --cluster mi300x:2 --target native"),
                             typed("plan gpt2 --cluster mi300x:2 --task infer --target trtllm")}) {
    const Reply reply = command(words);
    CHECK(reply.status == 2);
    check_holds(reply.err, {"AMD's", "NVIDIA's", "export"});
  }
  CHECK(planned("gpt2 --cluster mi300x:2")["workload"]["target"] == "megatron");

  planned("mixtral-8x7b --cluster mi355x:8 --task infer --dp 4 --tp 2 --ep 1 --batch 8 -o " + plan);
  const std::string script = scratch.path("serve.sh");
  REQUIRE(command({"export", plan, "-o", script}).status == 0);
  check_holds(read_text(script),
              {"for ROCm", "VLLM_ROCM_USE_AITER=1", "export HIP_VISIBLE_DEVICES"});
}

}  // namespace
}  // namespace tp_plan::testing
