#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/checkpoint/safetensors.hpp"
#include "program/program.hpp"

namespace tp_plan {

/// Where initial weights come from: a checkpoint, or a seed and each element's global index.
class Weights {
 public:
  explicit Weights(std::uint64_t seed = 0) : seed_(seed) {}
  /// Names in the checkpoint may lack `optional_prefix`.
  Weights(const std::string& folder, std::string optional_prefix, std::uint64_t seed = 0);

  /// Refuses a checkpoint that lacks a parameter or has it in another shape. Returns the names of
  /// the checkpoint's weights that the Program does not use.
  [[nodiscard]] std::vector<std::string> check(const Program& program) const;

  /// The same for one tensor. False if it is optional, and missing.
  [[nodiscard]] bool check(const ParameterEntry& parameter, int layer, std::int64_t expert) const;

  /// Null for seeded weights.
  [[nodiscard]] const Checkpoint* checkpoint() const { return checkpoint_.get(); }
  /// Whether the checkpoint has this layer's tensor, or its first expert's, in the view's shape.
  [[nodiscard]] bool holds(const CheckpointView& view, int layer) const;
  /// The name under which the checkpoint has this parameter.
  [[nodiscard]] std::string stored_name(const ParameterEntry& parameter, int layer,
                                        std::int64_t expert) const;
  [[nodiscard]] std::vector<float> shard(const ParameterEntry& parameter, int layer,
                                         const Box& box) const;

 private:
  /// Leaves the optional prefix off a name, if the checkpoint does.
  [[nodiscard]] std::string as_spelled(std::string name) const;
  void fill(const ParameterEntry& parameter, int layer, const std::string& name, const Box& box,
            std::span<float> values) const;

  std::uint64_t seed_ = 0;
  std::shared_ptr<const Checkpoint> checkpoint_;
  std::string optional_prefix_;
};

inline int layer_count(const StageProgram& stage_program, const BucketEntry& bucket) {
  return stage_program.buffers[bucket.master.ref.buffer].copies;
}

/// The index of the first of a bucket's elements that a rank holds in `operand`.
inline std::int64_t first_held(const BucketEntry& bucket, const Operand& operand, int rank) {
  return bucket.zero_group.coordinate(rank) * operand.layout.shape[0] % bucket.elements;
}

/// Cuts a large box into pieces of a few MiB that are consecutive in memory.
std::vector<Box> pieces_of(const Box& box);

/// Of the ranks that hold the same shard, only the first reports it.
Box reported_box(const TensorLayout& layout, const Mesh& mesh, int rank);
/// The same for a parameter of a bucket. The first ZeRO group holds every value exactly once.
inline Box reported_box(const BucketEntry& bucket, const ParameterEntry& parameter,
                        const Mesh& mesh, int rank) {
  return reported_box(parameter.layout, mesh,
                      rank - (bucket.zero_group.coordinate(rank) * bucket.zero_group.stride));
}

/// Calls `visit(expert, part)` for each part of `box` that lies in one tensor of a checkpoint.
template <class Visit>
void for_each_stored_part(const ParameterEntry& parameter, const Box& box, const Visit& visit) {
  if (!parameter.view.is_per_expert()) {
    visit(0, box);
    return;
  }
  Box part = box;
  for (part.extent[0] = 1; part.offset[0] < box.offset[0] + box.extent[0]; ++part.offset[0])
    visit(part.offset[0], part);
}

/// Calls `visit(parameter, layer, expert)` for each tensor that a parameter is stored in.
template <class Visit>
void for_each_stored(const StageProgram& stage_program, const BucketEntry& bucket,
                     const Visit& visit) {
  for (const ParameterEntry& parameter : bucket.parameters) {
    for (int copy = 0; copy < layer_count(stage_program, bucket); ++copy) {
      for_each_stored_part(parameter, whole_box(parameter.layout.shape),
                           [&](std::int64_t expert, const Box&) {
                             visit(parameter, parameter.first_layer + copy, expert);
                           });
    }
  }
}

/// The same for all buckets, with `visit(bucket, parameter, layer, expert)`.
template <class Visit>
void for_each_stored(const StageProgram& stage_program, const Visit& visit) {
  for (const BucketEntry& bucket : stage_program.buckets)
    for_each_stored(stage_program, bucket,
                    [&](const auto&... stored) { visit(bucket, stored...); });
}

}  // namespace tp_plan
