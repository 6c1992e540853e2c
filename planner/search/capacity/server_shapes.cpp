#include "planner/search/capacity/server_shapes.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <set>

#include "core/arithmetic.hpp"
#include "core/error.hpp"
#include "planner/search/serving/weight_bytes.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

constexpr int kMostServerTp = 64;
constexpr int kMostServerStages = 16;
constexpr int kMostExpertRanks = 256;

constexpr int kSmallDegree = 8;

bool is_round(int degree, int devices) {
  return devices % degree == 0 || std::has_single_bit(static_cast<unsigned>(degree));
}

/// The pinned degree, or else those up to `most` that are small or round.
std::set<int> degrees_to_try(std::optional<int> pinned, int devices, int most, int small = 1) {
  if (pinned) return {*pinned};
  std::set<int> degrees;
  for (int degree = 1; degree <= std::min(devices, most); ++degree) {
    if (degree <= small || is_round(degree, devices)) degrees.insert(degree);
  }
  return degrees;
}

class ShapeLister {
 public:
  ShapeLister(const ServingRequest& request, PoolRole role, const ServerPlans& plans)
      : request_(request.search),
        pins_(request.pins_of(role)),
        role_(role),
        plans_(plans),
        weights_(request_),
        devices_(pins_.tp || pins_.pp || pins_.dp || pins_.ep
                     ? request_.cluster.devices
                     : std::min(request_.cluster.devices, request.most_server_devices)) {}

  std::vector<ServerShape> run() && {
    for (const int tp : degrees_to_try(pins_.tp, devices_, kMostServerTp, kSmallDegree)) {
      for (const ServerShape& stage : stage_shapes(tp)) add_pipelines(stage);
    }
    if (shapes_.empty() && roomiest_) shapes_.push_back(*roomiest_);
    if (shapes_.empty())
      throw InputError(
          fmt::format("no server is possible for {}: {}", request_.target->label(), obstacle_),
          "pin less, or use another --target");
    std::ranges::stable_sort(shapes_, {}, &ServerShape::devices);
    return std::move(shapes_);
  }

 private:
  [[nodiscard]] std::set<int> attention_ranks(int tp) const {
    if (role_ != PoolRole::Both && pins_.dp) return {*pins_.dp};
    if (!request_.graph.has_experts()) return {1};
    if (pins_.dp) {
      const std::vector<int> all = divisors(*pins_.dp);
      return {all.begin(), all.end()};
    }
    // A few devices are worth sharing the experts out unevenly, and beyond that whole nodes.
    const int host = host_size(request_.cluster);
    const bool are_few = devices_ <= 2 * kSmallDegree;
    std::set<int> ranks = degrees_to_try({}, (are_few ? devices_ : devices_ / host * host) / tp,
                                         kMostExpertRanks / tp, are_few ? kSmallDegree / tp : 1);
    ranks.insert(
        {1, std::max(1, pins_.ep.value_or(1) / tp), std::max(1, pins_.expert_tp.value_or(1) / tp)});
    if (pins_.ep && pins_.expert_tp)
      ranks.insert(static_cast<int>(std::clamp<std::int64_t>(
          std::int64_t{*pins_.ep} * *pins_.expert_tp / tp, 1, kMaxDevices)));
    return ranks;
  }

  /// The shapes of one stage. Its experts are shared out whole or each split, unless pins mix both.
  [[nodiscard]] std::set<ServerShape> stage_shapes(int tp) {
    std::set<ServerShape> shapes;
    for (const int dp : attention_ranks(tp)) {
      if (std::int64_t{tp} * dp > devices_) continue;
      if (!request_.graph.has_experts()) {
        shapes.insert({.tp = tp, .dp = dp});
        continue;
      }
      const int span = tp * dp;
      for (const int usual : {span, 1}) {
        const int ep = pins_.ep.value_or(pins_.expert_tp ? span / *pins_.expert_tp : usual);
        // Slices of an expert pay only among the ranks of tp, or within a node.
        const bool is_wide = !pins_.ep && !pins_.expert_tp && ep == 1 && dp > 1 &&
                             span > host_size(request_.cluster) && request_.prune;
        if (ep < 1 || span % ep != 0 || pins_.expert_tp.value_or(span / ep) != span / ep) {
          obstacle_ = "ep × expert-tp must be tp times the ranks of dp that share the experts";
        } else if (!is_wide) {
          shapes.insert({.tp = tp, .dp = dp, .ep = ep, .expert_tp = span / ep});
        }
      }
    }
    return shapes;
  }

  [[nodiscard]] double weight_share(const ServerShape& shape) const {
    const Layout layout{
        .tp_axes = {shape.tp}, .pp = shape.pp, .ep = shape.ep, .expert_tp = shape.expert_tp};
    return weights_.on_a_rank(layout) / static_cast<double>(request_.cluster.device.memory_bytes);
  }

  void add_pipelines(ServerShape shape) {
    // Once the weights take so little, more stages hardly add to the cache.
    constexpr double kRoomyShare = 0.25;
    // On many devices, an odd number of stages pays only if the weights leave the cache little.
    constexpr double kTightShare = 0.7;
    constexpr double kHopelessShare = 0.97;
    const int fitting = devices_ / shape.devices();
    const int stages =
        fitting / (role_ == PoolRole::Both ? pins_.dp.value_or(shape.dp) / shape.dp : 1);
    double share = 1;
    for (const int pp : degrees_to_try(pins_.pp, stages, kMostServerStages, kSmallDegree)) {
      shape.pp = pp;
      const bool is_odd =
          !is_round(pp, stages) && share < kTightShare && devices_ > 2 * kSmallDegree;
      if (pp > stages || (is_odd && request_.prune)) continue;
      if (std::string own = plans_.obstacle(shape); !own.empty()) {
        if (!has_rule_) obstacle_ = std::move(own);
        has_rule_ = true;
        continue;
      }
      share = weight_share(shape);
      if (!roomiest_ || share < weight_share(*roomiest_)) roomiest_ = shape;
      if (share < kHopelessShare) shapes_.push_back(shape);
      if (share < kRoomyShare && request_.prune) return;
    }
  }

  const SearchRequest& request_;
  const PoolPins& pins_;
  PoolRole role_;
  const ServerPlans& plans_;
  WeightBytes weights_;
  int devices_;
  std::vector<ServerShape> shapes_;
  std::optional<ServerShape> roomiest_;
  std::string obstacle_ = "the pins take more devices than the cluster has";
  bool has_rule_ = false;
};

}  // namespace

std::vector<ServerShape> server_shapes(const ServingRequest& request, PoolRole role,
                                       const ServerPlans& plans) {
  return ShapeLister(request, role, plans).run();
}

std::optional<int> pinned_replicas(const ServingRequest& request, PoolRole role,
                                   const ServerShape& shape) {
  const PoolPins& pins = request.pins_of(role);
  if (role != PoolRole::Both) return pins.replicas;
  return pins.dp ? std::optional(*pins.dp / shape.dp) : std::nullopt;
}

}  // namespace tp_plan
