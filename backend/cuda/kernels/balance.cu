#include "backend/cuda/kernels/launch.cuh"
#include "backend/kernel_math/balance.hpp"
#include "program/model_io.hpp"

// The experts' balancing loss.

namespace tp_plan::cuda {
namespace {

/// Each block counts how often one sequence chose one expert.
__global__ void __launch_bounds__(kBlock)
    count_choices_kernel(SequenceTokens tokens, int top_k, std::int64_t experts,
                         Span<const std::int32_t> chosen, Span<const std::int32_t> labels,
                         Span<float> counts) {
  rows_across_blocks(counts.size, [&](std::int64_t index) {
    const std::int64_t expert = index % experts;
    float count = 0;
    for (std::int64_t nth = threadIdx.x; nth < tokens.length(); nth += blockDim.x) {
      const std::int64_t token = tokens.token(index / experts, nth);
      if (labels[token] == kNoLabel) continue;
      for (int choice = 0; choice < top_k; ++choice)
        count += chosen[(token * top_k) + choice] == expert ? 1 : 0;
    }
    count = block_reduce<Plus>(count);
    if (threadIdx.x == 0) counts[index] = count;
  });
}

/// Each warp takes one token, and adds to the gradient of its logits.
template <class T>
__global__ void __launch_bounds__(kWarp)
    balance_kernel(RouteOptions options, SequenceTokens tokens, std::int64_t experts,
                   Span<const float> scales, Span<const T> logits, Span<const std::int32_t> labels,
                   Span<const float> counts, Output gradients, Span<float> terms) {
  rows_across_blocks(labels.size, [&](std::int64_t token) {
    if (labels[token] == kNoLabel) {
      if (lane() == 0) terms[token] = 0;
      return;
    }
    const Span<const T> own = logits.part(token * experts, experts);
    const Span<const float> chosen = counts.part(tokens.sequence_of(token) * experts, experts);
    const float highest = reduce_row<Greater>(own, 0, experts, [](float logit) { return logit; });
    float choices = 0;
    float scores = 0;
    float counted = 0;
    for (std::int64_t expert = lane(); expert < experts; expert += kWarp) {
      const float score = raw_score(options.scoring, static_cast<float>(own[expert]), highest);
      choices += chosen[expert];
      scores += score;
      counted += score * chosen[expert];
    }
    choices = warp_reduce<Plus>(choices);
    scores = warp_reduce<Plus>(scores);
    const BalanceTerm term(experts, choices, scores, warp_reduce<Plus>(counted));
    const float weight = options.balancing_weight * scales[kLabelScale];
    if (lane() == 0) terms[token] = weight * term.value();
    for (std::int64_t expert = lane(); expert < experts; expert += kWarp) {
      const auto logit = static_cast<float>(own[expert]);
      const float slope = term.slope(options.scoring, logit,
                                     raw_score(options.scoring, logit, highest), chosen[expert]);
      store(gradients, (token * experts) + expert, 1, {weight * scales[kGradientScale] * slope});
    }
  });
}

}  // namespace

void count_choices(const Queue& queue, const KernelCall& call) {
  const auto& options = options_of<RouteOptions>(call);
  const SequenceTokens tokens(call.inputs[1], options.batch_dim);
  const Span<float> counts = floats(call.outputs[0]);
  launch(queue, grid_of_rows(counts.size, tokens.length()), count_choices_kernel, tokens,
         options.top_k, call.outputs[0].box.extent.back(), read<std::int32_t>(call, 0),
         read<std::int32_t>(call, 1), counts);
}

void balance(const Queue& queue, const KernelCall& call) {
  const auto& options = options_of<RouteOptions>(call);
  const Rows rows(call.inputs[0]);
  ensure(call.outputs[0].accumulate, "the balancing loss adds to the router's gradient");
  with_type(call.inputs[0].dtype(), [&]<class T>(T) {
    launch(queue, grid_of_rows(rows.count, 1), balance_kernel<T>, options,
           SequenceTokens(call.inputs[1], options.batch_dim), rows.width, queue.loss_scales,
           read<T>(call, 0), read<std::int32_t>(call, 1), read<float>(call, 2), output(call, 0),
           floats(call.outputs[1]));
  });
}

}  // namespace tp_plan::cuda
