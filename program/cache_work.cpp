#include "program/instruction.hpp"
#include "program/kernel_sizes.hpp"
#include "program/kernel_work.hpp"

// The work of attention to a KV cache.

namespace tp_plan {
namespace {

Shape cached_sizes(const Kernel& kernel, const Mesh& mesh) {
  const auto& options = std::get<AttentionOptions>(kernel.options);
  const AttentionSize size =
      cached_attention_size(largest_shard(kernel.inputs[0].layout, mesh),
                            largest_shard(kernel.inputs[1].layout, mesh), options);
  return AttentionSizes{size.batch, options.expected_keys, size.kv_heads, size.group,
                        (size.head_size + size.value_size) / 2}
      .cached_list();
}

double cached_flops(const Shape& list) { return 2 * AttentionSizes::of(list).flops_along_seq(); }

/// Unless the kernel is fused, each score is written and read in fp32, and again as a weight.
template <bool kFused>
std::int64_t cached_bytes(const Kernel& kernel, const Mesh& mesh) {
  const AttentionSizes sizes = AttentionSizes::of(cached_sizes(kernel, mesh));
  const TensorLayout& query = kernel.inputs[0].layout;
  // Latent attention's values are a part of its keys, which a fused kernel reads once.
  const TensorLayout& keys = kernel.inputs[1].layout;
  const bool is_latent = kFused && kernel.inputs[1].ref.buffer == kernel.inputs[2].ref.buffer;
  const std::int64_t per_key = keys.bytes_of(is_latent ? keys.shape.back() : 2 * sizes.head_size) +
                               (kFused ? 0 : 2 * sizes.group * (4 + query.bytes_of(1)));
  return (sizes.batch * sizes.seq * sizes.kv_heads * per_key) + largest_shard_bytes(query, mesh) +
         largest_shard_bytes(kernel.outputs[0].layout, mesh);
}

}  // namespace

const KernelWork kCachedAttentionWork{cached_sizes, cached_flops, cached_bytes<false>, 5};
const KernelWork kPagedAttentionWork{cached_sizes, cached_flops, cached_bytes<true>, 5};

}  // namespace tp_plan
