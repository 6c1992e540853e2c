#include "commands/plan/remedies.hpp"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>

#include "calibration/measured_runs.hpp"
#include "commands/common/metrics.hpp"
#include "commands/plan/command_line.hpp"
#include "commands/plan/request.hpp"
#include "commands/plan/smaller_training.hpp"
#include "commands/plan/target_settings.hpp"
#include "core/arithmetic.hpp"
#include "io/plain_text.hpp"
#include "planner/search/layouts.hpp"
#include "planner/search/scopes.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

constexpr int kMostDoublings = 8;
constexpr int kMostDevicesForAdapters = 8;
/// A larger cluster is for pre-training, where a few more nodes cost less than offload does.
constexpr int kMostDevicesForSavings = 32;
constexpr std::int64_t kShortestSequence = 64;

class RemedySearch {
 public:
  RemedySearch(const PlanOptions& options, const SearchRequest& request, PlanOutcome& outcome,
               const Reporter& reporter)
      : request_(request),
        outcome_(outcome),
        reporter_(reporter),
        given_{options, request.cluster} {
    // `--fewest-devices` may have chosen another size.
    if (const std::string& name = request.cluster.name; is_counted(options.cluster, name))
      given_.options.cluster = name;
  }

  void find_what_fits() {
    if (outcome_.idle_devices() > 0) outcome_.idle_reason = why_not_all();
    Change unpinned = given_;
    unpinned.options = without_pins(given_.options);
    const bool has_pins =
        request_.pins.any() || unpinned.options.settings != given_.options.settings;
    if (has_pins) unpinned.words = {"no pins"};
    const bool pins_matter = has_pins && try_change(unpinned);
    if (request_.workload.inference) {
      try_less_to_serve();
    } else {
      try_less_to_train();
    }
    if (!pins_matter) try_more_devices(unpinned);
    // LoRA is offered early only on one node, where people fine-tune. On more, it is the last
    // resort.
    if (outcome_.remedies.empty() && request_.cluster.devices > kMostDevicesForAdapters)
      try_adapters();
  }

  void explain_idle_devices() {
    const int devices = request_.cluster.devices;
    outcome_.idle_reason = idle_reason();
    const int batch = request_.workload.global_batch;
    constexpr double kWorthAsking = 0.1;
    if (request_.workload.inference || !request_.cluster.groups.empty() || batch % devices == 0 ||
        batch < devices / 2 || outcome_.idle_devices() < kWorthAsking * devices)
      return;
    const Candidate& best = outcome_.headline();
    for (const int nearest : {batch / devices * devices, ((batch / devices) + 1) * devices}) {
      if (nearest == 0) continue;
      const Change change = given_.with(&PlanOptions::global_batch, nearest);
      std::optional<Candidate> found = plan_of(change);
      if (found && found->plan.cluster.devices == devices &&
          throughput(found->plan, found->prediction.step_time_s) >
              throughput(best.plan, best.prediction.step_time_s))
        add(change, *std::move(found));
    }
  }

 private:
  [[nodiscard]] std::string idle_reason() const {
    if (outcome_.idle_devices() == request_.unfit_devices) return request_.unfit_reason;
    if (!outcome_.other_pools.empty()) return "no layout of a pool is faster with them";
    for (const Candidate& other : outcome_.search.ranked) {
      if (other.plan.cluster.devices == request_.cluster.devices)
        return "every layout that uses them is slower";
    }
    const std::string obstacle = why_not_all();
    return obstacle.empty() ? "no layout that uses them does better" : obstacle;
  }

  /// Why no layout can use all devices. Empty if one can.
  [[nodiscard]] std::string why_not_all() const {
    try {
      SearchRequest all = request_;
      all.may_idle = false;
      for_each_scope(scopes_of(all), [](const Scope& scope) {
        if (!scope.request.workload.inference) list_layouts(scope.request);
      });
    } catch (const InputError& error) {
      return "with them, " + problem_of(error);
    }
    return request_.unfit_reason;
  }

