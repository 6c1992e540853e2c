#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "cost/hardware/cluster_file.hpp"
#include "io/files.hpp"
#include "planner/serving/pool_rules.hpp"
#include "support/advice.hpp"
#include "support/child.hpp"
#include "support/servers.hpp"

namespace tp_plan::testing {
namespace {

struct Deployed {
  explicit Deployed(const std::string& flags, const std::string& model = "llama-3.1-8b") {
    json_of(Words{"plan", model} + typed(flags + " --task serve -o " + plan));
    launch = json_of({"export", plan, "-o", script});
  }

  /// Runs the script with `body` in place of every program that it starts.
  [[nodiscard]] Reply run(const std::string& variables, const std::string& body) const {
    for (const char* name : {"vllm", "vllm-router", "trtllm-serve", "nginx", "mpirun"})
      std::filesystem::permissions(scratch.file(name, "#!/usr/bin/env bash\n" + body + "\n"),
                                   std::filesystem::perms::owner_all);
    const Words fixed = {"PATH=" + scratch.path() + ":/usr/bin:/bin",
                         "SLURM_JOB_ID=", "CUDA_VISIBLE_DEVICES=", "MODEL="};
    return Child(fixed + typed(variables) + Words{"bash", script}).finish();
  }

  Scratch scratch;
  std::string plan = scratch.path("plan.json");
  std::string script = scratch.path("serve.sh");
  Json launch;
};

constexpr const char* kEcho = R"(echo "${0##*/} on ${CUDA_VISIBLE_DEVICES:-}: $*")";
constexpr const char* kReplicas = " --concurrency 32 --disaggregate off --tp 4 --pp 1 --dp 3";

TEST_CASE("each node starts its own servers, and the first also the router") {
  const Deployed deployed(std::string("--cluster h100:12 --target vllm") + kReplicas);
  const Reply second = deployed.run("NODES=a,b NODE_RANK=1", kEcho);
  CHECK(second.status == 0);
  CHECK(std::ranges::count(second.out, '\n') == 1);
  check_holds(second.out, {"vllm on 0,1,2,3: serve", "--host b --port 8100"});
  const Reply first = deployed.run("NODES=a,b NODE_RANK=0 PORT=9", kEcho);
  CHECK(first.status == 0);
  check_holds(first.out, {"vllm on 4,5,6,7: serve", "--host a --port 8500",
                          "http://a:8100 http://a:8500 http://b:8100 --host 127.0.0.1 --port 9"});
  check_holds(deployed.launch["slurm"], {"--nodes=2", "NODE_RANK=$SLURM_PROCID"});
  check_holds(deployed.launch["compare"], {"tp-plan compare", "benchmark.json"});
  for (const char* variables :
       {"NODES=a NODE_RANK=0", "NODES=a,b NODE_RANK=2", "NODES=a,b NODE_RANK=x"})
    CHECK(deployed.run(variables, kEcho).status == 2);
}

TEST_CASE("when one server fails, the others end too") {
  const Deployed deployed(std::string("--cluster h100:12 --target vllm") + kReplicas);
  CHECK(deployed
            .run("NODES=a,b NODE_RANK=0",
                 R"([ "${CUDA_VISIBLE_DEVICES:-}" != 4,5,6,7 ] || exit 7; exec sleep 600)")
            .status == 7);
}

TEST_CASE("a model's name stays text in every engine's script") {
  const Scratch scratch;
  const std::string folder = scratch.path("a $(echo) `echo` 'b\"");
  std::filesystem::create_directory(folder);
  write_atomically(folder + "/config.json", R"({"model_type": "llama", "num_hidden_layers": 2})");
  for (const std::string target : {"vllm", "trtllm"}) {
    const Deployed deployed("--cluster h100:1 --concurrency 2 --target " + target, folder);
    check_holds(deployed.run("PORT=8000", kEcho).out, {"a $(echo) `echo` 'b\""});
  }
}

TEST_CASE("TensorRT-LLM gets its options in a file, and its ranks from MPI") {
  const Deployed deployed(
      "--cluster h200:24 --target trtllm --concurrency 256 --prefill tp=8,replicas=1 --decode "
      "dp=16,tp=1,ep=16,replicas=1 --draft-tokens 2 --acceptance 0.8 --set memory_share=0.8",
      "deepseek-v3");
  const std::string body =
      std::string(kEcho) +
      R"sh(; for word; do [[ $word != *.yaml ]] || echo "$(<"$word")"; done)sh";
  const Reply second = deployed.run("NODES=a,b,c NODE_RANK=1", body);
  CHECK(second.status == 0);
  CHECK(second.out.empty());
  check_holds(
      deployed.run("NODES=a,b,c NODE_RANK=0", body).out,
      {"-n 16 -H a:8,b:8 trtllm-llmapi-launch trtllm-serve",
       "--tp_size 16 --pp_size 1 --ep_size 16", "enable_attention_dp: true", "GUARANTEED_NO_EVICT",
       "free_gpu_memory_fraction: 0.8\n", "decoding_type: MTP", "cache_transceiver_config",
       "context_servers:\n  num_instances: 1\n  urls:\n    - c:8100\n",
       "generation_servers:\n  num_instances: 1\n  urls:\n    - a:8100\n"});
}

TEST_CASE("each pool launches the exchange of tokens that was priced") {
  const auto launch = [](const std::string& flags) {
    return Deployed(
               "--concurrency 256 --prefill dp=16,tp=1,ep=16,replicas=1 --decode "
               "dp=16,tp=1,ep=16,replicas=1,max_sequences=64,max_batched_tokens=2048 " +
                   flags,
               "deepseek-v3")
        .launch;
  };
  const auto words = [](const Json& pool) { return join(pool["arguments"].get<Words>(), " "); };
  const Json vllm = launch("--cluster h200:32 --target vllm");
  check_holds(words(vllm), {"--all2all-backend deepep_v2"});
  check_holds(vllm["text"], {"NCCL"});

  const Json sglang = launch("--cluster h200:32 --target sglang");
  check_holds(words(sglang), {"--moe-a2a-backend deepep --deepep-mode low_latency"});
  check_holds(words(sglang["prefill"]), {"--moe-a2a-backend deepep --deepep-mode normal"});
  CHECK(sglang["environment"]["SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] == "64");

  const Json trtllm = launch("--cluster h200:32 --target trtllm");
  CHECK(trtllm["environment"]["TRTLLM_FORCE_COMM_METHOD"] == "DEEPEPLOWLATENCY");
  CHECK(trtllm["prefill"]["environment"]["TRTLLM_FORCE_COMM_METHOD"] == "DEEPEP");
  check_holds(words(trtllm), {"--max_num_tokens 64"});
  check_holds(trtllm["text"], {"cuda_graph_config: null", "mpirun -x TRTLLM_FORCE_COMM_METHOD"});
  CHECK(launch("--cluster gb200:32 --target trtllm")["environment"]["TRTLLM_FORCE_COMM_METHOD"] ==
        "NVLINK_ONE_SIDED");
}

TEST_CASE("a static batch gathers its tokens, however wide its experts") {
  const auto text = [](const std::string& target, int ranks) {
    const Scratch scratch;
    json_of(
        typed(fmt::format("plan deepseek-v3 --task infer --target {0} --cluster h200:{1} --dp {1} "
                          "--tp 1 --ep {1} --batch 64 -o {2}",
                          target, ranks, scratch.path("plan.json"))));
    return json_of({"export", scratch.path("plan.json")})["text"].get<std::string>();
  };
  check_holds(text("vllm", 16), {"--all2all-backend allgather_reducescatter"});
  check_holds(text("sglang", 16), {"--moe-a2a-backend none"});
  check_holds(text("trtllm", 16), {"TRTLLM_FORCE_COMM_METHOD=ALLGATHER"});
}

TEST_CASE("the benchmarks' ratios of lengths follow each client's meaning") {
  const auto words = [](const std::string& target) {
    const Deployed deployed(
        "--cluster h100:1 --input-len 1000 --output-len 100 --length-spread 0.25 --concurrency 8 "
        "--target " +
        target);
    return join(deployed.launch["benchmark"]["arguments"].get<Words>(), " ");
  };
  for (const char* target : {"vllm", "trtllm"})
    check_holds(words(target),
                {"--random-input-len 1000 --random-output-len 100 --random-range-ratio 0.25",
                 "--num-prompts 80 --max-concurrency 8", "--ignore-eos"});
  check_holds(words("sglang"),
              {"--random-input-len 1250 --random-output-len 125 --random-range-ratio 0.6 "});
}

TEST_CASE("a share that leaves no room for the graphs is lowered, and the script says so") {
  const Deployed deployed("--cluster l4:1 --target vllm --concurrency 2 --set memory_share=1");
  const Words words = deployed.launch["arguments"];
  const double share = std::stod(*std::next(std::ranges::find(words, "--gpu-memory-utilization")));
  CHECK(share > 0.9);
  CHECK(share < 0.98);
  check_holds(deployed.launch["text"], {"and not 1,"});
}

TEST_CASE("another engine is refused, with a command that plans for it") {
  const Deployed deployed("--cluster h100:2 --target vllm --request-rate 5");
  const Json refusal = json_of({"export", deployed.plan, "--to", "sglang"}, 1);
  check_holds(refusal["obstacle"], {"vllm's"});
  Words remedy = typed(refusal["remedy"].get<std::string>().substr(8));
  json_of(remedy);
  check_holds(json_of({"export", remedy.back()})["text"], {"sglang serve", "--request-rate 5"});
}

TEST_CASE("a family that an engine lacks is refused under a load, and priced as a static batch") {
  const std::string job = "plan gpt-j-6b --cluster h100:1 --target trtllm --task ";
  const Reply reply = command(typed(job + "serve --concurrency 2"));
  CHECK(reply.status == 2);
  check_holds(reply.err, {"no model of the family gptj", "another --target"});
  const Scratch scratch;
  json_of(typed(job + "infer -o " + scratch.path("plan.json")));
  check_holds(json_of({"export", scratch.path("plan.json")}, 1)["remedy"], {"--target vllm"});
}

TEST_CASE("engines refuse pools that their connectors cannot join") {
  const auto server = [](const char* target, int tp, int pp = 1) {
    return server_of("llama-3.1-70b", "h200", target, {.tp = tp, .pp = pp});
  };
  CHECK(role_obstacle(server("vllm", 1, 2), PoolRole::Prefill, {}).empty());
  check_holds(role_obstacle(server("vllm", 1, 2), PoolRole::Decode, {}), {"pipeline"});
  check_holds(role_obstacle(server("sglang", 1, 2), PoolRole::Both, {2, 0.5}), {"draft"});
  CHECK(transfer_obstacle(server("vllm", 8), server("vllm", 2)).empty());
  check_holds(transfer_obstacle(server("vllm", 16), server("vllm", 8)), {"replicates"});
  ServingPlan plan{.decode = {server("vllm", 1, 3), 5}, .cluster = server("vllm", 16).cluster};
  check_holds(deployment_obstacle(plan), {"do not fit"});
  plan.decode.replicas = 4;
  plan.prefill = Pool{server("vllm", 2), 2};
  plan.decode.server = server("trtllm", 1, 3);
  plan.prefill->server = server("trtllm", 2);
  CHECK(deployment_obstacle(plan).empty());
  CHECK(nodes_used(plan) == 2);
}

TEST_CASE("a server that is priced within one NVLink domain is placed within one") {
  const auto server = [](int tp) {
    return server_of("llama-3.1-70b", "gb200", "trtllm", {.tp = tp});
  };
  ServingPlan plan{.decode = {server(16), 9}, .cluster = load_cluster("gb200:144")};
  check_holds(deployment_obstacle(plan), {"NVLink domains"});
  plan.decode.replicas = 8;
  plan.prefill = Pool{server(8), 2};
  CHECK(deployment_obstacle(plan).empty());
  std::vector<int> nodes;
  for (const ServerPlace& place : server_places(plan)) nodes.push_back(place.node);
  CHECK(nodes == std::vector{0, 4, 8, 12, 16, 18, 22, 26, 30, 34});
  CHECK(fit_in_domains(plan.cluster, 144, {8, 2}, {16, 8}));
  CHECK_FALSE(fit_in_domains(plan.cluster, 144, {16, 6}, {16, 3}));
  const Json found = json_of(typed(
      "plan llama-3.1-70b --cluster gb200:144 --task serve --tp 16 --pp 1 --disaggregate off"));
  CHECK(found["prediction"]["devices"] == 128);
}

}  // namespace
}  // namespace tp_plan::testing
