#include "commands/plan/load/remedies.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "commands/plan/change.hpp"
#include "commands/plan/load_options.hpp"
#include "commands/plan/target_settings.hpp"
#include "core/error.hpp"
#include "io/plain_text.hpp"
#include "planner/search/scopes.hpp"

namespace tp_plan {
namespace {

class LoadRemedySearch {
 public:
  LoadRemedySearch(const PlanOptions& options, const Cluster& cluster, const LoadOutcome& outcome,
                   const Reporter& reporter)
      : given_{options, cluster},
        outcome_(outcome),
        closest_(outcome.headline()),
        reporter_(reporter) {}

  std::vector<LoadRemedy> run() && {
    // Narrower types do not make up for a load or a limit that is off by more than this.
    constexpr double kWithinReach = 4;
    constexpr double kAbsurd = 100;
    const ServingPrediction& prediction = closest_.prediction;
    const double excess = prediction.is_overloaded
                              ? closest_.plan.load.rate / prediction.stats.requests_per_s
                              : closest_.strain();
    const Change unpinned = without_layout();
    const bool pins_matter = !unpinned.words.empty() && try_change(unpinned);
    if (!pins_matter && !outcome_.asks_fewest) try_more_devices(unpinned);
    if (prediction.fits) {
      try_less_load();
      if (closest_.fullness() <= kHighestLoad && (excess < kAbsurd || remedies_.empty()))
        try_looser_limits();
    } else if (prediction.memory.cache_bytes > 0) {
      try_shorter_prompts();
    }
    if (excess < kWithinReach) try_narrower_types();
    return std::move(remedies_);
  }

 private:
  [[nodiscard]] Change without_layout() const {
    Change change = given_;
    PlanOptions& options = change.options = without_pins(given_.options);
    options.settings = target_settings_of(options);
    options.load.prefill = options.load.decode = {};
    options.load.disaggregate.reset();
    if (flag_words(options) != flag_words(given_.options)) change.words = {"no pins"};
    return change;
  }

  [[nodiscard]] static std::optional<LoadOutcome> outcome_of(const Change& change,
                                                             LoadAim aim = {}) {
    aim.wants_closest = false;
    try {
      LoadOutcome found = find_deployment(change.options, change.cluster, aim);
      return found.is_yes() ? std::optional(std::move(found)) : std::nullopt;
    } catch (const InputError&) {
      return std::nullopt;  // the target or the pins cannot take the change
    }
  }

  void add(const Change& change, const ServingCandidate& best) {
    remedies_.push_back(
        {change_text(change.words),
         change.options.cluster.empty() ? "" : shell_line(plan_command_line(change.options)),
         best});
  }

  bool try_change(const Change& change) {
    reporter_.progress("trying " + change_text(change.words));
    const std::optional<LoadOutcome> found = outcome_of(change);
    if (found) add(change, found->headline());
    return found.has_value();
  }

  void try_more_devices(Change change) {
    if (!change.cluster.groups.empty()) return;
    reporter_.progress("trying more devices");
    const std::optional<LoadOutcome> found = outcome_of(change, {.wants_fewest = true});
    if (!found || found->devices <= change.cluster.devices) return;
    const std::string& name = found->headline().plan.cluster.name;
    const bool is_named = given_.options.is_from_plan || is_counted(given_.options.cluster, name);
    change.options.cluster = is_named && is_counted(name, name) ? name : "";
    change.words.insert(change.words.begin(), fmt::format("{} devices", found->devices));
    add(change, found->headline());
  }

  /// Starts from the highest rate that keeps the limits.
  void try_less_load() {
    constexpr int kMostHalvings = 4;
    const LoadOptions& load = given_.options.load;
    if (!load.request_rate && !load.concurrency) return;
    Change change = given_;
    change.options.load.request_rate.reset();
    change.options.load.concurrency.reset();
    Change endless = change;
    endless.options.load.requests.reset();
    reporter_.progress("trying less load");
    const std::optional<LoadOutcome> found = outcome_of(endless);
    if (!found) return;
    const ServingCandidate& best = found->headline();
    if (load.request_rate) {
      change.options.load.request_rate = best.plan.load.rate;
      change.words = {fmt::format("--request-rate {}", best.plan.load.rate)};
      if (load.requests) {
        try_change(change);
      } else {
        add(change, best);
      }
      return;
    }
    int users = std::clamp(static_cast<int>(best.prediction.stats.mean_in_system), 1,
                           std::max(1, *load.concurrency * 7 / 8));
    for (int halving = 0; halving < kMostHalvings && users > 0; ++halving, users /= 2) {
      change.options.load.concurrency = users;
      change.words = {fmt::format("--concurrency {}", users)};
      if (try_change(change)) return;
    }
  }

  void try_looser_limits() {
    const LoadStats& stats = closest_.prediction.stats;
    const std::optional<double> percentile = closest_.plan.limits.percentile;
    try_change(
        with_looser_limits(given_, stats.first_token.at(percentile), stats.token.at(percentile)));
  }

  void try_shorter_prompts() {
    constexpr std::int64_t kShortestPrompt = 64;
    if (given_.options.load.has_trace()) return;
    for (std::int64_t tokens = closest_.plan.load.input_len / 2; tokens >= kShortestPrompt;
         tokens /= 2) {
      if (tokens <= closest_.prediction.memory.cache_tokens &&
          try_change(given_.with(&PlanOptions::input_len, tokens)))
        return;
    }
  }

  void try_narrower_types() {
    const Plan& server = closest_.plan.decode.server;
    if (server.cluster.device.kind == DeviceKind::Cpu) return;
    if (!is_quantised(inference_of(server.workload).kv_dtype) &&
        closest_.prediction.memory.cache_bytes > 0 &&
        try_change(given_.with(&PlanOptions::kv_dtype, DType::Fp8)))
      return;
    if (!server.workload.quantised && try_change(given_.with(&PlanOptions::dtype, DType::Fp8)))
      return;
    for (const DType dtype : {DType::Nvfp4, DType::Mxfp4}) {
      if (!server.cluster.device.computes_in(dtype)) continue;
      if (server.workload.quantised != dtype) try_change(given_.with(&PlanOptions::dtype, dtype));
      return;
    }
  }

  const Change given_;
  const LoadOutcome& outcome_;
  const ServingCandidate& closest_;
  const Reporter& reporter_;
  std::vector<LoadRemedy> remedies_;
};

}  // namespace

std::vector<LoadRemedy> load_remedies(const PlanOptions& options, const Cluster& cluster,
                                      const LoadOutcome& outcome, const Reporter& reporter) {
  return LoadRemedySearch(options, cluster, outcome, reporter).run();
}

}  // namespace tp_plan
