#include <fmt/format.h>

#include <filesystem>

#include "io/files.hpp"
#include "support/command.hpp"

namespace tp_plan::testing {
namespace {

Words serve_on(const std::string& model, const std::string& cluster,
               const std::string& flags = "") {
  const Words words = {"plan", model, "--cluster", cluster, "--task", "serve"};
  return flags.empty() ? words : words + split(flags, ' ');
}

double figure_of(const Json& document, const char* key) { return document["prediction"][key]; }

void check_load_refused(const Words& words, const Words& parts) {
  const Reply reply = command(words);
  CHECK_MESSAGE(reply.status == 2, shell_line(words));
  check_holds(reply.err, parts);
}

/// The answer is no, and each remedy's command gives a yes.
Json check_remedied(const Words& words) {
  const Json document = json_of(words, 1);
  CHECK(document["keeps_limits"] == false);
  CHECK_FALSE(document["remedies"].empty());
  for (const Json& remedy : document["remedies"]) {
    const Words line = split(remedy["command"].get<std::string>(), ' ');
    CHECK_MESSAGE(command({line.begin() + 1, line.end()}).status == 0, remedy["command"]);
  }
  check_width(command(words).out);
  return document;
}

TEST_CASE("serve answers with the promised keys, and repeats itself") {
  const Words words =
      serve_on("llama-3-70b", "h100:16", "--max-first-token 1s --max-token-time 30ms --price 2");
  const Json document = json_of(words);
  CHECK(json_of(words) == document);
  CHECK(document["workload"]["target"] == "vllm");
  CHECK(figure_of(document, "first_token_s") <= 1);
  CHECK(figure_of(document, "token_s") <= 0.03);
  CHECK(figure_of(document, "first_token_p99_s") > figure_of(document, "first_token_s"));
  CHECK(figure_of(document, "token_p99_s") > figure_of(document, "token_s"));
  CHECK(figure_of(document, "tokens_per_s") ==
        doctest::Approx(256 * figure_of(document, "requests_per_s")));
  CHECK(figure_of(document, "kv_tokens") > 1280);
  CHECK(document["prediction"]["near_limit"] == false);
  CHECK(document["cost_per_million_tokens"].get<double>() ==
        doctest::Approx(2e6 * figure_of(document, "devices") / 3600 /
                        figure_of(document, "tokens_per_s")));
  const Reply reply = command(words);
  check_width(reply.out);
  check_holds(reply.out, {"binds", "separate pools", "p99", "per user", "million generated"});
}

TEST_CASE("pins of a server, of its pools and of its engine hold") {
  const Json own = json_of(serve_on("mixtral-8x7b", "h100:8",
                                    "--concurrency 32 --tp 1 --dp 8 --ep 4 --set max_sequences=48 "
                                    "--set max_batched_tokens=4k --set memory_share=0.8"));
  CHECK(own["layout"] == Json{{"dp", 8}, {"tp", 1}, {"pp", 1}, {"ep", 4}, {"expert_tp", 1}});
  CHECK(own["replicas"] == 2);
  CHECK(own["settings"] ==
        Json{{"max_batched_tokens", 4096}, {"max_sequences", 48}, {"memory_share", 0.8}});
  const Json pools = json_of(serve_on(
      "llama-3-8b", "h100:8",
      "--request-rate 5 --prefill tp=1,pp=1,replicas=3 --decode tp=2,replicas=2,max_sequences=64"));
  CHECK(pools["layout"]["prefill"]["replicas"] == 3);
  CHECK(pools["layout"]["decode"]["tp"] == 2);
  CHECK(pools["settings"]["max_sequences"] == 64);
  CHECK(figure_of(pools, "devices") == 7);
}

TEST_CASE("a stated headroom takes room from the cache") {
  const auto cache_with = [](const std::string& headroom) {
    return figure_of(json_of(serve_on("llama-3-8b", "h100:1", "--headroom " + headroom)),
                     "kv_tokens");
  };
  CHECK(cache_with("30GiB") < 0.6 * cache_with("2GiB"));
}

TEST_CASE("a plan file hands its load and its limits down") {
  const Scratch scratch;
  const std::string file = scratch.path("serve.json");
  const Json sought =
      json_of(serve_on("llama-3-8b", "h100:4",
                       "--input-len 500 --length-spread 0.2 --max-token-time 15ms -o " + file));
  CHECK(json_of({"plan", file})["prediction"] == sought["prediction"]);
  CHECK(figure_of(json_of({"plan", file, "--max-token-time", "9ms"}), "requests_per_s") <
        figure_of(sought, "requests_per_s"));
  CHECK(json_of({"plan", file, "--task", "infer"})["workload"]["input_len"] == 500);

  const std::string closed = scratch.path("closed.json");
  const Json users =
      json_of({"plan", file, "--concurrency", "2", "--requests", "40", "-o", closed});
  CHECK(json_of({"plan", closed})["prediction"] == users["prediction"]);
  const Json rated = json_of({"plan", closed, "--request-rate", "3"});
  CHECK(figure_of(rated, "requests_per_s") == 3);
  CHECK(rated["cluster"] == "h100:4");
}

TEST_CASE("a trace is served, and is kept in the plan") {
  const Scratch scratch;
  std::string rows = "arrival_s,input_len,output_len\n";
  for (int index = 0; index < 50; ++index)
    rows += fmt::format("{},{},{}\n", index / 5.0, 100 + (20 * index), 30 + index);
  const std::string trace = scratch.file("trace.csv", rows);
  const std::string file = scratch.path("serve.json");
  const Json first = json_of(serve_on("llama-3-8b", "h100:2", "--trace " + trace + " -o " + file));
  CHECK(first["workload"]["input_len"] == 590);
  CHECK(figure_of(first, "requests_per_s") == doctest::Approx(5).epsilon(0.1));
  check_load_refused(serve_on("llama-3-8b", "h100:2", "--input-len 9 --trace " + trace),
                     {"--input-len contradicts --trace"});
  std::filesystem::remove(trace);
  CHECK(json_of({"plan", file})["prediction"] == first["prediction"]);
}

TEST_CASE("a load that is too much gets the closest deployment, and remedies that work") {
  const Json overloaded = check_remedied(serve_on("llama-3-8b", "h100:2", "--request-rate 200"));
  CHECK(overloaded["prediction"]["overloaded"] == true);
  CHECK(figure_of(overloaded, "requests_per_s") < 200);
  check_remedied(serve_on("llama-3-8b", "h100:8", "--request-rate 1e9"));
  check_remedied(serve_on("llama-3-8b", "h100:2", "--concurrency 1000000 --max-first-token 2s"));
  check_remedied(serve_on("llama-3-8b", "h100:2", "--max-token-time 1ms"));
  CHECK(check_remedied(serve_on("llama-3-70b", "h100:1"))["prediction"]["fits"] == false);
  const Words long_prompts = serve_on("llama-3.1-8b", "l4:1", "--input-len 100000");
  check_remedied(long_prompts);
  check_holds(command(long_prompts).out, {"has a cache of", "100,256"});
}

TEST_CASE("a rate that was found is kept when it is given back") {
  const std::string limits = "--input-len 8000 --output-len 500 --max-first-token 1s ";
  for (const Words& words :
       {serve_on("qwen3.5-27b", "h100:4", limits + "--max-token-time 100ms --target sglang"),
        serve_on("qwen3-235b-a22b", "h100:8", limits + "--max-token-time 30ms --dtype fp8"),
        serve_on("llama-3.2-1b", "h100:8", "--input-len 32 --output-len 1")}) {
    const Json found = json_of(words);
    const double rate = figure_of(found, "requests_per_s");
    CHECK(rate <= 0.95 * figure_of(found, "saturated_requests_per_s"));
    CHECK(json_of(words + Words{"--request-rate", fmt::format("{}", rate)})["keeps_limits"] ==
          true);
  }
}

TEST_CASE("a limit on a percentile holds in a long run with other arrivals") {
  const std::string job =
      "--input-len 4000 --output-len 1000 --length-spread 0.5 --tp 2 --set "
      "max_batched_tokens=2048 --set max_sequences=128 --percentile 99 ";
  const Json found = json_of(serve_on("qwen3-32b", "h100:2", job + "--max-first-token 2s"));
  const Json longer =
      json_of(serve_on("qwen3-32b", "h100:2",
                       job + fmt::format("--seed 1 --requests 50000 --request-rate {}",
                                         figure_of(found, "requests_per_s"))));
  CHECK(figure_of(longer, "first_token_p99_s") <
        found["prediction"]["ranges"]["first_token_p99_s"][1].get<double>());
}

TEST_CASE("latencies keep rising through saturation, of which a plan stays clear") {
  const Words words = serve_on("llama-3-8b", "h100:64",
                               "--tp 1 --set max_batched_tokens=8192 --set max_sequences=256");
  const Json highest = json_of(words);
  const auto at = [&](double share) {
    const double rate = share * figure_of(highest, "saturated_requests_per_s");
    return json_of(words + Words{"--request-rate", fmt::format("{:.0f}", rate)}, 1);
  };
  CHECK(at(0.98)["prediction"]["overloaded"] == false);
  const Json above = at(1.02);
  CHECK(figure_of(above, "token_s") > figure_of(highest, "token_s"));
  CHECK(figure_of(above, "first_token_s") > figure_of(highest, "first_token_s"));
  CHECK(figure_of(at(2), "first_token_s") > figure_of(above, "first_token_s"));
}

TEST_CASE("sweeps, the fewest devices and mixed GPUs") {
  const Json sweep =
      json_of(serve_on("llama-3-70b", "h100:8", "--sweep 1,4,16 --max-token-time 40ms"))["sweep"];
  CHECK(sweep[0]["error"] == "nothing fits");
  CHECK(figure_of(sweep[2], "requests_per_s") >= 3.9 * figure_of(sweep[1], "requests_per_s"));
  const Json fewest =
      json_of(serve_on("llama-3-8b", "h100:2", "--request-rate 200 --fewest-devices"));
  CHECK(fewest["fewest_devices"] > 2);
  CHECK(fewest["fewest_devices"] == fewest["prediction"]["devices"]);
  const Json mixed = json_of(serve_on("llama-3-8b", "l4:8+h100:8"));
  CHECK(mixed["cluster"] == "h100:8");
  CHECK(mixed["other_kinds"][0]["cluster"] == "l4:8");
}

TEST_CASE("options of a load that contradict each other are refused") {
  const std::vector<std::pair<std::string, Words>> cases = {
      {"--concurrency 4 --request-rate 2", {"--concurrency contradicts --request-rate"}},
      {"--arrivals burst", {"--requests"}},
      {"--request-rate 0", {"--request-rate", "give a number"}},
      {"--draft-tokens 2", {"--acceptance"}},
      {"--mtp 1", {"--draft-tokens 1"}},
      {"--prefill tq=2", {"tq", "tp"}},
      {"--decode dp=2", {"replicas=N"}},
      {"--disaggregate off --decode tp=2", {"--disaggregate off"}},
      {"--disaggregate on --dp 2", {"replicas="}},
      {"--prefill tp=8", {"two pools"}},
      {"--set max_sequences=0", {"max_sequences", "from 1"}},
      {"--set max_sequences=512 --set max_batched_tokens=64", {"no token for each"}},
      {"--target megatron", {"vllm, sglang or trtllm"}},
      {"--tp 3", {"tp = 3"}},
      {"--input-len 7000 --length-spread 0.5", {"positions", "--length-spread"}},
      {"--why", {"training"}}};
  for (const auto& [flags, parts] : cases)
    check_load_refused(serve_on("llama-3-8b", "h100:8", flags), parts);
  check_load_refused({"tune", "gpt2-tiny", "--cluster", "cpu:2", "--task", "serve"},
                     {"--task infer"});
}

TEST_CASE("verify checks both pools, and run says what it measures") {
  const Scratch scratch;
  const std::string file = scratch.path("serve.json");
  json_of(serve_on("llama-tiny", "cpu:3",
                   "--concurrency 4 --prefill tp=1,pp=1 --decode tp=2,replicas=1 -o " + file));
  const Reply verified = command({"verify", file});
  CHECK(verified.status == 0);
  check_holds(verified.out, {"The prefill pool", "The decoding pool", "tp=2", "Passed"});
  const Reply ran = command({"run", file});
  CHECK(ran.status == 0);
  check_holds(ran.err, {"one static batch", "cannot"});
  check_holds(ran.out, {"First tokens after"});
}

}  // namespace
}  // namespace tp_plan::testing
