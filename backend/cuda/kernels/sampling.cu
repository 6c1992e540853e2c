#include "backend/cuda/kernels/launch.cuh"
#include "backend/kernel_math/slots.hpp"
#include "backend/kernel_math/token_draw.hpp"
#include "backend/runtime/token_places.hpp"

// The kernels that sample a token and prepare the next decode step.

namespace tp_plan::cuda {
namespace {

using Lengths = Span<const std::int32_t>;

template <class T>
__global__ void __launch_bounds__(kBlock)
    last_token_kernel(Slots slots, std::int64_t width, Span<const T> x, Lengths lengths,
                      Output out) {
  rows_across_blocks(slots.count, [&](std::int64_t sequence) {
    const std::int64_t last = lengths[slots.length_at(sequence, kPromptLength)] - 1;
    runs_across_block(width, 0, [&](std::int64_t column, int count) {
      store(out, (sequence * width) + column, count,
            widen(load(x, (((last * slots.count) + sequence) * width) + column, count)));
    });
  });
}

struct Winner {
  float score;
  float column;
};

/// The column of a row with the highest `score(column, logit)`. A tie goes to the lowest.
template <class T, class Score>
__device__ __forceinline__ Winner winner_of(Span<const T> logits, std::int64_t start,
                                            std::int64_t width, const Score& score) {
  float own = -INFINITY;
  std::int64_t place = 0;
  runs_across_block(width, start, [&](std::int64_t column, int count) {
    const Run<T> run = load(logits, start + column, count);
    for_each_place([&](int i) {
      if (i >= count) return;
      if (const float value = score(column + i, run[i]); value > own) {
        own = value;
        place = column + i;
      }
    });
  });
  const float best = block_reduce<Greater>(own);
  return {best, -block_reduce<Greater>(own == best ? -static_cast<float>(place) : -INFINITY)};
}

template <class T>
__global__ void __launch_bounds__(kBlock)
    row_best_kernel(TokenPlaces places, std::int64_t width, std::int64_t first_id,
                    Span<const T> logits, Span<float> out) {
  rows_across_blocks(out.size / kSampleFields, [&](std::int64_t row) {
    const Winner best = winner_of(logits, places(row * width), width,
                                  [](std::int64_t, float logit) { return logit; });
    if (threadIdx.x != 0) return;
    out[(row * kSampleFields) + kSampledLogit] = best.score;
    out[(row * kSampleFields) + kSampledId] = static_cast<float>(first_id) + best.column;
  });
}

template <class T>
__global__ void __launch_bounds__(kBlock)
    draw_kernel(TokenDraw draw, TokenPlaces places, std::int64_t width, Span<const T> logits,
                Lengths lengths, Span<float> out) {
  rows_across_blocks(out.size / kSampleFields, [&](std::int64_t row) {
    const std::int64_t start = places(row * width);
    const float most = reduce_row<Greater>(logits, start, width, [](float x) { return x; });
    const float least = -reduce_row<Greater>(logits, start, width, [](float x) { return -x; });
    const float floor = draw.floor(least, most, [&](const auto& term) {
      return reduce_row<Plus>(logits, start, width, term);
    });
    const std::uint64_t key = draw.key_of(row, lengths);
    const Winner drawn = winner_of(logits, start, width, [&](std::int64_t id, float logit) {
      return logit < floor ? -INFINITY : draw.score(key, id, logit, most);
    });
    if (threadIdx.x != 0) return;
    out[(row * kSampleFields) + kSampledLogit] =
        static_cast<float>(logits[start + static_cast<std::int64_t>(drawn.column)]);
    out[(row * kSampleFields) + kSampledId] = drawn.column;
  });
}

__global__ void __launch_bounds__(kBlock)
    sample_kernel(Slots slots, std::int64_t output_len, Span<const float> candidates,
                  Lengths lengths, Span<float> sampled_tokens) {
  across_grid(slots.count, [&](std::int64_t sequence) {
    const std::int64_t best = best_candidate(
        candidates, candidates.size / slots.count / kSampleFields, slots.count, sequence);
    const std::int64_t at = slots.sample_at(sequence, lengths, output_len);
    for (int field = 0; field < kSampleFields; ++field)
      sampled_tokens[at + field] = candidates[best + field];
  });
}

__global__ void __launch_bounds__(kBlock)
    latest_kernel(Slots slots, std::int64_t output_len, Span<const float> sampled_tokens,
                  Lengths lengths, Span<const std::int32_t> prompts, bool has_prompts,
                  Span<std::int32_t> ids) {
  across_grid(ids.size, [&](std::int64_t index) {
    ids[index] =
        slots.following_id(index, sampled_tokens, output_len, lengths, prompts, has_prompts);
  });
}

__global__ void __launch_bounds__(kBlock)
    advance_kernel(Slots slots, Span<std::int32_t> lengths, Span<std::int32_t> positions) {
  across_grid(slots.count, [&](std::int64_t sequence) {
    positions[sequence] = lengths[slots.length_at(sequence, kCachedLength)]++;
  });
}

}  // namespace

void last_token(const Queue& queue, const KernelCall& call) {
  const Slots slots(call, call.outputs[0].box.extent[0]);
  const std::int64_t width = call.outputs[0].box.size() / slots.count;
  with_type(call.inputs[0].dtype(), [&]<class T>(T) {
    launch(queue, grid_of_rows(slots.count, width), last_token_kernel<T>, slots, width,
           read<T>(call, 0), read<std::int32_t>(call, 1), output(call, 0));
  });
}

void row_best(const Queue& queue, const KernelCall& call) {
  const Rows rows(call.inputs[0]);
  const TokenPlaces places(call.inputs[0]);
  with_type(call.inputs[0].dtype(), [&]<class T>(T) {
    if (call.inputs.size() > 1) {
      launch(queue, grid_of_rows(rows.count, rows.width), draw_kernel<T>, TokenDraw(call), places,
             rows.width, read<T>(call, 0), read<std::int32_t>(call, 1), floats(call.outputs[0]));
      return;
    }
    launch(queue, grid_of_rows(rows.count, rows.width), row_best_kernel<T>, places, rows.width,
           call.inputs[0].box.offset.back(), read<T>(call, 0), floats(call.outputs[0]));
  });
}

void sample(const Queue& queue, const KernelCall& call) {
  const Slots slots(call, call.inputs[0].box.extent[1]);
  launch(queue, grid_of_runs(queue, slots.count), sample_kernel, slots,
         call.outputs[0].box.extent[1], read<float>(call, 0), read<std::int32_t>(call, 1),
         floats(call.outputs[0]));
}

void latest(const Queue& queue, const KernelCall& call) {
  const Box& out = call.outputs[0].box;
  const bool has_prompts = call.inputs.size() > 2;
  const Slots slots(call, has_prompts ? out.extent[1] : out.size());
  launch(queue, grid_of_runs(queue, out.size()), latest_kernel, slots, call.inputs[0].box.extent[1],
         read<float>(call, 0), read<std::int32_t>(call, 1),
         read<std::int32_t>(call, has_prompts ? 2 : 1), has_prompts,
         output(call, 0).as<std::int32_t>());
}

void advance(const Queue& queue, const KernelCall& call) {
  const Slots slots(call, call.outputs[1].box.size());
  launch(queue, grid_of_runs(queue, slots.count), advance_kernel, slots,
         output(call, 0).as<std::int32_t>(), output(call, 1).as<std::int32_t>());
}

}  // namespace tp_plan::cuda
