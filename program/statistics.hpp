#pragma once

#include <cstdint>
#include <vector>

namespace tp_plan {

/// One rank in one training step. The three times add up to the step's elapsed time.
struct RankStatistics {
  double compute_s = 0;
  double communication_s = 0;
  double wait_s = 0;  // for other ranks, or for a core
  std::int64_t bytes_moved = 0;
  std::int64_t peak_memory_bytes = 0;
  std::int64_t offloaded_bytes = 0;  // in the host's memory, besides the peak
};

struct StepStatistics {
  double time_s = 0;
  double loss = 0;
  double gradient_norm = 0;
  std::vector<RankStatistics> ranks;
  double first_token_s = 0;  // the TTFT, if the step is a whole generation
  double balancing_loss = 0;
  double learning_rate = 0;
  double loss_scale = 1;
  std::int64_t labels = 0;
  bool is_skipped = false;  // its fp16 gradients overflowed, so it changed nothing

  /// The share of all ranks' time that went into computing.
  [[nodiscard]] double parallel_efficiency() const {
    double compute_s = 0;
    for (const RankStatistics& rank : ranks) compute_s += rank.compute_s;
    return compute_s / (time_s * static_cast<double>(ranks.size()));
  }
};

}  // namespace tp_plan
