#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "planner/plan.hpp"
#include "program/program.hpp"

namespace tp_plan {

struct Exchange {
  Phase phase{};
  std::string kind;
  std::string over;  // the mesh axes of its group
  std::int64_t bytes = 0;
  std::int64_t calls = 1;
  Pass pass = Pass::Training;
};

struct OperatorLine {
  std::string name;
  OpKind kind{};
  std::string strategy;
  std::string output;
  std::vector<std::pair<std::string, std::vector<Exchange>>> before;  // by the input that moves
  std::vector<Exchange> after;
};

struct BlockLines {
  std::string name;
  int layers = 1;
  std::vector<OperatorLine> operators;
};

/// Each operator's sharding and the communication around it, as read from the plan's Program.
std::vector<BlockLines> explain(const Plan& plan);

/// All that the first stage sends outside the operators in a training step, summed by kind and
/// group: gradients, weights and the pipeline's messages.
std::vector<Exchange> other_traffic(const Plan& plan);

}  // namespace tp_plan
