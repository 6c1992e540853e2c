#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tp_plan {

/// The part of one prompt that an iteration reads. After a pre-emption, the tokens that had been
/// generated count as prompt.
struct PromptChunk {
  int request = 0;          // its place in the order of arrival
  std::int64_t cached = 0;  // the tokens before it
  std::int64_t tokens = 0;
  bool is_last = false;  // it yields a token
};

/// What one scheduler gives the model in one iteration.
struct ScheduledBatch {
  int decoding = 0;         // the sequences that generate
  double mean_context = 0;  // their mean number of tokens
  std::vector<PromptChunk> chunks{};

  [[nodiscard]] bool empty() const { return decoding == 0 && chunks.empty(); }
};

struct IterationTime {
  double seconds = 0;   // until its tokens are out
  double period_s = 0;  // until the next batch can start, which is sooner in a pipeline
};

/// What the request simulator needs to know of a server's speed.
class IterationPrices {
 public:
  virtual ~IterationPrices() = default;

  /// One batch for each rank of data-parallel attention. Those ranks share the experts, and so keep
  /// in step.
  [[nodiscard]] virtual IterationTime time(std::span<const ScheduledBatch> batches) const = 0;

 protected:
  IterationPrices() = default;
  IterationPrices(const IterationPrices&) = default;
  IterationPrices& operator=(const IterationPrices&) = default;
};

}  // namespace tp_plan
