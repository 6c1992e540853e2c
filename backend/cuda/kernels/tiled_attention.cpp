#include <algorithm>

#include "backend/cuda/kernels/gemm.hpp"
#include "backend/cuda/kernels/softmax.hpp"
#include "core/arithmetic.hpp"
#include "program/attention.hpp"

// Attention holds the scores of one tile of queries at a time, and backward computes them again
// from the saved log-sum-exp, so memory grows linearly with the sequence.

namespace tp_plan::cuda {
namespace {

/// A tensor in the workspace, as [batch, KV heads, tokens, members, width].
struct Staged {
  Output memory;
  std::int64_t tokens;
  std::int64_t members;  // The size of a group for queries, and 1 for keys.
  std::int64_t width;
};

class TiledAttention {
 public:
  TiledAttention(const Queue& queue, const KernelCall& call, const Shard& workspace)
      : queue_(queue),
        call_(call),
        options_(options_of<AttentionOptions>(call)),
        size_(attention_size(call.inputs[0].box.extent, options_)),
        dtype_(call.inputs[0].dtype()),
        scale_(static_cast<float>(options_.scale)),
        workspace_(workspace.data),
        parts_(size_, dtype_, is_attention_backward(call.kernel->kind)),
        query_(stage(0, {part(parts_.query, dtype_), size_.seq, size_.group, size_.head_size})),
        key_(stage(1, {part(parts_.key, dtype_), size_.key_len, 1, size_.head_size})),
        value_(stage(2, {part(parts_.value, dtype_), size_.key_len, 1, size_.value_size})),
        scores_(part(parts_.scores, DType::Fp32)),
        weights_(part(parts_.weights, dtype_)) {
    ensure(parts_.bytes <= workspace.bytes(), "the plan set attention's workspace aside");
  }

  void forward() const {
    const Staged out{part(parts_.out, dtype_), size_.seq, size_.group, size_.value_size};
    for (std::int64_t index = 0; index < tile_count(); ++index) {
      const ScoreTile tile = score(index);
      softmax(queue_, tile, input(scores_), weights_, output(call_, 1));
      gemm(queue_, for_queries(tile, out), 1, matrices(weights_, tile),
           matrices(value_, tile.first_key), matrices(out, tile.first_query), false);
    }
    unstage(out, 0);
  }

  void backward() const {
    const Staged out =
        stage(3, {part(parts_.out, dtype_), size_.seq, size_.group, size_.value_size});
    const Staged incoming =
        stage(5, {part(parts_.out_gradient, dtype_), size_.seq, size_.group, size_.value_size});
    const Staged query_gradient{part(parts_.query_gradient, dtype_), size_.seq, size_.group,
                                size_.head_size};
    const Staged key_gradient{part(parts_.key_gradient, DType::Fp32), size_.key_len, 1,
                              size_.head_size};
    const Staged value_gradient{part(parts_.value_gradient, DType::Fp32), size_.key_len, 1,
                                size_.value_size};
    const Output weight_gradients = part(parts_.weight_gradients, DType::Fp32);
    const Output score_gradients = part(parts_.score_gradients, dtype_);
    // The last tile goes first. If it sees every key, it overwrites the sums, so they need not be
    // cleared.
    const bool clears = options_.rules.reach() > 0;
    if (clears) clear(queue_, key_gradient.memory);
    if (clears) clear(queue_, value_gradient.memory);
    for (std::int64_t index = tile_count() - 1; index >= 0; --index) {
      const bool adds = clears || index + 1 < tile_count();
      const ScoreTile tile = score(index);
      const std::int64_t first = tile.first_query;
      gemm(queue_, for_scores(tile, value_), 1, matrices(incoming, first),
           matrices(value_, tile.first_key).transpose(), matrices(weight_gradients, tile), false);
      softmax_backward(queue_, tile,
                       {input(scores_), input(call_, 4), input(weight_gradients), input(out.memory),
                        input(incoming.memory), weights_, score_gradients});
      gemm(queue_, for_keys(tile, value_), 1, matrices(weights_, tile).transpose(),
           matrices(incoming, first), matrices(value_gradient, tile.first_key), adds);
      gemm(queue_, for_keys(tile, key_), scale_, matrices(score_gradients, tile).transpose(),
           matrices(query_, first), matrices(key_gradient, tile.first_key), adds);
      gemm(queue_, for_queries(tile, key_), scale_, matrices(score_gradients, tile),
           matrices(key_, tile.first_key), matrices(query_gradient, first), false);
    }
    unstage(query_gradient, 1);
    unstage(key_gradient, 2);
    unstage(value_gradient, 3);
  }

