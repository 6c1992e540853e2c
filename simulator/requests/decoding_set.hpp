#pragma once

#include <cstdint>
#include <functional>
#include <queue>
#include <vector>

#include "simulator/requests/block_pool.hpp"
#include "simulator/requests/sequence.hpp"

namespace tp_plan {

/// The sequences that one scheduler decodes. They all gain the same tokens in a step, so one clock
/// stands for their progress, and a step costs the same however many they are.
class DecodingSet {
 public:
  DecodingSet(const BlockPool& pool, Sequences& sequences);

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] double mean_context() const;
  /// In the order in which they were added.
  [[nodiscard]] std::vector<int> members() const;

  void add(int id);
  /// The one that was added last. There must be one.
  [[nodiscard]] int newest();
  /// Removes the one that was added last, and brings its counts of tokens up to date.
  int remove_newest();

  /// The blocks that they hold, without those of a shared prefix.
  [[nodiscard]] std::int64_t blocks() const { return blocks_; }
  /// The further blocks that they need for so many more tokens each.
  [[nodiscard]] std::int64_t growth(std::int64_t tokens) const;
  /// The tokens until one of them finishes or fills its window. There must be one.
  [[nodiscard]] std::int64_t tokens_to_milestone();
  /// Adds so many tokens to each, and moves those that finish to `finished`.
  void advance(std::int64_t tokens, std::vector<int>& finished);

 private:
  struct Member {
    int id;
    int membership;
  };
  struct Milestone {
    std::int64_t clock;
    Member member;

    friend bool operator>(const Milestone& left, const Milestone& right) {
      return left.clock != right.clock ? left.clock > right.clock
                                       : left.member.id > right.member.id;
    }
  };
  /// The sequences that still grow in one group, by the clock at which they start a page.
  struct Growth {
    std::vector<int> by_phase;
    int sequences = 0;
  };

  [[nodiscard]] bool is_current(Member member) const {
    return (*sequences_)[member.id].membership == member.membership;
  }
  /// Enters the sequence into the sums, or with a `sign` of -1 takes it out.
  void count(Sequence& sequence, int sign);
  void start_counting(int id);

  const BlockPool* pool_;
  Sequences* sequences_;
  std::vector<Growth> growth_;  // of each group
  std::vector<Member> order_;   // with some that have left
  std::priority_queue<Milestone, std::vector<Milestone>, std::greater<>> milestones_;
  std::int64_t clock_ = 0;
  std::int64_t context_ = 0;  // the sum of their tokens, less the clock
  std::int64_t blocks_ = 0;
  int size_ = 0;
};

/// The blocks that a sequence needs of its own for so many tokens. Only layers that keep every
/// token can share a prefix's.
inline std::int64_t own_blocks(const BlockPool& pool, const Sequence& sequence,
                               std::int64_t tokens) {
  std::int64_t blocks = pool.blocks_for(tokens);
  if (sequence.shared == 0) return blocks;
  for (const CacheGroup& group : pool.groups)
    blocks -= group.most_pages > 0 ? 0 : group.blocks * (sequence.shared / group.page_tokens);
  return blocks;
}

}  // namespace tp_plan
