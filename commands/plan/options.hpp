#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "commands/common/option.hpp"
#include "models/fine_tuning.hpp"
#include "planner/search/capacity/pool_pins.hpp"
#include "planner/search/search.hpp"
#include "simulator/requests/load.hpp"

namespace tp_plan {

/// The options of --task serve. load_options.hpp reads them.
struct LoadOptions {
  std::optional<double> request_rate{};
  std::optional<int> concurrency{};
  std::optional<Arrivals> arrivals{};
  std::optional<int> requests{};
  std::optional<double> length_spread{};
  Input trace{};
  /// The trace of the plan file that is MODEL, unless `trace` replaces it.
  std::shared_ptr<const std::vector<ServedRequest>> known_trace{};
  std::optional<double> shared_prefix{};
  std::optional<int> draft_tokens{};
  std::optional<double> acceptance{};
  std::optional<int> seed{};
  std::optional<double> percentile{};
  std::optional<bool> disaggregate{};
  PoolPins prefill{};
  PoolPins decode{};

  [[nodiscard]] bool has_trace() const { return !trace.empty() || known_trace != nullptr; }
};

/// The options that `plan` and `tune` share. One that is left out gets a default, or is searched.
struct PlanOptions {
  Input model{};
  Input cluster{};

  std::optional<std::string> task{};
  std::optional<std::string> target{};
  std::vector<std::string> settings{};  // Each is KEY=VALUE.
  std::optional<std::int64_t> host_memory{};
  std::optional<DType> dtype{};
  std::optional<std::int64_t> seq_len{};
  std::optional<int> global_batch{};

  Pins pins{};
  std::vector<std::string> strategies{};  // Each is NAME=WORDS.
  std::vector<std::string> shardings{};
  FineTuning fine_tuning{};
  std::optional<std::string> base_weights{};
  bool reference_model = false;
  std::optional<std::int64_t> mean_len{};
  std::optional<bool> packing{};
  std::optional<int> mtp{};
  std::optional<Optimizer> optimizer{};
  std::optional<bool> tp_overlap{};
  std::optional<double> expert_imbalance{};
  std::optional<double> expert_capacity{};
  // Options of inference.
  std::optional<std::int64_t> input_len{};
  std::optional<std::int64_t> output_len{};
  std::optional<int> batch{};
  std::optional<DType> kv_dtype{};
  // These hold if the type was given as fp4, which leaves its format to the model and the GPU.
  bool is_any_fp4 = false;
  bool is_any_fp4_cache = false;
  std::optional<Objective> objective{};
  std::optional<double> max_first_token_s{};
  std::optional<double> max_token_s{};
  LoadOptions load{};
  int candidates = 5;
  Headroom headroom{};
  // `with_inherited` sets these two if MODEL is a plan file.
  bool is_from_plan = false;
  int offered_devices =
      0;  // The size of the cluster on which that plan was searched, if it left GPUs idle.

  [[nodiscard]] bool has_load() const { return task == "serve"; }
  [[nodiscard]] bool generates() const { return task == "infer" || has_load(); }
};

/// Where an option has an effect. Elsewhere `plan` says that it has none, and a run's key is not
/// read.
enum class ActsOn : std::uint8_t {
  Everything,
  Training,
  Inference,  // with or without a load
  OneBatch,   // --task infer
  Load,       // --task serve
  Experts,
  Search,  // It tells `plan` what to search, and so is no key of a run's `workload` or `layout`.
};

struct OptionScope {
  /// `neutral_values` ask for what happens anyway, such as --zero 0, and so need no note.
  OptionScope(ActsOn where, std::vector<std::string> neutral_values = {})
      : acts_on(where), neutral(std::move(neutral_values)) {}

  ActsOn acts_on;
  std::vector<std::string> neutral;
};

struct SearchOption {
  using Apply = std::function<void(SearchRequest&)>;

  SearchOption(std::string name, OptionValue value, OptionScope where, std::string help,
               Apply to_request = {})
      : entry(std::move(name), std::move(value), std::move(help)),
        scope(std::move(where)),
        apply(std::move(to_request)) {}

  [[nodiscard]] bool is_key_of_runs() const { return scope.acts_on != ActsOn::Search; }
  [[nodiscard]] bool suits_task(const PlanOptions& options) const;

  OptionEntry entry;
  OptionScope scope;
  /// Copies the value into a request, for `plan` and for measured runs alike. Pins need none, and
  /// neither do options whose default depends on the model or the cluster.
  Apply apply;
};

/// The table of these options, in the order of --help. It refers to `options`.
std::vector<SearchOption> search_options(PlanOptions& options);
/// The same table, as a command lists it.
OptionTable search_entries(PlanOptions& options);

/// Calls `apply` for each option that was given and suits the request's task.
void apply_options(PlanOptions options, SearchRequest& request);

/// Notes each option that was given but acts only on `absent`, which this request is not.
/// `present` says what it is instead, such as "inference" or "a dense model".
void note_inert_options(PlanOptions options, ActsOn absent, const std::string& present,
                        const Reporter& reporter);

/// A limit on latency makes sense only in a search for throughput, which is then the default.
ServingGoal serving_goal(const PlanOptions& options);

}  // namespace tp_plan
