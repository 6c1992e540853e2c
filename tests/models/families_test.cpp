#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "models/fine_tuning.hpp"
#include "models/load_model.hpp"
#include "support/command.hpp"

namespace tp_plan::testing {
namespace {

Words layer_blocks(const Graph& graph) {
  Words names;
  for (const LayerRun& run : graph.layers)
    names.insert(names.end(), run.count, graph.blocks[run.block].name);
  return {names.begin() + 1, names.end() - 1};
}

TEST_CASE("a config with its own code is read by its architecture, and no other is") {
  const std::string named = R"({"model_type": "ours", "architectures": ["Qwen3ForCausalLM"])";
  const Graph graph = config_from(named + R"(, "auto_map": {"AutoConfig": "ours.Config"}})");
  CHECK(parameter_count(graph) == parameter_count(config_from(R"({"model_type": "qwen3"})")));
  check_holds(join(graph.notes), {"ours is read as qwen3", "Qwen3ForCausalLM"});
  check_refused([&] { config_from(named + "}"); }, {"model_type", "ours"});
}

TEST_CASE("a config that asks for a network that is not modelled is refused by its key") {
  const std::vector<std::pair<std::string, Words>> cases = {
      {R"("qwen3_next", "output_gate_type": "sigmoid")", {"output_gate_type", "silu"}},
      {R"("qwen3_next", "linear_num_value_heads": 24)", {"linear_num_key_heads", "24"}},
      {R"("qwen3_next", "layer_types": ["full_attention"])", {"layer_types", "48 layers"}},
      {R"("kimi_linear", "attn_res_block_size": 2)", {"attn_res_block_size"}},
      {R"("nemotron_h", "hybrid_override_pattern": "MX")", {"hybrid_override_pattern", "X"}},
      {R"("nemotron_h", "n_routed_experts": 0)", {"n_routed_experts", "made of experts"}},
      {R"("deepseek_v4", "num_hidden_layers": 1, "compress_ratios": [16])", {"compress_ratios"}},
      {R"("deepseek_v4", "o_groups": 7)", {"o_groups", "64 attention heads"}},
      {R"("deepseek_v32", "q_lora_rank": null)", {"q_lora_rank", "indexer"}},
      {R"("deepseek_v32", "index_head_dim": 32)", {"index_head_dim", "64 features"}},
      {R"("deepseek_v32", "attention_dropout": 0.1)", {"attention_dropout"}},
      {R"("glm_moe_dsa", "num_hidden_layers": 2, "index_topk_pattern": "SF")",
       {"index_topk_pattern", "first layer"}},
      {R"("gemma4_text", "num_kv_shared_layers": 28)", {"num_kv_shared_layers", "layer 5"}},
      {R"("gemma4_text", "use_bidirectional_attention": "all")", {"use_bidirectional_attention"}},
      {R"("gemma4_text", "per_layer_config": {"5": {"head_dim": 64}})",
       {"per_layer_config", "layer 11"}},
      {R"("llama", "per_layer_config": {"5": {"head_dim": 64}})", {"per_layer_config"}},
      {R"("mimo_v2_flash", "swa_v_head_dim": 64)", {"swa_v_head_dim"}},
      {R"("muse_glimmer_text", "num_hidden_layers": 1, "layer_rope_theta": [7])",
       {"layer_rope_theta"}},
      {R"("step3p5", "num_hidden_layers": 2, "rope_theta": [100, 200])", {"rope_theta"}},
      {R"("step3p5", "num_hidden_layers": 1, "layer_types": ["sliding_attention"])",
       {"sliding_window"}}};
  for (const auto& refused : cases) {
    INFO(refused.first);
    check_refused([&] { config_from(R"({"model_type": )" + refused.first + "}"); }, refused.second);
  }
}

TEST_CASE("a number in quotes or with a point is read in fixed keys and lists of layers too") {
  CHECK(layer_blocks(config_from(R"({"model_type": "deepseek_v4", "num_hidden_layers": 3,
      "n_shared_experts": "1", "compress_ratios": [0.0, "4", 128.0]})")) ==
        layer_blocks(config_from(R"({"model_type": "deepseek_v4", "num_hidden_layers": 3,
      "compress_ratios": [0, 4, 128]})")));
}

TEST_CASE("layers that take an indexer's choice name the kind of layer that made it") {
  CHECK(layer_blocks(config_from(R"({"model_type": "glm_moe_dsa", "num_hidden_layers": 6,
      "first_k_dense_replace": 2, "index_topk_pattern": "FFSSFS"})")) ==
        Words{"sharing_dense_decoder", "sharing_dense_decoder", "reusing_decoder",
              "reusing_decoder", "sharing_decoder", "reusing_2_decoder"});
}

TEST_CASE("a multimodal model's towers take memory on the first stage, and are not counted") {
  const std::string text = R"({"model_type": "qwen3_vl", "text_config": {"num_hidden_layers": 2})";
  const Graph alone = config_from(text + "}");
  const Graph whole = config_from(text + R"(, "vision_config": {}})");
  CHECK(parameter_count(whole) == parameter_count(alone));
  REQUIRE(whole.tower_parameters > 0);
  check_holds(join(whole.notes), {"first stage", "vision tower"});
  const Scratch scratch;
  for (const char* task : {"train", "infer"}) {
    const auto weights = [&](const Graph& graph, int stage) {
      const std::string file = scratch.file("graph.json", graph.document->dump());
      const Json answer = json_of({"plan", file, "--cluster", "h100:4", "--task", task, "--tp", "2",
                                   "--pp", "2", "--schedule", "1f1b"});
      return answer["prediction"]["stages"][stage]["bytes_by_kind"]["weights"].get<double>();
    };
    // Each of two ranks holds half of them, at two bytes each.
    CHECK(weights(whole, 0) - weights(alone, 0) ==
          doctest::Approx(whole.tower_parameters).epsilon(1e-3));
    CHECK(weights(whole, 1) == weights(alone, 1));
  }
}

TEST_CASE("a head is tied to the embedding only where transformers ties it") {
  const auto count = [](const std::string& keys) {
    return parameter_count(config_from(R"({"model_type": )" + keys + "}"));
  };
  const std::string tied = R"("tie_word_embeddings": true)";
  for (const std::string type : {R"("nemotron_h")", R"("kimi_linear")"}) {
    const Graph graph = config_from(fmt::format(R"({{"model_type": {}, {}}})", type, tied));
    CHECK(parameter_count(graph) == count(type));
    check_holds(join(graph.notes), {"tie_word_embeddings is ignored"});
  }
  for (const std::string type : {R"("step3p7")", R"("muse_glimmer")"}) {
    const std::string text = type + R"(, "text_config": {"vocab_size": 100, "hidden_size": 64)";
    CHECK(count(fmt::format("{}, {}}}", text, tied)) == count(text + "}"));
    CHECK(count(fmt::format("{}}}, {}", text, tied)) == count(text + "}") - 6400);
  }
}

TEST_CASE("an empty table of layers gives Gemma 4's global layers the usual heads") {
  const std::string start = R"({"model_type": "gemma4_text", "head_dim": 64, )";
  CHECK(parameter_count(config_from(start + R"("per_layer_config": {}})")) ==
        parameter_count(config_from(start + R"("global_head_dim": 64})")));
}

TEST_CASE("each layer's slice of a stored matrix gets an adapter of its own") {
  const Graph graph = load_model("gemma-4-e4b");
  const Graph tuned = fine_tuned(graph, {.lora_rank = 8, .lora_on = {"layer_projection"}}, "");
  CHECK(trained_parameter_count(tuned) == 42 * 8 * (2560 + 256));
}

TEST_CASE("towers of an unknown kind are said not to be counted") {
  const Graph graph = config_from(
      R"({"model_type": "ours", "text_config": {"model_type": "llama"}, "vision_config": {}})");
  CHECK(graph.tower_parameters == 0);
  check_holds(join(graph.notes), {"vision tower is of unknown size"});
}

TEST_CASE("an engine that does not draft points only to what would work on these GPUs") {
  const Words job = {"plan", "qwen3.5-27b", "--task", "infer", "--target", "vllm", "--mtp", "1"};
  check_holds(command(job + Words{"--cluster", "h200:1"}).err, {"--target native"});
  check_holds(command(job + Words{"--cluster", "mi300x:1"}).err, {"leave --mtp out\n"});
}

TEST_CASE("layers of multi-token prediction are planned only when asked for") {
  for (const char* model : {"deepseek-v3", "glm-4.7", "glm-5.2", "qwen3.5-27b", "nemotron-3-super",
                            "deepseek-v4-flash"}) {
    INFO(model);
    const Json deeper = json_of({"inspect", model, "--mtp", "1"});
    const Json& blocks = deeper["blocks"];
    CHECK(blocks[blocks.size() - 2]["name"] == "mtp1_decoder");
    CHECK(deeper["parameters"] > json_of({"inspect", model})["parameters"]);
  }
  check_holds(join(config_from(R"({"model_type": "hy_v3", "num_nextn_predict_layers": 2})").notes),
              {"--mtp 2"});
  const std::vector<std::pair<Words, std::string>> refusals = {
      {{"deepseek-v3", "--mtp", "2"}, "allows a depth of 1, not 2"},
      {{"kimi-k2", "--mtp", "1"}, "allows a depth of 0"},
      {{"llama-3-8b", "--mtp", "1"}, "not modelled"},
      {{"deepseek-v3", "--mtp", "1", "--task", "infer", "--target", "vllm"}, "check the drafts"},
      {{"deepseek-v3", "--mtp", "1", "--target", "deepspeed"}, "multi-token prediction"},
      {{source_path("examples/mlp.json"), "--mtp", "1"}, "a graph of your own"}};
  for (const auto& [words, reason] : refusals) {
    const Reply reply = command(Words{"plan"} + words + Words{"--cluster", "h200:256"});
    CHECK(reply.status == 2);
    check_holds(reply.err, {reason});
  }
}

}  // namespace
}  // namespace tp_plan::testing
