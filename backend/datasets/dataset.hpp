#pragma once

#include <memory>
#include <optional>
#include <string>

#include "backend/datasets/corpus.hpp"
#include "backend/datasets/token_files.hpp"

namespace tp_plan {

class ProcessWorld;

struct DataOptions {
  std::optional<bool> packs{};  // by default, only binary files
  bool truncates = false;
  bool shuffles = false;
  std::optional<TokenType> token_type{};
};

/// A file as an endless stream of samples. Their order depends only on the file, the options, the
/// seed and, if they are packed, their length.
class Dataset {
 public:
  /// All processes construct it together.
  Dataset(const std::string& path, const DataOptions& options, std::int64_t seq_len,
          std::int64_t vocabulary, std::uint64_t seed, ProcessWorld& world);

  /// The samples of one epoch.
  [[nodiscard]] std::int64_t size() const { return size_; }
  /// Up to `seq_len` tokens, and one more as the last position's label. `place` counts on through
  /// the epochs, each of which is shuffled anew.
  [[nodiscard]] TokenSequence sample(std::int64_t place) const;
  [[nodiscard]] bool has_short_samples() const;
  /// Tells this stream from another by its size and some of its samples, whatever its file is
  /// called.
  [[nodiscard]] std::string fingerprint() const;

 private:
  std::unique_ptr<Corpus> corpus_;
  std::int64_t seq_len_;
  bool packs_ = false;
  std::optional<std::uint64_t> shuffle_key_;
  std::int64_t size_ = 0;
};

/// The place of `index` in a random order of `count` items, without a table of that order.
std::int64_t shuffled_index(std::int64_t index, std::int64_t count, std::uint64_t key);

}  // namespace tp_plan
