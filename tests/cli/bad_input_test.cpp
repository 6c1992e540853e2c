#include <cmath>
#include <fstream>

#include "support/command.hpp"

namespace tp_plan::testing {
namespace {

void check_wrong(const Words& words, const Words& parts) {
  const Reply reply = command(words);
  CHECK(reply.status == 2);
  CHECK(reply.out.empty());
  check_holds(reply.err, parts);
}

const std::string kPlan = source_path("tests/formats/v1/plan.json");

TEST_CASE("wrong arguments") {
  check_wrong({"paln"}, {"did you mean 'plan'"});
  check_wrong({"plan", "gpt2"}, {"--cluster"});
  check_wrong({"plan", "lama-3-8b", "--cluster", "h100:8"}, {"did you mean 'llama-3-8b'"});
  const auto with_flags = [](const Words& flags, const Words& parts) {
    Words words = {"plan", "gpt2", "--cluster", "h100:8"};
    words.insert(words.end(), flags.begin(), flags.end());
    check_wrong(words, parts);
  };
  with_flags({"--tp", "1.5"}, {"--tp", "whole number"});
  with_flags({"--tp", "4", "--dp", "4"}, {"--dp 4", "8 devices"});
  // GPUs may stay idle, but every CPU rank is used.
  const auto on_ranks = [](const std::string& line, const Words& parts) {
    check_wrong(split("plan --cluster cpu:8 " + line, ' '), parts);
  };
  on_ranks("gpt2 --tp 2 --dp 2 --pp 1", {"--dp 2", "8 devices"});
  on_ranks("gpt2 --schedule interleaved --global-batch 7", {"no pipeline suits"});
  on_ranks("gpt2 --cp 3", {"--cp 3", "8 devices"});
  on_ranks("mixtral-8x7b --ep 3", {"--ep 3", "does not divide"});
  with_flags({"--seq-len", "2048"}, {"--seq-len", "1024"});
  with_flags({"--dp", "8", "--global-batch", "4"}, {"--global-batch 4", "multiple of 8"});
  with_flags({"--micro-batch", "2", "--global-batch", "1"}, {"--micro-batch 2 is more"});
  with_flags({"--cp", "9"}, {"--cp 9", "8 devices"});
  with_flags({"--cp", "4", "--cp-exchange", "ring", "--seq-len", "100"},
             {"--cp 4", "multiple of 8"});
  with_flags({"--freeze", "decodr"}, {"--freeze decodr", "names nothing"});
  with_flags({"--freeze", "*"}, {"nothing to train"});
  with_flags({"--lora-on", "q"}, {"add --lora-rank"});
  with_flags({"--lora-rank", "4", "--lora-on", "mlp_norm"}, {"--lora-on mlp_norm"});
  with_flags({"--expert-imbalance", "0.5"}, {"--expert-imbalance"});
  check_wrong({"plan", "mixtral-8x7b", "--cluster", "h100:16", "--ep", "16"},
              {"--ep 16", "8 experts"});
  with_flags({"--pp", "4", "--virtual-stages", "4"}, {"--pp 4", "16 chunks", "14 layers"});
  with_flags({"--schedule", "gpipe", "--virtual-stages", "2"},
             {"--schedule gpipe", "--virtual-stages 2"});
  with_flags({"--dtype", "int8"}, {"--dtype", "int8"});
  with_flags({"-o", "/no/such/folder/plan.json"}, {"/no/such/folder/plan.json"});
}

TEST_CASE("malformed models and clusters") {
  const Scratch scratch;
  check_wrong({"inspect", scratch.file("m.json", R"({"model_type": "gpt2", "n_layer": "twelve"})")},
              {"m.json: n_layer"});
  check_wrong({"inspect", scratch.file("m.json", "")}, {"m.json: is not valid JSON"});
  check_wrong({"inspect", scratch.file("m.json", "[]")}, {"m.json", "an object"});
  check_wrong({"inspect", scratch.file("m.json", R"({"hidden_size": 8})")}, {"model_type"});
  check_wrong({"inspect", scratch.path()}, {"config.json: no such file"});
  check_wrong({"inspect", source_path("tests/formats/v1/stats.json")}, {"format", "stats file"});
  check_wrong(
      {"plan", "gpt2", "--cluster", scratch.file("c.json", R"({"preset": "h100", "devcies": 8})")},
      {"c.json: devcies", "'devices'"});
}

TEST_CASE("malformed plans") {
  const Scratch scratch;
  const auto with = [&](const std::string& pointer, const Json& value, const Words& parts) {
    Json plan = JsonNode::load(kPlan).value();
    plan[Json::json_pointer(pointer)] = value;
    check_wrong({"simulate", scratch.file("p.json", plan.dump())}, parts);
  };
  with("/format_version", 99, {"p.json: format_version", "upgrade"});
  with("/layout/tp", 8, {"layout.tp", "contradicts"});
  with("/layout/dp", 3, {"layout", "cluster.devices"});
  with("/layout/micro_batches", 3, {"layout.micro_batches"});
  with("/workload/seq_len", 0, {"workload.seq_len"});
  with("/strategies/decoder.attention/1", "seq", {"strategies.decoder.attention[1]"});
  with("/strategies/decoder.q", nullptr, {"strategies.decoder.q: is missing"});
  with("/shardings/decoder.q.weight/1", "partial", {"shardings.decoder.q.weight[1]"});
  with("/shardings/head.input/1", "single", {"shardings.head.input", "differs"});
  with("/cluster/device/memory", 80, {"cluster.device.memory"});
  with("/model/dims/hidden", -4, {"model.dims.hidden"});
  check_wrong({"run", source_path("examples/mlp.json")}, {"format", "graph file"});
}

TEST_CASE("no damage to one field of a plan, stats, cluster or graph file gets past the readers") {
  const Scratch scratch;
  const std::string damaged = scratch.path("damaged.json");
  const std::map<std::string, Words> readers = {
      {"plan", {"simulate", damaged}},
      {"stats", {"compare", kPlan, damaged}},
      {"cluster", {"simulate", kPlan, "--cluster", damaged}},
      {"graph", {"plan", damaged, "--cluster", "cpu:1"}}};
  const std::vector<Json> wrong_values = {nullptr, 0, -1, 1e300, "seq", Json::array(), 3, true};
  std::size_t turn = 0;
  for (const auto& [format, words] : readers) {
    const Json sound = JsonNode::load(source_path("tests/formats/v1/" + format + ".json")).value();
    const Json leaves = sound.flatten();
    for (const auto& leaf : leaves.items()) {
      Json changed = sound;
      changed[Json::json_pointer(leaf.key())] = wrong_values[turn++ % wrong_values.size()];
      std::ofstream(damaged) << changed;
      const Reply reply = command(words);
      CHECK_MESSAGE((reply.status == 0 ||
                     (reply.status == 2 && reply.err.find("damaged.json") != std::string::npos)),
                    format, leaf.key(), ": ", reply.err);
    }
  }
}

TEST_CASE("malformed tokens") {
  const Scratch scratch;
  const auto with = [&](const std::string& tokens, const Words& parts) {
    check_wrong({"run", kPlan, "--tokens", scratch.file("t.json", tokens)}, parts);
  };
  with("[[1, 2]]", {"t.json", "1 sequences", "global batch is 4"});
  with("[[1, 2], [1, 2], [1, 2], [1, 99]]", {"t.json: [3][1]", "0 to 30"});
  with("[[1], [1], [1], []]", {"t.json: [3]"});
  with("[[1], [1], [1], [1]]", {"successor"});
}

TEST_CASE("malformed checkpoints") {
  const Scratch scratch;
  const std::string graph =
      scratch.file("g.json", R"({"dims": {"n": 2}, "inputs": {"x": {"dims": ["batch", "n"]}},
      "parameters": {"w": {"dims": ["n"]}}, "ops": [{"name": "y", "op": "add", "inputs": ["x", "w"]}]})");
  json_of({"plan", graph, "--cluster", "cpu:1", "-o", scratch.path("p.json")});
  const Words run = {"run", scratch.path("p.json"), "--weights", scratch.path()};
  const auto with_file = [&](const std::string& bytes, const Words& parts) {
    std::ignore = scratch.file("model.safetensors", bytes);
    check_wrong(run, parts);
  };
  const auto with = [&](const std::string& header, const Words& parts) {
    with_file(
        static_cast<char>(header.size()) + std::string(7, '\0') + header + std::string(8, '\0'),
        parts);
  };
  check_wrong(run, {"model.safetensors"});
  std::ignore = scratch.file("model.safetensors.index.json",
                             R"({"weight_map": {"w": "part-2.safetensors"}})");
  check_wrong(run, {"weight_map.w", "part-2.safetensors"});
  check_wrong(run + Words{"-o", scratch.file("part-2.safetensors", "")}, {"also an input"});
  with(R"({"v": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}})", {"w: is missing"});
  with(R"({"w": {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]}})",
       {"w.shape", "[1, 2]", "[2]"});
  with(R"({"w": {"dtype": "I32", "shape": [2], "data_offsets": [0, 8]}})", {"w.dtype", "I32"});
  with(R"({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}})", {"w.data_offsets"});
  with(R"({"w": {"dtype": "F32", "shape": [2], "data_offsets": [8, 16]}})",
       {"w.data_offsets", "cut off"});
  with(
      R"({"v": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}, "w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}})",
      {"w.data_offsets", "overlap"});
  write_safetensors(scratch.path("model.safetensors"), {{"w", {{2}, {1, NAN}}}});
  check_wrong(run, {"w: holds NaN"});
  check_wrong({"run", scratch.path("p.json"), "-o", scratch.path("p.json")}, {"also an input"});
  Words dumping = run;
  dumping.insert(dumping.end(), {"--dump", scratch.path("model.safetensors")});
  check_wrong(dumping, {"also an input"});
  with_file("abc", {"header length"});
  with_file("version https://git-lfs.github.com/spec/v1\n", {"Git LFS"});
}

}  // namespace
}  // namespace tp_plan::testing
