#include "commands/plan/request.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "planner/lowering/lower.hpp"
#include "support/advice.hpp"

namespace tp_plan::testing {
namespace {

TEST_CASE("until it is timed, the own backend pays for overlap, launches and jitter") {
  // The fastest published run of this job took 17.6 s.
  CHECK(step_s(planned("qwen3-235b-a22b --cluster h100:256 --global-batch 2048 --tp 1 --cp 1")) >
        17.6);

  const std::string layout =
      " --dp 64 --tp 1 --pp 1 --cp 1 --zero 3 --micro-batch 1 --recompute full";
  const double own_s = step_s(planned("llama-3-70b --cluster h100:64" + layout));
  CHECK(own_s ==
        about(step_s(planned("llama-3-70b --cluster h100:64 --target megatron" + layout)), 0.1));

  Plan plan = search(make_request({.model = "gpt2-tiny", .cluster = "h100:1"})).ranked.at(0).plan;
  const auto waits_for_host = [&] {
    return std::ranges::count(predict(lower(plan), plan.platform()).shares, "waiting for the host",
                              &TimeShare::name) > 0;
  };
  CHECK(waits_for_host());
  plan.cluster.calibration_runs = 1;
  CHECK_FALSE(waits_for_host());
}

TEST_CASE("what a target cannot launch is never ranked, on any path") {
  const Scratch scratch;
  const std::string file = scratch.path("plan.json");
  for (const char* question : {"", " --token-budget 1T", " --fewest-devices"}) {
    planned("llama-3-70b --cluster h100:48 --target deepspeed -o " + file + question);
    CHECK(command({"export", file}).status == 0);
  }
  const Reply reply = command(typed("plan gemma-2-9b --cluster h100:8 --target megatron"));
  CHECK(reply.status == 2);
  check_holds(reply.err, {"megatron cannot launch this job", "generic"});
}

TEST_CASE("a remedy works when it is pasted") {
  for (const char* job :
       {"llama-3-70b --cluster l40s:1 --task infer --max-token-time 30ms",
        "llama-3-70b --cluster h100:1 --task infer --target vllm --max-token-time 1ms",
        "llama-3-70b --cluster h100:2 --task infer --kv-dtype bf16 --input-len 100000",
        "llama-2-7b --cluster a100:1 --target torchtitan",
        "llama-3-8b --cluster h100:4 --target megatron --tp 1 --pp 1 --zero 0"}) {
    const Json answer = planned(job, 1);
    CHECK_MESSAGE(!answer["remedies"].empty(), job);
    check_remedies(answer);
  }
}

TEST_CASE("a batch that does not divide is named as the cause, with the nearest that do") {
  const Json answer = planned("llama-3-8b --cluster h100:24 --global-batch 256 --target fsdp");
  CHECK(devices_used(answer) == 16);
  check_holds(answer["idle_reason"], {"dp = 24 does not divide the global batch of 256"});
  REQUIRE(answer["remedies"].size() == 2);
  CHECK(answer["remedies"][0]["change"] == "--global-batch 240");
  CHECK(answer["remedies"][1]["change"] == "--global-batch 264");
  check_remedies(answer);

  const Reply pinned =
      command(typed("plan llama-3-8b --cluster h100:24 --global-batch 256 --target fsdp --dp 24"));
  CHECK(pinned.status == 2);
  check_holds(pinned.err, {"does not divide the global batch of 256", "240 or 264"});
  CHECK(planned("llama-3-8b --cluster a100-40gb:8 --global-batch 63 --target fsdp "
                "--fewest-devices")["fewest_devices"] == 7);
}

TEST_CASE("an exact timing leaves the search's bounds on") {
  SearchRequest request = make_request({.model = "llama-3-70b", .cluster = "h100:64"});
  request.cluster.calibration_runs = 1;
  const SearchResult plain = search(request);
  request.cluster.timings[{KernelKind::Matmul, DType::Bf16, {1, 7, 7, 7, 0}, 294}] = 5e-6;
  const SearchResult timed = search(request);
  CHECK(timed.solved == plain.solved);
  CHECK(timed.simulated == plain.simulated);
}

TEST_CASE("the first screen names the target, the need, the rates and the peak") {
  const std::string text = command(typed("plan llama-3-8b --cluster h100:8")).out;
  check_holds(text.substr(0, text.find('\n')), {"native"});
  check_holds(text.substr(0, text.find("\nTime:")),
              {"GiB of 79.2 GiB", "per device", "TFLOP/s", "dense bf16 peak, 989 TFLOP/s",
               "megatron", "torchtitan", "deepspeed"});
  const std::string large = command(typed("plan llama-3-8b --cluster h100:512 --tp 1 --pp 1")).out;
  for (const char* target : {"megatron", "torchtitan", "deepspeed"}) {
    const std::size_t line = large.find(std::string("\n  ") + target);
    check_holds(large.substr(line, large.find('\n', line + 1) - line), {"dp="});
  }
}

TEST_CASE("the answer ends with a command that leads to a launch") {
  const Scratch scratch;
  const Words lines = split(command(typed("plan llama-3-8b --cluster h100:8")).out, '\n');
  const std::string& last = lines[lines.size() - 2];
  REQUIRE(last.starts_with("Next: tp-plan plan"));
  for (const std::string& part : split(last.substr(last.find(' ')), '&')) {
    Words words = typed(part);
    std::erase(words, "");
    if (words.empty()) continue;
    words.back() = scratch.path(words.back());
    CHECK_MESSAGE(command({words.begin() + 1, words.end()}).status == 0, part);
  }
  check_holds(last, {"tp-plan export"});
}

TEST_CASE("the next command is `run` only for a plan that CPU ranks can run") {
  const std::string job = "plan llama-tiny --cluster cpu:2 --seq-len 32";
  check_holds(command(typed(job)).out, {"&& tp-plan run plan.json"});
  for (const char* priced_only : {" --lora-rank 8 --base-weights nf4", " --optimizer adam8bit"}) {
    INFO(priced_only);
    check_holds(command(typed(job + priced_only)).out, {"&& tp-plan verify plan.json"});
  }
}

TEST_CASE("operators are listed where pins can change them, or on request") {
  const auto lists = [](const std::string& flags) {
    return command(typed("plan llama-3-8b --cluster h100:8 " + flags)).out.find("Operators and") !=
           std::string::npos;
  };
  CHECK(lists("--tp 2 --target native"));
  CHECK_FALSE(lists("--tp 1 --target native"));
  CHECK_FALSE(lists("--tp 2 --target megatron"));
  CHECK(lists("--tp 2 --target megatron --operators"));
}

TEST_CASE("the default batch is eight sequences a GPU, up to 16M tokens") {
  CHECK(usual_batch(load_cluster("h100:64"), 4096, {}) == 512);
  CHECK(usual_batch(load_cluster("h100:16384"), 4096, {}) == 4096);
  CHECK(usual_batch(load_cluster("h100:16384"), 8192, {}) == 2048);
  CHECK(usual_batch(load_cluster("h100:576"), 4096, {}) == 2304);
  CHECK(usual_batch(load_cluster("h100:16384"), 4096, {.dp = 8192}) == 8192);
}

TEST_CASE("a batch is named as the cause also where it is below the GPUs, or nothing fits") {
  const std::string job = "llama-3-8b --target fsdp --cluster ";
  check_holds(planned(job + "h100:16 --global-batch 8")["idle_reason"],
              {"dp = 16 does not divide the global batch of 8"});
  check_holds(command(typed("plan " + job + "h100:8 --global-batch 17")).out,
              {"Nothing fits", "dp = 8 does not divide", "24 devices"});
}

TEST_CASE("a question's answer leads to the launch of its plan too") {
  check_holds(
      command(typed("plan llama-3-8b --cluster h100:8 --target megatron --fewest-devices")).out,
      {"--fewest-devices -o plan.json && tp-plan export plan.json"});
}

}  // namespace
}  // namespace tp_plan::testing
