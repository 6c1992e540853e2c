#include <fmt/format.h>

#include "io/files.hpp"
#include "support/command.hpp"

namespace tp_plan::testing {
namespace {

std::string benchmark_sample(const std::string& engine) {
  return source_path("tests/fuzz/seeds/benchmark/" + engine + ".json");
}

Words small_server(const std::string& cluster, const std::string& load) {
  return split(fmt::format("plan llama-3-8b --task serve --tp 1 --set max_sequences=256 --set "
                           "max_batched_tokens=8192 --set memory_share=0.9 {} --cluster",
                           load),
               ' ') +
         Words{cluster};
}

std::string saved_server(const Scratch& scratch) {
  json_of(small_server("h100:1", "--concurrency 4") + Words{"-o", scratch.path("serve.json")});
  return scratch.path("serve.json");
}

Json loop_prediction(const std::string& cluster, int users) {
  return json_of(small_server(
      cluster, fmt::format("--concurrency {} --requests {}", users, 10 * users)))["prediction"];
}

TEST_CASE("a benchmark is compared under its own load, and not under the plan's") {
  const Scratch scratch;
  const Words words = {"compare", saved_server(scratch), benchmark_sample("vllm")};
  const Json compared = json_of(words);
  const Json planned = loop_prediction("h100:1", 32);
  for (const char* key : {"first_token_s", "token_s", "tokens_per_s"})
    CHECK(compared["prediction"][key].get<double>() == about(planned[key]));
  CHECK(compared["measured"]["token_s"].get<double>() == about(0.0111));
  CHECK(compared["measured"]["tokens_per_s"].get<double>() == about(81920 / 31.5));
  CHECK(compared["relative_error"]["first_token_s"].get<double>() ==
        about((planned["first_token_s"].get<double>() / 0.31) - 1));
  const std::string text = command(words).out;
  check_width(text.substr(text.find("  mean")));
  check_holds(text, {"32 users", "11.1 ms", "310 ms"});
}

TEST_CASE("each line of a file that a benchmark appended to is a result") {
  const Scratch scratch;
  const Json results =
      json_of({"compare", saved_server(scratch), benchmark_sample("sglang")})["results"];
  REQUIRE(results.size() == 2);
  CHECK(results[0]["prediction"]["requests_in_system"].get<double>() == about(8, 0.05));
  CHECK(results[1]["prediction"]["requests_per_s"].get<double>() == about(4, 0.15));
}

TEST_CASE("three benchmarks of a slower server correct the prediction of a fourth") {
  constexpr double kSlower = 1.4;
  const Scratch scratch;
  Words words = {"calibrate", saved_server(scratch), "-o", scratch.path("own.json")};
  for (const int users : {2, 16, 128}) {
    const Json usual = loop_prediction("h100:1", users);
    Json result = Json::parse(read_text(benchmark_sample("vllm")));
    result.update({{"max_concurrency", users},
                   {"num_prompts", 10 * users},
                   {"completed", 10 * users},
                   {"total_input_tokens", 10240 * users},
                   {"total_output_tokens", 2560 * users},
                   {"duration", kSlower * 2560 * users / usual["tokens_per_s"].get<double>()},
                   {"mean_ttft_ms", kSlower * 1000 * usual["first_token_s"].get<double>()},
                   {"mean_tpot_ms", kSlower * 1000 * usual["token_s"].get<double>()}});
    words.push_back(scratch.file(fmt::format("{}.json", users), result.dump()));
  }
  json_of(words);
  const Json before = loop_prediction("h100:1", 48);
  const Json after = loop_prediction(scratch.path("own.json"), 48);
  CHECK(after["token_s"].get<double>() == about(kSlower * before["token_s"].get<double>(), 0.04));
  CHECK(after["kv_tokens"] == before["kv_tokens"]);
}

TEST_CASE("a benchmark that cannot be compared is refused with the cause") {
  const Scratch scratch;
  const std::string plan = saved_server(scratch);
  const auto check = [](const Words& words, const Words& parts) {
    const Reply reply = command(words);
    CHECK(reply.status == 2);
    check_holds(reply.err, parts);
  };
  const auto changed = [&](const Json& patch) {
    Json result = Json::parse(read_text(benchmark_sample("vllm")));
    result.merge_patch(patch);
    return Words{"compare", plan, scratch.file("changed.json", result.dump())};
  };
  check(changed({{"completed", 200}, {"failed", 120}}), {"changed.json", "120 of 320"});
  check(changed({{"completed", 0}}), {"no request was answered"});
  check(changed({{"request_rate", 3}, {"burstiness", 0.2}}), {"burstiness", "--trace"});
  check(changed({{"ramp_up_strategy", "linear"}}), {"ramp_up_strategy"});
  check(changed({{"duration", nullptr}}), {"duration"});
  check({"compare", plan, plan}, {"no result of a serving benchmark"});
  check({"compare", plan, "--step-time", "1s"}, {"plan under a load"});
  check({"calibrate", "h100:1", benchmark_sample("vllm"), "-o", scratch.path("own.json")},
        {"vllm.json", "calibrate PLAN FILE"});
}

TEST_CASE("a measured run under a load is predicted as plan predicts it") {
  const Scratch scratch;
  const std::string runs = scratch.file("runs.jsonl", Json::parse(R"({"model": "llama-3-8b",
    "cluster": {"gpu": "h100", "gpus": 1}, "layout": {"tp": 1},
    "workload": {"task": "serve", "input_len": 1024, "output_len": 256, "concurrency": 32,
                 "requests": 320},
    "software": {"target": "vllm", "max_sequences": 256, "max_batched_tokens": 8192,
                 "memory_share": 0.9}})")
                                                          .dump());
  const Json run = json_of({"compare", runs})["runs"][0];
  const Json planned = loop_prediction("h100:1", 32);
  for (const char* key : {"first_token_s", "token_p99_s", "tokens_per_s", "kv_tokens"})
    CHECK(run[key].get<double>() == about(planned[key]));
}

TEST_CASE("simulate replays a plan under a load, and writes its batches") {
  const Scratch scratch;
  const std::string plan = scratch.path("serve.json");
  const Json planned =
      json_of(small_server("h100:1", "--concurrency 4 --requests 12") + Words{"-o", plan});
  const Json simulated = json_of({"simulate", plan, "--batches", scratch.path("batches.json")});
  CHECK(simulated["prediction"] == planned["prediction"]);
  const Json batches = Json::parse(read_text(scratch.path("batches.json")));
  CHECK(batches["requests"].size() == 12);
  std::int64_t prompt_tokens = 0;
  for (const Json& iteration : batches["iterations"]) {
    for (const Json& chunk : iteration["chunks"]) prompt_tokens += chunk["tokens"].get<int>();
  }
  CHECK(prompt_tokens == 12 * 1024);
  CHECK(json_of({"simulate", plan, "--cluster", "a100:1"})["prediction"]["token_s"] >
        planned["prediction"]["token_s"]);
}

}  // namespace
}  // namespace tp_plan::testing
