#include <algorithm>

#include "commands/common/execution_context.hpp"
#include "support/command.hpp"
#include "support/random_plan.hpp"

namespace tp_plan::testing {
namespace {

Words serve(const std::string& model, const std::string& cluster, Words flags = {}) {
  flags.insert(flags.begin(), {"plan", model, "--cluster", cluster, "--task", "infer"});
  return flags;
}

void check_status_2(const Words& words, const Words& parts) {
  const Reply reply = command(words);
  CHECK(reply.status == 2);
  check_holds(reply.err, parts);
}

TEST_CASE("a plan for inference is simulated, verified, run, compared and calibrated") {
  const Scratch scratch;
  const std::string plan = scratch.path("plan.json");
  const std::string stats = scratch.path("stats.json");
  const Json planned = json_of(serve("llama-tiny", "cpu:4",
                                     {"--input-len", "5", "--output-len", "6", "--batch", "3",
                                      "--tp", "2", "--pp", "2", "-o", plan}));
  const Json& times = planned["prediction"];
  CHECK(times["total_s"].get<double>() ==
        about(times["first_token_s"].get<double>() + (5 * times["token_s"].get<double>())));
  CHECK(times["tokens_per_s"].get<double>() == about(18 / times["total_s"].get<double>()));
  CHECK(planned["most_sequences"] > 3);
  CHECK(json_of({"simulate", plan, "--trace", scratch.path("trace.json")})["prediction"] == times);
  CHECK(json_of({"simulate", plan, "--all-ranks"})["prediction"]["total_s"].get<double>() ==
        about(times["total_s"].get<double>()));
  CHECK(json_of({"verify", plan})["passed"] == true);

  const std::string tokens = scratch.file("tokens.json", "[[1, 2, 3, 4, 5], [6], [1, 2, 3, 4, 5]]");
  const Json ran =
      json_of({"run", plan, "--tokens", tokens, "--dump", scratch.path("dump"), "-o", stats});
  CHECK(ran["total_s"] > ran["first_token_s"]);
  const Checkpoint dump(scratch.path("dump"));
  const StoredTensor& picked = dump.tensors().at("tokens");
  CHECK(picked.dtype == "I64");
  CHECK(picked.shape == std::vector<std::int64_t>{3, 6});
  CHECK(picked.bytes.substr(0, 48) == picked.bytes.substr(96));
  CHECK(picked.bytes.substr(0, 48) != picked.bytes.substr(48, 48));
  CHECK(json_of({"compare", plan, stats})["first_token"]["measured_s"] == ran["first_token_s"]);
  CHECK(json_of({"calibrate", "cpu:4", stats, "-o", scratch.path("cluster.json")})["runs"] == 1);

  check_status_2({"run", plan, "--tokens", scratch.file("few.json", "[[1]]")},
                 {"few.json", "--batch 1"});
  check_status_2(
      {"run", plan, "--tokens", scratch.file("long.json", "[[1], [1], [1, 2, 3, 4, 5, 6]]")},
      {"long.json", "--input-len"});
}

TEST_CASE("the text has both times, the front and the most sequences, within 100 columns") {
  const Reply reply =
      command(serve("qwen3-30b-a3b", "h100:8", {"--max-token-time", "25ms", "--zero", "1"}));
  check_holds(reply.out, {"first token", "tokens/s", "Latency against throughput", "KV cache",
                          "fit at once", "within 25.0 ms"});
  check_holds(reply.err, {"--zero has nothing to act on in inference"});
  check_width(reply.out);
}

TEST_CASE("limits that nothing keeps are answered with the closest plan") {
  const Reply reply = command(serve("llama-3-70b", "h100:2", {"--max-token-time", "25 ms"}));
  CHECK(reply.status == 1);
  check_holds(reply.out, {"keeps the limits", "4 devices"});
  CHECK(json_of(serve("llama-3-70b", "h100:8",
                      {"--max-token-time", "25ms", "--fewest-devices"}))["layout"]["tp"] == 4);
}

TEST_CASE(
    "where memory is short and no count keeps the limits, looser ones come with the devices") {
  check_holds(command(serve("llama-3-70b", "h100:1", {"--max-token-time", "1ms"})).out,
              {"What would fit", "2 devices, --max-token-time"});
}

TEST_CASE("a batch that is quicker on fewer devices gets those") {
  const Json answer = json_of(serve("gpt2", "h100:8", {"--batch", "1"}));
  CHECK(answer["layout"]["tp"] == 1);
  CHECK(answer["idle_devices"] == 7);
}

TEST_CASE("tune writes no plan that misses a limit when it runs") {
  const Scratch scratch;
  const std::string cluster =
      scratch.file("cluster.json",
                   R"({"devices": 1, "device": {"name": "a wish", "kind": "cpu", "memory": "1 GiB",
      "memory_bandwidth": "1000000 TB/s", "peak": {"fp32": "1000000 TFLOP/s"}, "kernels": {"default": {"latency": "0 ns"}}}})");
  Words tune = {"tune",
                "llama-tiny",
                "--cluster",
                cluster,
                "--task",
                "infer",
                "--batch",
                "1",
                "--steps",
                "1",
                "--rounds",
                "1",
                "-o",
                scratch.path("plan.json"),
                "--max-token-time",
                "1ns"};
  CHECK(json_of(tune, 1)["keeps_limits"] == false);
  CHECK_FALSE(std::filesystem::exists(scratch.path("plan.json")));
  tune.back() = "1000s";
  CHECK(json_of(tune)["keeps_limits"] == true);
}

