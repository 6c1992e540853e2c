#include "backend/cuda/cudnn/cudnn_attention.hpp"

// The frontend's own copy of nlohmann/json would clash with ours, and only serialises graphs.
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>

#include "core/error.hpp"

namespace tp_plan::cuda {
namespace {

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;
using Tensor = fe::graph::Tensor_attributes;

enum class Extent : std::uint8_t { QueryHeads, KvHeads, OnePerQuery };

/// A tensor of a graph, and the operand that holds its data.
struct Port {
  std::int64_t uid;
  const char* name;
  Extent extent;
  std::byte* FusedOperands::* data;
  std::int64_t FusedShape::* width = &FusedShape::head_size;
  std::int64_t FusedShape::* token_stride = nullptr;
};

constexpr Port kQuery{1,
                      "query",
                      Extent::QueryHeads,
                      &FusedOperands::query,
                      &FusedShape::head_size,
                      &FusedShape::query_stride};
constexpr Port kKey{2,
                    "key",
                    Extent::KvHeads,
                    &FusedOperands::key,
                    &FusedShape::head_size,
                    &FusedShape::key_stride};
constexpr Port kValue{3,
                      "value",
                      Extent::KvHeads,
                      &FusedOperands::value,
                      &FusedShape::value_size,
                      &FusedShape::value_stride};
constexpr Port kOut{4, "out", Extent::QueryHeads, &FusedOperands::out, &FusedShape::value_size};
constexpr Port kLogSums{5, "log_sums", Extent::OnePerQuery, &FusedOperands::log_sums};
constexpr Port kOutGradient{6, "out_gradient", Extent::QueryHeads, &FusedOperands::out_gradient,
                            &FusedShape::value_size};
constexpr Port kQueryGradient{7,
                              "query_gradient",
                              Extent::QueryHeads,
                              &FusedOperands::query_gradient,
                              &FusedShape::head_size,
                              &FusedShape::query_gradient_stride};
constexpr Port kKeyGradient{8,
                            "key_gradient",
                            Extent::KvHeads,
                            &FusedOperands::key_gradient,
                            &FusedShape::head_size,
                            &FusedShape::key_gradient_stride};
constexpr Port kValueGradient{9,
                              "value_gradient",
                              Extent::KvHeads,
                              &FusedOperands::value_gradient,
                              &FusedShape::value_size,
                              &FusedShape::value_gradient_stride};

std::span<const Port> ports(Direction direction) {
  static constexpr std::array kForward{kQuery, kKey, kValue, kOut, kLogSums};
  static constexpr std::array kBackward{kQuery,         kKey,         kValue,
                                        kOut,           kLogSums,     kOutGradient,
                                        kQueryGradient, kKeyGradient, kValueGradient};
  if (direction == Direction::Forward) return kForward;
  return kBackward;
}

constexpr std::array<std::pair<DType, fe::DataType_t>, 3> kDataTypes{
    {{DType::Fp32, fe::DataType_t::FLOAT},
     {DType::Bf16, fe::DataType_t::BFLOAT16},
     {DType::Fp16, fe::DataType_t::HALF}}};

fe::DataType_t to_cudnn(DType dtype) {
  const auto* found = std::ranges::find(kDataTypes, dtype, [](auto pair) { return pair.first; });
  ensure(found != kDataTypes.end(), "a type that attention does not use");
  return found->second;
}

DType from_cudnn(fe::DataType_t type) {
  const auto* found = std::ranges::find(kDataTypes, type, [](auto pair) { return pair.second; });
  ensure(found != kDataTypes.end(), "a type that attention does not use");
  return found->first;
}

void check(cudnnStatus_t status, std::string_view call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  throw RunError(fmt::format("{} failed: {}", call, cudnnGetErrorString(status)));
}

/// One direction of one shape, as a cuDNN graph.
class AttentionGraph {
 public:
  /// The graph is for the current GPU, unless a compute capability is given.
  AttentionGraph(const FusedShape& shape, Direction direction,
                 std::optional<int> compute_capability = std::nullopt)
      : shape_(shape), direction_(direction) {
    if (shape.dtype != DType::Bf16 && shape.dtype != DType::Fp16) {
      fail("compute", "its fused attention takes bf16 or fp16");
    }
    if (std::min({shape.batch, shape.seq, shape.heads, shape.kv_heads, shape.head_size}) < 1) {
      fail("compute", "every size must be at least 1");
    }
    // Each node copies these settings when it is added.
    if (compute_capability) graph_.set_sm_version(*compute_capability);
    graph_.set_io_data_type(to_cudnn(shape.dtype))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    if (direction == Direction::Forward) {
      add_forward();
    } else {
      add_backward();
    }
  }

