#pragma once

#include <vector>

#include "cost/signature.hpp"
#include "planner/plan.hpp"

// An engine's iteration lays the tokens of its prompts and of its decoding sequences side by side.
// Most operators see only how many there are. Those that keep a state for each sequence see the
// prompts and the decoding sequences apart, and the head sees only the tokens that are sampled.

namespace tp_plan {

enum class IterationPart : std::uint8_t {
  Tokens,       // operators that take each token by itself
  Experts,      // the same, but with the tokens of all ranks that share them
  Prompts,      // operators with a state, on so many prompts of one length
  Decoding,     // the same on so many sequences, with so many tokens each
  DecodeHead,   // the head and the engine's own work, in an iteration without prompts
  PromptsHead,  // and in one with prompts
};
constexpr int kIterationParts = 6;

/// The instructions of one layer of each block, and after those, of each stage's message.
using PartSignatures = std::vector<std::vector<Signature>>;

/// Lowers the parts of a server's iterations, at any size.
class IterationLowering {
 public:
  /// Each decoding sequence has `queries` tokens in a step, which is 1 without speculation.
  IterationLowering(Plan server, int queries);

  /// `count` is that of one rank's tokens or sequences.
  PartSignatures lower(IterationPart part, std::int64_t count, std::int64_t length);

  /// Its sizes are those of the last call.
  [[nodiscard]] const Plan& plan() const { return plan_; }

 private:
  void resize(IterationPart part, std::int64_t count, std::int64_t length);

  Plan plan_;
  int queries_;
  std::vector<IterationPart> parts_;  // of each operator, in decoding
  std::vector<int> sent_;             // the tensor that each stage but the last sends on
};

}  // namespace tp_plan
