#pragma once

#include <map>
#include <optional>
#include <string>

#include "planner/search/capacity/pool_pins.hpp"
#include "planner/search/search.hpp"
#include "planner/serving/serving_plan.hpp"

// One server of a deployment under a load, as a plan for inference.

namespace tp_plan {

struct ServerShape {
  int tp = 1;
  int pp = 1;
  int dp = 1;  // the ranks of data-parallel attention, which share the experts
  int ep = 1;
  int expert_tp = 1;

  [[nodiscard]] int devices() const { return tp * pp * dp; }
  friend auto operator<=>(const ServerShape&, const ServerShape&) = default;
};

ServerShape shape_of(const Layout& layout);

struct PoolShape {
  ServerShape server{};
  int replicas = 1;
};

/// The pool that these degrees describe, where nothing is searched. A degree that is left out is 1,
/// except that experts are split over tp. Ranks of dp that share no experts are replicas.
PoolShape stated_pool(const PoolPins& pins, bool has_experts);

/// `limits` with those that are pinned.
EngineLimits with_pins(EngineLimits limits, const EnginePins& pins);

/// Builds the servers of one request, and solves for the strategies of each tp only once. The
/// request must outlive it.
class ServerPlans {
 public:
  explicit ServerPlans(const SearchRequest& request) : request_(request) {}

  /// Why the model or the target rules the shape out, as far as that shows without a plan. Empty if
  /// neither does. The target's rules do not apply to a measured run.
  [[nodiscard]] std::string obstacle(const ServerShape& shape) const;
  /// Throws an InputError if there is an obstacle. Memory is none.
  Plan plan(const ServerShape& shape);

 private:
  [[nodiscard]] Layout layout_of(const ServerShape& shape) const;
  const Plan& solved(const Layout& layout);

  const SearchRequest& request_;
  std::map<int, Plan> solved_;  // by tp
};

}  // namespace tp_plan