  /// Validates the graph, and compiles the first kernel that supports it.
  void build(cudnnHandle_t handle) {
    attempt("build", [&] { return graph_.build(handle, {fe::HeurMode_t::A}); });
    attempt("size", [&] { return graph_.get_workspace_size(workspace_bytes_); });
  }

  void build_for(const std::string& properties) {
    const auto device = std::make_shared<fe::DeviceProperties>();
    attempt("build", [&] { return device->deserialize({properties.begin(), properties.end()}); });
    attempt("build",
            [&] { return graph_.set_device_properties(device).build({fe::HeurMode_t::A}); });
    attempt("size", [&] { return graph_.get_workspace_size(workspace_bytes_); });
  }

  [[nodiscard]] std::int64_t workspace_bytes() const { return workspace_bytes_; }

  void run(cudnnHandle_t handle, const FusedOperands& operands) const {
    auto data = bind(operands);
    attempt("run", [&] { return graph_.execute(handle, data, operands.workspace); });
  }

  std::map<std::string, CudnnTensor> validate(const FusedOperands& operands) {
    attempt("compute", [&] { return graph_.validate(); });
    std::map<std::string, CudnnTensor> tensors;
    for (const auto& binding : bind(operands)) {
      Tensor tensor;
      attempt("describe",
              [&] { return graph_.query_tensor_attributes_of_uid(binding.first, tensor); });
      tensors[tensor.get_name()] = {from_cudnn(tensor.get_data_type()), tensor.get_dim(),
                                    tensor.get_stride(), binding.second};
    }
    return tensors;
  }

 private:
  void add_forward() {
    const auto [out, log_sums] =
        graph_.sdpa(input(kQuery), input(kKey), input(kValue),
                    options<fe::graph::SDPA_attributes>().set_generate_stats(true));
    describe(kOut, out->set_output(true));
    describe(kLogSums, log_sums->set_output(true));
  }

  // The deterministic algorithm is left off, as its workspace grows with the square of seq.
  void add_backward() {
    const auto [query_gradient, key_gradient, value_gradient] = graph_.sdpa_backward(
        input(kQuery), input(kKey), input(kValue), input(kOut), input(kOutGradient),
        input(kLogSums), options<fe::graph::SDPA_backward_attributes>());
    describe(kQueryGradient, query_gradient->set_output(true));
    describe(kKeyGradient, key_gradient->set_output(true));
    describe(kValueGradient, value_gradient->set_output(true));
  }

  template <class Options>
  [[nodiscard]] Options options() const {
    Options result;
    result.set_name("attention").set_attn_scale(shape_.scale);
    if (shape_.causal) {
      result.set_diagonal_alignment(fe::DiagonalAlignment_t::TOP_LEFT)
          .set_diagonal_band_right_bound(0);
    }
    if (shape_.window > 0) result.set_diagonal_band_left_bound(shape_.window);
    return result;
  }

  std::shared_ptr<Tensor> input(const Port& port) {
    Tensor tensor;
    describe(port, tensor);
    return graph_.tensor(tensor);
  }

  void describe(const Port& port, Tensor& tensor) const {
    const std::int64_t heads = port.extent == Extent::KvHeads ? shape_.kv_heads : shape_.heads;
    tensor.set_uid(port.uid).set_name(port.name);
    if (port.extent == Extent::OnePerQuery) {
      tensor.set_data_type(fe::DataType_t::FLOAT)
          .set_dim({shape_.batch, heads, shape_.seq, 1})
          .set_stride({heads * shape_.seq, shape_.seq, 1, 1});
      return;
    }
    const std::int64_t width = shape_.*port.width;
    const std::int64_t stated = port.token_stride == nullptr ? 0 : shape_.*port.token_stride;
    const std::int64_t token = stated > 0 ? stated : heads * width;
    const std::int64_t tokens = port.extent == Extent::KvHeads ? shape_.keys() : shape_.seq;
    const std::int64_t batch_stride = shape_.seq_first ? token : tokens * token;
    const std::int64_t seq_stride = shape_.seq_first ? shape_.batch * token : token;
    tensor.set_data_type(to_cudnn(shape_.dtype))
        .set_dim({shape_.batch, heads, tokens, width})
        .set_stride({batch_stride, width, seq_stride, 1});
  }

