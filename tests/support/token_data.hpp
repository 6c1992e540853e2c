#pragma once

#include <random>

#include "support/command.hpp"

namespace tp_plan::testing {

/// JSON Lines of sequences of any length up to `longest`. Every third has labels of its own.
inline std::string random_lines(int count, std::int64_t longest, unsigned seed = 0) {
  constexpr unsigned kTokensOfEveryModel = 11;
  std::mt19937 random(seed);
  std::string text;
  for (int line = 0; line < count; ++line) {
    std::vector<int> ids(2 + (random() % (longest - 1)));
    for (int& id : ids) id = static_cast<int>(random() % kTokensOfEveryModel);
    Json row = {{"input_ids", ids}};
    ids[1] = -100;
    if (line % 3 == 2) row["labels"] = ids;
    text += row.dump() + "\n";
  }
  return text;
}

inline std::vector<double> losses_of(const Json& stats) { return stats.at("losses"); }

}  // namespace tp_plan::testing
