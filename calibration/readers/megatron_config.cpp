#include "calibration/readers/megatron_config.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "calibration/readers/log_fields.hpp"

namespace tp_plan {
namespace {

constexpr std::int64_t kMostLoggedLayers = 4096;

[[noreturn]] void refuse_logged_model(const MegatronArguments& arguments, const std::string& name,
                                      const std::string& model) {
  arguments.fail(name, model + " cannot be made from the arguments alone",
                 "plan the model from its config.json, and name that plan before the log");
}

bool is_gated(const MegatronArguments& arguments) {
  return arguments.is_on("swiglu") || arguments.is_on("quick_geglu");
}

/// Releases before this argument have biases everywhere.
bool has_biases(const MegatronArguments& arguments) {
  return arguments.is_on("add_bias_linear") || !arguments.has("add_bias_linear");
}

/// The layers that an argument such as moe_layer_freq marks. It is a list of 0 and 1, or a period
/// for which `marks` decides.
template <class Marks>
std::vector<bool> marked_layers(const MegatronArguments& arguments, const std::string& name,
                                const Marks& marks) {
  const std::int64_t layers = arguments.required("num_layers");
  const std::string pattern = arguments.word(name);
  std::vector<bool> marked;
  if (!pattern.starts_with('[')) {
    for (std::int64_t layer = 0; layer < layers; ++layer)
      marked.push_back(pattern.empty() || marks(layer, arguments.required(name)));
    return marked;
  }
  for (const char letter : pattern) {
    if (letter == '0' || letter == '1') marked.push_back(letter == '1');
  }
  if (std::ssize(marked) != layers)
    arguments.fail(name, "has no entry for each layer", "give the log as Megatron wrote it");
  return marked;
}

const char* dense_family(const MegatronArguments& arguments, const Json& config) {
  if (!is_gated(arguments)) {
    const bool is_plain = config["num_key_value_heads"] == config["num_attention_heads"];
    const bool is_rotary = arguments.is_on("use_rotary_position_embeddings") ||
                           mentions(arguments.word("position_embedding_type"), "rope");
    return is_plain && !is_rotary && has_biases(arguments) ? "gpt2" : "nemotron";
  }
  if (arguments.is_on("qk_layernorm")) return "qwen3";
  return arguments.is_on("add_qkv_bias") && !has_biases(arguments) ? "qwen2" : "llama";
}

const char* family_with_experts(const MegatronArguments& arguments, bool has_dense_layers) {
  const bool is_softmax = arguments.word("moe_router_score_function") != "sigmoid";
  if (arguments.is_on("multi_latent_attention")) return is_softmax ? "deepseek_v2" : "deepseek_v3";
  if (arguments.word("softmax_type") == "learnable") return "gpt_oss";
  if (arguments.is_on("moe_shared_expert_gate")) return "qwen2_moe";
  if (arguments.count("moe_shared_expert_intermediate_size") > 0) return "glm4_moe";
  return has_dense_layers || arguments.is_on("qk_layernorm") ? "qwen3_moe" : "mixtral";
}

void add_logged_experts(const MegatronArguments& arguments, Json& config) {
  if (!is_gated(arguments)) refuse_logged_model(arguments, "swiglu", "experts without a gate");
  const std::vector<bool> routed =
      marked_layers(arguments, "moe_layer_freq",
                    [](std::int64_t layer, std::int64_t period) { return layer % period == 0; });
  std::vector<std::size_t> dense;
  for (std::size_t layer = 0; layer < routed.size(); ++layer) {
    if (!routed[layer]) dense.push_back(layer);
  }
  const std::string family = family_with_experts(arguments, !dense.empty());
  const std::int64_t width = std::max<std::int64_t>(
      1, arguments.count("moe_ffn_hidden_size").value_or(config["intermediate_size"]));
  const std::int64_t shared = arguments.count("moe_shared_expert_intermediate_size").value_or(0);
  config.update({{"model_type", family},
                 {"num_experts_per_tok", arguments.required("moe_router_topk")},
                 {"moe_intermediate_size", width}});
  if (family.starts_with("qwen")) {
    config.update({{"num_experts", arguments.required("num_experts")}, {"mlp_only_layers", dense}});
    if (shared > 0) config["shared_expert_intermediate_size"] = shared;
    return;
  }
  if (family == "mixtral" || family == "gpt_oss") {
    config.erase("moe_intermediate_size");
    config.update(
        {{"num_local_experts", arguments.required("num_experts")}, {"intermediate_size", width}});
    return;
  }
  if (shared % width != 0 || (!dense.empty() && dense.back() >= dense.size()))
    refuse_logged_model(arguments, "moe_layer_freq", "this mix of shared and dense layers");
  config.update({{"n_routed_experts", arguments.required("num_experts")},
                 {"n_shared_experts", shared / width},
                 {"first_k_dense_replace", dense.size()},
                 {"n_group", arguments.count("moe_router_num_groups").value_or(1)},
                 {"topk_group", arguments.count("moe_router_group_topk").value_or(1)}});
  if (family == "glm4_moe") config["use_qk_norm"] = arguments.is_on("qk_layernorm");
}

void add_logged_latent(const MegatronArguments& arguments, Json& config) {
  if (!arguments.has_experts())
    refuse_logged_model(arguments, "multi_latent_attention", "latent attention without experts");
  const std::optional<std::int64_t> query = arguments.count("q_lora_rank");
  config.erase("head_dim");
  config.update({{"num_key_value_heads", config["num_attention_heads"]},
                 {"q_lora_rank", query ? Json(*query) : Json()},
                 {"kv_lora_rank", arguments.required("kv_lora_rank")},
                 {"qk_nope_head_dim", arguments.required("qk_head_dim")},
                 {"qk_rope_head_dim", arguments.required("qk_pos_emb_head_dim")},
                 {"v_head_dim", arguments.required("v_head_dim")}});
}

void add_logged_window(const MegatronArguments& arguments, Json& config) {
  // It is printed as "(4095, 0)", and does not count the query's own key.
  const std::optional<std::int64_t> before = step_after(arguments.word("window_size"), "(");
  if (!before || *before + 1 >= arguments.required("seq_length")) return;
  const std::string family = config["model_type"];
  if (family != "llama" && family != "gpt_oss")
    refuse_logged_model(arguments, "window_size", "a sliding window in such a model");
  if (family == "llama") config["model_type"] = "mistral";
  config["sliding_window"] = *before + 1;
  const auto is_local = [](std::int64_t layer, std::int64_t period) {
    return (layer + 1) % period != 0;
  };
  for (const bool has_window : marked_layers(arguments, "window_attn_skip_freq", is_local))
    config["layer_types"].push_back(has_window ? "sliding_attention" : "full_attention");
}

void check_logged_layers(const MegatronArguments& arguments) {
  if (arguments.is_hybrid())
    refuse_logged_model(arguments, "hybrid_layer_pattern", "a model with a pattern of layers");
  for (const char* name : {"experimental_attention_variant", "heterogeneous_layers_config_path",
                           "moe_latent_size", "enable_mhc_connections", "attention_output_gate"}) {
    if (const std::string word = arguments.word(name); !word.empty() && word != "false")
      refuse_logged_model(arguments, name, "a model with this");
  }
  if (arguments.required("num_layers") > kMostLoggedLayers)
    arguments.fail("num_layers", "is more than any model has", "give the log as Megatron wrote it");
}

}  // namespace

Json megatron_model_config(const MegatronArguments& arguments) {
  check_logged_layers(arguments);
  const std::int64_t hidden = arguments.required("hidden_size");
  const std::int64_t heads = arguments.required("num_attention_heads");
  const std::int64_t ffn = arguments.count("ffn_hidden_size").value_or(4 * hidden);
  const double dropout = arguments.number("attention_dropout").value_or(0);
  const bool is_padded_only =
      !arguments.count("vocab_size") && arguments.count("padded_vocab_size");
  Json config = {
      {"hidden_size", hidden},
      {"num_hidden_layers", arguments.required("num_layers")},
      {"num_attention_heads", heads},
      {"num_key_value_heads", arguments.kv_heads().value_or(heads)},
      {"head_dim", arguments.count("kv_channels").value_or(hidden / heads)},
      {"intermediate_size", ffn},
      {"vocab_size", arguments.required(is_padded_only ? "padded_vocab_size" : "vocab_size")},
      {"max_position_embeddings", arguments.required("max_position_embeddings")},
      {"tie_word_embeddings", !arguments.is_on("untie_embeddings_and_output_weights")},
      {"attention_dropout", dropout},
      {"attention_bias", has_biases(arguments) || arguments.is_on("add_qkv_bias")},
      {"mlp_bias", has_biases(arguments)}};
  config["model_type"] = dense_family(arguments, config);
  if (arguments.has_experts()) add_logged_experts(arguments, config);
  if (arguments.is_on("multi_latent_attention")) add_logged_latent(arguments, config);
  add_logged_window(arguments, config);
  if (const auto depth = arguments.count("mtp_num_layers"); depth > 0)
    config["num_nextn_predict_layers"] = *depth;
  if (config["model_type"] == "nemotron" && !arguments.is_on("squared_relu"))
    config["hidden_act"] = "gelu";
  if (config["model_type"] != "gpt2") return config;
  for (const char* key : {"num_key_value_heads", "head_dim", "intermediate_size",
                          "attention_dropout", "attention_bias", "mlp_bias"})
    config.erase(key);
  const double residual = arguments.number("hidden_dropout").value_or(0);
  config.update({{"n_inner", ffn},
                 {"attn_pdrop", dropout},
                 {"resid_pdrop", residual},
                 {"embd_pdrop", residual}});
  return config;
}

}  // namespace tp_plan
