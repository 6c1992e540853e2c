#pragma once

#include <algorithm>
#include <map>

#include "planner/search/search.hpp"

namespace tp_plan {

/// Lower bounds on what the experts cost a rank, for one mesh of experts.
struct ExpertDemand {
  int ep = 1;
  int expert_tp = 1;
  // The next six are for one micro-batch in the whole model.
  double seconds = 0;
  double hidden_s = 0;     // what pairs of passes have taken off `seconds`
  double exchanges_s = 0;  // hidden or not
  double added_bytes = 0;  // saved for backward, beyond what is saved with all experts on each rank
  double exposed_s = 0;    // the forward pass's exchanges, which full recomputation repeats
  double forward_s = 0;    // all that it repeats
  // The peak memory of the experts' rows during one layer's forward and backward pass.
  double rows_bytes = 0;
  double kept_bytes = 0;  // the part of `rows_bytes` that the forward pass saved

  /// The time of a micro-batch whose other work takes `rest_s`.
  [[nodiscard]] double beside(double rest_s) const {
    return std::max(rest_s + seconds, exchanges_s);
  }
  /// How much longer that is if passes are not paired.
  [[nodiscard]] double hidden_beside(double rest_s) const {
    return beside(rest_s + hidden_s) - beside(rest_s);
  }
};

/// What the experts alone cost a micro-batch, which is far quicker to find than a whole profile.
class ExpertBounds {
 public:
  ExpertBounds(const SearchRequest& request, const Cluster& cluster);

  /// For each mesh of experts that the layout's stage allows.
  const std::vector<ExpertDemand>& demands(const Layout& layout, int micro_batch);
  /// The demand with all experts on each rank.
  const ExpertDemand& local(const Layout& layout, int micro_batch) {
    return demand(tokens_of(layout, micro_batch), 1, 1);
  }

 private:
  const ExpertDemand& demand(std::int64_t tokens, int ep, int expert_tp);
  [[nodiscard]] std::int64_t tokens_of(const Layout& layout, int micro_batch) const;

  const SearchRequest& request_;
  Plan plan_;
  std::int64_t sample_tokens_;
  bool may_pair_;
  std::map<std::array<std::int64_t, 3>, ExpertDemand> known_;
  /// By tokens and stage size.
  std::map<std::pair<std::int64_t, int>, std::vector<ExpertDemand>> by_stage_;
};

}  // namespace tp_plan
