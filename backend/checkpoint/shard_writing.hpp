#pragma once

#include <functional>

#include "backend/checkpoint/tensor_file.hpp"
#include "backend/checkpoint/weights.hpp"
#include "backend/runtime/executor.hpp"

namespace tp_plan {

/// Writes, in fp32, the values of a bucket that no lower rank also holds, a few MiB at a time.
/// `names` spells the tensors' names, and those for which `is_wanted` is false are left out. The
/// values are those of `operand`, or without one those that `names` starts a run with.
void write_bucket(const BucketEntry& bucket, const std::optional<Operand>& operand,
                  const Weights& names, const std::function<bool(const std::string&)>& is_wanted,
                  const Mesh& mesh, const Executor& executor, TensorFile& file);

}  // namespace tp_plan
