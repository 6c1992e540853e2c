#pragma once

#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "core/random.hpp"
#include "program/instruction.hpp"
#include "program/zigzag.hpp"

// A kernel's operands on one rank, and the parts of its meaning that all devices share.

namespace tp_plan {

/// PyTorch's defaults. SGD has neither momentum nor decay.
struct OptimizerSettings {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;
  std::optional<double> max_gradient_norm{};
  double muon_momentum = 0.95;
  double muon_epsilon = 1e-7;  // the least norm that a matrix is divided by
};

/// How a generation draws its tokens, if its Program does.
struct Sampling {
  double temperature = 1;
  int top_k = 0;  // 0 for all tokens
  double top_p = 1;
};

/// What kernels need to know that is decided only at run time, and so is not in the Program.
struct StepContext {
  std::uint64_t seed = 0;
  OptimizerSettings optimizer{};
  float label_scale = 1;  // One over the number of labels in the whole global batch.
  /// The loss scale. Gradients carry it until the update, so that they do not underflow in fp16.
  float gradient_scale = 1;
  int step = 1;
  int micro_batch = 0;
  int layer = 0;
  std::int64_t cached_keys = 0;  // In decoding, an upper bound on the cached keys of any sequence.
  int update = 1;  // The optimizer's own count, which leaves out the steps that it has skipped.
  bool is_timed = true;    // Whether a GPU times each instruction.
  bool evaluates = false;  // Only the loss is wanted, without dropout.
  Sampling sampling{};
  std::int64_t first_sequence = 0;  // Of the generation's batch, in the first slot of this rank.
};

/// One rank's part of an operand.
struct Shard {
  std::byte* data = nullptr;
  const TensorLayout* layout = nullptr;
  Box box;
  bool accumulate = false;

  [[nodiscard]] DType dtype() const { return layout->dtype; }
  [[nodiscard]] std::int64_t bytes() const { return box.size() * bytes_per_element(dtype()); }
};

struct KernelCall {
  const Kernel* kernel = nullptr;
  const Mesh* mesh = nullptr;
  int rank = 0;
  const StepContext* context = nullptr;
  std::vector<Shard> inputs{};
  std::vector<Shard> outputs{};
};

template <class Options>
const Options& options_of(const KernelCall& call) {
  return std::get<Options>(call.kernel->options);
}

/// A shard as rows along its last dimension.
struct Rows {
  explicit Rows(const Shard& shard)
      : width(shard.box.extent.back()), count(shard.box.size() / width) {}
  std::int64_t width;
  std::int64_t count;
};

/// Whether this rank contributes its input. If every rank holds the same input but the output is
/// summed over the ranks, only the first one does.
bool contributes(const KernelCall& call);

/// What a Copy takes from its input. The rest of its output is zero.
Box copied_part(const KernelCall& call);

/// For Pack and Unpack: calls `visit(part, start, size)` for each member of the group, with the
/// part of `own` that the member has or wants, and the place of its chunk in `packed`.
void for_each_chunk(const KernelCall& call, const Shard& own, const Shard& packed,
                    const std::function<void(const Box&, std::int64_t, std::int64_t)>& visit);

/// For Add and Sum: the strides of `small` along the dimensions of `large`; 0 where it lacks one.
Shape broadcast_strides(const KernelCall& call, const Shard& large, const Shard& small);

/// For Permute: the input's strides along the output's dimensions.
Shape permuted_strides(const KernelCall& call);

/// The factor that dropout gives the element at each global index.
class DropoutMask {
 public:
  DropoutMask(const DropoutOptions& options, const StepContext& context, Zigzag order = {})
      : key_(random_bits(random_bits(random_bits(context.seed, context.step), context.layer),
                         options.salt)),
        probability_(context.evaluates ? 0 : static_cast<float>(options.probability)),
        kept_(1 / (1 - probability_)),
        order_(order) {}

  constexpr float operator()(std::int64_t index) const {
    return probability_ > 0 && random_uniform(key_, order_(index)) < probability_ ? 0 : kept_;
  }

 private:
  std::uint64_t key_;
  float probability_;
  float kept_;
  Zigzag order_;
};

/// For Dropout.
DropoutMask dropout_mask(const KernelCall& call);

/// Where a kernel's first sample, head, query and key lie in the whole attention.
struct AttentionOrigin {
  AttentionSize whole;
  std::int64_t sample, kv_head, member, query, key;
  int layer;
};
AttentionOrigin attention_origin(const KernelCall& call);

/// For AttentionSink and AttentionSinkBackward: where the sink of each of the kernel's heads lies.
struct SinkIndexing {
  std::int64_t first, kv_head, group;
  [[nodiscard]] constexpr std::int64_t operator()(std::int64_t head) const {
    return first + (head / group * kv_head) + (head % group);
  }
};
SinkIndexing sink_indexing(const KernelCall& call);

/// Strides for the global index of an attention weight. That index is `first`, plus the key, plus
/// each stride times the distance from this rank's first sample, KV head, member of a group, or
/// query.
struct WeightIndexing {
  std::int64_t first, sample, kv_head, member, query;
};
WeightIndexing weight_indexing(const AttentionOrigin& origin);

/// For Route: the first of this rank's experts, and the one after its last.
std::pair<int, int> own_experts(const KernelCall& call);

/// The constants of one step of an optimizer.
struct AdamWStep {
  /// The kernel's ScaleOptions, if it has them, multiply the weight decay.
  explicit AdamWStep(const KernelCall& call);

  /// After an overflow, a step only clears the gradients. NaN fails the comparison too.
  static constexpr bool is_skipped(float squared_norm) { return !(squared_norm <= FLT_MAX); }

  /// The factor that removes the loss scale from the gradients and clips them, given their norm as
  /// they are stored.
  [[nodiscard]] constexpr float gradient_factor(float norm) const {
    constexpr float kClipGuard = 1e-6F;  // as in PyTorch's clip_grad_norm_
    const float clip = max_norm / ((norm * unscale) + kClipGuard);
    return clip < 1 ? clip * unscale : unscale;
  }

  float unscale;
  float max_norm;
  float learning_rate;
  float first_share;
  float second_share;
  float decay;
  float rate;
  float unbias;
  float epsilon;
};

}  // namespace tp_plan
