#include <filesystem>

#include "io/files.hpp"
#include "support/command.hpp"

namespace tp_plan::testing {
namespace {

std::string plan_file_for(const Scratch& scratch, const std::string& flags,
                          const std::string& name = "plan.json") {
  Words words = split("plan " + flags, ' ');
  words.insert(words.end(), {"-o", scratch.path(name)});
  json_of(words);
  return scratch.path(name);
}

/// The flags of a script, each with its value, between spaces.
std::string flags_of(const Json& launch) {
  return " " + join(launch["arguments"].get<Words>(), " ") + " ";
}

/// Follows the advice of a refusal, and returns the launch that it leads to.
Json after_remedy(const std::string& plan, const std::string& target, const Words& obstacle) {
  const Json refusal = json_of({"export", plan, "--to", target}, 1);
  check_holds(refusal["obstacle"], obstacle);
  Words words = split(refusal["remedy"].get<std::string>(), ' ');
  words.erase(words.begin());
  json_of(words);
  const std::string stem = std::filesystem::path(words.back()).stem().string();
  return json_of({"export", words.back(), "--to", split(stem, '-').back()});
}

TEST_CASE("a Megatron command states all that its defaults would change") {
  const Scratch scratch;
  const Json launch = json_of(
      {"export",
       plan_file_for(scratch,
                     "llama-3.1-70b --cluster h100:64 --target megatron --tp 4 --pp 4 "
                     "--virtual-stages 2 --sequence-parallel on --zero 1 --recompute full")});
  check_holds(flags_of(launch),
              {" --tensor-model-parallel-size 4 ", " --pipeline-model-parallel-size 4 ",
               " --sequence-parallel ", " --num-layers-per-virtual-pipeline-stage 10 ",
               " --use-distributed-optimizer ",
               " --recompute-granularity full --recompute-method uniform --recompute-num-layers 1 ",
               " --disable-bias-linear ", " --attention-dropout 0 --hidden-dropout 0 ",
               " --untie-embeddings-and-output-weights ", " --normalization RMSNorm ", " --swiglu ",
               " --group-query-attention --num-query-groups 8 ", " --rotary-base 500000 ",
               " --use-rope-scaling ", " --vocab-size 128256 "});
  CHECK(launch["environment"]["CUDA_DEVICE_MAX_CONNECTIONS"] == "1");
  check_holds(launch["text"], {"torchrun --nproc_per_node 8 --nnodes 8 ", "Predicted: "});
}

TEST_CASE("Megatron's FSDP keeps its connections, and uneven stages get a layout") {
  const Scratch scratch;
  CHECK(json_of(
            {"export",
             plan_file_for(
                 scratch, "llama-3-8b --cluster h100:8 --target megatron --zero 3")})["environment"]
            .empty());
  const Json launch = json_of(
      {"export",
       plan_file_for(scratch,
                     "llama-3-8b --cluster h100:12 --target megatron --pp 3 --schedule 1f1b")});
  check_holds(launch["text"],
              {"--pipeline-model-parallel-layout 'Et*11|t*11|t*10L'", "== 1 ? 4 : 8"});
}

TEST_CASE("a pinned setting is launched, or refused with the reason") {
  const Scratch scratch;
  const std::string dense = "llama-3-8b --cluster h100:8 --target megatron --seq-len 32k ";
  const std::string graphs = "--set cuda_graphs=true ";
  check_holds(flags_of(json_of({"export", plan_file_for(scratch, dense + graphs + "--cp 1")})),
              {" --cuda-graph-impl transformer_engine "});
  const auto refuses = [](const std::string& flags, const std::string& cause) {
    const Reply reply = command(split("plan " + flags, ' '));
    CHECK(reply.status == 2);
    check_holds(reply.err, {cause});
  };
  refuses(dense + graphs + "--recompute full", "cannot replay layers");
  refuses(dense + graphs + "--zero 3", "cuda_graphs allows at most ZeRO 1");
  refuses(dense + "--dtype fp8 --set fp8_weights=true --dp 2 --zero 0", "fp8_weights needs ZeRO");
  refuses("qwen3-30b-a3b --cluster h100:32 --target torchtitan " + graphs + "--ep 8",
          "cuda_graphs needs ep = 1");
  refuses("deepseek-v3 --cluster h200:256 --target megatron --set moe_dispatcher=deepep --ep 256",
          "deepep cannot exchange tokens among 256");
}

TEST_CASE("a plan for other software is exported if the target can run its layout") {
  const Scratch scratch;
  const std::string plan =
      plan_file_for(scratch,
                    "llama-3-8b --cluster h100:16 --tp 4 --pp 2 --schedule 1f1b "
                    "--zero 1 --recompute none --micro-batch 1");
  const Reply reply = command({"export", plan, "--to", "megatron"});
  CHECK(reply.status == 0);
  check_holds(reply.out, {"--tensor-model-parallel-size 4"});
  check_holds(reply.err, {"this plan is for native"});
  CHECK(command({"export", plan}).status == 2);
}

TEST_CASE("a refusal names the choice, and a command that leads to a launch") {
  const Scratch scratch;
  const auto remedied = [&](const std::string& flags, const std::string& target,
                            const Words& obstacle) {
    return after_remedy(plan_file_for(scratch, flags), target, obstacle);
  };
  const std::string llama = "llama-3-8b --cluster h100:8 --seq-len 2048 ";
  const Json launch =
      remedied(llama + "--pp 2 --schedule zero-bubble", "megatron", {"zero-bubble"});
  check_holds(flags_of(launch), {" --seq-length 2048 "});
  remedied(llama + "--tp 1 --pp 1 --zero 1", "torchtitan", {"ZeRO's stage is 1"});
  remedied(llama + "--tp 2 --pp 1 --zero 1 --strategy down=column", "megatron",
           {"decoder.down", "column"});
  remedied(llama + "--dtype fp8", "deepspeed", {"fp8"});
  remedied(llama + "--pp 2", "dtensor", {"pp = 2"});
  CHECK(remedied(llama + "--tp 2", "vllm", {"training"})["target"] == "megatron");
  CHECK(remedied("gpt-j-6b --cluster h100:8 --tp-overlap on", "megatron",
                 {"side by side"})["target"] == "deepspeed");
  remedied("mistral-7b-v0.1 --cluster h100:8 --seq-len 8192", "torchtitan", {"window of 4096"});
  remedied("llama-3.2-1b --cluster h100:4 --pp 2 --schedule 1f1b", "torchtitan", {"tied"});
  CHECK(remedied(llama + "--lora-rank 8 --tp 1 --pp 1", "megatron", {"adapters"})["target"] ==
        "torchtitan");

  const Reply reply = command({"export", plan_file_for(scratch, llama + "--pp 2"), "--to",
                               "dtensor", "-o", scratch.path("out.json")});
  CHECK(reply.out.empty());
  CHECK(!std::filesystem::exists(scratch.path("out.json")));
  check_holds(reply.err, {"dtensor cannot express this plan", "tp-plan plan ", " --target "});
}

TEST_CASE("a graph of one's own has no launch elsewhere") {
  const Scratch scratch;
  const Json refusal = json_of(
      {"export", plan_file_for(scratch, source_path("examples/mlp.json") + " --cluster h100:2"),
       "--to", "megatron"},
      1);
  check_holds(refusal["obstacle"], {"config.json"});
  CHECK(refusal["remedy"].is_null());
}

TEST_CASE("a search for a target keeps to what can be exported") {
  const Scratch scratch;
  const std::string job = "mixtral-8x7b --cluster h100:32 --target deepspeed";
  const Json config = json_of({"export", plan_file_for(scratch, job)})["config"];
  CHECK(config["train_batch_size"] == 256);
  const Reply pinned =
      command(split("plan " + job + " --pp 4 -o " + scratch.path("pinned.json"), ' '));
  CHECK(pinned.status == 2);
  check_holds(pinned.err, {"no pp", "experts"});
}

TEST_CASE("serving on six GPUs within a limit takes two commands") {
  const Scratch scratch;
  const std::string job = "qwen2.5-72b --cluster h100:6 --task infer --max-token-time 30ms";
  const Reply reply =
      command(split("plan " + job + " --target vllm -o " + scratch.path("vllm.json"), ' '));
  check_holds(reply.out, {"leaves 2 of the 6 GPUs idle", "Next: tp-plan export "});
  const Json launch = json_of({"export", scratch.path("vllm.json")});
  check_holds(launch["text"], {"vllm serve Qwen/Qwen2.5-72B "});
  check_holds(flags_of(launch), {" --tensor-parallel-size 4 ", " --max-model-len "});
  // The limit is in the plan file, so a new search keeps it.
  CHECK(after_remedy(plan_file_for(scratch, job), "vllm", {"64 heads"})["text"] == launch["text"]);
}

TEST_CASE("a server gets the folder that was planned, and replicas on ragged nodes stand apart") {
  const Scratch scratch;
  const std::string config =
      scratch.file("config.json", R"({"model_type": "llama", "_name_or_path": "its/base"})");
  const Json launch = json_of(
      {"export",
       plan_file_for(scratch,
                     config + " --cluster h100:12 --task infer --target vllm --dp 12 --batch 12")});
  check_holds(launch["text"], {"vllm serve " + std::filesystem::path(config).parent_path().string(),
                               "one of 12 servers"});
}

TEST_CASE("names from files stay plain text") {
  const Scratch scratch;
  const std::string name = "x'\n$(touch it)\"\"\"</script><b>\033[31m";
  json_of({"inspect", "llama-tiny", "-o", scratch.path("graph.json")});
  Json config = Json::parse(read_text(scratch.path("graph.json")));
  config["name"] = name;
  const std::string model = scratch.file("named.json", config.dump());
  const std::string serves =
      plan_file_for(scratch, model + " --cluster h100:1 --task infer --target vllm", "serves.json");
  check_holds(command({"export", serves}).out,
              {R"x(vllm serve 'x'\'' $(touch it)"""</script><b> [31m' \)x"});
  const std::string trains =
      plan_file_for(scratch, model + " --cluster h100:2 --target torchtitan");
  const std::string recipe = command({"export", trains}).out;
  CHECK(recipe.find("\n$(") == std::string::npos);
  CHECK(command({"simulate", trains}).out.find('\033') == std::string::npos);
  json_of({"report", trains, "-o", scratch.path("page.html")});
  const std::string page = read_text(scratch.path("page.html"));
  CHECK(page.find("</script><b>") == std::string::npos);
  check_holds(page, {R"(\u003c/script>\u003cb>)"});
}

}  // namespace
}  // namespace tp_plan::testing
