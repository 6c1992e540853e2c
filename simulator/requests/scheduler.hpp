#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "simulator/requests/batch.hpp"
#include "simulator/requests/decoding_set.hpp"

namespace tp_plan {

/// An engine's scheduler, with its queue and its paged cache. First come is first served, and when
/// the cache runs out, the newest sequence is pre-empted and later computed again.
class BatchScheduler {
 public:
  BatchScheduler(const SchedulerRules& rules, const BlockPool& pool, std::int64_t blocks,
                 const Speculation& speculation, Sequences& sequences);

  void enqueue(int id);
  /// Its requests, running or waiting.
  [[nodiscard]] int load() const { return running() + static_cast<int>(waiting_.size()); }
  [[nodiscard]] int running() const { return decoding_.size() + (reading_ >= 0 ? 1 : 0); }

  /// Forms the next batch from the requests that had reached it by `known_s`. If that is before
  /// `start_s`, it does not yet know which sequences the batch before has finished.
  void form(double known_s, double start_s, ScheduledBatch& batch);
  /// For how many steps, up to `most`, that batch would be formed again if nothing arrived.
  [[nodiscard]] std::int64_t repeats(const ScheduledBatch& batch, std::int64_t most);
  /// Ends the batch after so many steps, and appends the requests that are done here.
  void complete(const ScheduledBatch& batch, std::int64_t steps, double end_s,
                std::vector<int>& finished);

  /// During the last of so many steps of the batch.
  [[nodiscard]] std::int64_t free_blocks(const ScheduledBatch& batch, std::int64_t steps) const;
  [[nodiscard]] std::int64_t blocks() const { return blocks_; }
  [[nodiscard]] std::vector<int> decoding() const { return decoding_.members(); }
  /// Since the last batch ended.
  [[nodiscard]] const std::vector<int>& preempted() const { return preempted_; }

 private:
  /// A sequence whose last step has been scheduled. It keeps its place and its blocks until the
  /// scheduler sees that step's tokens.
  struct Leaving {
    std::int64_t admission;
    std::int64_t blocks;
    std::int64_t promised;
  };

  /// What so many more steps add to a sequence. Under speculation the steps take turns at the whole
  /// numbers around the mean.
  [[nodiscard]] std::int64_t tokens_of(std::int64_t steps) const;
  [[nodiscard]] std::int64_t final_blocks(const Sequence& sequence) const;
  [[nodiscard]] std::int64_t unused_blocks() const {
    return blocks_ - decoding_.blocks() - prompt_blocks_ - step_blocks_ - leaving_blocks_;
  }
  [[nodiscard]] bool has_room_for(const Sequence& sequence) const;

  void schedule_decoding(ScheduledBatch& batch);
  void continue_prompt(ScheduledBatch& batch);
  void admit(double known_s, double start_s, ScheduledBatch& batch);
  void add_chunk(int id, std::int64_t held_blocks, ScheduledBatch& batch);
  void preempt_newest();
  void release_leaving(int keep);

  SchedulerRules rules_;
  const BlockPool* pool_;
  std::int64_t blocks_;
  std::int64_t checked_tokens_;  // of the budget, for each sequence that decodes
  double tokens_per_step_;
  Sequences* sequences_;

  std::deque<int> waiting_;
  DecodingSet decoding_;
  int reading_ = -1;              // the sequence whose prompt is partly read
  std::vector<Leaving> leaving_;  // in the order of admission
  std::int64_t leaving_blocks_ = 0;
  std::int64_t admissions_ = 0;
  std::int64_t steps_ = 0;
  std::int64_t prompt_blocks_ = 0;    // held by the sequences whose prompts are being read
  std::int64_t promised_blocks_ = 0;  // what the running sequences will hold when they finish

  // These describe the batch that is being formed, or is running.
  std::int64_t budget_ = 0;
  std::int64_t step_blocks_ = 0;  // the decoding sequences' new blocks
  bool is_blocked_ = false;       // the queue's first request must wait for another to finish
  bool has_run_out_ = false;      // of blocks, so that nothing is admitted
  std::vector<int> preempted_;
};

}  // namespace tp_plan
