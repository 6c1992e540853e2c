#include "models/hugging_face.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "models/data.hpp"
#include "models/graph_reader.hpp"
#include "models/transformer.hpp"

namespace tp_plan {
namespace {

constexpr std::int64_t kMaxWidth = std::int64_t{1} << 24U;

/// A config seen through its family: which keys hold each setting, and what stands in for them.
class Settings {
 public:
  Settings(JsonNode config, JsonNode family)
      : config_(std::move(config)), family_(std::move(family)) {}

  /// Nothing if neither the file nor the family gives a value.
  std::optional<JsonNode> find(std::string_view setting) {
    const auto entry = family_["settings"].find(setting);
    if (!entry) return std::nullopt;
    for (const JsonNode& key : keys_of(*entry)) {
      std::optional<JsonNode> stated = config_;
      for (const std::string& part : split(key.text(), '.')) {
        if (stated) stated = stated->find(part);
      }
      if (stated) return stated;
      // To most of transformers' settings null is no answer, but to these it means "none".
      if (entry->has("nullable") && config_.value().contains(key.text())) return std::nullopt;
    }
    auto fallback = entry->find("default");
    if (fallback) assume(setting, fallback->value().dump());
    return fallback;
  }

  JsonNode get(std::string_view setting) {
    auto found = find(setting);
    if (!found) fail_invariant("a family lacks a setting that has no derived value");
    return *std::move(found);
  }

  std::int64_t width(std::string_view setting) { return get(setting).integer(1, kMaxWidth); }

  std::int64_t width_or(std::string_view setting, std::int64_t derived) {
    if (const auto stated = find(setting)) return stated->integer(1, kMaxWidth);
    assume(setting, std::to_string(derived));
    return derived;
  }

  bool trait(std::string_view setting, bool usual) {
    const auto stated = find(setting);
    return stated ? stated->boolean() : usual;
  }

  double probability(std::string_view setting) {
    const auto stated = find(setting);
    return stated ? stated->number(0, 0.999) : 0;
  }

  [[noreturn]] void fail(std::string_view setting, const std::string& problem,
                         const std::string& remedy) const {
    std::string key;
    for (const JsonNode& candidate : keys_of(family_["settings"][setting])) {
      if (key.empty() || !config_.has(key)) key = candidate.text();
    }
    config_.fail(fmt::format("{}: {}", key, problem), remedy);
  }

  [[nodiscard]] const std::vector<std::string>& assumptions() const { return assumptions_; }

 private:
  static std::vector<JsonNode> keys_of(const JsonNode& entry) {
    return entry.has("keys") ? entry["keys"].items() : std::vector<JsonNode>{};
  }

  void assume(std::string_view setting, const std::string& value) {
    const auto entry = family_["settings"].find(setting);
    if (!entry || !entry->has("keys")) return;  // a trait of the family, which no file states
    assumptions_.push_back(fmt::format("{} = {}", keys_of(*entry).back().text(), value));
  }

