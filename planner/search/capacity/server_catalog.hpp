#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "planner/search/capacity/servers.hpp"
#include "planner/search/capacity/serving_request.hpp"
#include "planner/search/capacity/steady_state.hpp"
#include "planner/serving/serving_prediction.hpp"

namespace tp_plan {

/// Chunks this small ride along with the weights that decoding reads anyway. Halving a larger
/// budget would not lead there, as nothing changes until it is below a prompt.
constexpr std::int64_t kFineBudget = 512;

/// A server with its engine's limits, in one role.
struct TunedServer {
  PoolRole role = PoolRole::Both;
  Pool pool;  // of one replica
  const IterationCosts* costs = nullptr;
  ServerMemory memory{};
  bool has_usual_limits = false;
  std::optional<LoadCurve> curve{};  // none if the longest request does not fit

  [[nodiscard]] int devices() const { return pool.server.layout.devices(); }
  [[nodiscard]] ServerShape shape() const { return shape_of(pool.server.layout); }
};

/// The memory that a server's GPUs are to keep free.
std::int64_t serving_headroom(const Plan& server);
/// What they have free, once the engine has started.
std::int64_t free_bytes(const ServerMemory& memory);

/// The servers that a request may use. Each is lowered once, for all the questions that are asked.
/// The request must outlive the catalog, whose servers stay where they are.
class ServerCatalog {
 public:
  explicit ServerCatalog(const ServingRequest& request)
      : request_(request), plans_(request.search) {}

  [[nodiscard]] const ServingRequest& request() const { return request_; }

  /// Each shape with its engine's usual limits, and with leaner ones where those give a larger
  /// cache that is needed, or finer chunks. Pins that allow no server are an InputError.
  const std::vector<const TunedServer*>& servers(PoolRole role);
  /// The same server with another budget and cap, as far as the pins and the engine allow them.
  const TunedServer* retuned(const TunedServer& server, std::int64_t batched_tokens, int sequences);

  [[nodiscard]] int shapes() const { return static_cast<int>(lowered_.size()); }

 private:
  struct Lowered {
    Plan plan;
    IterationCosts costs;
    std::optional<IterationCosts> plain_costs;  // without drafts, if the request has some
    EngineLimits usual;
  };

  const Lowered& lowered(const ServerShape& shape);
  const TunedServer* tuned(const ServerShape& shape, PoolRole role, EngineLimits limits);
  [[nodiscard]] EngineLimits lean_limits(const TunedServer& usual) const;
  void keep_headroom(TunedServer& server, bool may_grow) const;

  const ServingRequest& request_;
  ServerPlans plans_;
  std::map<ServerShape, Lowered> lowered_;
  std::map<std::tuple<ServerShape, PoolRole, std::int64_t, int, double>, TunedServer> tuned_;
  std::array<std::vector<const TunedServer*>, 3> by_role_;
};

}  // namespace tp_plan
