#pragma once

#include <array>
#include <vector>

#include "cost/frameworks/target.hpp"
#include "program/program.hpp"

// A forward pass that runs beside another micro-batch's backward pass. In each layer the two take
// turns, so that one computes while the other's tokens travel to the experts or back.

namespace tp_plan {

// The lanes of a pair, in the order of their entries in the schedule.
constexpr int kForwardLane = 0;
constexpr int kBackwardLane = 1;

constexpr int kExchangeStream = 3;

/// Whether the loop sends tokens to experts, so that it gains from a partner.
bool exchanges_tokens(const Loop& loop);

/// Rounds of one loop, or of a loop of each lane side by side.
struct Stretch {
  std::array<int, 2> loops{-1, -1};  // by lane; -1 if the lane rests
  std::array<int, 2> first_rounds{};
  int rounds = 0;
};

/// Pairs the layers with experts in the order in which each pass reaches them. All others run
/// alone.
std::vector<Stretch> pair_layers(const Task& forward, const Task& backward);

/// An instruction's place in a round of two loops.
struct PairedStep {
  int lane = 0;
  int instruction = 0;  // in the lane's loop
  int stream = kComputeStream;
  std::vector<int> waits{};  // earlier steps of the round
  bool is_exchange = false;
};

/// The order of Megatron-Core's combined 1F1B: a lane goes on until it needs the tokens that it has
/// just sent off, and then the other has its turn.
std::vector<PairedStep> take_turns(const Loop& forward, const Loop& backward);

/// The share of an exchange's time that the other lane's kernels lose to it.
double exchange_hindering(Platform platform);

}  // namespace tp_plan
