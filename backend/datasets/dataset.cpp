#include "backend/datasets/dataset.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "backend/datasets/json_lines.hpp"
#include "core/arithmetic.hpp"
#include "core/random.hpp"

namespace tp_plan {

/// A Feistel network permutes a power of four, and is applied again until it lands in the range.
std::int64_t shuffled_index(std::int64_t index, std::int64_t count, std::uint64_t key) {
  constexpr int kRounds = 8;
  const auto end = static_cast<std::uint64_t>(count);
  const unsigned half = std::max(2U, (static_cast<unsigned>(std::bit_width(end - 1)) + 1) / 2);
  const std::uint64_t mask = (std::uint64_t{1} << half) - 1;
  const auto permuted = [&](std::uint64_t value) {
    std::uint64_t high = value >> half;
    std::uint64_t low = value & mask;
    for (int round = 0; round < kRounds; ++round)
      high = std::exchange(
          low,
          high ^ (random_bits(random_bits(key, round), static_cast<std::int64_t>(low)) & mask));
    return (high << half) | low;
  };
  std::uint64_t place = permuted(index);
  while (place >= end) place = permuted(place);
  return static_cast<std::int64_t>(place);
}

Dataset::Dataset(const std::string& path, const DataOptions& options, std::int64_t seq_len,
                 std::int64_t vocabulary, std::uint64_t seed, ProcessWorld& world)
    : seq_len_(seq_len) {
  const std::optional<std::string> prefix = token_file_prefix(path);
  corpus_ = prefix ? open_token_file(*prefix, vocabulary, options.token_type)
                   : open_json_lines(path, vocabulary, world);
  packs_ = options.packs.value_or(prefix.has_value());
  if (options.shuffles) shuffle_key_ = named_key(seed, "order");
  const CorpusSize held = corpus_->size();
  size_ = packs_ ? ceil_div(held.tokens - 1, seq_len) : held.sequences;
  if (packs_) return;
  if (held.sequences == 0)
    throw InputError(path + ": does not mark where its sequences end, so they cannot be padded",
                     "leave out --pack off");
  if (held.longest > seq_len + 1 && !options.truncates)
    throw InputError(
        fmt::format("{}: has a sequence of {} tokens, but the plan's sequence length is {}", path,
                    held.longest, seq_len),
        "add --pack on to train on all tokens, or --truncate to drop those at the end, or plan "
        "with another --seq-len");
}

TokenSequence Dataset::sample(std::int64_t place) const {
  std::int64_t index = place % size_;
  if (shuffle_key_) index = shuffled_index(index, size_, random_bits(*shuffle_key_, place / size_));
  if (packs_) {
    const std::int64_t first = index * seq_len_;
    return corpus_->stretch(first, std::min(seq_len_ + 1, corpus_->size().tokens - first));
  }
  TokenSequence sequence = corpus_->sequence(index);
  for (std::vector<std::int32_t>* values : {&sequence.ids, &sequence.labels})
    values->resize(std::min(std::ssize(*values), seq_len_ + 1));
  return sequence;
}

bool Dataset::has_short_samples() const {
  const CorpusSize held = corpus_->size();
  return (packs_ ? held.tokens - ((size_ - 1) * seq_len_) : held.shortest) < seq_len_;
}

/// Sequences count whole, so that padded data can go on at another sequence length.
std::string Dataset::fingerprint() const {
  constexpr std::int64_t kLooks = 64;
  std::uint64_t digest = random_bits(shuffle_key_.value_or(0), corpus_->size().tokens);
  for (std::int64_t look = 0; look <= kLooks; ++look) {
    const std::int64_t index = (size_ - 1) * look / kLooks;
    for (const std::int32_t id : (packs_ ? sample(index) : corpus_->sequence(index)).ids)
      digest = random_bits(digest, id);
  }
  return fmt::format("{} {} samples, {:016x}", size_, packs_ ? "packed" : "padded", digest);
}

}  // namespace tp_plan
