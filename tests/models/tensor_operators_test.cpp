#include <fmt/format.h>

#include "support/support.hpp"

namespace tp_plan::testing {
namespace {

/// The message for an operator "y" that may read a [batch, six, four] and b [batch, two, four].
std::string refusal_of(const std::string& op) {
  try {
    graph_from(fmt::format(
        R"({{"dims": {{"two": 2, "three": 3, "four": 4, "six": 6}},
            "inputs": {{"x": {{"dims": ["batch", "three"]}}}},
            "parameters": {{"u": {{"dims": ["six", "four", "three"]}}, "v": {{"dims": ["two", "four", "three"]}}}},
            "ops": [{{"name": "a", "op": "linear", "inputs": ["x", "u"]}},
                    {{"name": "b", "op": "linear", "inputs": ["x", "v"]}}, {{"name": "y", "op": {}}}]}})",
        op));
  } catch (const InputError& error) {
    return error.what();
  }
  return "";
}

TEST_CASE("the general operators refuse what would mix samples, or does not add up") {
  for (
      const auto& [op, message] : std::vector<std::pair<std::string, std::string>>{
          {R"("elementwise", "inputs": ["a"], "function": "power", "equation": "bij->bij")",
           "power has 2 arguments"},
          {R"("elementwise", "inputs": ["a"], "function": "exp", "b": 2, "equation": "bij->bij")",
           "is no argument"},
          {R"("elementwise", "inputs": ["a"], "function": "exp", "equation": "bij->bi")",
           "leaves a dimension out"},
          {R"("elementwise", "inputs": ["a"], "function": "exp", "equation": "bij->bijk", "dims": ["batch", "six", "four"])",
           "does not match the equation"},
          {R"("reduce", "inputs": ["a"], "function": "max", "equation": "bij->ij")",
           "mixes the samples"},
          {R"("softmax", "inputs": ["a"], "over": ["batch"])", "names batch"},
          {R"("normalise", "inputs": ["a"], "over": [])", "is empty"},
          {R"("slice", "inputs": ["a"], "from": ["four", "six"], "to": ["two"])", "is no run"},
          {R"("slice", "inputs": ["a"], "from": ["six"], "to": ["batch"])",
           "would mix the samples"},
          {R"("slice", "inputs": ["a"], "from": ["six"], "to": ["two"], "step": 0)", "step: is 0"},
          {R"("unfold", "inputs": ["a"], "from": ["six"], "to": ["two"], "window": ["three"], "grid": [{"size": 6, "count": 2, "taps": 2}])",
           "does not match the dimensions"},
          {R"("concat", "inputs": ["a", "b"], "dims": ["batch", "six", "four"], "along": ["six"])",
           "dimensions of 8 elements"},
      }) {
    CHECK_MESSAGE(refusal_of(op).find(message) != std::string::npos, op, ": ", refusal_of(op));
  }
}

}  // namespace
}  // namespace tp_plan::testing
