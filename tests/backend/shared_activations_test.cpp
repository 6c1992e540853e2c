#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/arithmetic.hpp"
#include "models/fine_tuning.hpp"
#include "models/inference.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/plan_file.hpp"
#include "planner/search/search.hpp"
#include "support/random_plan.hpp"

namespace tp_plan::testing {
namespace {

/// Every layer reads the embedding. Two layers each make a memory, which the layers after them
/// read.
Json sharing_model() {
  return Json::parse(R"({"dims": {"vocab": 11, "hidden": 6},
    "inputs": {"tokens": {"kind": "tokens", "dims": ["seq", "batch"]},
               "labels": {"kind": "next_tokens", "dims": ["seq", "batch"]}},
    "blocks": {
      "stem": {"parameters": {"table": {"dims": ["vocab", "hidden"], "checkpoint": "table"}},
               "ops": [{"name": "x", "op": "embedding", "inputs": ["tokens", "table"]},
                       {"name": "embedded", "op": "share", "inputs": ["x"]}]},
      "writer": {"parameters": {"m": {"dims": ["hidden", "hidden"], "checkpoint": "m{layer}"}},
                 "ops": [{"name": "h", "op": "linear", "inputs": ["input", "m"]},
                         {"name": "memory", "op": "share", "inputs": ["h"]},
                         {"name": "y", "op": "add", "inputs": ["input", "h"]}]},
      "reader": {"parameters": {"r": {"dims": ["hidden", "hidden"], "checkpoint": "r{layer}"}},
                 "ops": [{"name": "h", "op": "linear", "inputs": ["input", "r"]},
                         {"name": "g", "op": "activation", "function": "tanh", "inputs": ["h", "memory"]},
                         {"name": "y", "op": "add", "inputs": ["g", "embedded"]}]},
      "head": {"parameters": {"w": {"dims": ["vocab", "hidden"], "checkpoint": "w"}},
               "ops": [{"name": "logits", "op": "linear", "inputs": ["input", "w"]},
                       {"name": "loss", "op": "cross_entropy", "inputs": ["logits", "labels"]}]}},
    "layers": [{"block": "stem"}, {"block": "writer"}, {"block": "reader", "repeat": 2},
               {"block": "writer"}, {"block": "reader", "repeat": 2}, {"block": "head"}]})");
}

/// The same network written out as one block, in which nothing needs to be shared.
Json flat_model() {
  Json model = sharing_model();
  model.erase("blocks");
  model.erase("layers");
  const auto parameter = [&](const std::string& name, const char* rows) {
    model["parameters"][name] = {{"dims", Words{rows, "hidden"}}, {"checkpoint", name}};
    return name;
  };
  const auto op = [&](const char* kind, const Words& inputs) {
    const std::string name = fmt::format("t{}", model["ops"].size());
    model["ops"].push_back({{"name", name}, {"op", kind}, {"inputs", inputs}});
    if (std::string_view(kind) == "activation") model["ops"].back()["function"] = "tanh";
    return name;
  };
  const std::string embedded = op("embedding", {"tokens", parameter("table", "vocab")});
  std::string x = embedded;
  for (const int turn : {0, 1}) {
    const std::string memory = op("linear", {x, parameter(fmt::format("m{}", turn), "hidden")});
    x = op("add", {x, memory});
    for (const int layer : {2 * turn, (2 * turn) + 1}) {
      const std::string h = op("linear", {x, parameter(fmt::format("r{}", layer), "hidden")});
      x = op("add", {op("activation", {h, memory}), embedded});
    }
  }
  op("cross_entropy", {op("linear", {x, parameter("w", "vocab")}), "labels"});
  return model;
}

TEST_CASE("layers that share tensors compute what one flat block does") {
  const auto dump_of = [](const Json& model, const Layout& layout) {
    return first_step(HandPlan(graph_from(model.dump()), layout, 4, 5).plan);
  };
  const HostTensors flat = dump_of(flat_model(), {.tp_axes = {}});
  const HostTensors layered =
      dump_of(sharing_model(),
              {.tp_axes = {}, .micro_batches = 2, .pp = 4, .chunks = {{1}, {2}, {4}, {1}}});
  for (const char* name : {"loss", "grad.table", "grad.m0", "grad.m1", "grad.r0", "grad.r3"}) {
    INFO(name);
    check_values(layered.at(name), flat.at(name).values);
  }
}

TEST_CASE("shared tensors cross stages under every schedule, sharding and kind of fine-tuning") {
  const Graph graph = graph_from(sharing_model().dump());
  const std::vector graphs = {graph, fine_tuned(graph, {.lora_rank = 2}, "model"),
                              fine_tuned(graph, {{"stem", "reader"}}, "model")};
  for (unsigned seed = 0; seed < 72; ++seed) {
    Layout layout{.dp = 2,
                  .tp_axes = {2},
                  .micro_batches = 4,
                  .pp = 2,
                  .schedule = static_cast<Schedule>(seed % kEnumSize<Schedule>)};
    const int full = static_cast<int>(seed / 6 % 2);
    layout.chunks = layout.interleaves() || layout.folds()
                        ? std::vector<Chunk>{{2, full}, {1}, {3, 2 * full}, {2}}
                        : std::vector<Chunk>{{3, full}, {5, 3 * full}};
    if (seed % 5 == 0) layout = {.dp = 2, .tp_axes = {2}, .micro_batches = 4};
    layout.zero = static_cast<int>(seed / 12 % 4);
    layout.zero_shards = layout.zero > 0 ? 2 : 1;
    Plan plan = randomly_sharded({graphs[(seed + (seed / 6)) % graphs.size()], layout, 8, 6}, seed);
    if ((seed + (seed / 18)) % 2 == 0) plan = for_gpus(plan);
    INFO("seed ", seed, ": ", describe_layout(plan));
    const Simulation simulation =
        simulate(lower(read_plan({plan_json(plan), "plan.json"})), plan.platform());
    REQUIRE_MESSAGE(!simulation.finding, simulation.finding->message);
    check_matches_unsharded(plan);
  }
}

TEST_CASE("shared tensors cross stages in inference") {
  const Graph graph = graph_from(sharing_model().dump());
  for (unsigned seed = 0; seed < 4; ++seed)
    check_matches_unsharded(random_serving_plan(
        graph, {.tp_axes = {2}, .micro_batches = 2, .pp = 3, .chunks = {{2}, {3}, {3}}}, 4, seed));
}

TEST_CASE("the search plans a model that shares tensors") {
  const Plan hand =
      for_gpus(HandPlan(graph_from(sharing_model().dump()), {.tp_axes = {4}}, 8, 8).plan);
  const SearchResult found =
      search({hand.graph, hand.cluster, {}, hand.workload, {.tp = 2, .pp = 2}});
  check_matches_unsharded(found.ranked.at(0).plan);
}

TEST_CASE("a share at the end of a graph without a loss does not hide its result") {
  const std::string model = R"({"dims": {"hidden": 6},
    "inputs": {"x": {"dims": ["seq", "batch", "hidden"]}},
    "parameters": {"w": {"dims": ["hidden", "hidden"]}},
    "ops": [{"name": "h", "op": "linear", "inputs": ["x", "w"]},
            {"name": "y", "op": "add", "inputs": ["h", "x"]},
            {"name": "kept", "op": "share", "inputs": ["h"]}]})";
  check_refused([&] { graph_from(model); }, {"'y' is never used"});
}

TEST_CASE("what cannot be shared is refused") {
  Json repeated = sharing_model();
  repeated["layers"][1]["repeat"] = 2;
  check_refused([&] { graph_from(repeated.dump()); },
                {"shared by a layer that is repeated", "entry of its own"});
  Json early = sharing_model();
  std::swap(early["layers"][1], early["layers"][2]);
  check_refused([&] { graph_from(early.dump()); }, {"no tensor is called 'memory'"});
  Json in_head = sharing_model();
  in_head["blocks"]["head"]["ops"][0]["inputs"][0] = "mixed";
  in_head["blocks"]["head"]["ops"].push_back(
      {{"name", "mixed"}, {"op", "add"}, {"inputs", Words{"input", "memory"}}});
  check_refused([&] { for_inference(graph_from(in_head.dump()), "a test"); },
                {"writer.memory is read in the last block"});
}

}  // namespace
}  // namespace tp_plan::testing
