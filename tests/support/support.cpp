#include "support/support.hpp"

#include <fmt/format.h>

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "backend/runtime/trainer.hpp"
#include "commands/verify/verification.hpp"
#include "core/arithmetic.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "models/graph_reader.hpp"
#include "models/huggingface/config_reader.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/search/strategies/choices.hpp"
#include "support/skip.hpp"

namespace tp_plan::testing {

Scratch::Scratch() {
  std::string pattern = (std::filesystem::temp_directory_path() / "tp-plan-XXXXXX").string();
  ensure(mkdtemp(pattern.data()) != nullptr, "no temporary folder");
  folder_ = pattern;
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

std::string Scratch::file(const std::string& name, std::string_view text) const {
  write_atomically(path(name), text);
  return path(name);
}

std::string source_path(const std::string& relative) { return TP_PLAN_SOURCE_DIR "/" + relative; }

std::optional<std::string> shared_path(const std::string& relative) {
  std::string path = source_path("../shared/" + relative);
  if (std::filesystem::exists(path)) return path;
  skip_for_lack_of("../shared/" + relative);
  return std::nullopt;
}

void check_refused(const std::function<void()>& action, const Words& parts) {
  std::string message = "(nothing was refused)";
  try {
    action();
  } catch (const InputError& error) {
    message = error.what();
  }
  for (const std::string& part : parts) {
    CHECK_MESSAGE(message.find(part) != std::string::npos, "no '", part, "' in: ", message);
  }
}

Graph graph_from(const std::string& text) {
  return read_graph(JsonNode::parse(text, "graph.json"));
}
Graph config_from(const std::string& text) {
  return read_config(JsonNode::parse(text, "config.json"), "model");
}
Cluster cluster_from(const std::string& text) {
  return read_cluster(JsonNode::parse(text, "cluster.json"));
}

Graph small_gpt2(int layers) {
  return config_from(fmt::format(
      R"({{"model_type": "gpt2", "n_embd": 20, "n_head": 5, "n_layer": {}, "n_inner": 23,
           "vocab_size": 29, "n_positions": 80}})",
      layers));
}

Graph small_llama(int heads, int kv_heads, int layers, int head_size) {
  return config_from(fmt::format(
      R"({{"model_type": "llama", "hidden_size": 14, "num_attention_heads": {}, "num_key_value_heads": {}, "head_dim": {}, "num_hidden_layers": {}, "intermediate_size": 19, "vocab_size": 31,
           "attention_bias": true, "mlp_bias": true, "attention_dropout": 0.2}})",
      heads, kv_heads, head_size, layers));
}

Graph small_experts(const std::string& family, int layers, int experts, int top_k) {
  return config_from(fmt::format(
      R"({{"model_type": "{}", "hidden_size": 14, "num_attention_heads": 4, "num_key_value_heads": 2,
           "head_dim": 4, "num_hidden_layers": {}, "intermediate_size": 11, "vocab_size": 31,
           "moe_intermediate_size": 11, "shared_expert_intermediate_size": 9, "num_experts": {},
           "num_experts_per_tok": {}}})",
      family, layers, experts, top_k));
}

constexpr const char* kSmallFamilies = "tests/support/small_families.json";

Words unusual_families() {
  Words names = {"gptj", "opt", "mpt", "gemma2", "phi3", "llama4_text", "deepseek_v3", "gpt_oss"};
  for (const std::string& name : JsonNode::load(source_path(kSmallFamilies)).keys())
    names.push_back(name);
  return names;
}

Graph small_family(const std::string& family, int head_size) {
  Json config = Json::parse(
      fmt::format(R"({{"model_type": "{0}", "hidden_size": {1}, "num_attention_heads": 4,
      "num_key_value_heads": 2, "head_dim": {2}, "num_hidden_layers": 2, "vocab_size": 31,
      "pad_token_id": null, "intermediate_size": 11, "ffn_dim": 11, "intermediate_size_mlp": 13,
      "rotary_dim": 4, "partial_rotary_factor": 0.5, "attn_config": {{"clip_qkv": 1}},
      "sliding_window": 3, "attention_chunk_size": 5, "no_rope_layer_interval": 2, "floor_scale": 4,
      "attn_logit_softcapping": 1, "final_logit_softcapping": 2, "query_pre_attn_scalar": 9,
      "num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7, "n_group": 2,
      "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 9, "kv_lora_rank": 10,
      "qk_nope_head_dim": {2}, "qk_rope_head_dim": 8, "v_head_dim": {2}}})",
                  split(family, ' ')[0], 4 * head_size, head_size));
  if (const auto own = JsonNode::load(source_path(kSmallFamilies)).find(family))
    config.update(own->value());
  return config_from(config.dump());
}

