#include "planner/serving/deployment.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/arithmetic.hpp"
#include "cost/price.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/serving/batches.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

/// Consecutive layers for each stage, at least one, so that the greatest load for a stage's size is
/// least.
std::vector<Chunk> balanced_chunks(const std::vector<double>& loads,
                                   const std::vector<double>& sizes) {
  const auto cut_at = [&](double level) {
    std::vector<Chunk> chunks(sizes.size());
    int layer = 0;
    for (int stage = 0; stage < length(sizes); ++stage) {
      const int end = length(loads) - (length(sizes) - 1 - stage);
      for (double load = 0; layer < end && (load += loads[layer]) <= level * sizes[stage]; ++layer)
        ++chunks[stage].layers;
      if (chunks[stage].layers == 0) return std::vector<Chunk>{};
    }
    return layer == length(loads) ? chunks : std::vector<Chunk>{};
  };
  constexpr int kHalvings = 24;
  double low = 0;
  double high = 2 * std::accumulate(loads.begin(), loads.end(), 0.0) / std::ranges::min(sizes);
  for (int halving = 0; halving < kHalvings; ++halving) {
    const double middle = (low + high) / 2;
    (cut_at(middle).empty() ? low : high) = middle;
  }
  return cut_at(high);
}

/// Micro-batches through stages whose sends block: the time until the first is through, and that
/// between two.
std::pair<double, double> latency_and_period(const std::vector<std::pair<double, double>>& stages) {
  double latency_s = 0;
  double period_s = 0;
  double receive_s = 0;
  for (const auto& [work_s, send_s] : stages) {
    latency_s += work_s + send_s;
    period_s = std::max(period_s, std::exchange(receive_s, send_s) + work_s + send_s);
  }
  return {latency_s, period_s};
}

}  // namespace

Deployment::Deployment(const SearchRequest& request, std::shared_ptr<LayerCosts> costs,
                       Layout layout, Hardware& hardware, Balance balance, int replica_batch)
    : request_(&request), costs_(std::move(costs)), layout_(std::move(layout)) {
  std::vector<double> speeds;
  for (int stage = 0; stage < layout_.pp; ++stage) {
    const DeviceSpec& device = hardware.of_stage(layout_, stage).device;
    const std::int64_t communicators = costs_->communicators + (layout_.pp > 1 ? 1 : 0);
    capacity_bytes_.push_back(static_cast<double>(device.memory_bytes - device.context_bytes -
                                                  (communicators * device.communicator_bytes)));
    speeds.push_back(balance == Balance::Time ? device.memory_bandwidth
                                              : static_cast<double>(device.memory_bytes));
  }
  const PassCosts decoding = costs_->decode(
      static_cast<int>(std::bit_floor(static_cast<unsigned>(ceil_div(replica_batch, layout_.pp)))));
  std::vector<double> loads;
  for (const auto& [block, count, first] : request.graph.layers)
    loads.insert(loads.end(), count,
                 balance == Balance::Time
                     ? decoding.seconds[block]
                     : costs_->weight_bytes[block] + (replica_batch * costs_->cache_bytes[block]));
  layout_.chunks = balanced_chunks(loads, speeds);
  if (const auto& target = request.cluster.target) {
    layout_.chunks.clear();
    for (const int layers : conventional_chunks(request.graph, layout_.pp, target->traits))
      layout_.chunks.push_back({layers});
  }
  stages_ = segments_of(request.graph, layout_.chunks);
}

double Deployment::over_stage(int stage, const std::vector<double>& value) const {
  double total = 0;
  for (const Segment& segment : stages_[stage])
    total += segment.run.count * value[segment.run.block];
  return total;
}

std::vector<std::pair<double, double>> Deployment::stage_seconds(const PassCosts& costs,
                                                                 std::int64_t tokens) const {
  const Cluster& cluster = request_->cluster;
  std::vector<std::pair<double, double>> seconds;
  for (int stage = 0; stage < layout_.pp; ++stage) {
    const auto bytes =
        static_cast<std::int64_t>(costs_->output_bytes[stages_[stage].back().run.block]) * tokens;
    const Transfer send{Message{layout_.peer_in_stage(stage, (stage + 1) % layout_.pp), {}, bytes},
                        {}};
    seconds.emplace_back(
        costs.other_s + over_stage(stage, costs.seconds),
        layout_.pp == 1 ? 0 : price_seconds(signature_of(send, {}, cluster), cluster));
  }
  return seconds;
}

ServingEstimate Deployment::estimate(int batch) const {
  const Inference& inference = inference_of(request_->workload);
  const auto own = static_cast<int>(ceil_div(batch, layout_.dp));
  const Layout layout =
      batched(layout_, request_->workload, request_->cluster, own, request_->pins.micro_batch);
  const auto sequences = static_cast<int>(ceil_div(own, layout.micro_batches));
  const PassCosts decoding = costs_->decode(sequences);
  const PassCosts prefill = costs_->prefill(layout.prefill_batch);

  ServingEstimate estimate{batch, {}, 0, INFINITY};
  const auto [prompt_s, next_prompt_s] =
      latency_and_period(stage_seconds(prefill, layout.prefill_batch * inference.input_len));
  const auto [round_s, turn_s] = latency_and_period(stage_seconds(decoding, sequences));
  estimate.times.first_token_s =
      prompt_s + (static_cast<double>(ceil_div(own, layout.prefill_batch) - 1) * next_prompt_s);
  if (inference.output_len > 1)
    estimate.times.token_s = std::max(round_s, layout.micro_batches * turn_s);
  estimate.total_s = estimate.times.first_token_s +
                     (static_cast<double>(inference.output_len - 1) * estimate.times.token_s);
  for (int stage = 0; stage < layout.pp; ++stage) {
    const double bytes =
        over_stage(stage, costs_->weight_bytes) -
        (layout.pp == 1 ? costs_->shared_twice_bytes : 0) +
        (over_stage(stage, costs_->cache_bytes) * sequences * layout.micro_batches) +
        std::max(decoding.scratch_bytes, prefill.scratch_bytes);
    estimate.spare_bytes = std::min(estimate.spare_bytes, capacity_bytes_[stage] - bytes);
  }
  return estimate;
}

Finalist Deployment::simulate(int batch) const {
  Plan whole = costs_->plan();
  whole.graph.layers = request_->graph.layers;
  Plan plan =
      with_batch(with_layout(std::move(whole), request_->cluster, request_->workload, layout_),
                 batch, request_->pins.micro_batch);
  Prediction prediction = predict(lower(plan), plan.cluster);
  return {std::move(plan), std::move(prediction)};
}

}  // namespace tp_plan
