#pragma once

#include <string>
#include <vector>

#include "commands/plan/command_line.hpp"
#include "commands/plan/options.hpp"
#include "core/names.hpp"

namespace tp_plan {

/// Changed options, with the phrases that tell the user what was changed.
struct Change {
  PlanOptions options;
  Cluster cluster;
  std::vector<std::string> words{};
  std::string cost{};  // What it changes in the training's numbers, if anything.

  template <class Value>
  [[nodiscard]] Change with(std::optional<Value> PlanOptions::* option, Value value) const {
    PlanOptions alone;
    Change next = *this;
    next.options.*option = alone.*option = value;
    next.words.push_back(join(flag_words(alone), " "));
    return next;
  }
};

}  // namespace tp_plan
