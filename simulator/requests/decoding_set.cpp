#include "simulator/requests/decoding_set.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

bool grows(const CacheGroup& group, std::int64_t tokens) {
  return group.most_pages == 0 || tokens <= (group.most_pages - 1) * group.page_tokens;
}

}  // namespace

DecodingSet::DecodingSet(const BlockPool& pool, Sequences& sequences)
    : pool_(&pool), sequences_(&sequences) {
  for (const CacheGroup& group : pool.groups)
    growth_.push_back({std::vector<int>(grows(group, 1) ? group.page_tokens : 0)});
}

double DecodingSet::mean_context() const {
  return size_ == 0 ? 0 : (static_cast<double>(context_) / size_) + static_cast<double>(clock_);
}

std::vector<int> DecodingSet::members() const {
  std::vector<int> ids;
  for (const Member member : order_) {
    if (is_current(member)) ids.push_back(member.id);
  }
  return ids;
}

void DecodingSet::count(Sequence& sequence, int sign) {
  const std::int64_t gained = clock_ - sequence.joined_at;
  const std::int64_t offset = sequence.cached - sequence.joined_at;
  std::int64_t blocks = own_blocks(*pool_, sequence, sequence.cached);
  for (int index = 0; index < length(growth_); ++index) {
    const CacheGroup& group = pool_->groups[index];
    if (!grows(group, sequence.cached)) continue;
    const std::int64_t page = group.page_tokens;
    growth_[index].by_phase[(page - (offset % page)) % page] += sign;
    growth_[index].sequences += sign;
    if (gained > 0)
      blocks += group.blocks *
                (ceil_div(sequence.cached + gained, page) - ceil_div(sequence.cached, page));
  }
  blocks_ += sign * blocks;
  context_ += sign * offset;
  size_ += sign;
  sequence.cached += gained;
  sequence.generated += gained;
  sequence.joined_at = clock_;
}

void DecodingSet::start_counting(int id) {
  Sequence& sequence = (*sequences_)[id];
  sequence.joined_at = clock_;
  count(sequence, 1);
  std::int64_t tokens = sequence.to_generate - sequence.generated;
  for (const CacheGroup& group : pool_->groups) {
    if (group.most_pages > 0 && grows(group, sequence.cached))
      tokens = std::min(tokens, (group.most_pages * group.page_tokens) - sequence.cached);
  }
  milestones_.push({clock_ + tokens, {id, sequence.membership}});
}

void DecodingSet::add(int id) {
  constexpr int kLeastWorthTidying = 64;
  if (length(order_) > (2 * size_) + kLeastWorthTidying)
    std::erase_if(order_, [&](Member member) { return !is_current(member); });
  order_.push_back({id, (*sequences_)[id].membership});
  start_counting(id);
}

int DecodingSet::newest() {
  while (!is_current(order_.back())) order_.pop_back();
  return order_.back().id;
}

int DecodingSet::remove_newest() {
  Sequence& sequence = (*sequences_)[newest()];
  count(sequence, -1);
  ++sequence.membership;
  return order_.back().id;
}

std::int64_t DecodingSet::growth(std::int64_t tokens) const {
  std::int64_t blocks = 0;
  for (int index = 0; index < length(growth_); ++index) {
    const auto& [by_phase, sequences] = growth_[index];
    if (sequences == 0) continue;
    const std::int64_t page = std::ssize(by_phase);
    std::int64_t pages = tokens / page * sequences;
    for (std::int64_t left = tokens % page, phase = clock_ % page; left > 0; --left) {
      pages += by_phase[phase];
      if (++phase == page) phase = 0;
    }
    blocks += pages * pool_->groups[index].blocks;
  }
  return blocks;
}

std::int64_t DecodingSet::tokens_to_milestone() {
  while (!is_current(milestones_.top().member)) milestones_.pop();
  return milestones_.top().clock - clock_;
}

void DecodingSet::advance(std::int64_t tokens, std::vector<int>& finished) {
  blocks_ += growth(tokens);
  clock_ += tokens;
  while (size_ > 0 && tokens_to_milestone() <= 0) {
    const int id = milestones_.top().member.id;
    milestones_.pop();
    Sequence& sequence = (*sequences_)[id];
    count(sequence, -1);
    if (sequence.generated < sequence.to_generate) {
      start_counting(id);
    } else {
      ++sequence.membership;
      finished.push_back(id);
    }
  }
}

}  // namespace tp_plan
