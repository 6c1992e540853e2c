#include "commands/commands.hpp"
#include "io/plain_text.hpp"
#include "support/command.hpp"

namespace tp_plan::testing {
namespace {

void check_fits_plainly(const std::string& text) {
  check_width(text);
  CHECK(text.find('\033') == std::string::npos);
}

TEST_CASE("every command has help with examples, in 100 columns") {
  check_fits_plainly(command({"--help"}).out);
  for (const CommandInfo& info : all_commands()) {
    const std::string& name = info.name;
    const std::string help = command({name, "--help"}).out;
    check_holds(help, {"Examples:\n  tp-plan " + name});
    check_fits_plainly(help);
  }
}

TEST_CASE("a plan without a target shows its defaults, and what other software can do") {
  const std::string text = command({"plan", "llama-3-8b", "--cluster", "h100:8"}).out;
  check_holds(text, {"(default --global-batch and --seq-len)", "\n  megatron ", "\n  torchtitan ",
                     "\n  deepspeed "});
  check_fits_plainly(text);
  const std::string serving =
      command({"plan", "gemma-2-9b", "--cluster", "h100:2", "--task", "infer"}).out;
  check_holds(serving, {"\n  vllm ", " a token"});
  check_fits_plainly(serving);
  check_holds(command({"plan", "gemma-2-9b", "--cluster", "h100:8", "--pp", "1", "--tp", "1"}).out,
              {"megatron      cannot launch this job: the model has norms after"});
  CHECK(command({"plan", "gpt2", "--cluster", "h100:2", "--target", "megatron"})
            .out.find("deepspeed") == std::string::npos);
}

TEST_CASE("a large cluster has the lines of other software too") {
  check_holds(command({"plan", "gpt2", "--cluster", "h100:1024", "--dp", "1024"}).out,
              {"\n  megatron ", "\n  deepspeed "});
}

TEST_CASE("adapters are offered where a whole model does not fit on one node") {
  const Reply reply = command({"plan", "llama-3-8b", "--cluster", "rtx-4090:4"});
  CHECK(reply.status == 1);
  check_holds(reply.out, {"--lora-rank 16"});
  check_fits_plainly(reply.out);
}

TEST_CASE("a mistyped name gets the nearest right one") {
  for (const auto& [words, right] : std::vector<std::pair<Words, std::string>>{
           {{"exprot"}, "'export'"},
           {{"plan", "gpt2", "--clustr", "h100:8"}, "'--cluster'"},
           {{"plan", "gpt2", "--cluster", "h100:8", "--seq_len=64"}, "'--seq-len'"},
           {{"export", "plan.json", "--to", "vlm"}, "'vllm'"},
           {{"schema", "clusters"}, "'cluster'"}}) {
    const Reply reply = command(words);
    CHECK(reply.status == 2);
    check_holds(reply.err, {"did you mean " + right});
  }
}

TEST_CASE("a plan file stands for its job, and flags change it") {
  const Scratch scratch;
  const std::string plan = scratch.path("plan.json");
  const Json first = json_of({"plan", "gpt2", "--cluster", "a100:4", "--target", "megatron",
                              "--seq-len", "512", "--dtype", "fp16", "--tp", "2", "-o", plan});
  Json again = json_of({"plan", plan});
  CHECK(again["workload"] == first["workload"]);
  CHECK(again["layout"]["tp"] == 1);
  again = json_of({"plan", plan, "--cluster", "h100:2", "--target", "native"});
  CHECK(again["layout"]["dp"] == 2);
  CHECK(again["workload"]["dtype"] == "fp16");
  CHECK(again["workload"]["target"] == "native");
}

}  // namespace
}  // namespace tp_plan::testing
