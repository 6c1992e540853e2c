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

/// Raises each limit on TTFT and TPOT that these times miss, just enough to keep it.
Change with_looser_limits(Change change, double first_token_s, double token_s);

/// Joins flags with spaces and other phrases with commas: "--kv-dtype fp8 --dtype fp8", but "4
/// devices, no pins".
std::string change_text(const std::vector<std::string>& words);

/// Whether the cluster was named as GPU:COUNT, so that `name` can take its place.
bool is_counted(const Input& given, const std::string& name);

}  // namespace tp_plan
