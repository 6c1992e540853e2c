#include "cost/own_kernels.hpp"

#include <algorithm>
#include <array>

#include "core/arithmetic.hpp"
#include "cost/own_gemm_price.hpp"
#include "cost/own_tile_price.hpp"
#include "program/attention.hpp"
#include "program/kernel_sizes.hpp"

namespace tp_plan {

std::int64_t own_fused_workspace_bytes(const AttentionSize& size, bool backward) {
  const std::int64_t fixed = fused_workspace_bytes(size, /*backward=*/false);
  if (!backward) return fixed;
  const std::int64_t rows =
      size.batch * size.kv_heads * size.group * round_up(std::max(size.seq, size.key_len), 8);
  const std::int64_t of_group = size.group > 1 ? 2 * (size.head_size + size.value_size) : 0;
  return fixed + (rows * (4 + (8 * size.head_size) + of_group));
}

bool has_launches_in_sizes(KernelKind kind) {
  using enum KernelKind;
  constexpr std::array kKinds = {Route, RouteBackward, NormBackward, EmbeddingBackward, SquareSum,
                                 Join,  Pack,          Unpack,       MergeAttention};
  return std::ranges::count(kKinds, kind) > 0;
}

void add_own_sizes(const Kernel& kernel, const Mesh& mesh, Signature& signature) {
  const auto elements = [&](const Operand& operand) {
    return largest_shard_elements(operand.layout, mesh);
  };
  if (kernel.kind == KernelKind::Matmul) add_own_gemm_sizes(kernel, signature);
  if (kernel.kind == KernelKind::CachedAttention)
    signature.bytes = split_attention_bytes(kernel, mesh, signature);
  if (!has_launches_in_sizes(kernel.kind)) return;
  switch (kernel.kind) {
    case KernelKind::Route: signature.sizes = {3, elements(kernel.outputs[0])}; break;
    case KernelKind::EmbeddingBackward: signature.sizes = {1, elements(kernel.inputs[0])}; break;
    case KernelKind::NormBackward: signature.sizes = {std::ssize(kernel.outputs), 0}; break;
    case KernelKind::Pack:
    case KernelKind::Unpack:
      signature.sizes = {std::get<PackOptions>(kernel.options).group.size(), 0};
      break;
    default: signature.sizes = {2, 0};
  }
}

}  // namespace tp_plan