  [[nodiscard]] std::unordered_map<std::int64_t, void*> bind(const FusedOperands& operands) const {
    std::unordered_map<std::int64_t, void*> data;
    for (const Port& port : ports(direction_)) {
      ensure(operands.*port.data != nullptr, "an operand of fused attention is missing");
      data[port.uid] = operands.*port.data;
    }
    return data;
  }

  /// The frontend returns most of its failures, and throws the rest.
  template <class Call>
  void attempt(std::string_view verb, const Call& call) const {
    fe::error_t result;
    try {
      result = call();
    } catch (const std::exception& error) {
      fail(verb, error.what());
    }
    if (result.is_bad()) fail(verb, result.get_message());
  }

  [[noreturn]] void fail(std::string_view verb, std::string_view reason) const {
    const std::size_t version = cudnnGetVersion();
    throw RunError(fmt::format(
        "cuDNN {}.{}.{} cannot {} {} attention in {} for batch {}, seq {}, {} heads of size {} and "
        "{} KV heads: {}",
        version / 10000, version / 100 % 100, version % 100, verb,
        direction_ == Direction::Forward ? "forward" : "backward", name_of(shape_.dtype),
        shape_.batch, shape_.seq, shape_.heads, shape_.head_size, shape_.kv_heads, reason));
  }

  FusedShape shape_;
  Direction direction_;
  Graph graph_;
  std::int64_t workspace_bytes_ = 0;
};

using Handle = std::unique_ptr<cudnnContext, decltype(&cudnnDestroy)>;

Handle make_handle(cudaStream_t stream) {
  static std::mutex mutex;  // cuDNN requires that its first handle is not created concurrently.
  const std::scoped_lock lock(mutex);
  cudnnHandle_t created = nullptr;
  check(cudnnCreate(&created), "cudnnCreate");
  Handle handle(created, &cudnnDestroy);
  check(cudnnSetStream(handle.get(), stream), "cudnnSetStream");
  return handle;
}

class CudnnAttention final : public FusedAttention {
 public:
  explicit CudnnAttention(cudaStream_t stream) : handle_(make_handle(stream)) {}

  std::int64_t prepare(const FusedShape& shape, Direction direction) override {
    auto found = graphs_.find({shape, direction});
    if (found == graphs_.end()) {
      auto graph = std::make_unique<AttentionGraph>(shape, direction);
      graph->build(handle_.get());
      found = graphs_.emplace(std::pair(shape, direction), std::move(graph)).first;
    }
    return found->second->workspace_bytes();
  }

  void run(const FusedShape& shape, Direction direction, const FusedOperands& operands) override {
    const auto found = graphs_.find({shape, direction});
    ensure(found != graphs_.end(), "fused attention was not prepared for this shape");
    found->second->run(handle_.get(), operands);
  }

 private:
  Handle handle_;  // Declared first, so that it outlives the graphs built with it.
  std::map<std::pair<FusedShape, Direction>, std::unique_ptr<AttentionGraph>> graphs_;
};

}  // namespace

std::unique_ptr<FusedAttention> make_fused_attention(cudaStream_t stream) {
  return std::make_unique<CudnnAttention>(stream);
}

std::int64_t cudnn_workspace_bytes(const FusedShape& shape, Direction direction,
                                   int compute_capability, const std::string& properties) {
  AttentionGraph graph(shape, direction, compute_capability);
  graph.build_for(properties);
  return graph.workspace_bytes();
}

std::map<std::string, CudnnTensor> validate_cudnn_attention(const FusedShape& shape,
                                                            Direction direction,
                                                            const FusedOperands& operands,
                                                            int compute_capability) {
  return AttentionGraph(shape, direction, compute_capability).validate(operands);
}

}  // namespace tp_plan::cuda
