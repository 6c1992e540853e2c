#include <fmt/format.h>

#include "commands/common/explanation.hpp"
#include "commands/common/table.hpp"
#include "commands/plan/text.hpp"

namespace tp_plan {
namespace {

void add_exchanges(Table& table, const std::string& subject,
                   const std::vector<Exchange>& exchanges) {
  for (const Exchange& exchange : exchanges) {
    if (exchange.pass == Pass::Prefill) continue;
    table.add_line(fmt::format(
        "      {} {} over {}, {}{}{}", exchange.phase == Phase::Forward ? "↓" : "↑", exchange.kind,
        exchange.over, exchange.calls > 1 ? fmt::format("{} × ", exchange.calls) : "",
        format_bytes(exchange.bytes), subject));
  }
}

}  // namespace

std::string operators_text(const Plan& plan) {
  if (plan.layout.mesh().size() == 1) return "";
  Table table("<<<");
  for (const BlockLines& block : explain(plan)) {
    table.add_line(fmt::format("{} × {}", block.name, block.layers));
    for (const OperatorLine& line : block.operators) {
      for (const auto& [input, exchanges] : line.before)
        add_exchanges(table, fmt::format(" ({} for {})", input, line.name), exchanges);
      table.add({"  " + line.name, line.strategy, line.output});
      add_exchanges(table, "", line.after);
    }
  }
  if (!plan.workload.inference)
    table.add_line(plan.layout.pp > 1 ? "in a step, on the first stage" : "in a step");
  for (const Exchange& exchange : other_traffic(plan)) {
    table.add_line(fmt::format("        {} over {}, {} in {}", exchange.kind, exchange.over,
                               format_bytes(exchange.bytes), counted(exchange.calls, "call")));
  }
  std::vector<std::string> axes;
  for (const MeshAxis& axis : plan.layout.mesh().axes)
    axes.push_back(fmt::format("{}={}", axis.name, axis.size));
  return fmt::format("\nOperators and their outputs on the mesh {} ({})\n{}", join(axes, " "),
                     plan.workload.inference ? "↓ in a decode step" : "↓ forward, ↑ backward",
                     table.text());
}

}  // namespace tp_plan
