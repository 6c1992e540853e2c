#include "simulator/requests/scheduler.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/arithmetic.hpp"

namespace tp_plan {

BatchScheduler::BatchScheduler(const SchedulerRules& rules, const BlockPool& pool,
                               std::int64_t blocks, const Speculation& speculation,
                               Sequences& sequences)
    : rules_(rules),
      pool_(&pool),
      blocks_(blocks),
      checked_tokens_(1 + speculation.draft_tokens),
      tokens_per_step_(speculation.tokens_per_step()),
      sequences_(&sequences),
      decoding_(pool, sequences) {
  // Every running sequence must find room in the budget.
  if (rules.mixes)
    rules_.sequences = static_cast<int>(
        std::clamp<std::int64_t>(rules.batched_tokens / checked_tokens_, 1, rules.sequences));
}

void BatchScheduler::enqueue(int id) {
  Sequence& sequence = (*sequences_)[id];
  if (is_blocked_ && !waiting_.empty()) {
    // It waits for the same reason as those before it.
    const Sequence& last = (*sequences_)[waiting_.back()];
    sequence.has_waited_for_cache = last.has_waited_for_cache;
    sequence.has_waited_for_cap = last.has_waited_for_cap;
  }
  waiting_.push_back(id);
}

std::int64_t BatchScheduler::tokens_of(std::int64_t steps) const {
  if (tokens_per_step_ == 1) return steps;
  const auto until = [&](std::int64_t step) {
    return static_cast<std::int64_t>(static_cast<double>(step) * tokens_per_step_);
  };
  return until(steps_ + steps) - until(steps_);
}

std::int64_t BatchScheduler::final_blocks(const Sequence& sequence) const {
  if (rules_.reserved_share == 0) return 0;
  return own_blocks(*pool_, sequence, sequence.request.input_len + sequence.to_generate - 1);
}

/// A prompt is admitted only if all of it fits, although its chunks take their blocks one by one.
bool BatchScheduler::has_room_for(const Sequence& sequence) const {
  const std::int64_t unused = unused_blocks();
  if (rules_.reserved_share == 0) return own_blocks(*pool_, sequence, sequence.prompt()) <= unused;
  const std::int64_t to_come = std::max<std::int64_t>(0, promised_blocks_ - (blocks_ - unused));
  return static_cast<double>(final_blocks(sequence)) <=
         static_cast<double>(unused) - (rules_.reserved_share * static_cast<double>(to_come));
}

void BatchScheduler::release_leaving(int keep) {
  for (; length(leaving_) > keep; leaving_.pop_back()) {
    leaving_blocks_ -= leaving_.back().blocks;
    promised_blocks_ -= leaving_.back().promised;
  }
}

void BatchScheduler::preempt_newest() {
  has_run_out_ = true;
  // One that is leaving loses nothing by it, as its last token is on its way.
  if (reading_ < 0 && !leaving_.empty() &&
      leaving_.back().admission > (*sequences_)[decoding_.newest()].admission) {
    release_leaving(length(leaving_) - 1);
    return;
  }
  const int id = reading_ >= 0 ? std::exchange(reading_, -1) : decoding_.remove_newest();
  Sequence& sequence = (*sequences_)[id];
  prompt_blocks_ = 0;
  promised_blocks_ -= final_blocks(sequence);
  sequence.has_cache = false;
  sequence.has_waited_for_cache = true;
  waiting_.push_front(id);
  preempted_.push_back(id);
}

void BatchScheduler::schedule_decoding(ScheduledBatch& batch) {
  // A lone sequence fits, although a step of speculation may pass its end.
  while ((step_blocks_ = decoding_.growth(tokens_of(1))) > 0 && unused_blocks() < 0 &&
         running() + length(leaving_) > 1)
    preempt_newest();
  batch.decoding = decoding_.size();
  budget_ -= batch.decoding * checked_tokens_;
}

void BatchScheduler::add_chunk(int id, std::int64_t held_blocks, ScheduledBatch& batch) {
  const Sequence& sequence = (*sequences_)[id];
  const std::int64_t left = sequence.prompt() - sequence.cached;
  const std::int64_t tokens = std::min(left, budget_);
  prompt_blocks_ += own_blocks(*pool_, sequence, sequence.cached + tokens) - held_blocks;
  budget_ -= tokens;
  batch.chunks.push_back({id, sequence.cached, tokens, tokens == left});
}

void BatchScheduler::continue_prompt(ScheduledBatch& batch) {
  if (reading_ < 0 || budget_ <= 0) return;
  const std::int64_t budget = budget_;
  add_chunk(reading_, prompt_blocks_, batch);
  if (unused_blocks() >= 0) {
    reading_ = -1;
    return;
  }
  batch.chunks.pop_back();
  budget_ = budget;
  preempt_newest();
}

void BatchScheduler::admit(double known_s, double start_s, ScheduledBatch& batch) {
  while (!has_run_out_ && !waiting_.empty() && budget_ > 0) {
    const int id = waiting_.front();
    Sequence& sequence = (*sequences_)[id];
    if (sequence.reached_s > known_s) return;
    const bool is_full = running() + length(leaving_) + length(batch.chunks) >= rules_.sequences;
    if (is_full || !has_room_for(sequence)) {
      (is_full ? sequence.has_waited_for_cap : sequence.has_waited_for_cache) = true;
      is_blocked_ = true;
      return;
    }
    if (!sequence.has_cache) sequence.cached = sequence.shared;
    waiting_.pop_front();
    sequence.admission = admissions_++;
    promised_blocks_ += final_blocks(sequence);
    if (sequence.has_cache) {
      sequence.first_token_s = start_s;
      decoding_.add(id);
    } else {
      add_chunk(id, 0, batch);
    }
  }
}

void BatchScheduler::form(double known_s, double start_s, ScheduledBatch& batch) {
  batch.decoding = 0;
  batch.chunks.clear();
  has_run_out_ = false;
  if (known_s >= start_s) release_leaving(0);
  budget_ = rules_.batched_tokens;
  step_blocks_ = 0;
  is_blocked_ = false;
  // Sequences that come with their cache decode at once, so they too are admitted first.
  const bool admits_first =
      !rules_.mixes || (!waiting_.empty() && (*sequences_)[waiting_.front()].has_cache);
  if (!admits_first) schedule_decoding(batch);
  continue_prompt(batch);
  admit(known_s, start_s, batch);
  // Under the usual order, one of those may have followed a pre-empted prompt.
  if (!admits_first) batch.decoding = decoding_.size();
  if (admits_first && batch.chunks.empty()) schedule_decoding(batch);
  batch.mean_context = decoding_.mean_context();
}

std::int64_t BatchScheduler::repeats(const ScheduledBatch& batch, std::int64_t most) {
  if (!batch.chunks.empty() || (!waiting_.empty() && (!is_blocked_ || !leaving_.empty()))) return 1;
  if (batch.decoding == 0) return most;
  const auto tokens = static_cast<double>(decoding_.tokens_to_milestone());
  std::int64_t steps =
      std::clamp<std::int64_t>(static_cast<std::int64_t>(tokens / tokens_per_step_), 1, most);
  while (steps > 1 && free_blocks(batch, steps) < 0) steps /= 2;
  return steps;
}

std::int64_t BatchScheduler::free_blocks(const ScheduledBatch& batch, std::int64_t steps) const {
  if (steps == 1 || batch.decoding == 0) return unused_blocks();
  return unused_blocks() + leaving_blocks_ + step_blocks_ - decoding_.growth(tokens_of(steps));
}

void BatchScheduler::complete(const ScheduledBatch& batch, std::int64_t steps, double end_s,
                              std::vector<int>& finished) {
  const int first = length(finished);
  release_leaving(0);
  preempted_.clear();
  if (batch.decoding > 0) {
    decoding_.advance(tokens_of(steps), finished);
    steps_ += steps;
  }
  step_blocks_ = 0;
  if (!batch.chunks.empty()) prompt_blocks_ = 0;
  for (const PromptChunk& chunk : batch.chunks) {
    Sequence& sequence = (*sequences_)[chunk.request];
    sequence.cached += chunk.tokens;
    if (!chunk.is_last) {
      reading_ = chunk.request;
      prompt_blocks_ = own_blocks(*pool_, sequence, sequence.cached);
      continue;
    }
    if (++sequence.generated == 1) sequence.first_token_s = end_s;
    if (sequence.generated < sequence.to_generate) {
      decoding_.add(chunk.request);
    } else {
      finished.push_back(chunk.request);
    }
  }
  for (int index = first; index < length(finished); ++index) {
    const Sequence& sequence = (*sequences_)[finished[index]];
    leaving_.push_back({sequence.admission, own_blocks(*pool_, sequence, sequence.cached),
                        final_blocks(sequence)});
    leaving_blocks_ += leaving_.back().blocks;
  }
  std::ranges::sort(leaving_, {}, &Leaving::admission);
}

}  // namespace tp_plan
