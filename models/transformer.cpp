#include "models/transformer.hpp"

#include <map>
#include <nlohmann/json.hpp>
#include <span>

namespace tp_plan {
namespace {

using Names = std::vector<std::string>;

Names operator+(Names left, const Names& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

class TransformerBuilder {
 public:
  TransformerBuilder(const TransformerSpec& spec, const JsonNode& checkpoint)
      : spec_(spec), checkpoint_(checkpoint) {
    dims_ = {{"hidden", spec.hidden}};
    if (spec.kv_heads == spec.heads) {
      dims_["heads"] = spec.heads;
      query_ = key_ = {"heads", "head_size"};
    } else {
      dims_["kv_heads"] = spec.kv_heads;
      dims_["group"] = spec.heads / spec.kv_heads;
      query_ = {"kv_heads", "group", "head_size"};
      key_ = {"kv_heads", "head_size"};
    }
    dims_["head_size"] = spec.head_size;
    dims_["ffn"] = spec.ffn;
    if (spec.experts) dims_["experts"] = spec.experts->count;
    if (spec.experts && spec.experts->shared_ffn > 0)
      dims_["shared_ffn"] = spec.experts->shared_ffn;
    dims_["vocab"] = spec.vocab;
    if (!spec.rotary) dims_["max_positions"] = spec.max_positions;
  }

  Json build() {
    // The sequence comes first, so that its shards are contiguous and gather without packing.
    const Json tokens = Json::array({"seq", "batch"});
    Json document = {{"trained_seq_len", spec_.max_positions},
                     {"checkpoint_prefix", checkpoint_["prefix"].text()},
                     {"dims", dims_}};
    document["inputs"] = {{"tokens", {{"kind", "tokens"}, {"dims", tokens}}},
                          {"positions", {{"kind", "positions"}, {"dims", Json::array({"seq"})}}},
                          {"labels", {{"kind", "next_tokens"}, {"dims", tokens}}}};
    (spec_.tied ? document : block_)["parameters"]["token_embedding.weight"] =
        table("token_embedding", "vocab");
    document["blocks"]["embedding"] = embedding();
    document["blocks"]["decoder"] = decoder();
    document["blocks"]["head"] = head();
    document["layers"] = {{{"block", "embedding"}},
                          {{"block", "decoder"}, {"repeat", spec_.layers}},
                          {{"block", "head"}}};
    return document;
  }

 private:
  Json embedding() {
    Json& tokens = op("token_embedding", "embedding", {"tokens", "token_embedding.weight"});
    if (spec_.padding_id) tokens["padding_id"] = *spec_.padding_id;
    if (!spec_.rotary) {
      block_["parameters"]["position_embedding.weight"] =
          table("position_embedding", "max_positions");
      op("position_embedding", "embedding", {"positions", "position_embedding.weight"});
      op("embedded", "add", {"token_embedding", "position_embedding"});
    }
    drop_out(spec_.embedding_dropout);
    return std::exchange(block_, {});
  }

  Json decoder() {
    attention_layer();
    norm("mlp_norm", "attention_residual");
    const std::string output = spec_.experts ? experts(*spec_.experts) : mlp("");
    drop_out(spec_.residual_dropout);
    op("mlp_residual", "add", {"attention_residual", output});
    return std::exchange(block_, {});
  }

  [[nodiscard]] Names branches(const std::string& prefix) const {
    return spec_.gated ? Names{prefix + "gate", prefix + "up"} : Names{prefix + "up"};
  }

  /// This and the next return the name of their output.
  std::string mlp(const std::string& prefix) {
    for (const std::string& name : branches(prefix)) features_[name] = {prefix + "ffn"};
    for (const std::string& name : branches(prefix))
      linear(name, "mlp_norm", {"hidden"}, spec_.mlp_bias);
    op(prefix + "activation", "activation", branches(prefix))["function"] =
        name_of(spec_.activation);
    linear(prefix + "down", prefix + "activation", {prefix + "ffn"}, spec_.mlp_bias);
    return prefix + "down";
  }

  std::string experts(const ExpertsSpec& experts) {
    features_["router"] = {"experts"};
    linear("router", "mlp_norm", {"hidden"}, false);
    Names inputs = {"mlp_norm", "router"};
    for (const std::string& name : branches("expert_") + Names{"expert_down"}) {
      inputs.push_back(name + ".weight");
      block_["parameters"][inputs.back()] = {
          {"dims", name == "expert_down" ? Names{"experts", "hidden", "ffn"}
                                         : Names{"experts", "ffn", "hidden"}},
          {"std", spec_.deviation},
          {"checkpoint", stored_name(name) + ".weight"}};
    }
    op("experts", "experts", inputs)
        .update({{"function", name_of(spec_.activation)},
                 {"top_k", experts.top_k},
                 {"normalised", experts.normalised}});
    if (experts.shared_ffn == 0) return "experts";

    const std::string shared = mlp("shared_");
    block_["parameters"]["shared_score.weight"] = {
        {"dims", Json::array({"hidden"})},
        {"std", spec_.deviation},
        {"checkpoint",
         {{"name", stored_name("shared_score") + ".weight"},
          {"shape", Json::array({1, spec_.hidden})}}}};
    op("shared_score", "matmul", {"mlp_norm", "shared_score.weight"})["equation"] = "sbh,h->sb";
    op("shared_weight", "activation", {"shared_score"})["function"] = "sigmoid";
    op("shared_expert", "matmul", {shared, "shared_weight"})["equation"] = "sbh,sb->sbh";
    op("all_experts", "add", {"experts", "shared_expert"});
    return "all_experts";
  }

  void attention_layer() {
    norm("attention_norm", "input");
    Names operands = {"q", "k", "v"};
    for (const std::string& name : operands) features_[name] = name == "q" ? query_ : key_;
    for (const std::string& name : operands) {
      linear(name, "attention_norm", {"hidden"}, spec_.attention_bias);
    }
    for (std::string& name : std::span(operands).first(2)) {
      if (spec_.head_norms) {
        norm(name + "_norm", name, "head_size");
        name += "_norm";
      }
    }
    if (spec_.rotary)
      operands = {rotary("q_rotary", operands[0]), rotary("k_rotary", operands[1]), "v"};
    Json& attention = op("attention", "attention", operands);
    if (!spec_.scale_attention) attention["scale"] = 1;
    drop_out(spec_.attention_dropout);
    linear("attention_out", "attention", query_, spec_.attention_out_bias);
    drop_out(spec_.residual_dropout);
    op("attention_residual", "add", {"input", "attention_out"});
  }

  Json head() {
    norm("final_norm", "input");
    if (!spec_.tied) block_["parameters"]["logits.weight"] = table("logits", "vocab");
    op("logits", "linear", {"final_norm", spec_.tied ? "token_embedding.weight" : "logits.weight"});
    op("loss", "cross_entropy", {"logits", "labels"});
    return std::exchange(block_, {});
  }

  Json& op(const std::string& name, std::string_view kind, const Names& inputs) {
    block_["ops"].push_back({{"name", name}, {"op", kind}, {"inputs", inputs}});
    return block_["ops"].back();
  }

  /// Applies to the latest operator.
  void drop_out(double probability) {
    if (probability > 0) block_["ops"].back()["dropout"] = probability;
  }

  std::string rotary(const std::string& name, const std::string& input) {
    Json& node = op(name, "rotary", {input, "positions"});
    node["theta"] = spec_.theta;
    if (const auto& scaling = spec_.scaling) {
      node["scaling"]["factor"] = scaling->factor;
      if (scaling->original_length > 0) {
        node["scaling"]["original_length"] = scaling->original_length;
        node["scaling"]["low_frequency_factor"] = scaling->low_frequency_factor;
        node["scaling"]["high_frequency_factor"] = scaling->high_frequency_factor;
      }
    }
    return name;
  }

  void norm(const std::string& name, const std::string& input, const char* dim = "hidden") {
    Names inputs = {input};
    for (const std::string part : {".weight", ".bias"}) {
      if (part == ".bias" && spec_.norm != OpKind::LayerNorm) continue;
      inputs.push_back(name + part);
      block_["parameters"][name + part] = {{"dims", Json::array({dim})},
                                           {"init", part == ".bias" ? "zeros" : "ones"},
                                           {"checkpoint", stored_name(name) + part}};
    }
    op(name, name_of(spec_.norm), inputs)["epsilon"] = spec_.epsilon;
  }

  /// Projects onto `features_[name]`, or else back onto the hidden size.
  void linear(const std::string& name, const std::string& input, const Names& in, bool has_bias) {
    const Names out = features_.emplace(name, Names{"hidden"}).first->second;
    // Projections that a family stores under one name lie side by side, in the table's order.
    std::int64_t start = 0;
    std::int64_t width = 0;
    for (const auto& [part, stored] : checkpoint_["names"].members()) {
      if (stored.text() != stored_name(name)) continue;
      if (part == name) start = width;
      width += element_count(shape_of(features_.at(part)));
    }
    const std::int64_t depth = element_count(shape_of(in));
    const bool transposed = checkpoint_["transposed_linears"].boolean();
    const std::int64_t out_stride = transposed ? 1 : depth;
    std::vector<std::int64_t> strides;
    for (const auto stride : dense_strides(shape_of(out))) strides.push_back(stride * out_stride);
    for (const auto stride : dense_strides(shape_of(in))) {
      strides.push_back(stride * (transposed ? width : 1));
    }
    const Json view = {{"name", stored_name(name) + ".weight"},
                       {"shape", transposed ? Json{depth, width} : Json{width, depth}},
                       {"offset", start * out_stride},
                       {"strides", strides}};
    Names inputs = {input, name + ".weight"};
    block_["parameters"][inputs.back()] = {
        {"dims", out + in}, {"std", spec_.deviation}, {"checkpoint", view}};
    if (has_bias) {
      inputs.push_back(name + ".bias");
      const Json bias_view = {{"name", stored_name(name) + ".bias"},
                              {"shape", Json::array({width})},
                              {"offset", start}};
      block_["parameters"][inputs.back()] = {
          {"dims", out}, {"init", "zeros"}, {"checkpoint", bias_view}};
    }
    op(name, "linear", inputs);
  }

  [[nodiscard]] Json table(const std::string& name, const std::string& rows) const {
    return {{"dims", Names{rows, "hidden"}},
            {"std", spec_.deviation},
            {"checkpoint", stored_name(name) + ".weight"}};
  }

  [[nodiscard]] std::string stored_name(const std::string& name) const {
    return checkpoint_["names"][name].text();
  }

  [[nodiscard]] Shape shape_of(const Names& names) const {
    Shape shape;
    for (const std::string& name : names) shape.push_back(dims_.at(name).get<std::int64_t>());
    return shape;
  }

  const TransformerSpec& spec_;
  const JsonNode& checkpoint_;
  Json dims_;
  Names query_;
  Names key_;
  std::map<std::string, Names> features_;
  Json block_;
};

}  // namespace

Json transformer_document(const TransformerSpec& spec, const JsonNode& checkpoint) {
  return TransformerBuilder(spec, checkpoint).build();
}

}  // namespace tp_plan
