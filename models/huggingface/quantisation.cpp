#include "models/huggingface/quantisation.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "core/arithmetic.hpp"
#include "models/huggingface/quantisation_schemes.hpp"

namespace tp_plan {
namespace {

constexpr std::string_view kCopyPrefix = "layer";

std::optional<JsonNode> quantisation_in(const JsonNode& config) {
  for (const char* key : {"quantization_config", "compression_config"}) {
    if (auto own = config.find(key); own) return own;
  }
  const auto text = config.find("text_config");
  return text ? quantisation_in(*text) : std::nullopt;
}

/// Refuses a model that was quantised for MLX. MLX states that under its own key, "quantization",
/// and often repeats it under the key that transformers uses.
void refuse_mlx(const JsonNode& config) {
  const auto own = config.find("quantization");
  if (!own || !own->value().contains("bits")) return;
  own->fail("this is a model converted for MLX, whose packed weights only MLX loads",
            "plan the checkpoint that it was converted from, or an awq or gptq one of that model");
}

std::optional<DType> cache_dtype(const JsonNode& quantisation) {
  const JsonNode config = quantisation.find("quantization").value_or(quantisation);
  if (const auto scheme = config.find("kv_cache_scheme"); scheme && scheme->value().is_object()) {
    const int bits = scheme->has("num_bits") ? (*scheme)["num_bits"].count(1, 32) : 8;
    if (bits > 8) return std::nullopt;
    return bits > 4 ? DType::Fp8 : DType::Nvfp4;
  }
  for (const char* key : {"kv_cache_quant_algo", "kv_cache_scheme"}) {
    const auto stated = config.find(key);
    if (!stated) continue;
    constexpr std::array<std::optional<DType>, 4> kTypes = {DType::Fp8, DType::Fp8, DType::Nvfp4,
                                                            std::nullopt};
    return kTypes[stated->one_of({"fp8", "int8", "nvfp4", "none"})];
  }
  return std::nullopt;
}

/// How one layer stores each of its block's matrices.
using Packing = std::vector<std::optional<Quantisation>>;

std::string stored_name(const Json& parameter) {
  const Json& source = parameter["checkpoint"];
  return (source.is_string() ? source : source["name"]).get<std::string>();
}

/// The parameters of a block that a method can pack: the experts' matrices, and the weights of
/// linear modules other than the router.
std::vector<std::string> matrices_of(const Json& block) {
  std::vector<std::string> names;
  const Json parameters = block.value("parameters", Json::object());
  for (const Json& op : block["ops"]) {
    const Json& kind = op["op"];
    if (kind != "linear" && kind != "matmul" && kind != "experts" && kind != "latent_attention")
      continue;
    for (const Json& input : op["inputs"]) {
      const auto name = input.get<std::string>();
      const auto found = parameters.find(name);
      if (found == parameters.end() || !name.ends_with(".weight") || name == "router.weight" ||
          (*found)["dims"].size() < 2 || !found->contains("checkpoint") ||
          found->contains("adapter"))
        continue;
      if (kind == "experts" || stored_name(*found).ends_with(".weight")) names.push_back(name);
    }
  }
  return names;
}

void mark(Json& block, const std::vector<std::string>& matrices, const Packing& packing) {
  for (int index = 0; index < length(matrices); ++index) {
    const std::optional<Quantisation>& scheme = packing[index];
    if (!scheme) continue;
    Json& stated = block["parameters"][matrices[index]]["quantised"];
    stated = {{"method", scheme->method},
              {"bits", scheme->bits},
              {"block_rows", scheme->block_rows},
              {"block_columns", scheme->block_columns}};
    if (scheme->format) stated["format"] = name_of(*scheme->format);
    if (scheme->products) stated["products"] = name_of(*scheme->products);
  }
}

/// One description for layers that differ. A matrix gets the mean of their bits, and is multiplied
/// as in most of them.
Packing mean_packing(const std::vector<Packing>& layers) {
  constexpr double kUnpackedBits = 16;
  Packing mean(layers[0].size());
  for (int matrix = 0; matrix < length(mean); ++matrix) {
    double bits = 0;
    std::map<std::optional<DType>, int> votes;
    for (const Packing& layer : layers) {
      const std::optional<Quantisation>& own = layer[matrix];
      bits += own ? own->bits : kUnpackedBits;
      ++votes[own ? own->products : std::nullopt];
      if (own && (!mean[matrix] || own->bits < mean[matrix]->bits)) mean[matrix] = own;
    }
    if (!mean[matrix]) continue;
    mean[matrix]->bits = bits / length(layers);
    mean[matrix]->products =
        std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; })->first;
  }
  return mean;
}

struct StoredLayer {
  std::string block;
  int number = 0;  // in the checkpoint
};

std::vector<StoredLayer> layers_of(const Json& runs) {
  std::vector<StoredLayer> layers;
  std::map<std::string, int> counts;
  for (const Json& run : runs) {
    const auto block = run["block"].get<std::string>();
    const int first = run.value("first_layer", counts[block]);
    for (int i = 0; i < run.value("repeat", 1); ++i, ++counts[block])
      layers.push_back({block, first + i});
  }
  return layers;
}

bool shares_tensors(const Json& block) {
  return std::ranges::any_of(block["ops"], [](const Json& op) { return op["op"] == "share"; });
}

