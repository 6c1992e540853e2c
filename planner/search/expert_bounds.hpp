#pragma once

#include <map>

#include "planner/search/problem.hpp"
#include "planner/search/search.hpp"

namespace tp_plan {

/// What the experts alone cost a micro-batch, which is far quicker to find than a whole profile.
class ExpertBounds {
 public:
  ExpertBounds(const SearchRequest& request, const Cluster& cluster);

  /// The least that the layout's mesh of experts adds to the time and the kept bytes with all
  /// experts on each rank. The time is negative where fuller products save more than the exchange
  /// costs.
  Cost added(const Layout& layout, int micro_batch);

 private:
  Cost least(int micro_batch, int token_shards, int ep, int expert_tp);

  std::int64_t seq_len_;
  Plan plan_;
  std::map<std::array<int, 4>, Cost> known_;
};

}  // namespace tp_plan
