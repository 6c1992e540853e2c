#include <fmt/format.h>

#include "support/command.hpp"

// The presets against the published timings of kernels and collectives.

namespace tp_plan::testing {
namespace {

constexpr std::array kPublishedTables = {"attention", "attention_fwd_bwd", "collectives",
                                         "custom_all_reduce", "gemm"};

Json fit_of_published(const std::string& folder, const std::string& output) {
  Words words = {"calibrate", "presets", "-o", output};
  for (const char* table : kPublishedTables)
    words.push_back(fmt::format("{}/{}.csv", folder, table));
  return json_of(words);
}

TEST_CASE("the presets are what `make presets` fits, and follow the published timings") {
  const auto folder = shared_path("measurements");
  if (!folder) return;
  const Scratch scratch;
  const Json report = fit_of_published(*folder, scratch.path("fit.json"));
  int kinds = 0;
  for (const Json& error : report["errors"]) {
    INFO(error.dump());
    const Json& large = error["large"];
    CHECK(std::abs(large["before"].get<double>() - large["after"].get<double>()) < 0.003);
    if (error["subject"] != "all") continue;
    CHECK(large["before"].get<double>() < 0.1);
    ++kinds;
  }
  CHECK(kinds == 5);
}

}  // namespace
}  // namespace tp_plan::testing
