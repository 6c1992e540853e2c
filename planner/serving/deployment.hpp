#pragma once

#include <memory>

#include "planner/search/search.hpp"
#include "planner/search/variant.hpp"
#include "planner/serving/layer_costs.hpp"

namespace tp_plan {

/// A quick account of one batch, by which the search chooses what to simulate.
struct ServingEstimate {
  int batch = 0;
  GenerationTimes times;
  double total_s = 0;
  double spare_bytes = 0;  // of the fullest stage; negative if it does not fit
};

/// How the layers are cut into stages.
enum class Balance : std::uint8_t { Time, Memory };

/// One place for every weight, which can serve any batch.
class Deployment {
 public:
  /// `layout` has no chunks yet. They are cut for about `replica_batch` sequences.
  Deployment(const SearchRequest& request, std::shared_ptr<LayerCosts> costs, Layout layout,
             Hardware& hardware, Balance balance, int replica_batch);

  [[nodiscard]] const Layout& layout() const { return layout_; }
  /// The request's, or else one sequence on each replica.
  [[nodiscard]] int least_batch() const {
    return request_->goal.searches_batch ? layout_.dp : request_->workload.global_batch;
  }
  [[nodiscard]] ServingEstimate estimate(int batch) const;
  [[nodiscard]] Finalist simulate(int batch) const;

 private:
  /// `value` is by block.
  [[nodiscard]] double over_stage(int stage, const std::vector<double>& value) const;
  /// Each stage's time for a micro-batch of so many tokens: its own work, and then its send.
  [[nodiscard]] std::vector<std::pair<double, double>> stage_seconds(const PassCosts& costs,
                                                                     std::int64_t tokens) const;

  const SearchRequest* request_;
  std::shared_ptr<LayerCosts> costs_;
  Layout layout_;
  std::vector<std::vector<Segment>> stages_;
  std::vector<double> capacity_bytes_;  // of each stage
};

}  // namespace tp_plan
