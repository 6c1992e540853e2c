#include <set>
#include "core/files.hpp"
#include "models/load_model.hpp"
#include "support/support.hpp"

namespace tp_plan::testing {
namespace {

TEST_CASE("real configs give transformers' parameter count, or are refused by their model_type") {
  const auto folder = shared_path("samples/configs/");
  if (!folder) return;
  const std::set<std::string> known = {
      "LlamaForCausalLM", "GPT2LMHeadModel",    "MistralForCausalLM",  "Qwen2ForCausalLM",
      "Qwen3ForCausalLM", "MixtralForCausalLM", "Qwen2MoeForCausalLM", "Qwen3MoeForCausalLM"};
  int read = 0;
  for (const std::string& line : split(read_text(*folder + "parameters.tsv"), '\n')) {
    const Words cells = split(line, '\t');
    if (!cells[0].ends_with(".json")) continue;
    INFO(line);
    if (known.contains(cells[3]) && JsonNode::load(*folder + cells[0]).has("quantization_config")) {
      check_refused([&] { load_model(*folder + cells[0]); }, {"quantization_config"});
    } else if (known.contains(cells[3])) {
      CHECK(std::to_string(parameter_count(load_model(*folder + cells[0]))) == cells[1]);
      ++read;
    } else {
      check_refused([&] { load_model(*folder + cells[0]); }, {"model_type"});
    }
  }
  CHECK(read >= 10);
}

}  // namespace
}  // namespace tp_plan::testing
