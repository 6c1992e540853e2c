#include "calibration/readers/serving_benchmark.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "calibration/readers/evidence.hpp"
#include "calibration/readers/run_lines.hpp"
#include "core/error.hpp"
#include "io/json_parser.hpp"
#include "simulator/requests/load.hpp"

namespace tp_plan {
namespace {

/// vLLM writes the word, and SGLang Python's bare Infinity.
bool is_infinite(const JsonNode& node) {
  return node.value().contains(kSpecialFloatKey) ||
         (node.is_text() && node.word().starts_with("inf"));
}

/// A mean over no requests is written as 0.
std::optional<double> latency_s(const JsonNode& result, const char* key) {
  const auto stated = result.find(key);
  const double milliseconds = stated ? stated->number(0, 1e12) : 0;
  return milliseconds > 0 ? std::optional(milliseconds / 1000) : std::nullopt;
}

/// Failed requests took the server's time, but are in none of the figures.
void check_failures(const JsonNode& result, std::int64_t completed) {
  constexpr std::int64_t kMostFailedInHundred = 2;
  std::int64_t failed = 0;
  if (const auto sent = result.find("num_prompts"))
    failed = sent->integer(0, 100 * kMaxRequests) - completed;
  if (const auto stated = result.find("failed")) failed = stated->integer(0, 100 * kMaxRequests);
  if (completed == 0 || 100 * failed > kMostFailedInHundred * (completed + failed))
    result["completed"].fail(
        completed == 0 ? "no request was answered"
                       : fmt::format("{} of {} requests failed", failed, completed + failed),
        "see the server's log for the cause, and run the benchmark again");
}

void read_arrivals(const JsonNode& result, ServingBenchmark& benchmark) {
  // Gaps follow a gamma distribution of this shape, which is 1 for Poisson arrivals.
  constexpr double kEvenShape = 100;
  if (const auto users = result.find("max_concurrency"))
    benchmark.most_users = users->count(1, kMaxRequests);
  if (const auto ramp = result.find("ramp_up_strategy"))
    ramp->fail("a rate that rises cannot be compared", "run the benchmark at one rate");
  const JsonNode rate = result["request_rate"];
  if (is_infinite(rate)) return;
  benchmark.rate = rate.number(1e-6, kMaxRequestRate);
  const auto shape = result.find("burstiness");
  benchmark.is_even = shape && (is_infinite(*shape) || shape->number(0, 1e300) >= kEvenShape);
  if (shape && !benchmark.is_even && shape->number(0, kEvenShape) != 1)
    shape->fail("only Poisson and even arrivals can be compared",
                "run the benchmark without --burstiness, or give its arrivals to `plan --trace`");
}

ServingBenchmark read_result(const JsonNode& result, std::string name) {
  ServingBenchmark benchmark{std::move(name), result["completed"].integer(0, kMaxRequests)};
  check_failures(result, benchmark.requests);
  const auto requests = static_cast<double>(benchmark.requests);
  benchmark.mean_input_len = result["total_input_tokens"].number(requests, 1e15) / requests;
  benchmark.mean_output_len = result["total_output_tokens"].number(requests, 1e15) / requests;
  read_arrivals(result, benchmark);
  benchmark.requests_per_s = requests / result["duration"].number(1e-6, 1e9);
  benchmark.tokens_per_s = benchmark.requests_per_s * benchmark.mean_output_len;
  benchmark.first_token_s = latency_s(result, "mean_ttft_ms");
  benchmark.token_s = latency_s(result, "mean_tpot_ms");
  return benchmark;
}

}  // namespace

bool is_serving_benchmark(const EvidenceFile& file) {
  const auto has = [&](const char* key) { return file.text().find(key) != std::string::npos; };
  return file.is_json() && has("\"total_input_tokens\"") && !has("\"workload\"");
}

std::vector<ServingBenchmark> read_serving_benchmarks(const EvidenceFile& file) {
  const std::vector<RunLine> lines = split_run_lines(file.path(), file.text());
  std::vector<ServingBenchmark> benchmarks;
  for (const RunLine& line : lines) {
    if (!line.node) throw InputError(line.fault);
    benchmarks.push_back(read_result(
        *line.node, lines.size() == 1 ? file.path() : fmt::format("{}, {}", file.path(), line.id)));
  }
  return benchmarks;
}

const Reader kServingBenchmarkReader{.format = "serving-benchmark",
                                     .recognises = is_serving_benchmark,
                                     .read = [](const EvidenceFile& file, Evidence& evidence) {
                                       evidence.benchmarks = read_serving_benchmarks(file);
                                       const std::size_t count = evidence.benchmarks.size();
                                       evidence.summary =
                                           fmt::format("{} result{} of a serving benchmark", count,
                                                       count == 1 ? "" : "s");
                                     }};

}  // namespace tp_plan
