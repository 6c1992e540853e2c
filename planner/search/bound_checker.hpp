#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "core/names.hpp"

namespace tp_plan {

struct Plan;

/// The lower bounds by which the search skips plans without simulating them.
enum class Bound : std::uint8_t {
  // On a training step's time, from the root of the search to its leaves. Each holds for the plans
  // that fit, among those with the choices made so far.
  Arithmetic,
  Mesh,
  MicroBatch,
  Context,
  Experts,
  ExactFit,
  Grid,
  Zero,
  // A later one of these replaces an earlier one, as it is for another choice.
  Schedule,
  WholeLayers,  // holds until a simulation corrects the budget of memory
  Chunks,
  TaskReplay,
  // On the memory of training.
  LayoutBytes,
  StageBytes,  // an estimate, by which chunks are cut, and not a strict bound
  // Of inference.
  ServingWeights,
  ServingBytes,
  FirstToken,
  Token,
  Generation,
};
constexpr auto enum_names(Bound) {
  return name_list("arithmetic", "mesh", "micro-batch", "context", "experts", "exact fit", "grid",
                   "ZeRO", "schedule", "whole layers", "chunks", "task replay", "layout bytes",
                   "stage bytes", "serving weights", "serving bytes", "first token", "token",
                   "generation");
}

/// The search's checked mode. A bound that is too high would lose the best plan in silence. So a
/// search that is given a checker holds each plan that it simulates against all bounds that it
/// stated on the way there, and it also simulates some plans that its bounds rule out.
class BoundChecker {
 public:
  struct Record {
    int checks = 0;
    double worst_ratio = 0;  // of the bound over the simulated value; above 1 the bound is wrong
    std::string worst_plan;
  };

  void check(Bound bound, double claimed, double simulated, const Plan& plan);
  [[nodiscard]] const Record& record(Bound bound) const { return records_[ordinal(bound)]; }

 private:
  std::array<Record, kEnumSize<Bound>> records_;
};

}  // namespace tp_plan
