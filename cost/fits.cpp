#include "cost/fits.hpp"

#include <cstdlib>
#include <filesystem>

#include "cost/data.hpp"

namespace tp_plan {
namespace {

JsonNode load_fit(const std::string& name, std::string_view compiled_in) {
  const char* const folder = std::getenv("TP_PLAN_FITS");  // NOLINT(concurrency-mt-unsafe)
  if (folder != nullptr && std::filesystem::exists(std::filesystem::path(folder) / name))
    return JsonNode::load(std::filesystem::path(folder) / name);
  return JsonNode::parse(compiled_in, "the presets' " + name);
}

}  // namespace

const JsonNode& kernel_fit() {
  static const JsonNode fit = load_fit("kernel_fit.json", kernel_fit_json());
  return fit;
}

const JsonNode& run_fit() {
  static const JsonNode fit = load_fit("run_fit.json", run_fit_json());
  return fit;
}

}  // namespace tp_plan
