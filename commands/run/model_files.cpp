#include "commands/run/model_files.hpp"

#include <filesystem>
#include <nlohmann/json.hpp>

#include "commands/run/run_inputs.hpp"
#include "exports/transformers_script.hpp"
#include "io/files.hpp"

namespace tp_plan {
namespace {

namespace fs = std::filesystem;

/// Its tokenizer and its processors, and the code of a model that brings its own.
bool goes_with_model(const fs::path& file) {
  const std::string name = file.filename();
  return name.starts_with("tokenizer") || name.starts_with("vocab.") ||
         name.starts_with("chat_template.") || name.ends_with("processor_config.json") ||
         name.ends_with(".model") || name.ends_with(".tiktoken") || name.starts_with("modeling_") ||
         name.starts_with("configuration_") || name.starts_with("tokenization_") ||
         name == "merges.txt" || name == "special_tokens_map.json" || name == "added_tokens.json" ||
         name == "generation_config.json";
}

/// The folder's config says more than a preset's does, such as which token ends a text.
Json model_config(const Plan& plan, const std::optional<std::string>& source) {
  Json config = plan.graph.document->at("config");
  if (source && fs::exists(fs::path(*source) / "config.json") &&
      !has_other_config(*source, plan.graph))
    config = JsonNode::load(fs::path(*source) / "config.json").value();
  // transformers then rounds the master weights as the run did.
  config["dtype"] = torch_dtype_name(plan.workload.dtype);
  if (config.contains("torch_dtype")) config["torch_dtype"] = config["dtype"];
  config.erase("_name_or_path");  // The exports would take the old weights from there.
  return config;
}

Json adapter_config(const ModelFacts& model, const std::optional<std::string>& source) {
  Json config = {
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path", source ? Json(fs::absolute(*source).string()) : Json()},
      {"fan_in_fan_out", model.type == "gpt2"}};
  config.update(lora_arguments(model));
  return config;
}

}  // namespace

std::map<std::string, std::string> model_files(const Plan& plan,
                                               const std::optional<std::string>& source,
                                               bool only_adapters, const Reporter& reporter) {
  std::map<std::string, std::string> files;
  std::error_code ignored;
  for (const auto& entry :
       source ? fs::directory_iterator(*source, ignored) : fs::directory_iterator()) {
    if (entry.is_regular_file(ignored) && goes_with_model(entry.path()))
      files[entry.path().filename()] = MappedFile(entry.path()).bytes();
  }
  try {
    const ModelFacts model = model_facts(plan.graph);
    files[only_adapters ? "adapter_config.json" : "config.json"] =
        json_text(only_adapters ? adapter_config(model, source) : model_config(plan, source));
  } catch (const Obstacle& obstacle) {
    reporter.note("the checkpoint will resume, but transformers will not load it: " +
                  problem_of(obstacle));
  }
  return files;
}

}  // namespace tp_plan