/// A layer that shares a tensor cannot repeat within one entry.
Json runs_of(const std::vector<StoredLayer>& layers, const Json& blocks) {
  Json runs = Json::array();
  for (int index = 0; index < length(layers); ++index) {
    const auto& [block, number] = layers[index];
    if (index > 0 && layers[index - 1].block == block && layers[index - 1].number + 1 == number &&
        !shares_tensors(blocks[block])) {
      runs.back()["repeat"] = runs.back().value("repeat", 1) + 1;
    } else {
      runs.push_back({{"block", block}, {"first_layer", number}});
    }
  }
  return runs;
}

/// Marks a block's matrices. Layers that are packed otherwise than most get a copy of the block, so
/// that each stage of a pipeline has its true size and speed. Returns false if they get their mean.
bool mark_block(const std::string& name, const SchemeOf& scheme_of, Json& blocks,
                std::vector<StoredLayer>& layers) {
  constexpr int kMostKinds = 4;  // each kind is solved and priced apart, which slows the search
  const Json plain = blocks[name];
  const std::vector<std::string> matrices = matrices_of(plain);
  const bool is_end = name == layers.front().block || name == layers.back().block;
  std::vector<StoredLayer*> own;
  std::vector<Packing> packings;
  std::vector<Packing> kinds;
  for (StoredLayer& layer : layers) {
    if (layer.block != name) continue;
    own.push_back(&layer);
    Packing& packing = packings.emplace_back();
    for (const std::string& matrix : matrices) {
      const std::string stored = stored_name(plain["parameters"][matrix]);
      const CheckpointView view{replace_all(stored, "{expert}", "0"), {}, 0, {}};
      packing.push_back(scheme_of(view.name_at(layer.number), is_end ? Reach::Named : Reach::Any));
    }
    if (length(kinds) <= kMostKinds && std::ranges::count(kinds, packing) == 0)
      kinds.push_back(packing);
  }
  // A copy of a block would share its tensors under the same names again.
  if (length(kinds) > (shares_tensors(plain) ? 1 : kMostKinds)) {
    mark(blocks[name], matrices, mean_packing(packings));
    return false;
  }
  const auto commonest = std::ranges::max_element(
      kinds, {}, [&](const Packing& kind) { return std::ranges::count(packings, kind); });
  for (const Packing& kind : kinds) {
    const int first = own[std::ranges::find(packings, kind) - packings.begin()]->number;
    const std::string copy =
        kind == *commonest ? name : fmt::format("{}{}_{}", kCopyPrefix, first, name);
    blocks[copy] = plain;
    mark(blocks[copy], matrices, kind);
    for (int index = 0; index < length(own); ++index) {
      if (packings[index] == kind) own[index]->block = copy;
    }
  }
  return true;
}

/// Returns the blocks whose layers got their mean.
std::vector<std::string> mark_blocks(Json& document, const JsonNode& config) {
  const auto quantisation = quantisation_in(config);
  if (!quantisation) return {};
  const SchemeOf scheme_of = read_schemes(*quantisation, config);
  static_cast<void>(cache_dtype(*quantisation));  // A fault is reported while the file is known.
  std::vector<StoredLayer> layers = layers_of(document["layers"]);
  Json& blocks = document["blocks"];
  std::vector<std::string> names;
  for (const auto& block : blocks.items()) names.push_back(block.key());
  std::vector<std::string> averaged;
  for (const std::string& name : names) {
    if (!mark_block(name, scheme_of, blocks, layers)) averaged.push_back(name);
  }
  if (blocks.size() > names.size()) document["layers"] = runs_of(layers, blocks);
  return averaged;
}

void erase_quantisation(Json& config) {
  for (const char* key : {"quantization_config", "compression_config"}) config.erase(key);
  if (config.contains("text_config") && config["text_config"].is_object())
    erase_quantisation(config["text_config"]);
}

}  // namespace

void mark_quantised(Json& document, const JsonNode& config, Settings& settings) {
  refuse_mlx(config);
  for (const std::string& name : mark_blocks(document, config))
    settings.note(fmt::format(
        "the layers of {} differ in their quantisation, and each is planned at their mean size",
        name));
}

void requantise(Json& document, const Json& quantisation) {
  for (Json& block : document["blocks"]) {
    if (!block.contains("parameters")) continue;
    for (Json& parameter : block["parameters"]) parameter.erase("quantised");
  }
  erase_quantisation(document["config"]);
  if (!quantisation.is_null()) document["config"]["quantization_config"] = quantisation;
  mark_blocks(document, {document["config"], "--base-weights"});
}

bool is_repacked_copy(const std::string& block) {
  return block.starts_with(kCopyPrefix) && block.find_first_of("0123456789") == kCopyPrefix.size();
}

std::optional<DType> checkpoint_cache_dtype(const Graph& graph) {
  if (!graph.document->contains("config")) return std::nullopt;
  const auto quantisation = quantisation_in({graph.document->at("config"), graph.name});
  if (!quantisation) return std::nullopt;
  // DeepSeek-V4 is made for a cache in fp8, although its config does not say so.
  if (graph.document->at("config").value("model_type", Json()) == "deepseek_v4")
    return cache_dtype(*quantisation).value_or(DType::Fp8);
  return cache_dtype(*quantisation);
}

bool has_matrices_in(const Graph& graph, DType format) {
  return std::ranges::any_of(graph.tensors, [=](const Tensor& tensor) {
    return tensor.quantised && tensor.quantised->format == format;
  });
}

}  // namespace tp_plan
