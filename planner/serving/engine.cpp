#include "planner/serving/engine.hpp"

#include <charconv>
#include <string_view>

#include "cost/frameworks/targets.hpp"

namespace tp_plan {

Engine engine_of(const Target& target) {
  if (target.name == "sglang") return Engine::Sglang;
  return target.name == "trtllm" ? Engine::Trtllm : Engine::Vllm;
}

std::optional<bool> is_early_vllm(const Target& target) {
  constexpr int kFirstLateMinor = 21;
  constexpr int kLastEarlyYear = 2025;
  if (target.name != "vllm" || target.title == target.name) return std::nullopt;
  const Software software = software_of(target);
  if (software.year) return *software.year <= kLastEarlyYear;
  std::string_view version = software.version;
  if (version.starts_with('v')) version.remove_prefix(1);
  if (!version.starts_with("0.")) return false;
  int minor = 0;
  std::from_chars(version.data() + 2, version.data() + version.size(), minor);
  return minor < kFirstLateMinor;
}

}  // namespace tp_plan
