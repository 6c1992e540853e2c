#pragma once

#include <span>
#include <vector>

#include "planner/serving/iteration_table.hpp"
#include "simulator/requests/batch.hpp"
#include "simulator/requests/load.hpp"

namespace tp_plan {

/// The time of one server's iteration, for any mix of prompts and decoding. It is read off the
/// lowered instructions at sizes on a grid, each of which is lowered when it is first needed. So
/// keep one of these for each server, and use it from one thread at a time.
class IterationCosts final : public IterationPrices {
 public:
  explicit IterationCosts(const Plan& server, const Speculation& speculation = {});
  /// The same instructions at other prices, as a fit tries them.
  IterationCosts(const IterationCosts& lowered, Cluster cluster, SharedTarget target);

  [[nodiscard]] IterationTime time(std::span<const ScheduledBatch> batches) const override;

  [[nodiscard]] Platform platform() const { return table_.platform(); }

 private:
  /// What the model's shape decides.
  struct Shape {
    std::vector<std::vector<LayerRun>> stages{};  // with one run for each block
    int blocks = 0;
    int head = 0;        // its block
    int last_layer = 0;  // the block that a draft's layer is like
    int draft_tokens = 0;
    bool has_experts = false;
  };

  [[nodiscard]] double tokens_of(const ScheduledBatch& batch) const;
  /// Adds the operators that see each sequence by itself.
  void add_sequences(const ScheduledBatch& batch, std::span<LayerTime> times) const;
  [[nodiscard]] double drafting_seconds(std::span<const ScheduledBatch> batches) const;

  Shape shape_;
  mutable IterationTable table_;
  mutable std::vector<LayerTime> times_;
  mutable std::vector<LayerTime> scratch_;
};

}  // namespace tp_plan
