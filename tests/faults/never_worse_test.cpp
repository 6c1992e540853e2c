#include "support/advice.hpp"

namespace tp_plan::testing {
namespace {

void check_no_worse(const std::string& more, const std::string& less) {
  INFO(more, " against ", less);
  CHECK(tokens_per_s(planned(more)) >= tokens_per_s(planned(less)) * (1 - 1e-9));
}

TEST_CASE("more GPUs never give a slower plan, and the answer says which stay idle") {
  const Json seven = planned("llama-3-70b --cluster h100:7" + kServe);
  CHECK(seven["prediction"]["token_s"] ==
        planned("llama-3-70b --cluster h100:4" + kServe)["prediction"]["token_s"]);
  CHECK(devices_used(seven) == 4);
  CHECK(seven["idle_devices"] == 3);
  check_holds(command(typed("plan llama-3-70b --cluster h100:7" + kServe)).out,
              {"leaves 3 of the 7 GPUs idle"});
  const std::string train = "llama-3-8b --target megatron --global-batch 256 --cluster h100:";
  check_no_worse(train + "40", train + "32");
  check_no_worse(train + "300", train + "256");
  check_no_worse("gpt2-xl --global-batch 8 --cluster l4:11",
                 "gpt2-xl --global-batch 8 --cluster l4:8");
}

TEST_CASE("a pinned degree need not divide the GPUs") {
  CHECK(devices_used(planned("llama-3-8b --cluster h100:7 --target megatron --tp 4")) == 4);
  const Reply reply = command(typed("plan llama-3-8b --cluster h100:7 --tp 4 --pp 2"));
  CHECK(reply.status == 2);
  check_holds(reply.err, {"--tp 4 and --pp 2", "7 devices"});
}

TEST_CASE("a looser limit never gives less throughput") {
  const std::string job = "qwen3-32b --cluster a100-sxm-40gb:5" + kServe + " --max-token-time ";
  check_no_worse(job + "60ms", job + "50ms");
}

TEST_CASE("mixed GPUs do at least what their best group does alone") {
  check_no_worse("llama-3-8b --cluster h100:8+l4:8 --target fsdp --global-batch 64",
                 "llama-3-8b --cluster h100:8 --target fsdp --global-batch 64");
  check_no_worse("llama-3.2-1b --cluster l4:8+a100:8 --target torchtitan --global-batch 64",
                 "llama-3.2-1b --cluster a100:8 --target torchtitan --global-batch 64");
}

TEST_CASE("independent replicas on mixed GPUs take shares by their speed") {
  const Scratch scratch;
  const std::string job = "llama-3-8b --objective throughput" + kServe + " --cluster ";
  const Json both = planned(job + "h100:8+l4:8 -o " + scratch.path("plan.json"));
  CHECK(tokens_per_s(both) ==
        about(tokens_per_s(planned(job + "h100:8")) + tokens_per_s(planned(job + "l4:8"))));
  REQUIRE(both["pools"].size() == 2);
  for (const auto& [file, pool] : {std::pair{"plan.json", 0}, std::pair{"plan.pool2.json", 1}}) {
    CHECK(json_of({"simulate", scratch.path(file)})["prediction"] ==
          both["pools"][pool]["prediction"]);
    CHECK(command({"export", scratch.path(file)}).status == 0);
  }

  const std::string fixed = "llama-3-8b --batch 1024" + kServe + " --cluster ";
  const Json shared = planned(fixed + "h100:8+a100:8");
  CHECK(shared["batch"] == 1024);
  CHECK(shared["pools"][0]["batch"] > shared["pools"][1]["batch"]);
  CHECK(shared["prediction"]["total_s"] < planned(fixed + "h100:8")["prediction"]["total_s"]);
}

TEST_CASE("one more pin never finds a better plan") {
  const std::string large =
      "llama-3.1-405b --cluster h200:576 --seq-len 8192 --global-batch 252 --target megatron "
      "--tp-overlap on --tp 8 --pp 9 --cp 2 --virtual-stages 8 --recompute none --headroom 0";
  for (const auto& [job, pin] : std::vector<std::pair<std::string, std::string>>{
           {large, " --cp-exchange ring"},
           {"llama-2-13b --cluster rtx-4090:40 --seq-len 8192", " --recompute full"},
           {"deepseek-v2-lite --cluster rtx-4090:16 --target torchtitan --headroom 0",
            " --sequence-parallel on"},
           {"qwen3-32b --cluster l4:7 --input-len 100 --max-first-token 2s" + kServe,
            " --batch 45"},
           {"llama-3-70b --cluster h100:48 --target deepspeed", " --pp 4"}})
    check_no_worse(job, job + pin);
}

TEST_CASE("GPUs that cannot take the job stay idle, and do not choose its dtype") {
  const std::string train = "llama-3-8b --global-batch 64 --target ";
  for (const auto& [job, weak] :
       {std::pair{train + "torchtitan", "v100"}, std::pair{train + "megatron --dtype fp8", "a100"},
        std::pair{"gemma-3-27b" + kServe, "v100"}}) {
    const Json mixed = planned(job + " --cluster " + weak + ":8+h100:8");
    CHECK(tokens_per_s(mixed) == about(tokens_per_s(planned(job + " --cluster h100:8"))));
    CHECK(mixed["idle_devices"] == 8);
    check_holds(mixed["idle_reason"], {"cannot take this job"});
  }
  CHECK(planned(train + "fsdp --cluster v100:8+h100:8")["workload"]["dtype"] == "bf16");
}

TEST_CASE("the fewest devices of a mixed cluster may be those of any kind") {
  const std::string job = "llama-3-8b --target fsdp --global-batch 64 --fewest-devices --cluster ";
  CHECK(devices_used(planned(job + "l4:8+h200:8")) == devices_used(planned(job + "h200:8")));
}

TEST_CASE("a plan file remembers the GPUs that it leaves idle") {
  const Scratch scratch;
  const std::string plan = scratch.path("plan.json");
  const std::string cluster = scratch.path("cluster.json");
  REQUIRE(devices_used(planned("llama-3-70b --cluster h100:7 -o " + plan + kServe)) == 4);
  CHECK(devices_used(planned(plan + " --tp 1 --pp 7")) == 7);
  json_of({"calibrate", plan, "--out-of-memory", "-o", cluster});
  CHECK(JsonNode::load(cluster)["devices"].value() == 7);
}

}  // namespace
}  // namespace tp_plan::testing
