#pragma once

#include <string>
#include <vector>

#include "exports/exporters.hpp"
#include "exports/shell.hpp"
#include "planner/serving/pool_rules.hpp"

// What each engine adds to the script of a deployment. Their commands read these shell variables:
//   $model        the checkpoint
//   $host, $port  the address to listen on
//   $work         a folder for configs, which goes when the script ends
// A server that has company, or several nodes, also gets these:
//   $head, $rank  the address of its first node, and this node's number among its nodes
//   $first        its first GPU's number on that node

namespace tp_plan {

/// One server of a pool.
struct ServerRequest {
  const Plan& plan;
  const ModelFacts& model;
  EngineLimits limits;
  std::int64_t longest_request = 0;
  Speculation speculation{};
  PoolRole role = PoolRole::Both;
  bool reuses_prefixes = false;
  int nodes = 1;

  /// Whether it drafts with the checkpoint's own layers of multi-token prediction. Otherwise it
  /// takes an EAGLE-3 head from $DRAFT_MODEL.
  [[nodiscard]] bool has_own_drafts() const;
};

constexpr const char* kDraftModel = R"("${DRAFT_MODEL:?set it to an EAGLE-3 head for this model}")";

/// What DeepEP's first version needs between nodes.
constexpr const char* kIbgdaDriver = "NVIDIA's driver with IBGDA enabled";

struct ServerAddress {
  ServerPlace place;
  std::string address;  // HOST:PORT, as shell text between double quotes
};

struct EngineLauncher {
  /// Whether the plan is for a checkpoint in its dtype, which the engine cannot make as it loads.
  bool (*needs_other_checkpoint)(const Plan& plan, const ModelFacts& model);
  Script (*server)(const ServerRequest& request);
  /// A round-robin router. It separates prefill from decoding if any server is of a prefill pool.
  Script (*router)(const std::vector<ServerAddress>& servers);
};

EngineLauncher vllm_launcher();
EngineLauncher sglang_launcher();
EngineLauncher trtllm_launcher();

/// How long a router waits for servers that are still loading their weights.
constexpr int kStartSeconds = 3600;

/// A command that writes these lines, which are shell words, to a file in $work.
std::string file_writer(const std::string& name, const std::vector<std::string>& lines);

bool has_prefill_pool(const std::vector<ServerAddress>& servers);

/// The addresses as the routers of vLLM and of SGLang take them. `bootstrap_port` is that of a
/// prefill server on a node's first GPU, or 0 if those have none.
std::string router_urls(const std::vector<ServerAddress>& servers, int bootstrap_port);

}  // namespace tp_plan
