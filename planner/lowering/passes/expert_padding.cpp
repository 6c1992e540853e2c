#include "planner/lowering/passes/expert_padding.hpp"

#include <algorithm>
#include <numeric>
#include <optional>

#include "core/arithmetic.hpp"
#include "planner/weight_storage.hpp"

namespace tp_plan {
namespace {

/// The multiples to which a kernel pads a matrix's inner features and the model's.
struct ExpertTile {
  std::int64_t inner = 1;
  std::int64_t outer = 1;
  /// ROCm's Triton kernel spaces rows whose starts would all fall on the same memory channels.
  bool spaces_rows = false;
};

/// One rank's shard of a matrix, with all that vLLM's choice of a kernel rests on.
struct ExpertMatrix {
  ExpertMatrix(const Operator& op, int input, const Emitter& emitter)
      : attributes(op.as<ExpertsAttributes>()),
        places(emitter.graph, op),
        layout(emitter.value_layout(op.inputs[input], {})),
        shard(largest_shard(layout, emitter.mesh)),
        is_down(input == places.down),
        inner(shard[is_down ? 2 : 1]),
        outer(shard[is_down ? 1 : 2]),
        architecture(emitter.plan.cluster.device.architecture),
        is_amd(emitter.plan.cluster.device.is_amd()),
        has_adapters(std::ranges::any_of(emitter.graph.tensors, &Tensor::is_adapter)) {}

  [[nodiscard]] bool is_gated() const { return places.down > kFirstExpertMatrix + 1; }
  [[nodiscard]] bool has_biases() const { return places.first_bias >= 0; }
  template <class... Functions>
  [[nodiscard]] bool activates_by(Functions... functions) const {
    return ((attributes.activation.function == functions) || ...);
  }
  /// To vLLM, DeepSeek-V4's clamp is a setting of the plain function.
  [[nodiscard]] bool is_swiglu() const {
    return is_gated() && activates_by(Nonlinearity::Silu, Nonlinearity::ClampedSwiglu);
  }

