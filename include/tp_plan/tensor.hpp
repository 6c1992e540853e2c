#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace tp_plan {

/// A dimension. Operations match dimensions by name, so one name has one size.
struct Extent {
  std::string name;
  std::int64_t size = 1;

  friend bool operator==(const Extent&, const Extent&) = default;
};

/// A whole tensor, in row-major order. Ids, such as tokens and labels, are whole numbers.
struct DenseTensor {
  std::string name;
  std::vector<Extent> dims;
  std::vector<float> values;
};

/// The block of a tensor that one rank holds.
struct Partition {
  int rank = 0;
  std::vector<std::int64_t> offset;
  std::vector<std::int64_t> shape;
};

struct LocalPartition : Partition {
  std::vector<float> values;  // row-major
};

/// How a tensor lies over the ranks.
struct Distribution {
  std::string name;
  std::vector<Extent> dims;
  /// For each axis of the coordinator's grid: the dimension that is cut along it; or "replicated",
  /// "partial" (the tensor is the sum of the ranks' values) or "single" (only the first holds it).
  std::vector<std::string> sharding;
  std::vector<Partition> partitions;  // of all ranks that hold one
};

struct DistributedTensor : Distribution {
  std::vector<LocalPartition> local;  // those of this process. The caller may change their values
};

using NamedTensors = std::map<std::string, DistributedTensor>;

/// Weights are [out…, in…], as in PyTorch. Row and column have Megatron's meaning.
enum class Split : std::uint8_t {
  Row,            // the last dimension, a weight's input features
  Column,         // the first, its output features
  Vocabulary,     // `vocab`
  Sequence,       // `seq`
  AttentionHead,  // `kv_heads` or `heads`
  Batch,          // `batch`
  Block2d,        // column along the grid's first axis, and row along its second
  Automatic,      // for a tensor the smallest partitions, and for an operation the least time
  Replicated,
};

/// A named strategy, or the caller's own sharding.
struct Partitioning {
  Partitioning(Split split) : choice(split) {}
  /// Words as in `Distribution::sharding`: one for each axis of the grid, or one for all.
  static Partitioning along(std::vector<std::string> sharding) {
    Partitioning own = Split::Automatic;
    own.choice = std::move(sharding);
    return own;
  }

  std::variant<Split, std::vector<std::string>> choice;
};

}  // namespace tp_plan
