
#include "cost/hardware/cluster_file.hpp"
#include "cuda/machine.hpp"
#include "doubles/control.hpp"
#include "support/child.hpp"

// The commands on GPUs. The doubles' clock is made up, so these check the flow and not the figures.

namespace tp_plan::testing {
namespace {

struct SmallModel {
  [[nodiscard]] Words on(const std::string& name, const std::string& cluster) const {
    return {name, model, "--cluster", cluster, "--seq-len", "16", "--global-batch",
            "4",  "-o",  plan};
  }

  [[nodiscard]] Cluster local(const doubles::Machine& machine) const {
    doubles::reset(machine);
    // A plan file has only the GPUs that it uses, and a model this small may leave some idle.
    json_of(on("plan", "local") +
            Words{"--dp", std::to_string(machine.has_driver ? machine.gpus : 1)});
    return read_cluster(JsonNode::load(plan)["cluster"]);
  }

  Scratch scratch;
  std::string model = scratch.file("config.json", R"({"model_type": "llama", "hidden_size": 32,
      "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 64, "vocab_size": 64})");
  std::string plan = scratch.path("plan.json");
  std::string stats = scratch.path("stats.json");
  std::string calibrated = scratch.path("cluster.json");
};

TEST_CASE_FIXTURE(SmallModel, "--cluster local finds the GPUs, their memory and their links") {
  const Cluster pairs =
      local({.gpus = 4, .memory_bytes = std::int64_t{10} << 30, .nvlink_domain = 2});
  CHECK(pairs.devices == 4);
  CHECK(pairs.device.name == doubles::Machine().name);
  CHECK(pairs.device.memory_bytes <= std::int64_t{10} << 30);
  CHECK(pairs.device.memory_bytes > std::int64_t{9} << 30);
  CHECK(pairs.device.attention == AttentionMethod::Fused);
  REQUIRE(pairs.links.size() == 2);
  CHECK(pairs.links[0].devices == 2);
  CHECK(pairs.links[0].bandwidth > pairs.links[1].bandwidth);

  CHECK(local({.gpus = 4, .nvlink_domain = 1}).links.size() == 1);
  CHECK(local({.gpus = 1}).devices == 1);
  CHECK(local({.fault = doubles::Fault::NoFusedAttention}).device.attention ==
        AttentionMethod::Tiled);
  CHECK(local({.has_driver = false}).device.kind == DeviceKind::Cpu);
}

TEST_CASE_FIXTURE(SmallModel, "a GPU run's stats feed compare and calibrate") {
  doubles::reset({});
  json_of(on("plan", "local") + Words{"--tp", "2"});
  const Json ran = json_of({"run", plan, "--steps", "3", "-o", stats});
  CHECK(ran.at("device_kind") == "gpu");
  CHECK(ran.at("losses")[2] < ran.at("losses")[0]);
  const Json before = json_of({"compare", plan, stats});
  CHECK(before.at("predicted_peak_bytes") == before.at("measured_peak_bytes"));
  const Json fit = json_of({"calibrate", "local", stats, "-o", calibrated});
  CHECK(fit.at("model_error_after") < fit.at("model_error_before"));
  const Json after = json_of({"compare", plan, stats, "--cluster", calibrated});
  REQUIRE(after.at("parts").size() > 3);
  for (const Json& part : after.at("parts")) {
    // Waiting is what the host's real clock adds to the made-up one.
    if (part.at("name") != "waiting")
      CHECK(part.at("predicted_s").get<double>() ==
            about(part.at("measured_s").get<double>(), 1e-6));
  }
  check_machine();
}

TEST_CASE_FIXTURE(SmallModel, "calibrate benchmarks the GPUs, and tune measures plans on them") {
  doubles::reset({.gpus = 2});
  // So little memory makes the benchmark small.
  const std::string small = scratch.file("small.json", R"({"preset": "h100", "devices": 2,
      "device": {"memory": "12 MiB", "context_memory": "0 B", "communicator_memory": "0 B"}})");
  const Json fit = json_of({"calibrate", small, "-o", calibrated});
  CHECK(fit.at("runs") > 4);
  CHECK(fit.at("model_error_after") < fit.at("model_error_before"));
  CHECK(doubles::counts().products > 0);
  CHECK(doubles::counts().collectives > 0);

  const Json tuned = json_of(on("tune", "local") + Words{"--rounds", "1", "--steps", "2"});
  CHECK(tuned.at("rounds")[0].size() > 1);
  CHECK(tuned.at("measured_s") > 0);
  check_machine();
}

TEST_CASE_FIXTURE(SmallModel, "verify shares one GPU among the ranks") {
  json_of(on("plan", "h100:4") + Words{"--tp", "2"});
  doubles::reset({.gpus = 1});
  for (const char* dtype : {"fp32", "bf16"}) {
    const Reply reply = command({"verify", plan, "--backend", "cuda", "--dtype", dtype});
    CHECK_MESSAGE(reply.status == 0, reply.out, reply.err);
    check_holds(reply.out, {"one GPU"});
  }
  CHECK(doubles::counts().kernels > 0);
  CHECK(doubles::counts().collectives == 0);
}

}  // namespace
}  // namespace tp_plan::testing