  ExpertsAttributes attributes;
  ExpertInputs places;
  TensorLayout layout;
  Shape shard;
  bool is_down;
  std::int64_t inner;
  std::int64_t outer;
  Architecture architecture;
  bool is_amd;
  bool has_adapters;
};

/// TensorRT-LLM's 16-bit kernel routes the tokens itself, and knows only some ways to do so.
bool has_fused_routing(const ExpertMatrix& matrix) {
  const RouteOptions& routing = matrix.attributes.routing;
  const bool is_biased = matrix.places.choice_bias >= 0;
  if (routing.scoring == Scoring::Sigmoid) return routing.normalised || !is_biased;
  return routing.scoring == Scoring::Softmax && routing.normalised && !is_biased;
}

ExpertTile unquantised_tile(const ExpertMatrix& matrix) {
  using enum Nonlinearity;
  // Adapters run on Triton's kernel, unless the matrices already fill another's tiles.
  if (matrix.is_amd && (matrix.has_adapters || !matrix.is_gated() ||
                        !(matrix.is_swiglu() || matrix.activates_by(Gelu, Situ, ClippedSwiglu))))
    return {.spaces_rows = true};
  if (matrix.is_amd) return {.inner = matrix.inner <= 192 ? 64 : 128};  // AITER
  if (matrix.has_adapters) return {};
  const bool is_usual = matrix.is_swiglu() || matrix.activates_by(SquaredRelu);
  if (matrix.architecture == Architecture::Blackwell && has_fused_routing(matrix) &&
      (is_usual || matrix.activates_by(CappedSwiglu)))
    return {.inner = 128};  // TensorRT-LLM
  if (matrix.architecture == Architecture::Hopper && !matrix.has_biases() &&
      matrix.layout.dtype != DType::Fp32 &&
      (is_usual || matrix.activates_by(GeluTanh, Situ, ClippedSwiglu)))
    return {.inner = 32};  // FlashInfer's kernel in CuTe
  return {};
}

/// The kernels that widen weights as they read them: Humming on Hopper, and otherwise Marlin.
ExpertTile widening_tile(const ExpertMatrix& matrix, const Quantisation& packing) {
  if (matrix.architecture == Architecture::Hopper && !matrix.has_adapters) {
    // It pads a GEMM's outputs to 256 and its inputs to 128. The gate and up matrices are one GEMM.
    if (matrix.is_down) return {.inner = 128, .outer = 256};
    return {.inner = matrix.is_gated() ? 128 : 256, .outer = 128};
  }
  if (packing.format == DType::Mxfp4) return {.inner = 128, .outer = 256};
  if (packing.format == DType::Nvfp4) return {.inner = matrix.outer % 128 == 0 ? 64 : 128};
  // A group as long as a row is a scale for each channel, which needs no whole number of them.
  const bool has_groups = packing.block_columns < matrix.shard[2];
  return {.inner = std::lcm(std::int64_t{64}, has_groups ? packing.block_columns : 1)};
}

ExpertTile mxfp4_tile(const ExpertMatrix& matrix, const Quantisation& packing,
                      std::optional<DType> products) {
  if (matrix.is_amd) {
    const bool is_narrow = matrix.is_swiglu() || matrix.activates_by(Nonlinearity::Situ);
    if (products == DType::Mxfp4) return {.inner = 128, .outer = 256};
    return is_narrow ? ExpertTile{.inner = 128, .outer = 128}
                     : ExpertTile{.inner = 256, .outer = 256};
  }
  if (matrix.architecture == Architecture::Blackwell && products == DType::Mxfp4 &&
      !matrix.has_adapters)
    return {.inner = 128, .outer = 128};  // CUTLASS
  if (matrix.architecture == Architecture::Hopper && matrix.has_biases() &&
      matrix.activates_by(Nonlinearity::ClippedSwiglu))
    return {.inner = 64};  // OpenAI's kernel in Triton
  if (matrix.architecture == Architecture::Hopper && packing.method.empty() && !matrix.has_adapters)
    return {.inner = 128, .outer = 128};  // FlashInfer's CUTLASS, for weights quantised on loading
  return widening_tile(matrix, packing);  // whose Marlin has the tiles of TensorRT-LLM
}

ExpertTile fp8_tile(const ExpertMatrix& matrix, const Quantisation& packing) {
  if (packing.block_rows > 1) return {};  // a shard holds whole blocks, or else finer ones
  // FlashInfer takes only activations whose scale the checkpoint states.
  if (packing.method == "modelopt" && !matrix.is_amd && !matrix.has_adapters &&
      matrix.architecture >= Architecture::Hopper)
    return {.inner = matrix.is_gated() ? 16 : 128};
  return {};
}

ExpertTile quantised_tile(const ExpertMatrix& matrix, const Quantisation& packing,
                          std::optional<DType> products) {
  if (packing.format == DType::Mxfp4) return mxfp4_tile(matrix, packing, products);
  if (matrix.is_amd || packing.method == "bitsandbytes") return {};
  if (packing.format == DType::Fp8 && products) return fp8_tile(matrix, packing);
  if (!products || matrix.has_adapters) return widening_tile(matrix, packing);
  const bool is_nvfp4 = packing.format == DType::Nvfp4;
  if (matrix.architecture == Architecture::Blackwell)  // TensorRT-LLM
    return {.inner = is_nvfp4 && matrix.is_gated() ? 64 : 128, .outer = 256};
  if (is_nvfp4) return {.inner = matrix.is_gated() ? 64 : 128};  // CUTLASS
  return widening_tile(matrix, packing);
}

/// The checkpoint's quantisation of a packed matrix, or that which `--dtype` gives it.
Quantisation served_packing(const Plan& plan, const Tensor& tensor) {
  if (tensor.quantised && !replaces_checkpoint(plan.graph, plan.workload)) return *tensor.quantised;
  const DType format = plan.workload.precision();
  return {.method = "",
          .block_columns = is_block_scaled(format) ? info_of(format).block_size : 1,
          .format = format};
}

ExpertTile expert_tile(const ExpertMatrix& matrix, int tensor, const Emitter& emitter) {
  const WeightStorage storage = weight_storage(emitter.plan, tensor);
  if (storage.packed_bits <= 0) return unquantised_tile(matrix);
  const int usual = emitter.traits.packed_expert_multiple;
  if (matrix.architecture == Architecture::Unstated) return {.inner = usual, .outer = usual};
  return quantised_tile(matrix, served_packing(emitter.plan, emitter.graph.tensors[tensor]),
                        storage.gemm_dtype);
}

}  // namespace

std::int64_t expert_padding_bytes(const Operator& experts, const Emitter& emitter) {
  if (emitter.traits.packed_expert_multiple == 1) return 0;
  std::int64_t bytes = 0;
  for (int input = experts.rule.first_matrix; input <= experts.rule.last_matrix; ++input) {
    const ExpertMatrix matrix(experts, input, emitter);
    const ExpertTile tile = expert_tile(matrix, experts.inputs[input], emitter);
    const Shape& shard = matrix.shard;
    const std::int64_t padded =
        shard[0] * round_up(matrix.inner, tile.inner) * round_up(matrix.outer, tile.outer);
    bytes += matrix.layout.bytes_of(padded - element_count(shard));
    if (tile.spaces_rows && matrix.layout.bytes_of(shard[2]) % 512 == 0)
      bytes += shard[0] * shard[1] * 256;
  }
  return bytes;
}

}  // namespace tp_plan