  JsonNode config_;
  JsonNode family_;
  std::vector<std::string> assumptions_;
};

void read_sizes(Settings& settings, TransformerSpec& spec) {
  spec.hidden = settings.width("hidden");
  spec.layers = settings.get("layers").count(1, kMaxLayers);
  spec.heads = settings.width("heads");
  spec.kv_heads = settings.width_or("kv_heads", spec.heads);
  if (spec.heads % spec.kv_heads != 0) {
    settings.fail(
        "kv_heads",
        fmt::format("{} does not divide the {} attention heads", spec.kv_heads, spec.heads),
        "each KV head must serve the same number of query heads");
  }
  if (!settings.find("head_size") && spec.hidden % spec.heads != 0) {
    settings.fail("heads",
                  fmt::format("{} does not divide the hidden size {}", spec.heads, spec.hidden),
                  "change one of the two");
  }
  spec.head_size = settings.width_or("head_size", spec.hidden / spec.heads);
  spec.ffn = settings.width_or("ffn", 4 * spec.hidden);
  spec.vocab = settings.width("vocab");
  spec.max_positions = settings.get("max_positions").integer(1, kMaxDimensionSize);
}

std::optional<RotaryScaling> read_rope_scaling(const JsonNode& node) {
  const auto type = node.has("rope_type") ? node.find("rope_type") : node.find("type");
  for (const auto& [key, member] : node.members()) {
    if (!type && key != "rope_theta")
      member.fail("stands without a rope_type", "add that, or remove this");
  }
  if (!type || type->text() == "default") return std::nullopt;
  if (type->text() != "linear" && type->text() != "llama3") {
    type->fail(fmt::format("'{}' scaling is not supported", type->text()),
               "use default, linear or llama3; scaling changes no time or memory, so a plan holds "
               "for the config without it");
  }
  RotaryScaling scaling;
  scaling.factor = node["factor"].number(1e-3, 1e6);
  if (type->text() == "llama3") {
    scaling.original_length = node["original_max_position_embeddings"].number(1, 1e12);
    scaling.low_frequency_factor = node["low_freq_factor"].number(1e-3, 1e6);
    scaling.high_frequency_factor =
        node["high_freq_factor"].number(scaling.low_frequency_factor, 1e6);
  }
  return scaling;
}

void read_positions(Settings& settings, TransformerSpec& spec) {
  spec.rotary = settings.get("rotary").boolean();
  if (!spec.rotary) return;
  if (spec.head_size % 2 != 0) {
    settings.fail("head_size", fmt::format("{} is odd", spec.head_size),
                  "rotary embedding turns pairs of features, so the head size must be even");
  }
  spec.theta = settings.get("theta").number(1, 1e15);
  if (const auto scaling = settings.find("rope_scaling"))
    spec.scaling = read_rope_scaling(*scaling);
}

std::optional<ExpertsSpec> read_experts(Settings& settings) {
  const auto count = settings.find("experts");
  if (!count) return std::nullopt;
  ExpertsSpec experts{count->integer(1, kMaxWidth), settings.width("top_k"),
                      settings.get("normalised").boolean()};
  if (experts.top_k > experts.count) {
    settings.fail("top_k",
                  fmt::format("{} is more than the {} experts", experts.top_k, experts.count),
                  "choose fewer");
  }
  if (const auto shared = settings.find("shared_ffn"))
    experts.shared_ffn = shared->integer(0, kMaxWidth);
  if (const auto step = settings.find("sparse_step"); step && step->value() != 1)
    step->fail("asks for dense layers between those with experts, which is not supported",
               "set it to 1");
  return experts;
}

TransformerSpec read_spec(Settings& settings, const JsonNode& activations) {
  TransformerSpec spec;
  read_sizes(settings, spec);
  read_positions(settings, spec);
  if (const auto window = settings.find("window")) {
    settings.fail(
        "window",
        fmt::format("is {}, but sliding windows are not supported", window->value().dump()),
        "set it to null, which is the same model for sequences up to that length");
  }
  spec.norm = settings.get("norm").choice<OpKind>();
  spec.epsilon = settings.get("epsilon").number(0, 1);
  spec.activation = activations.members()[settings.get("activation").one_of(activations.keys())]
                        .second.choice<Nonlinearity>();
  spec.gated = settings.get("gated").boolean();
  spec.tied = settings.get("tied").boolean();
  spec.attention_bias = settings.get("attention_bias").boolean();
  spec.attention_out_bias = spec.attention_bias && settings.trait("attention_out_bias", true);
  spec.head_norms = settings.trait("head_norms", false);
  spec.experts = read_experts(settings);
  spec.mlp_bias = settings.get("mlp_bias").boolean();
  spec.scale_attention = settings.get("scale_attention").boolean();
  if (const auto padding = settings.find("padding_id")) {
    spec.padding_id = (padding->integer(-spec.vocab, spec.vocab - 1) + spec.vocab) % spec.vocab;
  }
  spec.deviation = settings.get("deviation").number(0, 1e3);
  spec.embedding_dropout = settings.probability("embedding_dropout");
  spec.attention_dropout = settings.probability("attention_dropout");
  spec.residual_dropout = settings.probability("residual_dropout");
  return spec;
}

/// A family may be `like` another, and state only where it differs.
Json family_called(const std::string& name, const JsonNode& families) {
  const JsonNode own = families[name];
  if (!own.has("like")) return own.value();
  Json merged = family_called(own["like"].text(), families);
  merged.merge_patch(own.value());
  return merged;
}

/// Stops at a setting that would change the model and that the builder does not have.
void refuse_unsupported(const JsonNode& config, const JsonNode& keys) {
  for (const JsonNode& key : keys.items()) {
    const auto stated = config.find(key.text());
    if (stated && stated->value() != false && stated->value() != 0 &&
        stated->value() != Json::array()) {
      stated->fail("is not supported", "remove it to plan the model without it");
    }
  }
}

}  // namespace

Graph read_config(const JsonNode& config, const std::string& name) {
  const JsonNode data = JsonNode::parse(families_json(), "the model families");
  const JsonNode type = config["model_type"];
  if (!data["families"].has(lower_case(type.text()))) {
    type.fail(fmt::format("'{}' models are not supported", type.text()),
              fmt::format("these are: {}; describe any other network as a graph "
                          "(docs/graph-format.md)",
                          join(data["families"].keys())));
  }
  const JsonNode family(family_called(lower_case(type.text()), data["families"]), data.source());
  refuse_unsupported(config, data["unsupported"]);
  refuse_unsupported(config, family["unsupported"]);
  Settings settings(config, family);
  Json document =
      transformer_document(read_spec(settings, data["activations"]), family["checkpoint"]);
  document["name"] = name;
  document["config"] = config.value();
  Graph graph = read_graph({std::move(document), config.source()});
  graph.assumptions = settings.assumptions();
  return graph;
}

}  // namespace tp_plan
