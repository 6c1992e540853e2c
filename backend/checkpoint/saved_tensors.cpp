#include "backend/checkpoint/saved_tensors.hpp"

#include <fmt/format.h>

#include <array>
#include <utility>

#include "backend/checkpoint/shard_writing.hpp"
#include "backend/checkpoint/weight_loading.hpp"
#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

TensorRoom room_of(const CheckpointView& view) {
  return {"F32",
          {view.stored_shape.begin(), view.stored_shape.end()},
          element_count(view.stored_shape) * bytes_per_element(DType::Fp32)};
}

/// As in the state of PyTorch's optimizers.
std::string moment_prefix(const BucketEntry& bucket, int moment) {
  constexpr std::array kOfAdamW = {"exp_avg.", "exp_avg_sq."};
  return bucket.moments.size() == 1 ? "momentum_buffer." : kOfAdamW.at(moment);
}

}  // namespace

SavedTensors::SavedTensors(const Program& program, Weights source, AdapterViews adapters)
    : program_(program), source_(std::move(source)), adapters_(std::move(adapters)) {
  for (const StageProgram& stage_program : program.stage_programs) add_rooms(stage_program);
  if (has_only_adapters()) return;
  add_unchanged();
  for (const auto& [name, elements] : covered_) {
    const std::int64_t stored = weight_rooms_.at(name).bytes / bytes_per_element(DType::Fp32);
    if (unchanged_.contains(name) || elements == stored) continue;
    const bool is_seeded = source_.checkpoint() == nullptr;
    if (is_seeded && elements < stored) continue;
    throw InputError(fmt::format("--save: {} has {} values, but the plan's model has {} for it",
                                 name, stored, elements),
                     is_seeded ? "start from a checkpoint that has it, with --weights"
                               : "plan from the checkpoint's own config.json");
  }
}

BucketEntry SavedTensors::as_saved(BucketEntry bucket, std::optional<int> moment) const {
  for (ParameterEntry& parameter : bucket.parameters) {
    if (const auto adapter = adapters_.find(parameter.name); adapter != adapters_.end())
      parameter.view = adapter->second;
    if (moment) parameter.view.name.insert(0, moment_prefix(bucket, *moment));
    if (bucket.gradient) parameter.is_optional = false;
  }
  return bucket;
}

void SavedTensors::add_rooms(const StageProgram& stage_program) {
  for (const BucketEntry& bucket : stage_program.buckets) {
    if (bucket.is_duplicate || (!bucket.gradient && has_only_adapters())) continue;
    for_each_stored(stage_program, as_saved(bucket),
                    [&](const ParameterEntry& parameter, int layer, std::int64_t expert) {
                      if (parameter.is_optional) return;  // a constant that no checkpoint has
                      const std::string name = source_.stored_name(parameter, layer, expert);
                      const Shape& shape = parameter.layout.shape;
                      weight_rooms_[name] = room_of(parameter.view);
                      covered_[name] +=
                          element_count(shape) / (parameter.view.is_per_expert() ? shape[0] : 1);
                      if (bucket.gradient) trained_.insert(name);
                    });
    for (int moment = 0; moment < length(bucket.moments); ++moment) {
      for_each_stored(stage_program, as_saved(bucket, moment),
                      [&](const ParameterEntry& parameter, int layer, std::int64_t expert) {
                        moment_rooms_[parameter.view.name_at(layer, expert)] =
                            room_of(parameter.view);
                      });
    }
  }
}

void SavedTensors::add_unchanged() {
  if (source_.checkpoint() == nullptr) return;
  for (const auto& [name, tensor] : source_.checkpoint()->tensors()) {
    // A head that the model does not read is a copy of its embedding. transformers would stop tying
    // the two once they differed.
    const bool is_tied_copy = name.ends_with("lm_head.weight") && !weight_rooms_.contains(name);
    if (trained_.contains(name) || is_tied_copy) continue;
    weight_rooms_[name] = {tensor.dtype, tensor.shape, std::ssize(tensor.bytes)};
    unchanged_.insert(name);
  }
}

void SavedTensors::write(const Executor& executor, TensorFile& weights, TensorFile& moments) const {
  const auto is_written = [&](const std::string& name) {
    return weight_rooms_.contains(name) && !unchanged_.contains(name);
  };
  for (const BucketEntry& bucket : executor.stage_program().buckets) {
    if (bucket.is_duplicate) continue;
    // A rank holds frozen weights only in the type that it computes in, so the source gives them.
    write_bucket(as_saved(bucket), bucket.gradient ? std::optional(bucket.master) : std::nullopt,
                 source_, is_written, program_.mesh, executor, weights);
    for (int moment = 0; moment < length(bucket.moments); ++moment)
      write_bucket(
          as_saved(bucket, moment), bucket.moments[moment], Weights(),
          [](const std::string&) { return true; }, program_.mesh, executor, moments);
  }
}

void SavedTensors::copy_unchanged(TensorFile& weights, const ProcessWorld& world) const {
  constexpr std::int64_t kPieceBytes = 4 << 20;
  std::int64_t pieces = 0;
  for (const std::string& name : unchanged_) {
    const std::string_view bytes = source_.checkpoint()->tensors().at(name).bytes;
    for (std::int64_t at = 0; at < std::ssize(bytes); at += kPieceBytes) {
      if (pieces++ % world.count() != world.index()) continue;
      weights.write(name, at, bytes.substr(at, kPieceBytes));
      MappedFile::release(bytes);
    }
  }
}

void SavedTensors::load(const Weights& weights, const Weights& moments, Executor& executor) const {
  const auto load_from = [&](const Weights& file, const BucketEntry& bucket,
                             const std::vector<Operand>& operands) {
    for_each_stored(
        executor.stage_program(), bucket,
        [&](const ParameterEntry& parameter, int layer, std::int64_t expert) {
          const std::string name = file.stored_name(parameter, layer, expert);
          if (file.checkpoint()->tensors().contains(name) && file.check(parameter, layer, expert))
            return;
          throw InputError(
              "--resume: the checkpoint has no " + name,
              "plan with the same --freeze and LoRA flags; or start anew from it with --weights");
        });
    load_bucket(bucket, operands, file, program_.mesh, executor);
  };
  for (const BucketEntry& bucket : executor.stage_program().buckets) {
    if (bucket.gradient && has_only_adapters())
      load_from(weights, as_saved(bucket), weight_operands(bucket));
    for (int moment = 0; moment < length(bucket.moments); ++moment)
      load_from(moments, as_saved(bucket, moment), {bucket.moments[moment]});
  }
}

}  // namespace tp_plan
