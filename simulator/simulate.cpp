#include "simulator/simulate.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "simulator/checks.hpp"
#include "simulator/memory_curve.hpp"
#include "simulator/replay.hpp"
#include "simulator/step_prices.hpp"

namespace tp_plan {
namespace {

std::vector<TimeShare> time_shares(const Role& role, const StepPrices& prices, int rank) {
  std::vector<TimeShare> shares;
  for (const auto& [step, calls] : counted_steps(role)) {
    const Signature signature = prices.signature(*step);
    const auto known = std::ranges::find(shares, share_name(signature), &TimeShare::name);
    TimeShare& share =
        known != shares.end()
            ? *known
            : shares.emplace_back(std::string(share_name(signature)), step->communicates());
    share.calls += calls;
    share.seconds += static_cast<double>(calls) * prices.seconds(*step, signature, rank);
    if (share.communicates) share.wire_bytes += static_cast<double>(calls) * wire_bytes(signature);
  }
  std::ranges::stable_sort(shares, std::greater<>(), &TimeShare::seconds);
  return shares;
}

}  // namespace

std::string_view share_name(const Signature& signature) {
  if (signature.communicates()) return signature.name();
  switch (std::get<KernelKind>(signature.kind)) {
    case KernelKind::Matmul: return "matmul";
    case KernelKind::TiledAttention:
    case KernelKind::TiledAttentionBackward: return "tiled attention";
    case KernelKind::Attention:
    case KernelKind::AttentionBackward:
    case KernelKind::Sink:
    case KernelKind::SinkBackward: return "attention";
    case KernelKind::Route:
    case KernelKind::RouteBackward:
    case KernelKind::Dispatch:
    case KernelKind::Combine: return "routing";
    case KernelKind::RowMax:
    case KernelKind::RowSums:
    case KernelKind::CrossEntropy:
    case KernelKind::CrossEntropyBackward: return "loss";
    case KernelKind::SquareSum:
    case KernelKind::AdamW:
    case KernelKind::Sgd: return "optimizer";
    case KernelKind::Permute:
    case KernelKind::Copy:
    case KernelKind::Pack:
    case KernelKind::Unpack:
    case KernelKind::Join:
    case KernelKind::Slice:
    case KernelKind::Zero: return "copies";
    default: return "elementwise";
  }
}

const StageMemory& Prediction::fullest_stage() const {
  return *std::ranges::min_element(stages, {}, &StageMemory::spare_bytes);
}

Simulation simulate(const Program& program, const Cluster& cluster, bool all_ranks,
                    const Stragglers& stragglers) {
  if (auto finding = check_structure(program)) return {std::move(finding), {}};
  Prediction prediction;
  const StepPrices of_roles(program, cluster, false, {});
  for (int index = 0; index < length(program.roles); ++index) {
    const Role& role = program.roles[index];
    const BodyRanges ranges = live_ranges(role, program.mesh);
    if (auto finding = check_buffers(role, ranges, program)) return {std::move(finding), {}};
    prediction.stages.push_back(
        stage_memory(role, ranges, of_roles.part(index * program.ranks_per_role).device));
  }
  Replay played = replay(program, cluster, {.all_ranks = all_ranks, .stragglers = stragglers});
  if (played.finding) return {std::move(played.finding), {}};

  prediction.capacity_bytes = prediction.fullest_stage().capacity_bytes;
  prediction.fits = prediction.fullest_stage().spare_bytes() >= 0;
  prediction.step_time_s = std::ranges::max(played.ranks, {}, &RankTimes::end_s).end_s;
  const RankTimes busiest = std::ranges::max(played.ranks, {}, &RankTimes::compute_s);
  prediction.compute_s = busiest.compute_s;
  prediction.bubble_s = busiest.bubble_s + (prediction.step_time_s - busiest.end_s);
  prediction.shares =
      time_shares(program.role_of(busiest.rank),
                  StepPrices(program, cluster, all_ranks, stragglers), busiest.rank);
  if (std::ranges::any_of(prediction.shares, &TimeShare::communicates)) {
    prediction.exposed_communication_s =
        std::max(0.0, busiest.end_s - busiest.compute_s - busiest.bubble_s);
  }
  return {std::nullopt, std::move(prediction)};
}

Prediction predict(const Program& program, const Cluster& cluster) {
  Simulation simulation = simulate(program, cluster);
  if (simulation.finding)
    fail_invariant("the simulator refused a plan: " + simulation.finding->message);
  return std::move(simulation.prediction);
}

}  // namespace tp_plan
