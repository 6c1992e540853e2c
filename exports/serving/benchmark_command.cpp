#include "exports/serving/benchmark_command.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

constexpr const char* kBenchmarkAddress = R"(--model "$model" --base-url "http://$host:$port" )";
/// A trace names each piece of a prompt of so many tokens by an id.
constexpr std::int64_t kTracePieceTokens = 256;

/// An endless open load runs for five minutes, so that its start and its end count little.
std::int64_t benchmark_requests(const Load& load) {
  if (load.requests > 0) return load.requests;
  if (load.arrivals == Arrivals::Trace) return length(*load.trace);
  if (load.arrivals == Arrivals::Closed) return kRequestsOfUser * load.users;
  return std::llround(std::clamp(300 * load.rate, 100.0, 100'000.0));
}

void add_arrivals(const Load& load, Flags& flags) {
  constexpr std::uint64_t kSeeds = std::uint64_t{1} << 32U;  // NumPy takes no others
  flags.add("--num-prompts", benchmark_requests(load));
  flags.add_if(load.arrivals == Arrivals::Closed, "--max-concurrency", load.users);
  flags.add_if(load.is_open(), "--request-rate", load.rate);
  flags.add("--seed", load.seed % kSeeds);
}

/// Requests share their first pieces, as far as the shared prefix goes.
std::string trace_text(const Load& load) {
  std::string text;
  std::int64_t next_id = kMaxSeqLen;
  for (const auto& [arrival_s, input_len, output_len] : *load.trace) {
    const auto shared =
        static_cast<std::int64_t>(load.shared_prefix * static_cast<double>(input_len));
    std::vector<std::int64_t> ids(ceil_div(input_len, kTracePieceTokens));
    for (int piece = 0; piece < length(ids); ++piece)
      ids[piece] = (piece + 1) * kTracePieceTokens <= shared ? piece : next_id++;
    text += fmt::format(
        R"({{"timestamp": {}, "input_length": {}, "output_length": {}, "hash_ids": [{}]}})"
        "\n",
        arrival_s, input_len, output_len, fmt::join(ids, ", "));
  }
  return text;
}

/// vLLM's client, and TensorRT-LLM's copy of it. Their ratio is the spread around a mean.
Benchmark symmetric_benchmark(const char* program, const Load& load, const LatencyLimits& limits) {
  Benchmark benchmark{{.paragraphs = {}, .program = program, .tail = kBenchmarkAddress},
                      "benchmark.json"};
  Flags& flags = benchmark.script.flags;
  if (load.arrivals == Arrivals::Trace) {
    flags.add("--dataset-name", "timed_trace");
    flags.add("--timed-trace-chunk-hash-size", kTracePieceTokens);
    benchmark.script.tail += R"(--dataset-path "$trace" )";
    benchmark.trace = trace_text(load);
  } else {
    constexpr double kWidestSpread = 0.999;
    const std::int64_t prefix = std::min<std::int64_t>(
        load.input_len - 1, std::llround(load.shared_prefix * static_cast<double>(load.input_len)));
    flags.add("--dataset-name", "random");
    flags.add("--random-input-len", load.input_len - prefix);
    flags.add_if(prefix > 0, "--random-prefix-len", prefix);
    flags.add("--random-output-len", load.output_len);
    flags.add("--random-range-ratio", std::min(load.length_spread, kWidestSpread));
  }
  add_arrivals(load, flags);
  // Gaps follow a gamma distribution of this shape, which leaves them within 0.1% of their mean.
  flags.add_if(load.arrivals == Arrivals::Even, "--burstiness", 1'000'000);
  flags.add("--ignore-eos");
  flags.add("--temperature", 0);
  flags.add("--percentile-metrics", "ttft,tpot,itl,e2el");
  const std::set<double> percentiles = {50, 99, limits.percentile.value_or(99)};
  flags.add("--metric-percentiles", fmt::format("{}", fmt::join(percentiles, ",")));
  flags.add("--save-result");
  flags.add("--result-filename", benchmark.result_file);
  return benchmark;
}

/// SGLang's client takes the longest length, and its ratio is the shortest over that.
Benchmark sglang_benchmark(const Load& load) {
  Benchmark benchmark{{.paragraphs = {},
                       .program = "python3 -m sglang.benchmark.server_traffic",
                       .tail = kBenchmarkAddress},
                      "benchmark.jsonl"};
  const double spread = load.length_spread;
  const auto longest = [&](std::int64_t mean) {
    return std::llround(static_cast<double>(mean) * (1 + spread));
  };
  Flags& flags = benchmark.script.flags;
  flags.add("--backend", "sglang");
  flags.add("--dataset-name", "random-ids");
  flags.add("--tokenize-prompt");
  flags.add("--random-input-len", longest(load.input_len));
  flags.add("--random-output-len", longest(load.output_len));
  flags.add("--random-range-ratio", fmt::format("{:.6g}", (1 - spread) / (1 + spread)));
  add_arrivals(load, flags);
  flags.add("--output-file", benchmark.result_file);
  return benchmark;
}

}  // namespace

Benchmark benchmark_of(Engine engine, const Load& load, const LatencyLimits& limits) {
  const bool is_trace = load.arrivals == Arrivals::Trace;
  if (engine == Engine::Sglang && !is_trace && load.arrivals != Arrivals::Even &&
      load.shared_prefix == 0)
    return sglang_benchmark(load);
  if (engine == Engine::Trtllm && !is_trace) {
    Benchmark benchmark = symmetric_benchmark(
        "python3 -m tensorrt_llm.serve.scripts.benchmark_serving", load, limits);
    benchmark.script.flags.add("--random-ids");
    benchmark.script.flags.add("--tokenize-on-client");
    return benchmark;
  }
  Benchmark benchmark = symmetric_benchmark("vllm bench serve", load, limits);
  if (engine != Engine::Vllm)
    benchmark.script.installs = {
        "for the benchmark, vllm 0.35 in an environment of its own, since this engine's client "
        "cannot make the load"};
  return benchmark;
}

}  // namespace tp_plan
