#include <algorithm>

#include "core/files.hpp"
#include "models/load_model.hpp"
#include "support/support.hpp"

namespace tp_plan::testing {
namespace {

TEST_CASE("real configs give transformers' parameter count, or are refused by their model_type") {
  const auto folder = shared_path("samples/configs/");
  if (!folder) return;
  int read = 0;
  for (const std::string& line : split(read_text(*folder + "parameters.tsv"), '\n')) {
    const Words cells = split(line, '\t');
    if (!cells[0].ends_with(".json")) continue;
    INFO(line);
    const std::string type = JsonNode::load(*folder + cells[0])["model_type"].text();
    if (cells[1].empty() || std::ranges::count(Words{"bert", "vit", "t5", "mamba"}, type) > 0) {
      check_refused([&] { load_model(*folder + cells[0]); }, {"model_type", type});
    } else {
      CHECK(std::to_string(parameter_count(load_model(*folder + cells[0]))) == cells[1]);
      ++read;
    }
  }
  CHECK(read >= 39);
}

}  // namespace
}  // namespace tp_plan::testing
