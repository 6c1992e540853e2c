#pragma once

#include <map>
#include <set>
#include <string>

#include "backend/checkpoint/tensor_file.hpp"
#include "backend/checkpoint/weights.hpp"
#include "backend/runtime/executor.hpp"

namespace tp_plan {

/// Where each adapter lies in PEFT's file, by the parameter's name. Empty if there are no adapters.
using AdapterViews = std::map<std::string, CheckpointView>;

/// How a Program's state lies in the two files of a checkpoint. That does not depend on the layout.
///
/// The file of weights has what is trained in fp32. Unless that is only adapters, it also has all
/// other tensors of the `source`, as they are there, so that it is a whole model.
class SavedTensors {
 public:
  /// Refuses a model that would not be saved whole.
  SavedTensors(const Program& program, Weights source, AdapterViews adapters);

  [[nodiscard]] bool has_only_adapters() const { return !adapters_.empty(); }
  [[nodiscard]] const TensorRooms& weight_rooms() const { return weight_rooms_; }
  [[nodiscard]] const TensorRooms& moment_rooms() const { return moment_rooms_; }

  void write(const Executor& executor, TensorFile& weights, TensorFile& moments) const;
  /// Writes this process's share of the tensors that stay as the source has them.
  void copy_unchanged(TensorFile& weights, const ProcessWorld& world) const;

  /// Loads what `load_weights` has not: the moments, and the adapters.
  void load(const Weights& weights, const Weights& moments, Executor& executor) const;

 private:
  /// The bucket with the views of the file of weights, or of one of its moments.
  [[nodiscard]] BucketEntry as_saved(BucketEntry bucket, std::optional<int> moment = {}) const;
  void add_rooms(const StageProgram& stage_program);
  void add_unchanged();

  const Program& program_;
  Weights source_;
  AdapterViews adapters_;
  TensorRooms weight_rooms_;
  TensorRooms moment_rooms_;
  std::map<std::string, std::int64_t> covered_;  // the elements of each weight that the model has
  std::set<std::string> trained_;
  std::set<std::string> unchanged_;
};

}  // namespace tp_plan
