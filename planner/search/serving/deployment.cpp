#include "planner/search/serving/deployment.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/arithmetic.hpp"
#include "cost/frameworks/overheads.hpp"
#include "models/drafting.hpp"
#include "planner/confidence.hpp"
#include "planner/search/serving/batches.hpp"
#include "planner/search/serving/weight_bytes.hpp"
#include "planner/search/training/step_estimate.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

/// Gives each stage one or more consecutive layers, so as to minimise the largest ratio of a
/// stage's load to its size.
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

/// The target's own cut of the layers, without the `drafting` ones before the head.
std::vector<Chunk> target_chunks(const Graph& graph, int drafting, int stages,
                                 const Traits& traits) {
  std::optional<Graph> plain;
  if (drafting > 0) {
    std::vector<LayerRun>& runs = plain.emplace(graph).layers;
    runs.erase(runs.end() - 1 - drafting, runs.end() - 1);
  }
  std::vector<Chunk> chunks;
  for (const int layers : conventional_chunks(plain ? *plain : graph, stages, traits))
    chunks.push_back({layers});
  return chunks;
}

}  // namespace

Deployment::Deployment(const Scope& scope, StageCosts costs, Layout layout, Balance balance,
                       int replica_batch)
    : request_(&scope.request),
      costs_(std::move(costs)),
      layout_(std::move(layout)),
      leaves_devices_idle_(!scope.is_whole || layout_.devices() < request_->cluster.devices) {
  const SearchRequest& request = scope.request;
  const MemoryBudget budget(request.platform(), request.headroom);
  std::vector<double> speeds;
  for (const std::shared_ptr<LayerCosts>& own : costs_) {
    const DeviceSpec& device = own->plan().cluster.device;
    const int communicators = own->communicators + (layout_.pp > 1 ? 1 : 0);
    capacity_bytes_.push_back(budget.bytes(device, communicators, false));
    headroom_bytes_.push_back(capacity_bytes_.back() - budget.bytes(device, communicators, true));
    speeds.push_back(balance == Balance::Time ? device.memory_bandwidth
                                              : static_cast<double>(device.memory_bytes));
  }
  LayerCosts& first = *costs_[0];
  const PassCosts decoding = first.at(
      Pass::Decode,
      static_cast<int>(std::bit_floor(static_cast<unsigned>(ceil_div(replica_batch, layout_.pp)))));
  std::vector<double> loads;
  for (const auto& [block, count, first_layer] : request.graph.layers)
    loads.insert(loads.end(), count,
                 balance == Balance::Time
                     ? decoding.seconds[block]
                     : first.weight_bytes[block] + (replica_batch * first.cache_bytes[block]));
  // Layers that draft are dealt out as one with the head.
  const int drafting = drafting_layers(request.graph);
  loads.end()[-1 - drafting] = std::accumulate(loads.end() - 1 - drafting, loads.end(), 0.0);
  loads.resize(loads.size() - drafting);
  layout_.chunks = request.target->rules.any_layout
                       ? balanced_chunks(loads, speeds)
                       : target_chunks(request.graph, drafting, layout_.pp, request.target->traits);
  layout_.chunks.back().layers += drafting;
  stages_ = segments_of(request.graph, layout_.chunks);
}

double Deployment::over_stage(int stage, const std::vector<double>& value) const {
  double total = 0;
  for (const Segment& segment : stages_[stage])
    total += segment.run.count * value[segment.run.block];
  return total;
}

std::vector<Deployment::StagePass> Deployment::passes(Pass pass, int size,
                                                      std::int64_t tokens) const {
  const Cluster& cluster = request_->cluster;
  const Overheads overheads(request_->platform(), true);
  std::vector<StagePass> all;
  all.reserve(layout_.pp);
  PassCosts costs;
  for (int stage = 0; stage < layout_.pp; ++stage) {
    if (stage == 0 || costs_[stage] != costs_[stage - 1]) costs = costs_[stage]->at(pass, size);
    all.push_back({costs.other_s + over_stage(stage, costs.seconds), 0, costs.scratch_bytes});
    if (layout_.pp == 1) break;
    const auto bytes =
        static_cast<std::int64_t>(costs_[0]->output_bytes[stages_[stage].back().run.block]) *
        tokens;
    const Action send = Transfer{stage_message(layout_, stage, bytes, cluster), {}};
    all.back().send_s = overheads.seconds(send, signature_of(send, {}, request_->platform()));
  }
  return all;
}