  [[nodiscard]] std::optional<SearchRequest> request_of(const Change& change) const {
    reporter_.progress("trying " + change_text(change.words));
    try {
      SearchRequest request = make_request(change.options, change.cluster);
      request.may_idle = request_.may_idle;
      request.candidates = 1;
      return request;
    } catch (const InputError&) {
      return std::nullopt;  // the target or the model cannot take the change
    }
  }

  /// The best plan with this change. Nothing unless it keeps its headroom.
  [[nodiscard]] std::optional<Candidate> plan_of(const Change& change) const {
    const std::optional<SearchRequest> request = request_of(change);
    try {
      SearchResult result = request ? search(*request) : SearchResult{};
      if (result.ranked.empty()) return std::nullopt;
      return std::move(result.ranked[0]);
    } catch (const InputError&) {
      return std::nullopt;  // the pins do not suit the change
    }
  }

  void add(const Change& change, Candidate best) {
    outcome_.remedies.push_back(
        {change_text(change.words),
         change.options.cluster.empty() ? "" : shell_line(plan_command_line(change.options)),
         std::move(best), change.cost});
  }

  bool try_change(const Change& change) {
    std::optional<Candidate> best = plan_of(change);
    if (!best) return false;
    add(change, *std::move(best));
    return true;
  }

  void try_in_turn(const std::vector<Change>& alternatives) {
    for (const Change& each : alternatives) {
      if (try_change(each)) return;
    }
  }

  /// Halves a flag's value until a plan fits.
  template <class Value>
  void try_halving(std::optional<Value> PlanOptions::* option, Value value, Value least) {
    while ((value /= 2) >= least && !try_change(given_.with(option, value))) {
    }
  }

  void try_less_to_train() {
    const int devices = request_.cluster.devices;
    if (const int batch = request_.workload.global_batch; batch > devices && batch % devices != 0)
      try_change(given_.with(&PlanOptions::global_batch, batch - (batch % devices)));
    if (devices <= kMostDevicesForAdapters) {
      if (request_.target->name == "transformers") try_more_host_memory();
      for (const std::vector<Change>& alternatives : smaller_trainings(given_, request_))
        try_in_turn(alternatives);
    } else if (devices <= kMostDevicesForSavings) {
      try_in_turn(native_savings(given_, request_));
    }
    if (request_.graph.uses_dim(kSeqDim))
      try_halving(&PlanOptions::seq_len, request_.workload.seq_len, kShortestSequence);
  }

  void try_adapters() {
    if (const auto adapted = with_adapters(given_, request_)) try_change(*adapted);
  }

  /// Offers the RAM, in powers of two, with which offload makes the job fit as it is.
  void try_more_host_memory() {
    constexpr std::int64_t kMostRam = std::int64_t{1} << 42U;
    const Cluster& cluster = request_.cluster;
    const int ranks = ranks_on_host(cluster);
    const auto ample = plan_of(given_.with(&PlanOptions::host_memory, kMostRam));
    if (!ample) return;
    for (auto bytes = static_cast<std::int64_t>(std::bit_ceil(
             static_cast<std::uint64_t>(cluster.device.host.memory_bytes * ranks) + 1));
         bytes <= kMostRam && !try_change(given_.with(&PlanOptions::host_memory, bytes));
         bytes *= 2) {
    }
  }

