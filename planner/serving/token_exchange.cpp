#include "planner/serving/token_exchange.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <initializer_list>

#include "core/arithmetic.hpp"
#include "planner/architecture_rules.hpp"
#include "planner/serving/engine.hpp"
#include "planner/target_rules.hpp"
#include "planner/weight_storage.hpp"

namespace tp_plan {
namespace {

constexpr std::int64_t kMostLowLatencyTokens = 1024;
constexpr int kMostLowLatencyChoices = 11;
constexpr int kDeepEpNodeRanks = 8;

/// The layers of experts of one model have the same sizes, so the first stands for all.
struct RoutedSizes {
  int matrix = -1;
  std::int64_t experts = 0;
  std::int64_t width = 0;
  std::int64_t top_k = 0;
};

RoutedSizes routed_sizes(const Graph& graph) {
  const auto op = std::ranges::find(graph.ops, OpKind::Experts, &Operator::kind);
  if (op == graph.ops.end()) return {};
  return {op->inputs[kFirstExpertMatrix], graph.input_shape(*op, kFirstExpertMatrix)[0],
          graph.input_shape(*op, 0).back(), op->as<ExpertsAttributes>().routing.top_k};
}

bool is_compiled_for(std::int64_t size, std::initializer_list<std::int64_t> sizes) {
  return std::ranges::count(sizes, size) > 0;
}

/// Every one of these libraries needs NVLink within a node, and between domains a network on which
/// a GPU starts its own transfers.
bool has_exchange_links(const Plan& server) {
  const Cluster& cluster = server.cluster;
  if (!is_hopper_or_later(cluster.device) || !has_nvlink(cluster)) return false;
  if (experts_share_nvlink(server)) return true;
  const std::string& network = cluster.links.back().kind;
  return cluster.links[0].devices >= kDeepEpNodeRanks &&
         (network.empty() || network == "infiniband" || network == "roce");
}

TokenExchange vllm_exchange(const Plan& server, const RoutedSizes& sizes) {
  // vLLM would pad the experts' matrices to such a width.
  constexpr std::int64_t kWidthMultiple = 256;
  constexpr std::int64_t kMostChoices = 32;
  constexpr std::int64_t kMostOwnExperts = 256;
  const int ranks = server.layout.ep;
  return sizes.experts % ranks == 0 && sizes.experts / ranks <= kMostOwnExperts &&
                 sizes.width % kWidthMultiple == 0 && sizes.top_k <= kMostChoices
             ? TokenExchange::DeepEp2
             : TokenExchange::Gather;
}

TokenExchange sglang_exchange(const Plan& server, const RoutedSizes& sizes) {
  static const std::vector<std::string> families = {
      "deepseek_v2",   "deepseek_v3",       "deepseek_v32", "deepseek_v4",        "kimi_k2",
      "glm4_moe",      "glm4_moe_lite",     "glm_moe_dsa",  "qwen2_moe",          "qwen3_moe",
      "qwen3_next",    "qwen3_vl_moe_text", "minimax_m2",   "minimax_m3_vl_text", "step3p5",
      "mimo_v2_flash", "qwen3_5_moe_text"};
  const std::optional<DType> format = batched_expert_format(server);
  if (!format || sizes.top_k > kMostLowLatencyChoices ||
      !is_compiled_for(server.layout.ep, {2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160}) ||
      !is_compiled_for(sizes.width, {2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192}) ||
      listed_type(server.graph, families).empty())
    return TokenExchange::Gather;
  // Its experts in NVFP4 read only the layout that the low-latency kernels write.
  return format == DType::Nvfp4 ? TokenExchange::DeepEpLowLatency : TokenExchange::DeepEp;
}

TokenExchange trtllm_exchange(const Plan& server, const RoutedSizes& sizes) {
  constexpr int kMostOneSidedRanks = 64;
  const int ranks = server.layout.ep;
  if (experts_share_nvlink(server))
    return ranks <= kMostOneSidedRanks && is_compiled_for(sizes.top_k, {1, 2, 4, 6, 8, 10, 16, 22})
               ? TokenExchange::OneSided
               : TokenExchange::Gather;
  // A server has one method for all iterations, and graphs cannot hold the normal kernels here.
  return host_size(server.cluster) == kDeepEpNodeRanks &&
                 is_compiled_for(ranks, {16, 32, 64, 128}) &&
                 is_compiled_for(sizes.width, {2048, 2560, 4096, 5120, 6144, 7168}) &&
                 sizes.top_k <= kMostLowLatencyChoices
             ? TokenExchange::DeepEpLowLatency
             : TokenExchange::Gather;
}

bool has_low_latency_kernels(TokenExchange exchange) {
  return exchange == TokenExchange::DeepEp || exchange == TokenExchange::DeepEpLowLatency;
}

std::int64_t decode_step_tokens(const EngineLimits& limits, const Speculation& speculation) {
  return std::int64_t{limits.sequences} * (1 + speculation.draft_tokens);
}

/// DeepEP 2 has one buffer for both ways, with these rows for each token of a rank.
std::int64_t elastic_buffer_rows(const Plan& server, std::int64_t top_k) {
  const int ranks = server.layout.ep;
  if (experts_share_nvlink(server)) return ranks;
  const std::int64_t domains = ceil_div(ranks, server.cluster.links[0].devices);
  return std::max(ranks + domains + 1, top_k * ((2 * domains) + 1));
}

}  // namespace

bool experts_share_nvlink(const Plan& server) {
  return has_nvlink(server.cluster) && server.layout.ep <= server.cluster.links[0].devices;
}

std::optional<DType> batched_expert_format(const Plan& server) {
  constexpr std::int64_t kBlockSide = 128;
  const Graph& graph = server.graph;
  const int matrix = routed_sizes(graph).matrix;
  if (matrix < 0) return std::nullopt;
  const WeightStorage storage = weight_storage(server, matrix);
  if (storage.packed_bits == 0) return DType::Bf16;
  if (storage.gemm_dtype == DType::Nvfp4) return DType::Nvfp4;
  const std::optional<Quantisation>& stored = graph.tensors[matrix].quantised;
  if (stored && stored->method == "fp8" && stored->block_rows == kBlockSide &&
      storage.gemm_dtype == DType::Fp8)
    return DType::Fp8;
  return std::nullopt;
}

TokenExchange token_exchange(const Plan& server) {
  const Layout& layout = server.layout;
  // Their buffers are sized by an engine's limits, which a static batch does not plan.
  if (!inference_of(server.workload).is_under_load) return TokenExchange::Gather;
  // All of these kernels return their results in bf16.
  if (layout.ep == 1 || layout.tp() > 1 || layout.expert_tp > 1 ||
      server.target->traits.dispatcher != Dispatcher::DeepEp ||
      server.workload.dtype != DType::Bf16 || !has_exchange_links(server))
    return TokenExchange::Gather;
  const RoutedSizes sizes = routed_sizes(server.graph);
  // An engine finds a token's adapter by its place among the gathered tokens.
  if (sizes.matrix < 0 || layout.ep <= sizes.top_k ||
      std::ranges::any_of(server.graph.tensors, &Tensor::is_adapter))
    return TokenExchange::Gather;
  switch (engine_of(server.target)) {
    case Engine::Sglang: return sglang_exchange(server, sizes);
    case Engine::Trtllm: return trtllm_exchange(server, sizes);
    case Engine::Vllm: break;
  }
  return vllm_exchange(server, sizes);
}

std::int64_t low_latency_tokens(const Plan& server, const EngineLimits& limits,
                                const Speculation& speculation) {
  // With a larger budget, a server is accepted only in a role that keeps its prompts out of them.
  const bool holds_prompts = token_exchange(server) == TokenExchange::DeepEpLowLatency &&
                             limits.batched_tokens <= kMostLowLatencyTokens;
  const std::int64_t steps =
      std::min(decode_step_tokens(limits, speculation), kMostLowLatencyTokens);
  return round_up(std::max(steps, holds_prompts ? limits.batched_tokens : 0), std::int64_t{4});
}

double exchange_buffer_bytes(const Plan& server, const EngineLimits& limits,
                             const Speculation& speculation) {
  const TokenExchange exchange = token_exchange(server);
  if (exchange == TokenExchange::Gather) return 0;
  const RoutedSizes sizes = routed_sizes(server.graph);
  // Sending and receiving have two buffers each, in which any expert could get all tokens.
  std::int64_t rows = 4 * sizes.experts * low_latency_tokens(server, limits, speculation);
  if (exchange == TokenExchange::DeepEp2)
    rows = elastic_buffer_rows(server, sizes.top_k) * limits.batched_tokens;
  if (exchange == TokenExchange::OneSided) rows = 2 * limits.batched_tokens * server.layout.ep;
  return static_cast<double>(rows) *
         static_cast<double>(sizes.width * bytes_per_element(DType::Bf16));
}

double routed_tokens(const Plan& server, const EngineLimits& limits,
                     const Speculation& speculation) {
  constexpr double kPieceTokens = 32768;  // the experts read more tokens than this in pieces
  const auto own = static_cast<double>(limits.batched_tokens);
  if (!has_low_latency_kernels(token_exchange(server)))
    return std::min(own * server.layout.dp, std::max(own, kPieceTokens));
  // The normal kernels deliver only the rows that a rank's experts read, and the low-latency ones
  // leave each expert room for every token.
  const RoutedSizes sizes = routed_sizes(server.graph);
  const std::int64_t rows = sizes.experts * low_latency_tokens(server, limits, speculation);
  return std::max(own, static_cast<double>(rows) / static_cast<double>(sizes.top_k));
}

EngineLimits within_exchange(const Plan& server, EngineLimits limits) {
  constexpr int kUsualCap = 256;
  constexpr std::int64_t kUsualBudget = 512;
  const TokenExchange exchange = token_exchange(server);
  if (has_low_latency_kernels(exchange)) limits.sequences = std::min(limits.sequences, kUsualCap);
  if (exchange == TokenExchange::DeepEpLowLatency)
    limits.batched_tokens = std::min(limits.batched_tokens, kUsualBudget);
  return limits;
}

std::string exchange_obstacle(const Pool& pool, PoolRole role, const Speculation& speculation) {
  const TokenExchange exchange = token_exchange(pool.server);
  if (!has_low_latency_kernels(exchange)) return "";
  const auto too_many = [](const char* limit, std::int64_t tokens) {
    return fmt::format(
        "DeepEP's low-latency kernels take at most {} tokens from a rank, and {} allows {}",
        kMostLowLatencyTokens, limit, tokens);
  };
  const std::int64_t steps = decode_step_tokens(pool.limits, speculation);
  if (role != PoolRole::Prefill && steps > kMostLowLatencyTokens)
    return too_many("max_sequences", steps);
  const bool reads_prompts =
      role == PoolRole::Both ||
      (role == PoolRole::Prefill && engine_of(pool.server.target) == Engine::Sglang);
  if (exchange == TokenExchange::DeepEpLowLatency && reads_prompts &&
      pool.limits.batched_tokens > kMostLowLatencyTokens)
    return too_many("max_batched_tokens", pool.limits.batched_tokens);
  return "";
}

}  // namespace tp_plan
