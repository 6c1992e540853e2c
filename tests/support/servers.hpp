#pragma once

#include <string>

#include "commands/plan/outcome.hpp"
#include "commands/plan/request.hpp"

namespace tp_plan::testing {

/// One server on as many GPUs as its pinned degrees take, whether or not it fits.
inline Plan server_of(const std::string& model, const std::string& gpu, const std::string& target,
                      Pins pins = {}) {
  pins.tp = pins.tp.value_or(1);
  pins.pp = pins.pp.value_or(1);
  pins.dp = pins.dp.value_or(1);
  const SearchRequest request =
      make_request({.model = model,
                    .cluster = gpu + ":" + std::to_string(*pins.tp * *pins.pp * *pins.dp),
                    .task = "infer",
                    .target = target,
                    .pins = pins});
  return smallest_plan(request).plan;
}

}  // namespace tp_plan::testing
