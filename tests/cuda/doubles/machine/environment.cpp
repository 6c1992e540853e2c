#include "tests/cuda/doubles/machine/environment.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <stdexcept>

#include "core/names.hpp"

namespace tp_plan::doubles {
namespace {

std::optional<std::int64_t> environment_number(const char* name) {
  const auto text = environment_value(name);
  if (!text) return std::nullopt;
  std::int64_t number = 0;
  const auto [stop, error] = std::from_chars(text->begin(), text->end(), number);
  if (error != std::errc{} || stop != text->end() || number < 0) {
    throw std::invalid_argument(fmt::format("{} is '{}', not a count", name, *text));
  }
  return number;
}

Fault fault_named(std::string_view name) {
  constexpr auto kNames =
      name_list("None", "DroppedEventWait", "WrongLeadingDimension", "StalledGpu", "NcclAsyncError",
                "NcclPeerFailsToJoin", "WrongFusedAttention", "NoFusedAttention");
  static_assert(kNames.size() == ordinal(Fault::NoFusedAttention) + 1);
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) {
    throw std::invalid_argument(fmt::format("DOUBLES_FAULT is '{}', not a Fault", name));
  }
  return static_cast<Fault>(found - kNames.begin());
}

}  // namespace

std::optional<std::string_view> environment_value(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): as NVIDIA's libraries do
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

Machine machine_from_environment() {
  Machine machine;
  if (const auto gpus = environment_number("DOUBLES_GPUS")) machine.gpus = *gpus;
  if (const auto mib = environment_number("DOUBLES_MEMORY_MIB")) machine.memory_bytes = *mib << 20;
  if (const auto seed = environment_number("DOUBLES_SEED")) machine.seed = *seed;
  if (const auto fault = environment_value("DOUBLES_FAULT")) machine.fault = fault_named(*fault);
  machine.has_driver = environment_value("DOUBLES_NO_DRIVER").value_or("0") == "0";
  return machine;
}

}  // namespace tp_plan::doubles
