#pragma once

#include <cuda_runtime.h>

#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "core/dtype.hpp"

namespace tp_plan::cuda {

/// Queries, outputs and their gradients are [tokens, heads, head size]; keys, values and
/// theirs have `kv_heads`. Tokens are [seq, batch] or [batch, seq]. Query head h reads KV head
/// h / (heads / kv_heads). The natural log-sum-exp of the scaled scores is fp32 [batch, heads,
/// seq].
struct FusedShape {
  DType dtype = DType::Bf16;  // Either bf16 or fp16.
  std::int64_t batch = 1;
  std::int64_t seq = 1;
  std::int64_t heads = 1;
  std::int64_t kv_heads = 1;
  std::int64_t head_size = 8;
  bool seq_first = true;
  bool causal = true;
  float scale = 1;
  std::int64_t value_size = head_size;  // Also the head size of the outputs.
  std::int64_t window = 0;              // How many keys a query sees, or 0 for all.
  // The elements from one token to the next, or 0 for a dense tensor. Outputs are always dense.
  std::int64_t query_stride = 0;
  std::int64_t key_stride = 0;
  std::int64_t value_stride = 0;
  std::int64_t query_gradient_stride = 0;
  std::int64_t key_gradient_stride = 0;
  std::int64_t value_gradient_stride = 0;
  std::int64_t key_len = 0;  // 0 means the same as `seq`.

  [[nodiscard]] std::int64_t keys() const { return key_len > 0 ? key_len : seq; }

  friend auto operator<=>(const FusedShape&, const FusedShape&) = default;
};

/// All are aligned to 16 bytes, as cuDNN assumes by default. Results overwrite what was there.
struct FusedOperands {
  std::byte* query = nullptr;
  std::byte* key = nullptr;
  std::byte* value = nullptr;
  std::byte* out = nullptr;
  std::byte* log_sums = nullptr;
  std::byte* workspace = nullptr;
  // Backward only.
  std::byte* out_gradient = nullptr;
  std::byte* query_gradient = nullptr;
  std::byte* key_gradient = nullptr;
  std::byte* value_gradient = nullptr;
};

enum class Direction : std::uint8_t { Forward, Backward };

/// A library's attention in one kernel, on one stream of the current GPU. Failures are RunErrors.
class FusedAttention {
 public:
  FusedAttention() = default;
  FusedAttention(const FusedAttention&) = delete;
  FusedAttention& operator=(const FusedAttention&) = delete;
  virtual ~FusedAttention() = default;

  /// Builds the kernel for a shape, once, and returns the bytes of workspace that it needs.
  virtual std::int64_t prepare(const FusedShape& shape, Direction direction) = 0;
  /// Enqueues a prepared kernel, without allocating device memory or waiting.
  virtual void run(const FusedShape& shape, Direction direction, const FusedOperands& operands) = 0;
};

/// CMake chooses the file that defines this. In a build without cuDNN it throws, and says so.
std::unique_ptr<FusedAttention> make_fused_attention(cudaStream_t stream);

}  // namespace tp_plan::cuda
