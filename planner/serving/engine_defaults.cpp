#include "planner/serving/engine_defaults.hpp"

#include <algorithm>
#include <cmath>

#include "planner/serving/engine.hpp"

namespace tp_plan {
namespace {

EngineLimits vllm_defaults(const Plan& server) {
  const DeviceSpec& device = server.cluster.device;
  const std::int64_t gibibytes = device.memory_bytes / (1 << 30);
  const bool is_early = is_early_vllm(server.target);
  const double share = is_early ? 0.9 : 0.92;
  if (gibibytes < 70 || device.architecture == Architecture::Ampere) return {2048, 256, share};
  return {gibibytes >= 160 && !is_early ? 16384 : 8192, 1024, share};
}

/// SGLang does not measure its working memory. It leaves room for it by this estimate.
EngineLimits sglang_defaults(const Plan& server) {
  const double mebibytes = static_cast<double>(server.cluster.device.memory_bytes) / (1 << 20);
  const Layout& layout = server.layout;
  const bool is_narrow = layout.stage_size() < 4;
  std::int64_t chunk = 16384;
  double captured = 512;
  if (mebibytes < 20 * 1024) {
    chunk = 2048;
    captured = 8;
  } else if (mebibytes < 60 * 1024) {
    chunk = 4096;
    captured = is_narrow ? 128 : 160;
  } else if (mebibytes < 160 * 1024) {
    chunk = 8192;
    captured = is_narrow ? 256 : 512;
  }
  double reserved = 512 + (1.5 * static_cast<double>(chunk)) + (128.0 * layout.devices());
  reserved += captured * (layout.dp == 1 ? 2 : 2 + (layout.dp * (captured > 300 ? 4.5 : 3)));
  const bool is_latent =
      std::ranges::count(server.graph.ops, OpKind::LatentAttention, &Operator::kind) > 0;
  // The graphs of prompts: 8 MiB each, of which there are 8 more for each doubling of the chunk.
  reserved += is_latent ? 1536 : 8 * (42 + (8 * std::log2(static_cast<double>(chunk) / 2048)));
  if (mebibytes > 60 * 1024) reserved = std::max(reserved, 10 * 1024.0);
  constexpr double kLeastShare = 0.5;  // the estimate grows without bound with dp
  return {std::max<std::int64_t>(1, chunk / layout.dp), 2048,
          std::max(kLeastShare, std::round(1000 * (1 - (reserved / mebibytes))) / 1000)};
}

}  // namespace

EngineLimits default_limits(const Plan& server, std::int64_t longest_prompt) {
  switch (engine_of(server.target)) {
    case Engine::Vllm: return vllm_defaults(server);
    case Engine::Sglang: return sglang_defaults(server);
    case Engine::Trtllm: break;
  }
  // It does not cut prompts unless it is told to, so its budget must hold the longest.
  return {std::max<std::int64_t>(8192, longest_prompt), 2048, 0.9};
}

}  // namespace tp_plan
