#pragma once

#include <cstdint>
#include <optional>

#include "cost/frameworks/target.hpp"

namespace tp_plan {

/// The engines that batch continuously.
enum class Engine : std::uint8_t { Vllm, Sglang, Trtllm };

/// Any other target is taken to size its memory as vLLM does.
Engine engine_of(const Target& target);

/// Whether the target names a release of vLLM before 0.21, by its version or its year. Nothing if
/// it names none.
std::optional<bool> is_early_vllm(const Target& target);

/// Whether vLLM takes its CUDA graphs out of its share of the memory, as it does from 0.21 on. The
/// launch for a plain `vllm` turns that off, because all measured start-ups were without it.
inline bool counts_graphs_in_share(const Target& target) { return is_early_vllm(target) == false; }

}  // namespace tp_plan