std::pair<double, double> Deployment::latency_and_period(const std::vector<StagePass>& stages) {
  double latency_s = 0;
  double period_s = 0;
  double receive_s = 0;
  for (const auto& [work_s, send_s, scratch_bytes] : stages) {
    latency_s += work_s + send_s;
    period_s = std::max(period_s, std::exchange(receive_s, send_s) + work_s + send_s);
  }
  return {latency_s, period_s};
}

ServingEstimate Deployment::estimate(int batch) const {
  const Inference& inference = inference_of(request_->workload);
  const auto own = static_cast<int>(ceil_div(batch, layout_.dp));
  const Layout layout =
      batched(layout_, request_->workload, request_->target, own, request_->pins.micro_batch);
  const auto sequences = static_cast<int>(ceil_div(own, layout.micro_batches));
  const std::vector<StagePass> decoding = passes(Pass::Decode, sequences, sequences);
  const std::vector<StagePass> prefill =
      passes(Pass::Prefill, layout.prefill_batch, layout.prefill_batch * inference.input_len);

  ServingEstimate estimate{batch, {}, 0, INFINITY, INFINITY};
  const auto [prompt_s, next_prompt_s] = latency_and_period(prefill);
  const auto [round_s, turn_s] = latency_and_period(decoding);
  estimate.times.first_token_s =
      prompt_s + (static_cast<double>(ceil_div(own, layout.prefill_batch) - 1) * next_prompt_s);
  if (inference.output_len > 1)
    estimate.times.token_s = std::max(round_s, layout.micro_batches * turn_s);
  estimate.total_s = estimate.times.first_token_s +
                     (static_cast<double>(inference.output_len - 1) * estimate.times.token_s);
  for (int stage = 0; stage < layout.pp; ++stage) {
    const LayerCosts& costs = *costs_[stage];
    const double bytes = over_stage(stage, costs.weight_bytes) -
                         (layout.pp == 1 ? costs.shared_twice_bytes : 0) +
                         (over_stage(stage, costs.cache_bytes) * sequences * layout.micro_batches) +
                         std::max(decoding[stage].scratch_bytes, prefill[stage].scratch_bytes);
    const double spare = capacity_bytes_[stage] - bytes;
    estimate.spare_bytes = std::min(estimate.spare_bytes, spare);
    estimate.margin_bytes = std::min(estimate.margin_bytes, spare - headroom_bytes_[stage]);
  }
  return estimate;
}

Plan Deployment::plan_for(int batch) const {
  Plan whole = costs_[0]->plan();
  whole.graph.layers = request_->graph.layers;
  return with_batch(
      with_layout(std::move(whole), on_same_hosts(request_->cluster, layout_.devices()),
                  request_->workload, layout_),
      batch, request_->pins.micro_batch);
}

std::string Deployment::refusal() const { return target_refusal(plan_for(least_batch())); }

void Deployment::check_estimate(const Candidate& candidate, BoundChecker& checker) const {
  const auto& [plan, prediction] = candidate;
  const ServingEstimate claimed = estimate(plan.workload.global_batch);
  const GenerationTimes& times = prediction.generation.value();
  checker.check(Bound::FirstToken, claimed.times.first_token_s / kLimitMargin, times.first_token_s,
                plan);
  checker.check(Bound::Token, claimed.times.token_s / kLimitMargin, times.token_s, plan);
  checker.check(Bound::Generation, claimed.total_s / kEstimateMargin, prediction.step_time_s, plan);
  const double bytes =
      device_bytes() - static_cast<double>(prediction.fullest_stage().spare_bytes());
  checker.check(Bound::ServingBytes, ((2 - kEstimateMargin) * device_bytes()) - claimed.spare_bytes,
                bytes, plan);
  std::int64_t most_bytes = 0;
  for (const StageMemory& stage : prediction.stages)
    most_bytes = std::max(most_bytes, stage.allocated_bytes);
  checker.check(Bound::ServingWeights, WeightBytes(*request_).on_a_rank(layout_),
                static_cast<double>(most_bytes), plan);
}

Candidate Deployment::simulate(int batch) const {
  Candidate candidate = evaluate(plan_for(batch), request_->headroom);
  if (request_->checker != nullptr && !candidate.prediction.has_run)
    check_estimate(candidate, *request_->checker);
  return candidate;
}

}  // namespace tp_plan
