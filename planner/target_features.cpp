#include "planner/target_features.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace tp_plan {

std::string missing_feature(const Target& target, const Workload& workload) {
  struct Feature {
    bool is_used;
    const char* name;
    const char* flag;
  };
  const std::array features = {
      Feature{workload.offload == Offload::Optimizer, "offload-optimizer", "--offload optimizer"},
      Feature{workload.offload == Offload::All, "offload-all", "--offload all"},
      Feature{workload.offload_activations, "offload-activations", "--offload-activations on"},
      Feature{workload.chunked_loss, "chunked-loss", "--chunked-loss on"},
      Feature{workload.optimizer == Optimizer::Muon, "muon", "--optimizer muon"},
      Feature{workload.has_reference, "reference-model", "--reference-model"},
      Feature{workload.mean_len.has_value(), "mean-len", "--mean-len"}};
  for (const auto& [is_used, name, flag] : features) {
    if (is_used && std::ranges::count(target.rules.features, name) == 0) return flag;
  }
  return "";
}

std::string offload_obstacle(const Target& target, const Workload& workload, const Layout& layout) {
  if (workload.offload != Offload::None && workload.optimizer == Optimizer::Muon)
    return "it cannot offload Muon's state";
  if (layout.replicas() == 1) {
    const bool only_shards = std::ranges::count(target.rules.zero, "0") == 0;
    return only_shards && workload.offload == Offload::None
               ? "it has nothing to shard over and nothing to offload"
               : "";
  }
  const int least = workload.offload == Offload::All ? 3 : target.rules.least_zero_with_offload;
  if (workload.offload == Offload::None || layout.zero >= least) return "";
  return fmt::format("--offload {} needs ZeRO {}", name_of(workload.offload), least);
}

}  // namespace tp_plan
