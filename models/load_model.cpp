#include "models/load_model.hpp"

#include <fmt/format.h>

#include <array>
#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>

#include "core/error.hpp"
#include "io/spelling.hpp"
#include "models/data.hpp"
#include "models/graph_reader.hpp"
#include "models/huggingface/config_reader.hpp"
#include "models/huggingface/hub.hpp"
#include "models/other_files.hpp"

namespace tp_plan {
namespace {

namespace fs = std::filesystem;

const JsonNode& presets() {
  static const JsonNode all = JsonNode::parse(model_presets_json(), "the model presets");
  return all;
}

/// Where a pipeline of diffusers keeps the network that is trained.
constexpr std::array kDenoiserConfigs = {"transformer/config.json", "unet/config.json"};
constexpr const char* kModelOptFile = "hf_quant_config.json";

/// Gives the file of this name that lies beside a config, if there is one.
using FileBeside = std::function<std::optional<JsonNode>(const std::string&)>;

FileBeside files_in(const fs::path& folder) {
  return [folder](const std::string& name) -> std::optional<JsonNode> {
    if (std::error_code ignored; !fs::exists(folder / name, ignored)) return std::nullopt;
    return JsonNode::load(folder / name);
  };
}

/// Some tools state a checkpoint's quantisation only in a file beside its config. The config takes
/// it in, so that a plan holds all that its model's size rests on. Returns that file's name.
std::string add_quantisation_beside(const FileBeside& beside, Json& config) {
  const Json own = config.value("quantization_config", Json());
  // ModelOpt has also called itself modelopt_fp4, or stated only its algorithm.
  Json stated = own.contains("quant_algo") ? Json("modelopt") : Json();
  if (own.contains("quant_method")) stated = own["quant_method"];
  for (const auto& [name, method] :
       {std::pair{kModelOptFile, "modelopt"}, std::pair{"quantize_config.json", "gptq"},
        std::pair{"quant_config.json", "awq"}}) {
    const bool agrees =
        own.is_null() || (stated.is_string() && stated.get<std::string>().starts_with(method));
    const std::optional<JsonNode> file = agrees ? beside(name) : std::nullopt;
    if (!file) continue;
    Json merged = {{"quant_method", method}};
    for (const auto& [key, value] : file->find("quantization").value_or(*file).members())
      merged[key] = value.value();
    if (!own.is_null()) merged.update(own);
    config["quantization_config"] = std::move(merged);
    return name;
  }
  return "";
}

/// The file to read in a model's folder. Without a config.json, another file can still tell what
/// the folder holds.
fs::path file_in(const fs::path& folder) {
  for (const char* name : {"config.json", kDenoiserConfigs[0], kDenoiserConfigs[1],
                           "adapter_config.json", "params.json", "model_index.json"}) {
    if (std::error_code ignored; fs::exists(folder / name, ignored)) return folder / name;
  }
  return folder / "config.json";
}

/// Overwrites `_name_or_path` with `location`, as transformers does. The stated value says where a
/// fine-tuned model came from, not where it is now.
Graph read_checkpoint(const JsonNode& document, const FileBeside& beside,
                      const std::string& location, const std::string& name) {
  if (!document.has("model_type")) return read_model(document, name);
  Json config = document.value();
  config["_name_or_path"] = location;
  const std::string added = add_quantisation_beside(beside, config);
  return read_model(
      {std::move(config), document.source() + (added.empty() ? "" : ", with " + added)}, name);
}

Graph load_file(const fs::path& path) {
  const JsonNode document = JsonNode::load(path);
  if (path.filename() != "config.json") {
    // No checkpoint lies beside this file, and a name in it may be that of an ancestor.
    Json config = document.value();
    if (document.has("model_type")) config.erase("_name_or_path");
    return read_model({std::move(config), document.source()}, path.stem().string());
  }
  const fs::path folder = fs::absolute(path).lexically_normal().parent_path();
  return read_checkpoint(document, files_in(folder), folder.string(), folder.filename().string());
}

/// A cache may hold a config without the file that says how its model is quantised. The Hub is
/// asked for that file only if the model's name tells of a format, so that other models need no
/// network.
Graph load_cached(const std::string& id, const fs::path& snapshot) {
  const std::string name = folded(id);
  const JsonNode config = JsonNode::load(snapshot / "config.json");
  const bool may_lack_file =
      (name.find("fp8") != std::string::npos || name.find("fp4") != std::string::npos) &&
      !is_known_absent(snapshot, kModelOptFile) &&
      !config.value().contains(Json::json_pointer("/quantization_config/quant_algo"));
  std::string doubt;
  const auto beside = [&](const std::string& file) -> std::optional<JsonNode> {
    if (auto cached = files_in(snapshot)(file); cached || file != kModelOptFile || !may_lack_file)
      return cached;
    try {
      return fetch_from_hub(id, file);
    } catch (const std::runtime_error& error) {  // The Hub is unreachable, or the model is gated.
      doubt = fmt::format(
          "the cache has no {} for {}, so any quantisation that only that file states is left out: "
          "{}",
          file, id, problem_of(error));
      return std::nullopt;
    }
  };
  Graph graph = read_checkpoint(config, beside, id, id);
  if (!doubt.empty()) graph.notes.push_back(doubt);
  return graph;
}

/// A preset omits a size only where the default is correct, so only its towers need a note.
Graph read_preset(Json config, const std::string& preset, const std::string& name) {
  Graph graph = read_config({std::move(config), "preset " + preset}, name);
  std::erase_if(graph.notes, [](const std::string& note) {
    return note.find(" is multimodal;") == std::string::npos;
  });
  return graph;
}

Graph load_preset_for(const std::string& id, const HubUnreachable& outage) {
  const std::optional<std::string> preset = preset_of_hub_id(id);
  if (!preset)
    throw InputError(
        fmt::format("model {}: no such file or folder, it is not in the Hugging Face cache, and {}",
                    id, outage.what()),
        "name its config.json, a folder that holds it, or a preset from `tp-plan presets`");
  Json config = presets()[*preset].value();
  config["_name_or_path"] = id;
  Graph graph = read_preset(std::move(config), *preset, id);
  graph.notes.insert(
      graph.notes.begin(),
      fmt::format(
          "{} is not in the Hugging Face cache, and {}, so the preset {} is used in its place", id,
          outage.what(), *preset));
  return graph;
}

Graph load_from_hub(const std::string& id) {
  if (const auto snapshot = cached_snapshot(id)) return load_cached(id, *snapshot);
  try {
    std::optional<JsonNode> config = fetch_from_hub(id, "config.json");
    for (const char* const file : kDenoiserConfigs) {
      if (!config) config = fetch_from_hub(id, file);
    }
    if (!config)
      throw InputError(fmt::format("model {}: has no config.json on the Hub", id),
                       "for adapters or a GGUF file, name the model that they were made from");
    const auto beside = [&](const std::string& file) {
      return file == kModelOptFile ? fetch_from_hub(id, file) : std::nullopt;
    };
    return read_checkpoint(*config, beside, id, id);
  } catch (const HubUnreachable& outage) {
    return load_preset_for(id, outage);
  }
}

}  // namespace

Graph read_model(const JsonNode& document, const std::string& name) {
  if (document.has("layout") && document.has("model")) return read_graph(document["model"]);
  if (!document.has("model_type")) {
    if (document.has("format") || document.has("dims") || document.has("ops") ||
        document.has("blocks")) {
      return read_graph(document);
    }
    refuse_other_file(document);
    document.refuse_slips({"model_type", "dims"});
    document.fail("model_type: is missing",
                  R"(a config.json needs "model_type", and a graph file needs "dims")");
  }
  return read_config(document, name);
}

Graph load_model(const std::string& model) {
  std::error_code ignored;
  const fs::path path = fs::is_directory(model, ignored) ? file_in(model) : fs::path(model);
  if (fs::exists(path, ignored)) return load_file(path);
  const std::string name = folded(model);
  if (presets().has(name)) return load_model_preset(name);
  if (is_hub_id(model) && !fs::exists(model, ignored)) return load_from_hub(model);
  if (path.has_parent_path() || path.extension() == ".json") {
    throw InputError(
        path.string() + ": no such file",
        "name a config.json, a folder that holds one, a graph file, a preset or a Hub id");
  }
  throw InputError("model '" + model + "' is neither a preset nor a file",
                   suggest_product(model, model_preset_names()));
}

Graph load_model_preset(const std::string& name) {
  return read_preset(presets()[name].value(), name, name);
}

std::vector<std::string> model_preset_names() { return presets().keys(); }

}  // namespace tp_plan
