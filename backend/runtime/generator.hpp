#pragma once

#include "backend/runtime/runner.hpp"

namespace tp_plan {

// The names of the tensors in a generation's dump. Both are [batch, output_len].
constexpr const char* kSampledTokensTensor = "tokens";
constexpr const char* kSampledLogitsTensor = "picked logits";
// Layers of multi-token prediction add these two, which are [depth, batch, output_len].
constexpr const char* kDraftTokensTensor = "drafts";
constexpr const char* kDraftLogitsTensor = "drafted logits";

using Prompt = std::vector<std::int32_t>;

/// Generates tokens. Each call of `step` is a whole generation from the same prompts.
class Generator final : public Runner {
 public:
  /// The prompts are the tokens in the settings, or else seeded values.
  Generator(Program whole, RunSettings given, const ExecutionContext& execution = {});

  /// Throws a RunError if a logit is not finite.
  StepResult step(HostTensors* dump) override;

  /// The tokens of the last generation. Each sequence ends at its first stop token, if it has one.
  [[nodiscard]] const std::vector<Prompt>& generated() const { return generated_; }
  /// How many tokens it computed for each sequence, which is fewer than planned if all stopped.
  [[nodiscard]] std::int64_t tokens_made() const { return tokens_made_; }

 private:
  struct Picks {
    HostTensor ids;
    HostTensor logits;
  };

  /// Runs the decode steps from `first` up to `end`, after the prefill if they start at 0.
  StepResult run_steps(std::int64_t first, std::int64_t end);
  Picks gather_picks();
  /// Sets `generated_` from so many tokens of each sequence, and says whether all have stopped.
  bool cut_at_stop_tokens(const HostTensor& ids, std::int64_t count);
  /// The index of the sequence in a slot of the rank's replica, or -1 if the slot is idle.
  [[nodiscard]] int sequence_in(std::int64_t slot, int rank) const;
  void load_prompts(Executor& executor) const;
  void reset_lengths(Executor& executor) const;
  void gather_sampled_tokens(const Executor& executor, HostTensor& ids, HostTensor& logits) const;

  Generation generation_;
  std::vector<Prompt> prompts_;
  std::vector<Prompt> generated_;
  Ranks ranks_;
  int steps_ = 0;
  std::int64_t tokens_made_ = 0;
};

}  // namespace tp_plan
