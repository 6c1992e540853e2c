#include "commands/compare/benchmark_comparison.hpp"

#include <fmt/format.h>

#include <array>
#include <nlohmann/json.hpp>

#include "calibration/benchmark_run.hpp"
#include "calibration/served_run.hpp"
#include "commands/common/deployment_text.hpp"
#include "commands/common/serving_json.hpp"
#include "commands/common/table.hpp"
#include "core/error.hpp"
#include "core/units.hpp"

namespace tp_plan {
namespace {

struct ComparedFigure {
  const char* key;
  const char* title;
  std::optional<double> Observed::* value;
  double ServingRanges::* range;
  std::string (*text)(double);
};

constexpr std::array<ComparedFigure, 3> kFigures = {{
    {"first_token_s", "first token", &Observed::first_token_s, &ServingRanges::first_token,
     format_seconds},
    {"token_s", "each later token", &Observed::token_s, &ServingRanges::token, format_seconds},
    {"tokens_per_s", "tokens/s", &Observed::tokens_per_s, &ServingRanges::throughput, format_count},
}};

/// Returns the result's text, and adds its figures to `entry`.
std::string compare_result(const RunCase& run, Json& entry) {
  const ServedRun served(*run.served);
  const ServingPrediction prediction = served.predict();
  const Observed predicted = served_figures(prediction);
  entry["prediction"] = serving_prediction_json(served.plan(), prediction);
  entry["prediction"]["fits"] = served.fits();
  Table table("<>>><");
  table.add({"mean", "predicted", "measured", "error", ""});
  for (const auto& [key, title, value, range, text] : kFigures) {
    const std::optional<double>& ours = predicted.*value;
    const std::optional<double>& theirs = run.observed.*value;
    if (!ours || !theirs) continue;
    const double ratio = *ours / *theirs;
    entry["measured"][key] = *theirs;
    entry["relative_error"][key] = ratio - 1;
    const bool is_usual = std::max(ratio, 1 / ratio) <= 1 + (prediction.ranges.*range);
    table.add({title, text(*ours), text(*theirs), signed_percent(ratio - 1),
               is_usual ? "" : "outside its range"});
  }
  const Load& load = served.plan().load;
  return fmt::format("{}; {} tokens in and {} out\n{}{}", arrivals_text(load),
                     with_separators(load.input_len), with_separators(load.output_len),
                     table.text(),
                     served.fits() ? ""
                                   : "  The cache was predicted not to hold such a request, and is "
                                     "taken as unlimited.\n");
}

}  // namespace

Answer compare_benchmarks(const ServingPlan& plan, const EvidenceFile& file) {
  if (!is_serving_benchmark(file))
    throw InputError(
        file.path() +
            (trimmed(file.text()).empty() ? ": is empty" : ": is no result of a serving benchmark"),
        "give the JSON that `vllm bench serve --save-result`, or the benchmark of SGLang or "
        "TensorRT-LLM, wrote; `tp-plan export` writes the command");
  std::string text = fmt::format("{}, {}\n", deployment_title(plan), describe_deployment(plan));
  Json results = Json::array();
  for (const ServingBenchmark& benchmark : read_serving_benchmarks(file)) {
    Json& entry = results.emplace_back(Json{{"id", benchmark.name}});
    text += fmt::format("\n{}: {}", benchmark.name,
                        compare_result(benchmark_run(plan, benchmark), entry));
  }
  text += "\n`tp-plan calibrate` takes the same files, and corrects later plans by them.\n";
  // The newest result is the one that a file was last given.
  Json document = results.back();
  document["results"] = std::move(results);
  return answer(std::move(document), std::move(text));
}

}  // namespace tp_plan
