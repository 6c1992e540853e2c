#include "backend/cuda/fused_attention.hpp"

#include <set>

#include "core/error.hpp"
#include "tests/cuda/doubles/libraries/attention.hpp"
#include "tests/cuda/doubles/libraries/workspace.hpp"
#include "tests/cuda/doubles/machine/world.hpp"

namespace tp_plan::doubles {
namespace {

using cuda::Direction;
using cuda::FusedOperands;
using cuda::FusedShape;

constexpr Origin kAttentionOrigin{"fused attention"};

void attention_call(cudaStream_t handle, const std::function<void(World&, Stream&)>& body) {
  const bool sound = enter(kAttentionOrigin, [&](World& world) {
    const auto stream = world.stream_of(handle);
    world.require_current(stream->gpu, "the stream");
    body(world, *stream);
  });
  if (!sound) throw RunError(violation());
}

/// A sound program can ask for a shape that the library has no kernel for.
void refuse_unsupported(const Machine& machine, const FusedShape& shape) {
  if (machine.major < 8) throw RunError("fused attention needs compute capability 8.0");
  if (shape.head_size % 8 != 0 || shape.head_size > (machine.major == 8 ? 128 : 256)) {
    throw RunError(fmt::format("fused attention has no kernel for heads of {}", shape.head_size));
  }
}

std::vector<Access> attention_accesses(const FusedShape& shape, Direction direction,
                                       const FusedOperands& operands) {
  const AttentionTensors tensors(shape, operands);
  std::vector<Access> accesses;
  const auto add = [&](const char* name, Use use, const TokenRows& rows) {
    const std::int64_t bytes = rows.width() * bytes_per_element(rows.dtype);
    require(rows.stride >= rows.width(), "the tokens of {} overlap", name);
    std::vector<ByteRange> ranges;
    ranges.reserve(rows.tokens);
    for (std::int64_t token = 0; token < rows.tokens; ++token)
      ranges.push_back(dense_access(name, use, rows.start_of(token), bytes, 16).hull());
    accesses.push_back(scattered_access(name, use, std::move(ranges)));
  };
  const Use forward_results = direction == Direction::Forward ? Use::Write : Use::Read;
  add("the query", Use::Read, tensors.query);
  add("the key", Use::Read, tensors.key);
  add("the value", Use::Read, tensors.value);
  add("the output", forward_results, tensors.out);
  accesses.push_back(dense_access("the log-sum", forward_results, operands.log_sums,
                                  query_rows(shape) * sizeof(float), 16));
  if (direction == Direction::Backward) {
    add("the output's gradient", Use::Read, tensors.out_gradient);
    add("the query's gradient", Use::Write, tensors.query_gradient);
    add("the key's gradient", Use::Write, tensors.key_gradient);
    add("the value's gradient", Use::Write, tensors.value_gradient);
  }
  return accesses;
}

Nanoseconds attention_time(const FusedShape& shape, Direction direction) {
  const std::int64_t products = direction == Direction::Forward ? 2 : 5;
  const std::int64_t elements = query_rows(shape) * shape.head_size;
  return arithmetic_time(products * elements * shape.keys() * (shape.causal ? 1 : 2), true,
                         2 * products * elements * bytes_per_element(shape.dtype));
}

class ReferenceAttention final : public cuda::FusedAttention {
 public:
  explicit ReferenceAttention(cudaStream_t stream) : stream_(stream) {}

  std::int64_t prepare(const FusedShape& shape, Direction direction) override {
    std::int64_t workspace_bytes = 0;
    attention_call(stream_, [&](World& world, Stream&) {
      require(is_half(shape.dtype), "the type is {}, not bf16 or fp16", name_of(shape.dtype));
      require(std::min({shape.batch, shape.seq, shape.heads, shape.kv_heads, shape.head_size}) > 0,
              "the shape is empty");
      require(shape.heads % shape.kv_heads == 0, "{} KV heads do not divide {} heads",
              shape.kv_heads, shape.heads);
      refuse_unsupported(world.machine, shape);
      prepared_.emplace(shape, direction);
      workspace_bytes = world.machine.fused_workspace_bytes;
    });
    return workspace_bytes;
  }

  void run(const FusedShape& shape, Direction direction, const FusedOperands& operands) override {
    attention_call(stream_, [&](World& world, Stream& stream) {
      require(prepared_.contains({shape, direction}), "the shape was not prepared");
      const Workspace workspace{operands.workspace, world.machine.fused_workspace_bytes};
      std::vector<Access> accesses = attention_accesses(shape, direction, operands);
      accesses.push_back(workspace.access());
      require_separate_results(accesses);
      const float factor = world.machine.fault == Fault::WrongFusedAttention ? 1.5F : 1.0F;
      const auto pass = direction == Direction::Forward ? attention_forward : attention_backward;
      world.submit(stream, kAttentionOrigin, std::move(accesses), attention_time(shape, direction),
                   [=] {
                     workspace.scribble();
                     pass(shape, operands, factor);
                   });
      ++world.counts.fused_attentions;
    });
  }

 private:
  cudaStream_t stream_;
  std::set<std::pair<FusedShape, Direction>> prepared_;
};

}  // namespace
}  // namespace tp_plan::doubles

namespace tp_plan::cuda {

std::unique_ptr<FusedAttention> make_fused_attention(cudaStream_t stream) {
  doubles::attention_call(stream, [](doubles::World& world, doubles::Stream&) {
    if (world.machine.fault == doubles::Fault::NoFusedAttention) {
      throw RunError("this machine has no fused attention");
    }
  });
  return std::make_unique<doubles::ReferenceAttention>(stream);
}

}  // namespace tp_plan::cuda
