#include "planner/serving/pool_rules.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/arithmetic.hpp"
#include "planner/architecture_rules.hpp"
#include "planner/paged_cache.hpp"
#include "planner/serving/engine.hpp"
#include "planner/serving/token_exchange.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

bool has_latent_cache(const Graph& graph) {
  return pools_tokens(graph) ||
         std::ranges::count(graph.ops, OpKind::LatentAttention, &Operator::kind) > 0;
}

std::string nixl_obstacle(const Plan& server, PoolRole role) {
  if (role == PoolRole::Both || server.layout.pp == 1) return "";
  if (role == PoolRole::Decode) return "its NIXL connector allows no pipeline in the decoding pool";
  if (keeps_states(server.graph) || pools_tokens(server.graph))
    return "its NIXL connector cannot pass this model's state out of a pipeline";
  return "";
}

std::string pool_obstacle(const Pool& pool, PoolRole role, const Speculation& speculation) {
  const std::string obstacle = role_obstacle(pool.server, role, speculation);
  return obstacle.empty() ? exchange_obstacle(pool, role, speculation) : obstacle;
}

/// The GPUs of an NVLink domain that spans several nodes, such as a rack. Otherwise, all of them.
int domain_size(const Cluster& cluster) {
  const int size = cluster.links.empty() ? 0 : cluster.links[node_level(cluster)].devices;
  return size > host_size(cluster) ? size : kMaxDevices;
}

/// The free GPUs at the end of each node, as servers are placed.
class NodeFiller {
 public:
  explicit NodeFiller(const Cluster& cluster)
      : host_(host_size(cluster)), domain_(domain_size(cluster)) {}

  void place(const Pool& pool, bool of_prefill_pool) {
    const int size = pool.server.layout.devices();
    int node = 0;
    for (int replica = 0; replica < pool.replicas; ++replica) {
      while (!has_room(node, size)) ++node;
      used_.resize(std::max<std::size_t>(used_.size(), node + ceil_div(size, host_)));
      places.push_back({of_prefill_pool, node, used_[node]});
      for (int left = size, own = node; left > 0; left -= host_)
        used_[own++] += std::min(left, host_);
    }
  }
  /// Later servers get nodes of their own.
  void close_nodes() { std::ranges::fill(used_, host_); }

  std::vector<ServerPlace> places;

 private:
  /// A server is priced on the links of one domain if that can hold it, so it must lie in one.
  [[nodiscard]] bool has_room(int node, int size) const {
    if (size > host_ && size <= domain_ && (node * host_ % domain_) + size > domain_) return false;
    for (int own = node; own < std::min<std::int64_t>(length(used_), node + ceil_div(size, host_));
         ++own) {
      if (used_[own] + std::min(size, host_) > host_) return false;
    }
    return true;
  }

  int host_;
  int domain_;
  std::vector<int> used_;
};

/// The GPUs up to the end of the last server, with those that the others leave idle.
int gpus_spanned(const ServingPlan& plan) {
  const ServerPlace last = server_places(plan).back();
  const Pool& pool = last.of_prefill_pool && plan.prefill ? *plan.prefill : plan.decode;
  return (last.node * host_size(plan.cluster)) + last.first_gpu + pool.server.layout.devices();
}

}  // namespace

std::string role_obstacle(const Plan& server, PoolRole role, const Speculation& speculation) {
  switch (engine_of(server.target)) {
    case Engine::Vllm: return nixl_obstacle(server, role);
    case Engine::Sglang:
      if (server.layout.pp == 1) return "";
      if (speculation.draft_tokens > 0) return "it cannot draft tokens in a pipeline";
      return role == PoolRole::Decode ? "it allows no pipeline in the decoding pool" : "";
    case Engine::Trtllm: break;
  }
  const bool shares_caches = std::ranges::any_of(
      server.graph.ops, [&](const Operator& op) { return server.graph.shares_cache(op); });
  return role != PoolRole::Both && shares_caches
             ? "it cannot pass a cache that layers share between pools"
             : "";
}

std::string transfer_obstacle(const Plan& prefill, const Plan& decode) {
  const int from = prefill.layout.tp();
  const int to = decode.layout.tp();
  if (from % to != 0 && to % from != 0)
    return fmt::format("neither pool's tp divides the other's: they are {} and {}", from, to);
  const Graph& graph = decode.graph;
  if (engine_of(decode.target) == Engine::Vllm && from > to && !has_latent_cache(graph) &&
      !keeps_states(graph) && from > fewest_kv_heads(graph))
    return fmt::format(
        "its NIXL connector cannot gather KV heads that tp = {} replicates into a smaller tp",
        from);
  return "";
}

std::vector<ServerPlace> server_places(const ServingPlan& plan) {
  NodeFiller nodes(plan.cluster);
  if (plan.prefill) {
    const Plan& server = plan.prefill->server;
    const bool is_first = server.layout.devices() >= plan.decode.server.layout.devices();
    nodes.place(is_first ? *plan.prefill : plan.decode, is_first);
    if (server.cluster.device.name != plan.decode.server.cluster.device.name) nodes.close_nodes();
    nodes.place(is_first ? plan.decode : *plan.prefill, !is_first);
  } else {
    nodes.place(plan.decode, false);
  }
  std::ranges::sort(nodes.places, {}, [](const ServerPlace& place) {
    return std::pair(place.node, place.first_gpu);
  });
  return std::move(nodes.places);
}

bool fit_in_domains(const Cluster& cluster, int devices, ServerCount larger, ServerCount smaller) {
  if (larger.size < smaller.size) std::swap(larger, smaller);
  const int domain = domain_size(cluster);
  if (devices <= domain || larger.size > domain) return true;
  for (int left = devices; left > 0; left -= domain) {
    int room = std::min(left, domain);
    for (ServerCount* servers : {&larger, &smaller}) {
      const int placed = std::min(servers->count, room / servers->size);
      servers->count -= placed;
      room -= placed * servers->size;
    }
  }
  return larger.count == 0 && smaller.count == 0;
}

int nodes_used(const ServingPlan& plan) {
  return static_cast<int>(ceil_div(gpus_spanned(plan), host_size(plan.cluster)));
}

std::string deployment_obstacle(const ServingPlan& plan) {
  const Plan& decode = plan.decode.server;
  std::string obstacle = pool_obstacle(
      plan.decode, plan.prefill ? PoolRole::Decode : PoolRole::Both, plan.speculation);
  if (obstacle.empty() && plan.prefill)
    obstacle = pool_obstacle(*plan.prefill, PoolRole::Prefill, plan.speculation);
  if (obstacle.empty() && plan.prefill) obstacle = transfer_obstacle(plan.prefill->server, decode);
  if (!obstacle.empty() || gpus_spanned(plan) <= plan.cluster.devices) return obstacle;
  return fmt::format(
      "the servers do not fit in the cluster's nodes of {} GPUs without sharing one "
      "server out over parts of two, or over two NVLink domains",
      host_size(plan.cluster));
}

}  // namespace tp_plan