HandPlan::HandPlan(Graph graph, const Layout& layout, int global_batch, int seq_len)
    : plan(empty_plan(std::move(graph), load_cluster(fmt::format("cpu:{}", layout.devices())), {},
                      {seq_len, global_batch, DType::Fp32}, layout)) {
  const Words identical(layout.tp_axes.size(), "identical");
  for (Tensor& tensor : plan.graph.tensors) {
    tensor.initial = Initial::Normal;
    tensor.deviation = 0.3;
    plan.tensor_shardings.push_back({sharding_from(tensor.dims, identical)});
  }
  for (const Operator& op : plan.graph.ops)
    plan.strategies.push_back(sharding_from(factor_dims(op.rule), identical));
}

Sharding HandPlan::sharding_from(const Dims& dims, const Words& words) const {
  Sharding sharding = data_placements(plan.layout, dims);
  const Words labels = plan.graph.labels(dims);
  for (const std::string& word : words) {
    const auto dim = std::ranges::find(labels, word);
    const auto kind = enum_from<PlacementKind>(word);
    if (dim != labels.end()) {
      sharding.push_back(split_on(static_cast<int>(dim - labels.begin())));
    } else if (kind) {
      sharding.push_back({*kind});
    } else {
      fail_invariant("a test names the unknown placement " + word);
    }
  }
  return sharding;
}

int HandPlan::tensor_called(const std::string& name) const {
  for (int tensor = 0; tensor < length(plan.graph.tensors); ++tensor) {
    if (plan.graph.tensors[tensor].name == name) return tensor;
  }
  fail_invariant("a test names the unknown tensor " + name);
}

int HandPlan::op_called(const std::string& name) const {
  return static_cast<int>(
      std::ranges::find(plan.graph.ops, tensor_called(name), &Operator::output) -
      plan.graph.ops.begin());
}

HandPlan& HandPlan::split(const std::string& op, const Words& words) {
  return split(op_called(op),
               sharding_from(factor_dims(plan.graph.ops[op_called(op)].rule), words));
}

HandPlan& HandPlan::split(int op, const Strategy& strategy) {
  const Operator& split_op = plan.graph.ops[op];
  plan.strategies[op] = strategy;
  for (int input = 0; input < length(split_op.inputs); ++input) {
    const Tensor& tensor = plan.graph.tensors[split_op.inputs[input]];
    if (tensor.role == TensorRole::Parameter) {
      shard(split_op.inputs[input],
            sharding_for(tensor, input_sharding(split_op.rule, strategy, input)));
    }
  }
  return shard(split_op.output, output_sharding(split_op.rule, strategy));
}

HandPlan& HandPlan::shard(const std::string& tensor, const Words& words) {
  return shard(tensor_called(tensor),
               sharding_from(plan.graph.tensors[tensor_called(tensor)].dims, words));
}

HandPlan& HandPlan::shard(int tensor, const Sharding& sharding) {
  const std::vector<int> representatives = boundary_representatives(plan.graph);
  for (int other = 0; other < length(representatives); ++other) {
    if (representatives[other] == representatives[tensor])
      plan.tensor_shardings[other].sharding = sharding;
  }
  return *this;
}

void check_matches_unsharded(const Plan& plan) {
  const Deviation worst = verify_against_unsharded(plan).deviations.front();
  CHECK_MESSAGE(worst.error <= verify_tolerance(plan.workload.dtype), worst.name);
}

HostTensors first_step(const Plan& plan, const HostTensors& weights, const std::string& tokens) {
  const Scratch scratch;
  RunSettings settings;
  if (!weights.empty()) {
    write_safetensors(scratch.path("model.safetensors"), weights);
    settings.weights = Weights(scratch.path(), "");
  }
  if (!tokens.empty()) settings.tokens = JsonNode::parse(tokens, "tokens.json");
  Program program = lower(plan);
  CHECK(settings.weights.check(program).empty());
  HostTensors dump;
  const double norm =
      Trainer(std::move(program), std::move(settings)).step(&dump).statistics.gradient_norm;
  dump["gradient norm"] = {{}, {static_cast<float>(norm)}};
  return dump;
}

void check_values(const HostTensor& tensor, const Values& expected) {
  REQUIRE(tensor.values.size() == expected.size());
  for (std::size_t i = 0; i < expected.size(); ++i)
    CHECK(tensor.values[i] == doctest::Approx(expected[i]).epsilon(1e-6));
}

Words communication_in(const Program& program, Phase phase, const std::string& block) {
  Words kinds;
  for (const Loop& loop : program.stage_programs[0].task(phase).loops) {
    for (const Instruction& step : loop.instructions) {
      if (loop.block == block && step.communicates()) kinds.emplace_back(action_name(step.action));
    }
  }
  return kinds;
}

std::int64_t issued_instructions(const StageProgram& stage_program) {
  std::int64_t instructions = 0;
  for (const CountedInstruction& counted : counted_instructions(stage_program))
    instructions += counted.calls;
  return instructions;
}

}  // namespace tp_plan::testing
