#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/arithmetic.hpp"
#include "exports/exporters.hpp"
#include "exports/python_source.hpp"
#include "exports/retarget.hpp"
#include "exports/shell.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/module_rules.hpp"
#include "planner/target_rules.hpp"

// A plan of a traced module, for `tp_plan.parallelize`: what becomes of each parameter and layer.

namespace tp_plan {
namespace {

constexpr int kPytorchFormatVersion = 1;

void check_pytorch_workload(const ExportWorkload& request) {
  if (request.graph.module.empty())
    throw Obstacle("the model was not traced; give it what tp_plan.trace makes of your module");
  if (std::ranges::any_of(request.graph.tensors, &Tensor::is_adapter))
    throw Obstacle("the module lacks the plan's adapters; add them to it before you trace it");
  if (request.workload.quantised || request.workload.dtype == DType::Fp16)
    throw Obstacle("it computes in bf16 or fp32", {.dtype = DType::Bf16});
}

Plan adopt_for_pytorch(const Plan& plan, const SharedTarget& target) {
  Plan moved = plan;
  moved.target = target;
  if (plan.target->name != target->name) {
    // Each of these is replaced by the nearest choice of FSDP that needs no more memory.
    if (moved.layout.zero == 1) moved.layout.zero = 2;
    for (Chunk& chunk : moved.layout.chunks) chunk.full += std::exchange(chunk.selective, 0);
    const std::string fault =
        layout_obstacle(plan.graph, moved.platform(), plan.workload, moved.layout, false);
    if (!fault.empty()) throw Obstacle(fault);
    Layout layout = moved.layout;
    Plan own = usual_splits(moved, /*sequence_parallel=*/false);
    layout.tp_axes = own.layout.tp_axes;
    moved = with_layout(std::move(own), plan.cluster, plan.workload, std::move(layout));
  }
  for (const std::string& fault : {target_refusal(moved), module_obstacle(moved)}) {
    if (!fault.empty()) throw Obstacle(fault);
  }
  return moved;
}

/// Null if the stored tensor stays whole, and is used so.
Json treatment_of(const std::vector<int>& pieces, const ModuleRules& rules, const Plan& plan) {
  const Graph& graph = plan.graph;
  const auto wanted = [&](int piece) {
    const Use use = graph.tensors[piece].uses[0];
    return wanted_placement(graph, use, plan.strategies[use.op].back());
  };
  if (wanted(pieces[0]).kind == PlacementKind::Identical) return {};
  const bool is_split =
      plan.tensor_shardings[pieces[0]].sharding.back().kind == PlacementKind::Split;
  std::map<std::int64_t, Json> ranges;
  int dim = 0;
  bool gathers = false;
  for (const int piece : pieces) {
    const Placement own = wanted(piece);
    const StoredSplit split = own.kind == PlacementKind::Split
                                  ? rules.split_of(piece, own.dim).value_or(StoredSplit{})
                                  : StoredSplit{};
    const StoredRange range = rules.range_of(piece).value_or(StoredRange{});
    dim = is_split ? split.dim : range.dim;
    const std::int64_t whole = graph.checkpoint_view(piece).stored_shape[dim];
    ranges[is_split ? 0 : range.start] = {is_split ? whole : range.size, split.period};
    for (const Use use : graph.tensors[piece].uses) {
      const Operator& op = graph.ops[use.op];
      gathers =
          gathers ||
          (output_sharding(op.rule, plan.strategies[use.op]).back().kind == PlacementKind::Split &&
           plan.tensor_shardings[op.output].sharding.back().kind == PlacementKind::Identical &&
           use.input == op.rule.weight);
    }
  }
  Json list = Json::array();
  for (const auto& [start, range] : ranges) list.push_back(range);
  Json treatment = {{"shape", Json::array()},
                    {"stored", is_split ? "split" : "whole"},
                    {"dim", dim},
                    {"pieces", std::move(list)}};
  for (const std::int64_t size : graph.checkpoint_view(pieces[0]).stored_shape)
    treatment["shape"].push_back(size);
  // The result of each piece is gathered by itself.
  if (gathers) treatment["gathers"] = pieces.size();
  return treatment;
}

Json parameters_json(const Plan& plan) {
  Json parameters = Json::object();
  if (plan.layout.tp() == 1) return parameters;
  const Graph& graph = plan.graph;
  const ModuleRules rules(graph, plan.layout.tp());
  for (const std::vector<int>& pieces : rules.stored_tensors()) {
    const Json treatment = treatment_of(pieces, rules, plan);
    if (treatment.is_null()) continue;
    const CheckpointView view = graph.checkpoint_view(pieces[0]);
    const int block = graph.tensors[pieces[0]].block;
    if (block < 0) parameters[view.name] = treatment;
    for (const LayerRun& run : graph.layers) {
      for (int i = 0; run.block == block && i < run.count; ++i)
        parameters[view.name_at(run.first_layer + i)] = treatment;
    }
  }
  return parameters;
}

Json layers_json(const Plan& plan) {
  Json layers = Json::array();
  const std::vector<Segment> segments = segments_of(plan.graph, plan.layout.chunks)[0];
  for (const Segment& segment : segments) {
    const std::string& module = plan.graph.blocks[segment.run.block].module;
    const bool is_unit = std::ranges::any_of(plan.graph.tensors, [&](const Tensor& tensor) {
      return tensor.role == TensorRole::Parameter && tensor.block == segment.run.block;
    });
    for (int i = 0; i < segment.run.count && !module.empty(); ++i)
      layers.push_back(
          {{"module", replace_all(module, "{layer}", std::to_string(segment.run.first_layer + i))},
           {"unit", is_unit},
           {"recompute", segment.recompute == Recompute::Full}});
  }
  return layers;
}

/// The collectives that were priced for one micro-batch.
Json collectives_json(const Plan& plan) {
  const Program program = lower(plan);
  std::map<std::string, std::int64_t> counts;
  for (const CountedInstruction& counted : counted_instructions(program.stage_programs[0])) {
    if (const auto* collective = std::get_if<Collective>(&counted.instruction->action))
      counts[std::string(name_of(collective->kind))] += counted.calls / plan.layout.micro_batches;
  }
  return counts;
}

Launch pytorch_launch(const Export& request) {
  const Plan& plan = request.plan;
  const Layout& layout = plan.layout;
  const Json config = {{"format", "pytorch"},
                       {"format_version", kPytorchFormatVersion},
                       {"module", plan.graph.module},
                       {"parameter_count", parameter_count(plan.graph)},
                       {"dp", layout.dp},
                       {"tp", layout.tp()},
                       {"zero", layout.zero},
                       {"zero_group", layout.zero > 0 ? layout.zero_shards : 1},
                       {"dtype", name_of(plan.workload.dtype)},
                       {"micro_batch", plan.micro_batch()},
                       {"micro_batches", layout.micro_batches},
                       {"collectives", collectives_json(plan)},
                       {"layers", layers_json(plan)},
                       {"parameters", parameters_json(plan)}};
  const Hosts hosts(plan.cluster, plan.cluster.devices);
  Launch launch{json_text(config),
                torchrun(hosts) + " train.py",
                {fmt::format("train.py stands for your own script, which makes the module, calls "
                             "tp_plan.parallelize(module, {}), and then makes the optimizer.",
                             python_string(request.file)),
                 fmt::format("In a step, each of the {} replicas takes {} × {} samples. Ranks with "
                             "the same rank // {} are one replica, and need the same samples.",
                             layout.dp, layout.micro_batches, plan.micro_batch(), layout.tp())},
                std::make_shared<const Json>(Json{{"config", config}})};
  if (hosts.count > 1) launch.steps.push_back(hosts.instructions());
  return launch;
}

}  // namespace

Exporter pytorch_exporter() {
  return {"pytorch", "pytorch.json", check_pytorch_workload, pytorch_launch, adopt_for_pytorch};
}

}  // namespace tp_plan