  void try_less_to_serve() {
    const Workload& workload = request_.workload;
    const Prediction& closest = outcome_.headline().prediction;
    if (closest.fits) try_looser_limits(given_, closest);
    if (!request_.goal.searches_batch) try_halving(&PlanOptions::batch, workload.global_batch, 1);
    try_halving(&PlanOptions::input_len, inference_of(workload).input_len, kShortestSequence);
    if (request_.cluster.device.kind == DeviceKind::Cpu) return;
    Change narrow = given_;
    if (inference_of(workload).kv_dtype != DType::Fp8) {
      const Change cache = given_.with(&PlanOptions::kv_dtype, DType::Fp8);
      if (try_change(cache)) return;
      // A cache whose dtype was not stated follows --dtype, and needs no flag of its own.
      if (given_.options.kv_dtype) narrow = cache;
    }
    if (!workload.quantised && try_change(narrow.with(&PlanOptions::dtype, DType::Fp8))) return;
    for (const DType dtype : {DType::Nvfp4, DType::Mxfp4}) {
      if (!request_.cluster.device.computes_in(dtype)) continue;
      if (workload.quantised != dtype) try_change(narrow.with(&PlanOptions::dtype, dtype));
      return;
    }
  }

  bool try_looser_limits(const Change& change, const Prediction& closest) {
    const GenerationTimes& times = closest.generation.value();
    const Change looser = with_looser_limits(change, times.first_token_s, times.token_s);
    return looser.words.size() > change.words.size() && try_change(looser);
  }

  /// A quick test that skips a hopeless device count. Models split best by powers of two. If no
  /// training plan fits on all of such a count, the much longer search of layouts that leave some
  /// devices idle is not worth running.
  [[nodiscard]] bool is_too_small(const Change& change) const {
    if (request_.workload.inference ||
        !std::has_single_bit(static_cast<unsigned>(change.cluster.devices)))
      return false;
    std::optional<SearchRequest> request = request_of(change);
    if (!request) return true;
    request->may_idle = false;
    try {
      return search(*request).ranked.empty();
    } catch (const InputError&) {
      return false;  // the batch does not suit all of them
    }
  }

  [[nodiscard]] Change on_devices(Change change, int devices) const {
    change.cluster = resized(request_.cluster, devices);
    const std::string& name = change.cluster.name;
    change.options.cluster = is_counted(given_.options.cluster, name) ? name : "";
    change.words.insert(change.words.begin(), fmt::format("{} devices", devices));
    return change;
  }

  /// Doubles the devices until a plan fits. If no count keeps the limits on latency, the first
  /// count that fits is offered together with limits that it does keep.
  void try_more_devices(const Change& unpinned) {
    const Cluster& cluster = request_.cluster;
    // More ranks on one host would only share the same memory.
    if (cluster.host_cores > 0) return;
    std::vector<Change> tried;
    for (int devices = 2 * cluster.devices;
         length(tried) < kMostDoublings && devices <= largest_size(cluster); devices *= 2) {
      const Change& larger = tried.emplace_back(on_devices(unpinned, devices));
      std::optional<Candidate> best = is_too_small(larger) ? std::nullopt : plan_of(larger);
      if (!best) continue;
      const auto used = static_cast<int>(round_up(best->plan.cluster.devices, host_size(cluster)));
      if (used >= devices || used <= cluster.devices || !try_change(on_devices(unpinned, used)))
        add(larger, *std::move(best));
      return;
    }
    if (!request_.goal.has_limits() || outcome_.headline().prediction.fits) return;
    for (const Change& larger : tried) {
      const std::optional<SearchRequest> request = request_of(larger);
      const Prediction closest = request ? smallest_plan(*request).prediction : Prediction{};
      if (closest.fits && try_looser_limits(larger, closest)) return;
    }
  }

  const SearchRequest& request_;
  PlanOutcome& outcome_;
  const Reporter& reporter_;
  Change given_;
};

}  // namespace

void add_remedies(const PlanOptions& options, const SearchRequest& request, PlanOutcome& outcome,
                  const Reporter& reporter) {
  if (outcome.closest) {
    RemedySearch(options, request, outcome, reporter).find_what_fits();
  } else if (outcome.idle_devices() > 0) {
    RemedySearch(options, request, outcome, reporter).explain_idle_devices();
  }
}

}  // namespace tp_plan
