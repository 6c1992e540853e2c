#pragma once

#include <cstdint>
#include <vector>

namespace tp_plan {

struct TokenSequence {
  std::vector<std::int32_t> ids{};
  /// For each token: what the position before it is to predict, or kNoLabel. Empty if that is
  /// always the token itself.
  std::vector<std::int32_t> labels{};

  [[nodiscard]] std::int32_t label(std::int64_t position) const {
    return labels.empty() ? ids[position] : labels[position];
  }
};

struct CorpusSize {
  std::int64_t sequences = 0;  // 0 if the file does not mark where they end
  std::int64_t tokens = 0;
  std::int64_t shortest = 0;
  std::int64_t longest = 0;
};

/// A file of token sequences, of which nothing stays in memory. Any thread may read it.
class Corpus {
 public:
  Corpus() = default;
  Corpus(const Corpus&) = delete;
  Corpus& operator=(const Corpus&) = delete;
  virtual ~Corpus() = default;

  [[nodiscard]] virtual CorpusSize size() const = 0;
  [[nodiscard]] virtual TokenSequence sequence(std::int64_t index) const = 0;
  /// Tokens of all sequences laid end to end.
  [[nodiscard]] virtual TokenSequence stretch(std::int64_t first, std::int64_t count) const = 0;
};

}  // namespace tp_plan
