#include "api/memory_front.hpp"

#include <algorithm>

#include "api/sizing.hpp"
#include "planner/lowering/lower.hpp"

namespace tp_plan {
namespace {

constexpr int kFrontLimits = 8;

SearchRequest within_memory(SearchRequest request, std::int64_t bytes) {
  const auto limit = [&](DeviceSpec& device) {
    device.memory_bytes = std::min(device.memory_bytes, bytes);
  };
  limit(request.cluster.device);
  for (NodeGroup& group : request.cluster.groups) limit(group.device);
  return request;
}

/// Keeps the front free of plans that another beats on both counts, or that save under 1%.
void add_to_front(Finalist finalist, std::vector<Finalist>& front) {
  const Prediction& prediction = finalist.prediction;
  const std::int64_t last_bytes = most_device_bytes(front.back().prediction);
  if (most_device_bytes(prediction) >= last_bytes - (last_bytes / 100)) return;
  while (!front.empty() && front.back().prediction.step_time_s >= prediction.step_time_s)
    front.pop_back();
  front.push_back(std::move(finalist));
}

}  // namespace

std::int64_t most_device_bytes(const Prediction& prediction) {
  return std::ranges::max(prediction.stages, {}, &StageMemory::device_bytes).device_bytes;
}

std::vector<Finalist> memory_front(const SearchRequest& request, const Finalist& fastest,
                                   const Reporter& reporter) {
  Finalist smallest = smallest_plan(request);
  const std::int64_t most = most_device_bytes(fastest.prediction);
  const std::int64_t least = most_device_bytes(smallest.prediction);
  std::vector<Finalist> front = {fastest};
  // The smallest plan stands for the last limit, under which a search would prune least.
  for (int step = kFrontLimits - 1; step > 0; --step) {
    const std::int64_t limit = least + ((most - least) / kFrontLimits * step);
    if (most_device_bytes(front.back().prediction) <= limit) continue;
    reporter.progress("planning within " + format_bytes(limit));
    std::optional<Finalist> found = fastest_fit(within_memory(request, limit));
    if (!found) continue;
    found->plan.cluster = request.cluster;
    found->prediction = predict(lower(found->plan), request.cluster);
    add_to_front(*std::move(found), front);
  }
  if (smallest.prediction.fits) add_to_front(std::move(smallest), front);
  return front;
}

}  // namespace tp_plan
