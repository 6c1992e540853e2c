#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <vector>

#include "backend/checkpoint/safetensors.hpp"
#include "backend/datasets/dataset.hpp"
#include "io/json.hpp"
#include "program/program.hpp"
#include "program/zigzag.hpp"

namespace tp_plan {

/// The tokens that a Program takes in one step. All zero if it takes none.
struct TokenInput {
  explicit TokenInput(const Program& program);

  std::int64_t samples = 0;
  std::int64_t seq_len = 0;
  std::int64_t vocabulary = 0;
  bool predicts_next = false;  // whether its loss is that of a language model
};

/// A global batch: samples of a data set, the user's tokens or inputs, or else seeded values.
class Batch {
 public:
  /// `tokens` is an array of token-id arrays. `inputs` has a tensor for each input, batch first.
  Batch(const Program& program, std::uint64_t seed, const std::optional<JsonNode>& tokens,
        std::shared_ptr<const Checkpoint> inputs = {});
  /// The samples from the place `first` on. Those from `end` on are empty. Each is read only when a
  /// shard needs it.
  Batch(const Program& program, std::uint64_t seed, const Dataset& data, std::int64_t first,
        std::int64_t end = std::numeric_limits<std::int64_t>::max());

  /// One rank's part of an input in one micro-batch, in its operand's type.
  [[nodiscard]] std::vector<std::byte> shard(const InputEntry& input, int micro_batch,
                                             const Box& box);
  /// Whether any of the user's sequences is short.
  [[nodiscard]] bool is_padded() const;

 private:
  void read_tokens(const JsonNode& tokens);
  [[nodiscard]] std::int32_t token(std::int64_t sample, std::int64_t position, bool is_label);

  std::uint64_t seed_;
  int zigzag_ranks_;
  TokenInput input_;
  std::shared_ptr<const Checkpoint> inputs_;
  const Dataset* data_ = nullptr;
  std::int64_t first_ = 0;
  std::int64_t end_ = 0;
  std::vector<std::optional<TokenSequence>> sequences_;  // none for seeded tokens
};

/// An element's position in the whole global batch, row-major with the batch dimension first, is
/// `offset` plus its index in the micro-batch times `strides`.
struct GlobalIndexing {
  std::int64_t offset = 0;
  Shape strides;
};
GlobalIndexing global_indexing(const Shape& shape, int batch_dim, int micro_batch);
/// Maps those positions from the zigzag order, in which `ranks` context-parallel ranks hold a
/// sequence, to the true order.
Zigzag zigzag_of(const Shape& shape, int batch_dim, int seq_dim, int ranks);

}  // namespace tp_plan