TEST_CASE("what inference cannot do is refused with the reason") {
  check_status_2(serve(source_path("examples/mlp.json"), "cpu:2"),
                 {"cannot generate text", "docs/inference.md"});
  check_status_2(serve("gpt2", "cpu:2", {"--input-len", "1000", "--output-len", "100"}),
                 {"--input-len", "1025 or less"});
  check_status_2(serve("gpt2", "cpu:2", {"--cp", "2"}), {"--cp 2"});
  check_status_2(serve("gpt2", "cpu:2", {"--max-token-time", "30"}), {"30ms"});
  check_status_2(serve("gpt2", "cpu:2", {"--sweep", "1,2"}), {"ask about training"});
  check_status_2(serve("mixtral-8x7b", "h100:8", {"--tp", "8", "--ep", "2", "--expert-tp", "1"}),
                 {"a multiple of tp"});
  const Scratch scratch;
  json_of(serve("llama-tiny", "cpu:1", {"--kv-dtype", "nvfp4", "-o", scratch.path("plan.json")}));
  check_status_2({"run", scratch.path("plan.json")}, {"kv_dtype", "add --dtype fp32"});
  CHECK(json_of({"run", scratch.path("plan.json"), "--dtype", "fp32"}).contains("total_s"));
}

TEST_CASE("a cache in fp8 is run and verified, unless sparse attention would read it") {
  const Scratch scratch;
  const std::string plan = scratch.path("plan.json");
  const auto peak = [&](const std::string& kv_dtype) {
    json_of(serve("llama-tiny", "cpu:2",
                  {"--tp", "2", "--input-len", "9", "--output-len", "3", "--kv-dtype", kv_dtype,
                   "-o", plan}));
    const Json stats = json_of({"run", plan, "--steps", "1"});
    return stats["steps"][0]["ranks"][0]["peak_memory_bytes"].get<std::int64_t>();
  };
  const std::int64_t plain_bytes = peak("fp32");
  CHECK(peak("fp8") < plain_bytes);
  const Reply verified = command({"verify", plan});
  CHECK(verified.status == 0);
  check_holds(verified.err, {"with the cache in fp8"});

  Plan sparse = random_serving_plan(small_family("deepseek_v32"), {}, 1, 1);
  sparse.workload.inference->kv_dtype = DType::Fp8;
  check_refused([&] { program_to_run(sparse, {}, {}, {}); }, {"fp8 for sparse attention"});
}

TEST_CASE("presets are listed with their sizes") {
  const Json presets = json_of({"presets"});
  CHECK(presets["models"][1] == Json{{"name", "gpt2"},
                                     {"model_type", "gpt2"},
                                     {"parameters", 124'439'808},
                                     {"active_parameters", 124'439'808}});
  check_holds(command({"presets"}).out, {"deepseek-v3", "671B", "h200"});
}

}  // namespace
}  // namespace tp_plan::testing