 private:
  [[nodiscard]] Output part(const TiledWorkspace::Part& part, DType dtype) const {
    return {{{workspace_ + part.offset, part.bytes}, dtype}};
  }

  [[nodiscard]] Shape extent(const Staged& staged) const {
    return {size_.batch, size_.kv_heads, staged.tokens, staged.members, staged.width};
  }

  /// The operand's strides in the plan's own layout, along the staged tensor's dimensions.
  [[nodiscard]] Shape operand_strides(const Staged& staged, const Shard& operand) const {
    const std::int64_t head = staged.members * staged.width;
    const std::int64_t token = TokenPlaces(operand).stride;
    const bool seq_first = options_.seq_dim == 0;
    return {token * (seq_first ? 1 : staged.tokens), head, token * (seq_first ? size_.batch : 1),
            staged.width, 1};
  }

  [[nodiscard]] Staged stage(int operand, const Staged& staged) const {
    move(queue_, extent(staged), input(call_, operand),
         operand_strides(staged, call_.inputs[operand]), staged.memory,
         dense_strides(extent(staged)));
    return staged;
  }

  void unstage(const Staged& staged, int operand) const {
    move(queue_, extent(staged), input(staged.memory), dense_strides(extent(staged)),
         output(call_, operand), operand_strides(staged, call_.outputs[operand]));
  }

  [[nodiscard]] static Matrices matrices(const Staged& staged, std::int64_t first_token) {
    const Matrices whole{staged.memory.data, staged.memory.dtype, staged.width,
                         staged.tokens * staged.members * staged.width};
    return whole.from_row(first_token * staged.members);
  }

  [[nodiscard]] Matrices matrices(const Output& scores, const ScoreTile& tile) const {
    return {scores.data, scores.dtype, tile.row_stride, rows(tile) * tile.row_stride};
  }

  // The sizes of the GEMMs, each named for what it computes.
  [[nodiscard]] std::int64_t items() const { return size_.batch * size_.kv_heads; }
  [[nodiscard]] std::int64_t rows(const ScoreTile& tile) const {
    return tile.queries * size_.group;
  }
  [[nodiscard]] MatmulSize for_scores(const ScoreTile& tile, const Staged& like) const {
    return {items(), rows(tile), tile.keys, like.width};
  }
  [[nodiscard]] MatmulSize for_queries(const ScoreTile& tile, const Staged& like) const {
    return {items(), rows(tile), like.width, tile.keys};
  }
  [[nodiscard]] MatmulSize for_keys(const ScoreTile& tile, const Staged& like) const {
    return {items(), tile.keys, like.width, rows(tile)};
  }

  [[nodiscard]] std::int64_t tile_count() const {
    return ceil_div(size_.seq, tile_queries(size_.seq));
  }

  /// Computes a tile's scores.
  [[nodiscard]] ScoreTile score(std::int64_t index) const {
    const std::int64_t first = index * tile_queries(size_.seq);
    const std::int64_t queries = std::min(tile_queries(size_.seq), size_.seq - first);
    const AttentionOrigin origin = attention_origin(call_);
    // Rounding down keeps the GEMMs' sizes aligned.
    const std::int64_t first_key =
        std::clamp<std::int64_t>(options_.rules.first_key(origin.query + first) - origin.key, 0,
                                 size_.key_len - 1) /
        kScoreRowMultiple * kScoreRowMultiple;
    const std::int64_t keys = (options_.causal ? first + queries : size_.key_len) - first_key;
    const ScoreTile tile{size_,
                         first,
                         queries,
                         first_key,
                         keys,
                         round_up(keys, kScoreRowMultiple),
                         options_.causal,
                         options_.rules,
                         origin,
                         DropoutMask(options_.dropout, *call_.context),
                         weight_indexing(origin)};
    gemm(queue_, for_scores(tile, key_), scale_, matrices(query_, first),
         matrices(key_, first_key).transpose(), matrices(scores_, tile), false);
    return tile;
  }

  const Queue& queue_;
  const KernelCall& call_;
  const AttentionOptions& options_;
  AttentionSize size_;
  DType dtype_;
  float scale_;
  std::byte* workspace_;
  TiledWorkspace parts_;
  Staged query_;
  Staged key_;
  Staged value_;
  Output scores_;
  Output weights_;
};

}  // namespace

void tiled_attention(const Queue& queue, const KernelCall& call) {
  TiledAttention(queue, call, call.outputs[2]).forward();
}

void tiled_attention_backward(const Queue& queue, const KernelCall& call) {
  TiledAttention(queue, call, call.outputs[0]).backward();
}

}  // namespace tp_plan::cuda
