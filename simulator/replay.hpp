#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "cost/frameworks/target.hpp"
#include "program/program.hpp"
#include "simulator/finding.hpp"
#include "simulator/straggler.hpp"

namespace tp_plan {

/// One replayed instruction, or a whole schedule entry if `instruction` is null.
struct ReplayEvent {
  int rank = 0;
  int entry = 0;
  const Instruction* instruction = nullptr;
  int layer = 0;
  std::int64_t position = 0;  // of the instruction in its task, with loops unrolled
  double start_s = 0;
  double end_s = 0;
  int stream = kComputeStream;  // in a pair of passes, it can differ from the instruction's own
};

/// Whether tasks of this phase pass activations or gradients between chunks.
constexpr bool is_message(Phase phase) {
  return phase == Phase::ReceiveInput || phase == Phase::SendOutput ||
         phase == Phase::ReceiveGradient || phase == Phase::SendGradient;
}

struct ReplayOptions {
  bool all_ranks = false;  // replay every rank, not just one for each class of ranks
  /// Called for every schedule entry, and for each instruction of the first
  /// `detailed_micro_batches` micro-batches.
  std::function<void(const ReplayEvent&)> observer{};
  int detailed_micro_batches = 2;
  Stragglers stragglers{};
};

struct RankTimes {
  int rank = 0;
  double end_s = 0;
  double compute_s = 0;
  double bubble_s = 0;     // waiting for a partner that has not yet arrived
  double host_wait_s = 0;  // the part of `compute_s` in which launches could not keep up
};

struct Replay {
  std::optional<Finding> finding;
  std::vector<RankTimes> ranks;
};

/// Plays one training step on streams and links. A rank cannot pass a communication step until
/// its partners reach theirs: the worst case, where sends block and communicators take turns. So
/// a replay that ends proves that all communication is matched and that nothing deadlocks.
/// Messages between stages are matched in that way too, but timed as the Program's `messaging`
/// says.
Replay replay(const Program& program, Platform platform, const ReplayOptions& options = {});

}  // namespace tp_plan
