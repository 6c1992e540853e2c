#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cost/hardware/cluster.hpp"
#include "io/json.hpp"
#include "program/statistics.hpp"

namespace tp_plan {

struct SignatureTiming {
  Signature signature;
  std::int64_t calls = 0;  // in one training step
  double seconds = 0;      // busy, for one call on the slowest rank
};

struct Evaluation {
  int step = 0;
  double loss = 0;
  std::int64_t labels = 0;
};

/// What a run measured: the content of a stats file.
struct Measurements {
  std::string plan_fingerprint;
  DeviceKind device_kind = DeviceKind::Cpu;
  int host_cores = 0;
  bool dropout = false;
  std::vector<StepStatistics> steps;
  std::vector<SignatureTiming> timings;
  // What ran, where a flag or the GPU's libraries can make it differ from the plan.
  std::optional<DType> dtype{};
  std::optional<AttentionMethod> attention{};
  /// Where streams or stages overlap: the step time that the simulator makes of these timings.
  std::optional<double> replayed_s{};
  std::int64_t output_len = 0;           // if each step is a generation
  int first_step = 1;                    // the one whose loss comes first
  std::vector<double> earlier_losses{};  // of the steps before those in `steps`
  std::vector<Evaluation> evaluations{};
  std::vector<std::vector<std::int32_t>> generated{};

  [[nodiscard]] int ranks() const { return static_cast<int>(steps.front().ranks.size()); }
  /// The times of the steps that count. The first of several steps is warm-up, and is left out.
  [[nodiscard]] std::vector<double> settled_times(
      double StepStatistics::* time = &StepStatistics::time_s) const;
  [[nodiscard]] double step_time_s() const;
  [[nodiscard]] double first_token_s() const;
  /// The TPOT: the mean time of each token after the first.
  [[nodiscard]] double token_s() const;
  [[nodiscard]] std::int64_t peak_memory_bytes() const;
};

Json measurements_json(const Measurements& measurements);
Measurements read_measurements(const JsonNode& document);

}  // namespace tp_plan
