#include "backend/kernel_math/balance.hpp"

#include <algorithm>
#include <vector>

#include "backend/cpu/kernels.hpp"
#include "program/model_io.hpp"

// The experts' balancing loss.

namespace tp_plan::cpu {

void count_choices(const KernelCall& call) {
  const auto& options = options_of<RouteOptions>(call);
  const SequenceTokens tokens(call.inputs[1], options.batch_dim);
  const std::int64_t experts = call.outputs[0].box.extent.back();
  float* const counts = start_sum(call.outputs[0]);
  for (std::int64_t choice = 0; choice < call.inputs[0].box.size(); ++choice) {
    const std::int64_t token = choice / options.top_k;
    if (ids(call.inputs[1])[token] != kNoLabel)
      ++counts[(tokens.sequence_of(token) * experts) + ids(call.inputs[0])[choice]];
  }
}

void balance(const KernelCall& call) {
  const auto& options = options_of<RouteOptions>(call);
  const SequenceTokens tokens(call.inputs[1], options.batch_dim);
  const Rows rows(call.inputs[0]);
  const float weight = options.balancing_weight * call.context->label_scale;
  float* const gradients = start_sum(call.outputs[0]);
  float* const terms = start_sum(call.outputs[1]);
  std::vector<float> scores(rows.width);
  for (std::int64_t token = 0; token < rows.count; ++token) {
    if (ids(call.inputs[1])[token] == kNoLabel) continue;
    const float* const logits = floats(call.inputs[0]) + (token * rows.width);
    const float* const counts = floats(call.inputs[2]) + (tokens.sequence_of(token) * rows.width);
    const float highest = *std::max_element(logits, logits + rows.width);
    float choices = 0;
    float all_scores = 0;
    float counted = 0;
    for (std::int64_t expert = 0; expert < rows.width; ++expert) {
      scores[expert] = raw_score(options.scoring, logits[expert], highest);
      choices += counts[expert];
      all_scores += scores[expert];
      counted += scores[expert] * counts[expert];
    }
    const BalanceTerm term(rows.width, choices, all_scores, counted);
    terms[token] = weight * term.value();
    for (std::int64_t expert = 0; expert < rows.width; ++expert)
      gradients[(token * rows.width) + expert] +=
          weight * call.context->gradient_scale *
          term.slope(options.scoring, logits[expert], scores[expert], counts[expert]);
  }
}

}  // namespace tp_plan::cpu
