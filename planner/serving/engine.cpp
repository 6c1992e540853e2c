#include "planner/serving/engine.hpp"

#include <charconv>
#include <string_view>

#include "cost/frameworks/targets.hpp"

namespace tp_plan {

Engine engine_of(const Target& target) {
  if (target.name == "sglang") return Engine::Sglang;
  return target.name == "trtllm" ? Engine::Trtllm : Engine::Vllm;
}

std::optional<int> vllm_release(const Target& target) {
  constexpr int kLastOf2025 = 13;
  if (target.name != "vllm" || target.title == target.name) return std::nullopt;
  const Software software = software_of(target);
  if (software.year) return *software.year <= 2025 ? std::optional(kLastOf2025) : std::nullopt;
  std::string_view version = software.version;
  if (version.starts_with('v')) version.remove_prefix(1);
  if (!version.starts_with("0.")) return std::nullopt;
  int release = 0;
  std::from_chars(version.data() + 2, version.data() + version.size(), release);
  return release;
}

std::int64_t vllm_page_tokens(const Target& target) {
  constexpr int kLastWithSmallPages = 32;
  const std::optional<int> release = vllm_release(target);
  return release && *release <= kLastWithSmallPages ? 16 : 64;
}

}  // namespace tp_plan
