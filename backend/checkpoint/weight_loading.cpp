#include "backend/checkpoint/weight_loading.hpp"

#include <algorithm>
#include <cmath>

#include "backend/kernel_math/fp8_scaling.hpp"
#include "core/precision.hpp"

namespace tp_plan {
namespace {

/// The part of the bucket's elements from `first` up to `end` that this rank holds in `operand`.
std::pair<std::int64_t, std::int64_t> held_range(const BucketEntry& bucket, const Operand& operand,
                                                 int rank, std::int64_t first, std::int64_t end) {
  const std::int64_t held = first_held(bucket, operand, rank);
  return {std::max(first, held), std::min(end, held + operand.layout.shape[0])};
}

/// `values` are the bucket's elements from `first` on. Writes those of them that this rank holds.
void write_piece(Executor& executor, const BucketEntry& bucket, Operand operand, int copy,
                 std::int64_t first, std::span<const float> values) {
  const auto [start, end] =
      held_range(bucket, operand, executor.rank(), first, first + std::ssize(values));
  if (start >= end) return;
  operand.ref.offset += (start - first_held(bucket, operand, executor.rank())) *
                        bytes_per_element(operand.layout.dtype);
  executor.write(operand, copy, values.subspan(start - first, end - start));
}

/// Loads a layer's matrices as bytes of e4m3, after the one factor that restores them all. That
/// depends on their largest value, so they are read twice.
void load_fp8_bucket(const Weights& weights, const Mesh& mesh, const BucketEntry& bucket, int copy,
                     Executor& executor) {
  const auto for_each_piece = [&](const auto& visit) {
    for (const ParameterEntry& parameter : bucket.parameters) {
      BufferRef place = bucket.weight.ref;
      place.offset += parameter.start;
      for (const Box& piece : pieces_of(local_box(parameter.layout, mesh, executor.rank()))) {
        visit(place, weights.shard(parameter, parameter.first_layer + copy, piece));
        place.offset += piece.size();
      }
    }
  };
  float largest = 0;
  for_each_piece([&](BufferRef, const std::vector<float>& values) {
    for (const float value : values) largest = std::max(largest, std::abs(value));
  });
  const float scale = fp8_scale(largest, kE4m3);
  const float factor = 1 / scale;
  executor.write(bucket.weight.ref, copy, std::as_bytes(std::span(&factor, 1)));
  for_each_piece([&](BufferRef place, const std::vector<float>& values) {
    // Training casts the weights that it holds in bf16, and both must round alike.
    std::vector<std::byte> stored(values.size());
    std::ranges::transform(values, stored.begin(), [&](float value) {
      return std::byte{to_fp8(scale * from_bf16(to_bf16(value)), kE4m3)};
    });
    executor.write(place, copy, stored);
  });
}

}  // namespace

std::vector<Operand> weight_operands(const BucketEntry& bucket) {
  if (bucket.master.ref.buffer == bucket.weight.ref.buffer) return {bucket.weight};
  return {bucket.weight, bucket.master};
}

void load_bucket(const BucketEntry& bucket, const std::vector<Operand>& operands,
                 const Weights& weights, const Mesh& mesh, Executor& executor) {
  for (int copy = 0; copy < layer_count(executor.stage_program(), bucket); ++copy) {
    if (bucket.weight.layout.dtype == DType::Byte) {
      load_fp8_bucket(weights, mesh, bucket, copy, executor);
      continue;
    }
    std::int64_t written = 0;
    const auto append = [&](const std::vector<float>& values) {
      for (const Operand& operand : operands)
        write_piece(executor, bucket, operand, copy, written, values);
      written += std::ssize(values);
    };
    const auto pad_to = [&](std::int64_t end) {
      ensure(end >= written, "a bucket's parameters are in order");
      append(std::vector<float>(end - written));
    };
    for (const ParameterEntry& parameter : bucket.parameters) {
      pad_to(parameter.start);
      for (const Box& piece : pieces_of(local_box(parameter.layout, mesh, executor.rank()))) {
        const auto [start, end] =
            held_range(bucket, operands.front(), executor.rank(), written, written + piece.size());
        if (start < end) {
          append(weights.shard(parameter, parameter.first_layer + copy, piece));
        } else {
          written += piece.size();
        }
      }
    }
    pad_to(bucket.elements);
  }
}

void load_weights(const Weights& weights, const Mesh& mesh, Executor& executor) {
  for (const BucketEntry& bucket : executor.stage_program().buckets)
    load_bucket(bucket, weight_operands(bucket), weights, mesh, executor);
}

}  // namespace tp_plan
