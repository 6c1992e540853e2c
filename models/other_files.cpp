#include "models/other_files.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/plain_text.hpp"
#include "models/unknown_architecture.hpp"

namespace tp_plan {
namespace {

/// The flags that describe a PEFT adapter. If `target_modules` is a string, it is a regular
/// expression or "all-linear", and the default of --lora-on is used.
std::string adapter_flags(const JsonNode& adapter) {
  std::string flags = "--lora-rank " + (adapter.has("r") ? adapter["r"].value().dump() : "RANK");
  const auto modules = adapter.find("target_modules");
  if (!modules || modules->is_text()) return flags;
  std::vector<std::string> names;
  for (const JsonNode& name : modules->items()) names.push_back(name.text());
  return flags + " --lora-on " + shortened(join(names, ","), 300);
}

struct OtherFile {
  std::vector<std::string> keys;  // any one of these keys identifies the file
  const char* what;
  const char* remedy = "name the config.json beside it, or their folder";
};

}  // namespace

void refuse_other_file(const JsonNode& document) {
  if (document.has("peft_type") || document.has("base_model_name_or_path")) {
    const auto base = document.find("base_model_name_or_path");
    document.fail(
        "is the adapter_config.json of a PEFT adapter, which does not hold the model",
        fmt::format("plan the config.json of its base model{}, with {}",
                    base ? ", " + shortened(base->text(), 200) : "", adapter_flags(document)));
  }
  if (document.has("dim") && document.has("n_layers")) {
    document.fail(
        "is a params.json, in the format of Mistral's and Meta's own code, and no config of "
        "transformers",
        "name the config.json of the same model. Its repository on Hugging Face has one, or the "
        "one that is converted for transformers does");
  }
  if (document.has("_diffusers_version") && document.has("_class_name"))
    throw UnknownArchitecture(document.place() + ": is a config of diffusers",
                              "describe the network as a graph (docs/graph-format.md)", document);
  static const std::vector<OtherFile> others = {
      {{"weight_map"}, "the index of a checkpoint's tensors"},
      {{"tokenizer_class", "added_tokens", "added_tokens_decoder", "bos_token", "eos_token"},
       "a tokenizer's file"},
      {{"image_processor_type", "feature_extractor_type", "processor_class"},
       "the config of a preprocessor"},
      {{"quantization", "quant_method", "desc_act", "w_bit"}, "a checkpoint's quantisation"},
      {{"_from_model_config", "do_sample", "top_p"}, "a generation_config.json"},
      {{"log_history"}, "a trainer's state"},
      {{"zero_optimization"}, "a config of DeepSpeed", "name the model's config.json"},
      {{"devices", "groups"}, "a cluster file", "give it to --cluster, and name a model here"}};
  for (const OtherFile& other : others) {
    if (std::ranges::any_of(other.keys,
                            [&](const std::string& key) { return document.has(key); }) &&
        !document.has("hidden_size") && !document.has("architectures"))
      document.fail(fmt::format("is {}, and not a model's config", other.what), other.remedy);
  }
}

}  // namespace tp_plan
