#pragma once

#include <cstdint>
#include <optional>

#include "cost/frameworks/target.hpp"

namespace tp_plan {

/// The engines that batch continuously.
enum class Engine : std::uint8_t { Vllm, Sglang, Trtllm };

/// Any other target is taken to size its memory as vLLM does.
Engine engine_of(const Target& target);

/// The N of vLLM 0.N, if the target names a release by its version, or by a year that has ended.
std::optional<int> vllm_release(const Target& target);

/// Before 0.21, vLLM left its CUDA graphs outside its share of the memory, and its sampler and its
/// graphs took more.
inline bool is_early_vllm(const Target& target) {
  const std::optional<int> release = vllm_release(target);
  return release && *release < 21;
}

/// The tokens of a page of that release, where all layers are of one kind.
std::int64_t vllm_page_tokens(const Target& target);

}  // namespace tp_plan
