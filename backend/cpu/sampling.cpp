#include <algorithm>

#include "backend/cpu/kernels.hpp"
#include "backend/kernel_math/slots.hpp"
#include "backend/kernel_math/token_draw.hpp"

// The kernels that sample a token and prepare the next decode step.

namespace tp_plan::cpu {
namespace {

const float* drawn_logit(const KernelCall& call, std::int64_t row, const float* logits,
                         std::int64_t width) {
  const TokenDraw draw(call);
  const std::uint64_t key = draw.key_of(row, ids(call.inputs[1]));
  const float most = maximum(logits, width);
  const float floor =
      draw.floor(*std::min_element(logits, logits + width), most, [&](const auto& term) {
        return static_cast<float>(total(width, [&](std::int64_t i) { return term(logits[i]); }));
      });
  float best = -INFINITY;
  const float* drawn = logits;
  for (std::int64_t id = 0; id < width; ++id) {
    if (logits[id] < floor) continue;
    if (const float score = draw.score(key, id, logits[id], most); score > best) {
      best = score;
      drawn = logits + id;
    }
  }
  return drawn;
}

}  // namespace

void last_token(const KernelCall& call) {
  const Shard& out = call.outputs[0];
  const Slots slots(call, out.box.extent[0]);
  const std::int64_t width = out.box.size() / slots.count;
  for (std::int64_t sequence = 0; sequence < slots.count; ++sequence) {
    const std::int64_t last = ids(call.inputs[1])[slots.length_at(sequence, kPromptLength)] - 1;
    std::copy_n(floats(call.inputs[0]) + (((last * slots.count) + sequence) * width), width,
                floats(out) + (sequence * width));
  }
}

void row_best(const KernelCall& call) {
  const Rows rows(call.inputs[0]);
  for (std::int64_t row = 0; row < rows.count; ++row) {
    const float* const logits = floats(call.inputs[0]) + (row * rows.width);
    // If all logits are NaN, none equals the maximum, and the search ends at the last one.
    const float* const best = call.inputs.size() > 1 ? drawn_logit(call, row, logits, rows.width)
                                                     : std::find(logits, logits + rows.width - 1,
                                                                 maximum(logits, rows.width));
    float* const out = floats(call.outputs[0]) + (row * kSampleFields);
    out[kSampledLogit] = *best;
    out[kSampledId] = static_cast<float>(call.inputs[0].box.offset.back() + (best - logits));
  }
}

void sample(const KernelCall& call) {
  const Shape& extent = call.inputs[0].box.extent;
  const Slots slots(call, extent[1]);
  const float* const candidates = floats(call.inputs[0]);
  for (std::int64_t sequence = 0; sequence < slots.count; ++sequence) {
    std::copy_n(candidates + best_candidate(candidates, extent[0], slots.count, sequence),
                kSampleFields,
                floats(call.outputs[0]) +
                    slots.sample_at(sequence, ids(call.inputs[1]), call.outputs[0].box.extent[1]));
  }
}

void latest(const KernelCall& call) {
  const Box& out = call.outputs[0].box;
  const bool has_prompts = call.inputs.size() > 2;
  const Slots slots(call, has_prompts ? out.extent[1] : out.size());
  for (std::int64_t index = 0; index < out.size(); ++index) {
    integers(call.outputs[0])[index] =
        slots.following_id(index, floats(call.inputs[0]), call.inputs[0].box.extent[1],
                           ids(call.inputs[1]), ids(call.inputs.back()), has_prompts);
  }
}

void advance(const KernelCall& call) {
  const Slots slots(call, call.outputs[1].box.size());
  for (std::int64_t sequence = 0; sequence < slots.count; ++sequence)
    integers(call.outputs[1])[sequence] =
        integers(call.outputs[0])[slots.length_at(sequence, kCachedLength)]++;
}

}  // namespace tp_plan::cpu
