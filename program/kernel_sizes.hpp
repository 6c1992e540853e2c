#pragma once

#include <algorithm>
#include <cstdint>

#include "program/kernel.hpp"

// Stats and cluster files store a kernel's sizes as a list of integers, and measurements are looked
// up by that list. These types say what each entry means, so that no other code counts positions.

namespace tp_plan {

/// No size or byte count is larger, so that sums of a few cannot overflow.
constexpr std::int64_t kLargestSize = std::int64_t{1} << 60U;

struct GemmSizes : MatmulSize {
  bool transpose_a = false;
  bool transpose_b = false;
  /// The batch runs over experts. Their row counts differ, so each needs a launch of its own.
  bool launches_each = false;
  // Only the native CUDA backend's GEMMs have these.
  bool has_tail = false;  // a second product takes the unaligned end of a padded side
  int fp8_casts = 0;      // 1 if a is cast to fp8 first, and 2 if b is too

  /// In the flags, earlier releases used the value 4 for a bias that a kernel of its own wrote.
  static GemmSizes of(const Shape& list) {
    const std::int64_t flags = list.size() > 4 ? list[4] : 0;
    return {{list[0], list[1], list[2], list[3]},
            flags % 4 >= 2,
            flags % 2 == 1,
            list.size() > 5,
            flags % 16 >= 8,
            static_cast<int>(flags / 16 % 3)};
  }
  [[nodiscard]] Shape list() const {
    const Shape sizes = {
        batch, m, n, k,
        (16 * fp8_casts) + (has_tail ? 8 : 0) + (transpose_a ? 2 : 0) + (transpose_b ? 1 : 0)};
    return launches_each ? sizes + Shape{1} : sizes;
  }
  [[nodiscard]] std::int64_t launches() const { return launches_each ? batch : 1; }
  [[nodiscard]] double results() const {
    return static_cast<double>(batch) * static_cast<double>(m) * static_cast<double>(n);
  }
};

/// The sizes of attention over a whole sequence, or of one token's attention to a KV cache of `seq`
/// keys.
struct AttentionSizes {
  std::int64_t batch = 1;
  std::int64_t seq = 1;
  std::int64_t kv_heads = 1;
  std::int64_t group = 1;
  std::int64_t head_size = 1;  // the mean of the keys' and the values'
  // Attention to a KV cache does not use the fields from here on.
  bool causal = false;
  bool dropout = false;
  std::int64_t reach = 0;  // as in AttentionOptions

  static AttentionSizes of(const Shape& list) {
    const auto optional = [&](int index) { return list.size() > index ? list[index] : 0; };
    return {list[0], list[1],          list[2],          list[3],
            list[4], optional(5) != 0, optional(6) != 0, optional(7)};
  }
  [[nodiscard]] Shape cached_list() const { return {batch, seq, kv_heads, group, head_size}; }
  [[nodiscard]] Shape list() const {
    const Shape sizes = cached_list() + Shape{causal ? 1 : 0, dropout ? 1 : 0};
    return reach > 0 ? sizes + Shape{reach} : sizes;
  }
  /// The query heads of all sequences.
  [[nodiscard]] double heads() const {
    return static_cast<double>(batch) * static_cast<double>(kv_heads) * static_cast<double>(group);
  }
  /// The FLOPs of one multiply-add for each query head, feature and position of `seq`.
  [[nodiscard]] double flops_along_seq() const {
    return 2 * heads() * static_cast<double>(seq) * static_cast<double>(head_size);
  }
};

struct RecurrenceSizes {
  std::int64_t heads = 1;  // the value heads of all sequences
  std::int64_t tokens = 1;
  std::int64_t key_size = 1;
  std::int64_t value_size = 1;
  bool corrects = false;  // by the delta rule

  static RecurrenceSizes of(const Shape& list) {
    return {list[0], list[1], list[2], list[3], list.size() > 4 && list[4] != 0};
  }
  [[nodiscard]] Shape list() const {
    return {heads, tokens, key_size, value_size, corrects ? 1 : 0};
  }
  /// Of the forward pass. Each token reads and writes the state, and meets half of its chunk. The
  /// delta rule reads both once more.
  [[nodiscard]] double flops() const {
    const auto keys = static_cast<double>(key_size);
    const auto values = static_cast<double>(value_size);
    const double pairs =
        static_cast<double>(std::min(tokens, kRecurrenceChunk)) / 2 * (keys + values);
    return 2 * static_cast<double>(heads) * static_cast<double>(tokens) *
           ((keys * values) + ((corrects ? 2 : 1) * ((keys * values) + pairs)));
  }
};

/// The sizes of sparse attention, or of an indexer, which has no values.
struct SparseSizes {
  std::int64_t groups = 1;   // of queries that see the same keys
  std::int64_t keys = 1;     // on average
  std::int64_t members = 1;  // of a group
  std::int64_t key_size = 1;
  std::int64_t value_size = 0;
  // Only the native CUDA backend's time depends on these.
  std::int64_t slots = 0;  // the keys that it computes with, seen or not
  std::int64_t launches = 0;

  static SparseSizes of(const Shape& list) {
    const auto optional = [&](int index) { return list.size() > index ? list[index] : 0; };
    return {list[0], list[1], list[2], list[3], optional(4), optional(5), optional(6)};
  }
  [[nodiscard]] Shape list() const {
    return {groups, keys, members, key_size, value_size, slots, launches};
  }
  /// Of the forward pass.
  [[nodiscard]] double flops() const {
    return 2 * static_cast<double>(groups) * static_cast<double>(keys) *
           static_cast<double>(members) * static_cast<double>(key_size + value_size);
  }
};

inline Shape stall_sizes(const StallOptions& stall) {
  return {static_cast<std::int64_t>(stall.cause), stall.count};
}
inline StallOptions stall_of(const Shape& list) {
  return {static_cast<StallCause>(list[0]), list[1]};
}

}  // namespace tp_plan
