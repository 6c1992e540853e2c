#pragma once

#include "backend/portable/device.hpp"
#include "program/model_io.hpp"

// Copies between a tensor and a chunk of its sequence. Ranks may hold sequences of unequal length,
// and the last chunk may reach past the end, so a chunk is no plain view of the tensor.

namespace tp_plan::portable {

/// Both operands as [outer, positions, width]. A team takes one position of the chunk.
struct ChunkPlaces {
  ChunkPlaces(const Shard& whole, const Shard& chunk, const PositionOptions& options)
      : whole_length(whole.box.extent[options.seq_dim]),
        chunk_length(chunk.box.extent[options.seq_dim]),
        first(options.first + (chunk.box.offset[options.seq_dim] % options.count)),
        width(dense_strides(chunk.box.extent)[options.seq_dim]),
        items(chunk.box.size() / width) {}

  /// Where an item starts in the whole tensor, or -1 past its end.
  [[nodiscard]] constexpr std::int64_t in_whole(std::int64_t item) const {
    const std::int64_t position = first + (item % chunk_length);
    return position < whole_length ? ((item / chunk_length * whole_length) + position) * width : -1;
  }

  std::int64_t whole_length, chunk_length, first, width, items;
};

struct TakePositionsWork {
  ChunkPlaces places;
  bool holds_labels;

  template <class Team>
  TP_PLAN_ON_ANY_DEVICE void operator()(const Team& team, std::int64_t item) const {
    const std::int64_t start = places.in_whole(item);
    team.finish(places.width, [&](std::int64_t i) {
      const std::int64_t to = (item * places.width) + i;
      if (holds_labels) {
        team.out(0).put_id(to, start < 0 ? std::int32_t{kNoLabel} : team.in(0).id(start + i));
      } else {
        team.out(0).put(to, start < 0 ? 0 : team.in(0)[start + i]);
      }
    });
  }
};

template <class Device>
void take_positions(const Device& device, const KernelCall& call) {
  if (call.outputs[0].box.size() == 0) return;
  const ChunkPlaces places(call.inputs[0], call.outputs[0], options_of<PositionOptions>(call));
  run_call(device, call, TakePositionsWork{places, call.inputs[0].dtype() == DType::Int32},
           places.items, places.width);
}

struct PutPositionsWork {
  ChunkPlaces places;

  template <class Team>
  TP_PLAN_ON_ANY_DEVICE void operator()(const Team& team, std::int64_t item) const {
    const std::int64_t start = places.in_whole(item);
    team.finish(start < 0 ? 0 : places.width, [&](std::int64_t i) {
      team.out(0).put(start + i, team.in(0)[(item * places.width) + i]);
    });
  }
};

template <class Device>
void put_positions(const Device& device, const KernelCall& call) {
  if (call.inputs[0].box.size() == 0) return;
  const ChunkPlaces places(call.outputs[0], call.inputs[0], options_of<PositionOptions>(call));
  run_call(device, call, PutPositionsWork{places}, places.items, places.width);
}

}  // namespace tp_plan::portable
