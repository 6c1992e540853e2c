#include "models/load_model.hpp"

#include <filesystem>
#include <nlohmann/json.hpp>

#include "core/caller.hpp"
#include "models/data.hpp"
#include "models/graph_reader.hpp"
#include "models/hugging_face.hpp"

namespace tp_plan {
namespace {

namespace fs = std::filesystem;

const JsonNode& presets() {
  static const JsonNode all = JsonNode::parse(model_presets_json(), "the model presets");
  return all;
}

Graph read_either(const JsonNode& document, const std::string& name) {
  if (document.has("layout") && document.has("model")) return read_graph(document["model"]);
  if (!document.has("model_type")) {
    if (document.has("format") || document.has("dims") || document.has("ops") ||
        document.has("blocks")) {
      return read_graph(document);
    }
    document.refuse_slips({"model_type", "dims"});
    document.fail("model_type: is missing",
                  R"(a config.json needs "model_type", and a graph file needs "dims")");
  }
  return read_config(document, name);
}

Graph load_file(const fs::path& path) {
  const fs::path folder = fs::absolute(path).lexically_normal().parent_path();
  const fs::path named = path.filename() == "config.json" ? folder.filename() : path.stem();
  const JsonNode document = JsonNode::load(path);
  if (path.filename() != "config.json" || !document.has("model_type"))
    return read_either(document, named.string());
  // As transformers does. The stated one is where a fine-tuned model came from, and not where it
  // is.
  Json config = document.value();
  config["_name_or_path"] = folder.string();
  return read_either({std::move(config), document.source()}, named.string());
}

}  // namespace

Graph load_model(const std::string& model) {
  if (supplied_document(model) != nullptr)  // whose name is in angle brackets
    return read_either(JsonNode::load(model), model.substr(1, model.size() - 2));
  std::error_code ignored;
  const fs::path path =
      fs::is_directory(model, ignored) ? fs::path(model) / "config.json" : fs::path(model);
  if (fs::exists(path, ignored)) return load_file(path);
  const std::string name = folded(model);
  if (presets().has(name)) return load_model_preset(name);
  if (path.has_parent_path() || path.extension() == ".json") {
    throw InputError(path.string() + ": no such file",
                     "name a config.json, a folder that holds one, a graph file or a preset");
  }
  throw InputError("model '" + model + "' is neither a preset nor a file",
                   suggest(model, model_preset_names()));
}

Graph load_model_preset(const std::string& name) {
  return read_config({presets()[name].value(), "preset " + name}, name);
}

std::vector<std::string> model_preset_names() { return presets().keys(); }

}  // namespace tp_plan
