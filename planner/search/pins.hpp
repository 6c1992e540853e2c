#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "planner/plan.hpp"

namespace tp_plan {

/// One word for all tp axes, or a word for each.
using PinWords = std::vector<std::string>;

/// What the user has chosen. The rest is searched.
struct Pins {
  std::optional<int> dp{};
  std::optional<int> tp{};
  std::optional<int> micro_batch{};
  std::optional<bool> sequence_parallel{};
  std::optional<int> pp{};
  std::optional<Schedule> schedule{};
  std::optional<int> virtual_stages{};
  std::optional<int> zero{};
  std::optional<Recompute> recompute{};
  std::optional<int> cp{};
  std::optional<ContextExchange> cp_exchange{};
  std::optional<int> ep{};
  std::optional<int> expert_tp{};
  std::optional<Offload> offload{};
  std::optional<bool> offload_activations{};
  std::optional<bool> chunked_loss{};
  std::optional<int> zero_group{};
  std::map<int, PinWords> strategies{};  // by operator
  std::map<int, PinWords> shardings{};   // by tensor
  /// The pins describe a real run, so a target's rules apply only to what is not pinned.
  bool was_run = false;

  [[nodiscard]] bool schedule_interleaves() const {
    return schedule && info_of(*schedule).interleaves;
  }
  [[nodiscard]] bool schedule_folds() const { return schedule && info_of(*schedule).folds; }
  /// Whether the pins ask for a pipeline. Any pinned schedule does except 1F1B, which a plan
  /// without a pipeline has too.
  [[nodiscard]] bool wants_pipeline() const {
    return virtual_stages > 1 || schedule.value_or(Schedule::OneFOneB) != Schedule::OneFOneB;
  }
  [[nodiscard]] bool any() const {
    return dp || tp || micro_batch || sequence_parallel || pp || schedule || virtual_stages ||
           zero || recompute || cp || cp_exchange || ep || expert_tp || offload ||
           offload_activations || chunked_loss || zero_group || !strategies.empty() ||
           !shardings.empty();
  }
};

/// Each reads NAME=WORDS, such as "decoder.down=row". A name may omit its block or hold a `*`.
void pin_strategy(const std::string& text, const Graph& graph, Pins& pins);
void pin_sharding(const std::string& text, const Graph& graph, Pins& pins);

bool meets_pin(const PinWords& words, const Plan& plan, const Operator& op,
               const Strategy& strategy);
bool meets_pin(const PinWords& words, const Plan& plan, const Tensor& tensor,
               const Sharding& sharding);

}  // namespace tp_plan
