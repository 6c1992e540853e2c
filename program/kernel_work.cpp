#include "program/kernel_work.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "core/random.hpp"
#include "program/attention.hpp"
#include "program/instruction.hpp"
#include "program/kernel_sizes.hpp"
#include "program/matmul_inputs.hpp"

namespace tp_plan {
namespace {

/// The expected number of a rank's experts that get at least one row, if rows are routed at random.
/// The weights of the other experts are not read.
std::int64_t busy_experts(const Routing& routing) {
  const auto own =
      static_cast<double>(ceil_div(routing.experts, routing.group.size() / routing.expert_tp));
  const auto rows = static_cast<double>(routing.expected_rows);
  if (const double alpha = routing.concentration; alpha > 0)
    return std::max(1LL, std::llround(own * (1 - std::pow(1 + (rows / own / alpha), -alpha))));
  constexpr double kPlenty = 16;
  if (rows > kPlenty * own) return std::llround(own);
  return std::llround(own * (1 - std::pow(1 - (1 / own), rows)));
}

Shape priced_shard(const Kernel& kernel, const Operand& operand, const Mesh& mesh) {
  Shape shape = largest_shard(operand.layout, mesh);
  if (kernel.routing && operand.layout.dtype != DType::Int32)
    shape[0] = operand.layout.is_per_expert() ? busy_experts(*kernel.routing)
                                              : kernel.routing->expected_rows;
  return shape;
}

/// A GEMM for each of the rank's experts, all with the mean number of rows.
MatmulSize routed_size(const Kernel& kernel, const MatmulOptions& options, const Mesh& mesh) {
  const std::int64_t experts = busy_experts(*kernel.routing);
  const auto of_one = [&](const Operand& operand) {
    const Shape shape = priced_shard(kernel, operand, mesh);
    return shape.size() == 2 ? Shape{ceil_div(shape[0], experts), shape[1]} : shape.slice(1, 3);
  };
  MatmulSize size = matmul_size(of_one(kernel.inputs[0]), of_one(kernel.outputs[0]), options);
  size.batch = experts;
  return size;
}

std::int64_t operand_bytes(const Kernel& kernel, const Operand& operand, const Mesh& mesh) {
  if (!kernel.routing) return largest_shard_bytes(operand.layout, mesh);
  return operand.layout.bytes_of(element_count(priced_shard(kernel, operand, mesh)));
}

std::int64_t input_bytes(const Kernel& kernel, const Mesh& mesh) {
  std::int64_t total = 0;
  for (const Operand& input : kernel.inputs) total += operand_bytes(kernel, input, mesh);
  return total;
}

std::int64_t output_bytes(const Kernel& kernel, const Mesh& mesh) {
  std::int64_t total = 0;
  for (const Operand& output : kernel.outputs)
    total += operand_bytes(kernel, output, mesh) * (output.accumulate ? 2 : 1);
  return total;
}

std::int64_t streamed_bytes(const Kernel& kernel, const Mesh& mesh) {
  return input_bytes(kernel, mesh) + output_bytes(kernel, mesh);
}

std::int64_t partial_read_bytes(const Kernel& kernel, const Mesh& mesh) {
  return output_bytes(kernel, mesh) + std::min(operand_bytes(kernel, kernel.inputs[0], mesh),
                                               operand_bytes(kernel, kernel.outputs[0], mesh));
}

std::int64_t scatter_bytes(const Kernel& kernel, const Mesh& mesh) {
  return 2 * largest_shard_bytes(kernel.inputs[0].layout, mesh);
}

std::int64_t gather_bytes(const Kernel& kernel, const Mesh& mesh) {
  return 2 * largest_shard_bytes(kernel.outputs.back().layout, mesh);
}

/// It reads the rows' gradients, and reads and writes those rows of the table's gradient.
std::int64_t lookup_backward_bytes(const Kernel& kernel, const Mesh& mesh) {
  return 3 * largest_shard_bytes(kernel.inputs[1].layout, mesh);
}

template <std::vector<Operand> Kernel::* kTokens>
std::int64_t routed_bytes(const Kernel& kernel, const Mesh& mesh) {
  const auto* expected = std::get_if<ExpectedRows>(&kernel.options);
  if (expected == nullptr) return streamed_bytes(kernel, mesh);
  const TensorLayout& tokens = (kernel.*kTokens)[0].layout;
  return largest_shard_bytes(tokens, mesh) + tokens.bytes_of(expected->rows * tokens.shape.back());
}

Shape activation_sizes(const Kernel& kernel, const Mesh&) {
  return {static_cast<std::int64_t>(std::get<ActivationOptions>(kernel.options).function)};
}

Shape gemm_sizes(const Kernel& kernel, const Mesh& mesh) {
  const auto& options = std::get<MatmulOptions>(kernel.options);
  GemmSizes sizes{kernel.routing
                      ? routed_size(kernel, options, mesh)
                      : matmul_size(largest_shard(kernel.inputs[0].layout, mesh),
                                    largest_shard(kernel.outputs[0].layout, mesh), options),
                  options.transpose_a, options.transpose_b};
  sizes.launches_each = kernel.routing && !kernel.routing->on_device;
  return sizes.list();
}

double gemm_flops(const Shape& list) {
  const GemmSizes sizes = GemmSizes::of(list);
  return 2 * (sizes.results() * static_cast<double>(sizes.k));
}

/// A quantised GEMM first converts the inputs that are not stored in its type, which moves them
/// once more. Their copies pass through the native backend's workspace, which so counts no further.
std::int64_t gemm_bytes(const Kernel& kernel, const Mesh& mesh) {
  const auto& options = std::get<MatmulOptions>(kernel.options);
  std::int64_t total = streamed_bytes(kernel, mesh);
  if (!options.quantised) return total;
  if (kernel.outputs.size() > 1) total -= operand_bytes(kernel, kernel.outputs[1], mesh);
  const MatmulInputs optional(kernel);
  for (int index = 0; index < length(kernel.inputs); ++index) {
    const Operand& input = kernel.inputs[index];
    if (input.layout.packed_bits == 0 && index != optional.addend && index != optional.scale)
      total += operand_bytes(kernel, input, mesh);
  }
  return total;
}

Shape attention_sizes(const Kernel& kernel, const Mesh& mesh) {
  const auto& options = std::get<AttentionOptions>(kernel.options);
  const auto [batch, seq, kv_heads, group, head_size, value_size, key_len] =
      attention_size(largest_shard(kernel.inputs[0].layout, mesh), options);
  return AttentionSizes{batch,
                        seq,
                        kv_heads,
                        group,
                        (head_size + value_size) / 2,
                        options.causal,
                        options.dropout.probability > 0,
                        options.reach()}
      .list();
}

/// Forward has two GEMMs. Backward has four, and computes the scores again.
template <int kGemms, double (*kKeys)(std::int64_t, bool, std::int64_t)>
double attention_flops(const Shape& list) {
  const AttentionSizes sizes = AttentionSizes::of(list);
  return kGemms * sizes.flops_along_seq() * kKeys(sizes.seq, sizes.causal, sizes.reach);
}

/// The workspace counts with the traffic of the tiles that pass through it, not with its size.
template <bool kBackward>
std::int64_t tiled_attention_bytes(const Kernel& kernel, const Mesh& mesh) {
  const auto& options = std::get<AttentionOptions>(kernel.options);
  const TensorLayout& query = kernel.inputs[0].layout;
  const double tiles = tiled_traffic_bytes(attention_size(largest_shard(query, mesh), options),
                                           query.dtype, options, kBackward);
  const Operand& workspace = kBackward ? kernel.outputs.front() : kernel.outputs.back();
  return streamed_bytes(kernel, mesh) - operand_bytes(kernel, workspace, mesh) +
         static_cast<std::int64_t>(std::min(tiles, static_cast<double>(kLargestSize) / 2));
}

/// A custom kernel's sizes are its FLOPs, a hash of its name, and 1 if it is the backward kernel.
Shape custom_sizes(const Kernel& kernel, const Mesh&) {
  const auto& custom = std::get<CustomOptions>(kernel.options);
  return {std::llround(std::min(custom.flops, static_cast<double>(kLargestSize))),
          static_cast<std::int64_t>(named_key(0, custom.kernel) >> 32U), custom.backward ? 1 : 0};
}

double custom_flops(const Shape& list) { return list.empty() ? 0 : static_cast<double>(list[0]); }

Shape sizes_of_stall(const Kernel& kernel, const Mesh&) {
  return stall_sizes(std::get<StallOptions>(kernel.options));
}

std::int64_t no_bytes(const Kernel&, const Mesh&) { return 0; }

}  // namespace

Shape no_sizes(const Kernel&, const Mesh&) { return {}; }
double no_flops(const Shape&) { return 0; }

const KernelWork kStreamingWork{no_sizes, no_flops, streamed_bytes, 0};
const KernelWork kActivationWork{activation_sizes, no_flops, streamed_bytes, 0};
const KernelWork kPartialReadWork{no_sizes, no_flops, partial_read_bytes, 0};
const KernelWork kScatterWork{no_sizes, no_flops, scatter_bytes, 0};
const KernelWork kGatherWork{no_sizes, no_flops, gather_bytes, 0};
const KernelWork kLookupWork{no_sizes, no_flops, gather_bytes, 0};
const KernelWork kLookupBackwardWork{no_sizes, no_flops, lookup_backward_bytes, 0};
const KernelWork kDispatchWork{no_sizes, no_flops, routed_bytes<&Kernel::inputs>, 0};
const KernelWork kCombineWork{no_sizes, no_flops, routed_bytes<&Kernel::outputs>, 0};

const KernelWork kGemmWork{gemm_sizes, gemm_flops, gemm_bytes, 4};
const KernelWork kAttentionWork{attention_sizes, attention_flops<2, visible_keys>, streamed_bytes,
                                5};
const KernelWork kAttentionBackwardWork{attention_sizes, attention_flops<5, visible_keys>,
                                        streamed_bytes, 5};
const KernelWork kTiledAttentionWork{attention_sizes, attention_flops<2, tiled_keys>,
                                     tiled_attention_bytes<false>, 5};
const KernelWork kTiledAttentionBackwardWork{attention_sizes, attention_flops<5, tiled_keys>,
                                             tiled_attention_bytes<true>, 5};
const KernelWork kCustomWork{custom_sizes, custom_flops, streamed_bytes, 0};
const KernelWork kStallWork{sizes_of_stall, no_flops, no_bytes, 0};

}  // namespace tp_plan
