#pragma once

#include <memory>

#include "planner/plan.hpp"
#include "simulator/requests/batch.hpp"
#include "simulator/requests/load.hpp"

namespace tp_plan {

class IterationTables;

/// The time of one server's iteration, for any mix of prompts and decoding. It is read off the
/// lowered instructions at sizes on a grid, each of which is lowered when it is first needed. So
/// keep one of these for each server, and use it from one thread at a time.
class IterationCosts final : public IterationPrices {
 public:
  explicit IterationCosts(const Plan& server, const Speculation& speculation = {});
  /// The same instructions at other prices, as a fit tries them.
  IterationCosts(const IterationCosts& lowered, Cluster cluster, SharedTarget target);
  IterationCosts(IterationCosts&&) noexcept;
  ~IterationCosts() override;

  [[nodiscard]] IterationTime time(std::span<const ScheduledBatch> batches) const override;

 private:
  std::unique_ptr<IterationTables> tables_;
};

}  // namespace tp_plan
