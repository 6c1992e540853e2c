#include "calibration/measured_runs.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace tp_plan {
namespace {

/// Whether the run states so much of its layout that its framework has only one plan for it.
bool is_fully_pinned(const SearchRequest& run) {
  const Pins& pins = run.pins;
  return !run.target->rules.any_layout && !run.workload.inference && pins.dp && pins.tp &&
         pins.pp && pins.micro_batch && pins.zero && pins.recompute &&
         (pins.tp == 1 || pins.sequence_parallel) &&
         (pins.pp == 1 || (pins.schedule && pins.virtual_stages)) &&
         (!run.graph.has_experts() || (pins.ep && pins.expert_tp));
}

std::optional<Candidate> fastest_fitting(const SearchRequest& run) {
  if (is_fully_pinned(run)) {
    Candidate only = smallest_plan(run);
    return only.prediction.fits ? std::optional(std::move(only)) : std::nullopt;
  }
  SearchResult found = search(run);
  return found.ranked.empty() ? std::nullopt : std::optional(std::move(found.ranked[0]));
}

}  // namespace

double MemoryReading::predicted_bytes(const std::vector<StageMemory>& stages) const {
  constexpr std::array kCounters = {&StageMemory::allocated_bytes, &StageMemory::reserved_bytes,
                                    &StageMemory::device_bytes};
  const auto bytes_of = kCounters[ordinal(counter)];
  if (stage == StageChoice::Max)
    return static_cast<double>(std::ranges::max(stages, {}, bytes_of).*bytes_of);
  return static_cast<double>((stage == StageChoice::First ? stages.front() : stages.back()).*
                             bytes_of);
}

Candidate plan_of(const SearchRequest& run) {
  // Recomputing the experts or whole layers is a last resort, so a run that did either would say
  // so. Each is tried only if nothing milder fits.
  SearchRequest sparing = run;
  const bool has_open_level =
      !run.target->rules.any_layout && !run.pins.recompute && !run.workload.inference;
  if (has_open_level) {
    Target target = *run.target;
    std::erase(target.rules.recompute, name_of(Recompute::Full));
    sparing.target = SharedTarget(std::move(target));
  }
  if (std::optional<Candidate> found = fastest_fitting(sparing)) return *std::move(found);
  if (run.graph.has_experts() && run.target->setting("recompute_experts") == "false") {
    sparing.searches_savings = true;
    if (std::optional<Candidate> found = fastest_fitting(sparing)) return *std::move(found);
  }
  if (has_open_level) {
    if (std::optional<Candidate> found = fastest_fitting(run)) return *std::move(found);
  }
  return smallest_plan(run);
}

Candidate plan_of(const RunLine& line, const RunCase& run) {
  try {
    Candidate found = plan_of(run.request);
    // A run is searched without headroom. Its prediction takes the default, so that `near_limit`
    // means what it does for any plan.
    found.prediction.headroom = found.plan.headroom = {};
    return found;
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: layout: {}", line.node ? line.node->place() : line.id,
                                 replace_all(error.what(), "--", "")));
  }
}

}  // namespace tp_plan
