#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "calibration/readers/reader.hpp"

// The results that `vllm bench serve` and the like tools of SGLang and TensorRT-LLM save.

namespace tp_plan {

struct ServingBenchmark {
  std::string name;  // its file, and its line if the file has several
  std::int64_t requests = 0;
  double mean_input_len = 0;
  double mean_output_len = 0;
  std::optional<double> rate{};  // none if requests were sent as fast as the users could
  bool is_even = false;
  std::optional<int> most_users{};
  // What it measured. Latencies are means.
  double requests_per_s = 0;
  double tokens_per_s = 0;
  std::optional<double> first_token_s{};
  std::optional<double> token_s{};
};

bool is_serving_benchmark(const EvidenceFile& file);

/// These tools can append to a file, which then has a result on each line.
std::vector<ServingBenchmark> read_serving_benchmarks(const EvidenceFile& file);

extern const Reader kServingBenchmarkReader;

}  // namespace tp_plan
