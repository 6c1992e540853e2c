#include "planner/search/pin_checks.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

#include "core/arithmetic.hpp"

namespace tp_plan {

void check_degrees(int devices, const Pins& pins) {
  std::vector<std::string> flags;
  double pinned = 1;
  for (const auto& [flag, degree] : {std::pair{"--dp", pins.dp}, std::pair{"--tp", pins.tp},
                                     std::pair{"--pp", pins.pp}, std::pair{"--cp", pins.cp}}) {
    if (!degree) continue;
    flags.push_back(fmt::format("{} {}", flag, *degree));
    pinned *= *degree;
    if (devices % *degree == 0) continue;
    throw InputError(
        fmt::format("{} does not divide the {} devices", flags.back(), devices),
        fmt::format("use one of {}, or a cluster of {} devices", fmt::join(divisors(devices), ", "),
                    std::max(1, devices / *degree) * *degree));
  }
  // With the other three pinned, a remainder is more likely a slip than a wish for cp.
  if (std::fmod(devices, pinned) != 0 || (pins.dp && pins.tp && pins.pp && pinned != devices)) {
    throw InputError(
        fmt::format("{} do not make the cluster's {} devices", join(flags, " and "), devices),
        "dp × tp × pp × cp is the device count; leave one of them out, and it is derived");
  }
}

void check_pipeline(int layers, const Pins& pins) {
  const std::int64_t chunks =
      std::int64_t{pins.pp.value_or(1)} *
      pins.virtual_stages.value_or(pins.schedule == Schedule::Interleaved ? 2 : 1);
  if (pins.pp > 1 && chunks > layers) {
    throw InputError(fmt::format("--pp {} makes {} chunks of a model that has {} layers, the "
                                 "embedding and the head counted",
                                 *pins.pp, chunks, layers),
                     "use a smaller --pp, or fewer virtual stages");
  }
  const bool interleaves = pins.schedule == Schedule::Interleaved;
  if (pins.pp != 1 && pins.schedule && pins.virtual_stages &&
      interleaves != (pins.virtual_stages > 1)) {
    throw InputError(fmt::format("--schedule {} contradicts --virtual-stages {}",
                                 name_of(*pins.schedule), *pins.virtual_stages),
                     "the interleaved schedule has several virtual stages, and the others one");
  }
}

}  // namespace tp_plan
