#include "commands/report/block_graphs.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "commands/common/explanation.hpp"
#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

void add_collectives(const std::vector<Exchange>& exchanges, const std::string& input, Json& list) {
  for (const Exchange& exchange : exchanges) {
    if (exchange.pass == Pass::Prefill) continue;
    list.push_back({{"forward", exchange.phase == Phase::Forward},
                    {"kind", exchange.kind},
                    {"over", exchange.over},
                    {"bytes", exchange.bytes},
                    {"calls", exchange.calls},
                    {"input", input}});
  }
}

Json node_json(const Graph& graph, const Block& block, int position, const OperatorLine& line) {
  Json inputs = Json::array();  // positions in the block, and -1 for the block's own input
  for (const int tensor : graph.ops[block.ops[position]].inputs) {
    const auto producer =
        std::ranges::find(block.ops, tensor, [&](int op) { return graph.ops[op].output; });
    if (producer != block.ops.end()) inputs.push_back(producer - block.ops.begin());
    if (tensor == block.input) inputs.push_back(-1);
  }
  Json collectives = Json::array();
  for (const auto& [input, exchanges] : line.before) add_collectives(exchanges, input, collectives);
  add_collectives(line.after, "", collectives);
  return {{"name", line.name},     {"kind", name_of(line.kind)}, {"strategy", line.strategy},
          {"output", line.output}, {"inputs", inputs},           {"collectives", collectives}};
}

}  // namespace

Json block_graphs(const Plan& plan) {
  const Graph& graph = plan.graph;
  const std::vector<BlockLines> explained = explain(plan);
  const std::vector<int> order = graph.blocks_in_order();
  Json blocks = Json::array();
  for (int index = 0; index < length(order); ++index) {
    const BlockLines& lines = explained[index];
    Json nodes = Json::array();
    for (int position = 0; position < length(lines.operators); ++position)
      nodes.push_back(
          node_json(graph, graph.blocks[order[index]], position, lines.operators[position]));
    blocks.push_back({{"name", lines.name}, {"layers", lines.layers}, {"operators", nodes}});
  }
  std::vector<std::string> axes;
  for (const MeshAxis& axis : plan.layout.mesh().axes)
    axes.push_back(fmt::format("{}={}", axis.name, axis.size));
  Json once = Json::array();
  add_collectives(other_traffic(plan), "", once);
  return {{"mesh", join(axes, " ")}, {"blocks", blocks}, {"once_a_step", once}};
}

}  // namespace tp_plan
