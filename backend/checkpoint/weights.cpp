#include "backend/checkpoint/weights.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "core/random.hpp"

namespace tp_plan {

std::vector<Box> pieces_of(const Box& box) {
  constexpr std::int64_t kPieceElements = 1 << 20;
  if (box.size() <= kPieceElements) return {box};
  const std::int64_t rows = std::max<std::int64_t>(1, kPieceElements * box.extent[0] / box.size());
  std::vector<Box> pieces;
  for (std::int64_t row = 0; row < box.extent[0]; row += rows) {
    Box& piece = pieces.emplace_back(box);
    piece.offset[0] += row;
    piece.extent[0] = std::min(rows, box.extent[0] - row);
  }
  return pieces;
}

Box reported_box(const TensorLayout& layout, const Mesh& mesh, int rank) {
  Box box = local_box(layout, mesh, rank);
  box.present = box.present && holds_first_copy(layout, mesh, rank);
  return box;
}

Weights::Weights(const std::string& folder, std::string optional_prefix, std::uint64_t seed)
    : seed_(seed),
      checkpoint_(std::make_shared<const Checkpoint>(folder)),
      optional_prefix_(std::move(optional_prefix)) {}

bool Weights::holds(const CheckpointView& view, int layer) const {
  if (!checkpoint_) return false;
  const auto found = checkpoint_->tensors().find(as_spelled(view.name_at(layer)));
  return found != checkpoint_->tensors().end() &&
         std::ranges::equal(found->second.shape, view.stored_shape);
}

std::string Weights::stored_name(const ParameterEntry& parameter, int layer,
                                 std::int64_t expert) const {
  return as_spelled(parameter.view.name_at(layer, expert));
}

std::string Weights::as_spelled(std::string name) const {
  if (!checkpoint_ || checkpoint_->tensors().contains(name) || !name.starts_with(optional_prefix_))
    return name;
  const std::string bare = name.substr(optional_prefix_.size());
  return checkpoint_->tensors().contains(bare) ? bare : name;
}

bool Weights::check(const ParameterEntry& parameter, int layer, std::int64_t expert) const {
  const char* const remedy = "plan from this checkpoint's own config.json";
  const std::string name = stored_name(parameter, layer, expert);
  const auto found = checkpoint_->tensors().find(name);
  if (found == checkpoint_->tensors().end()) {
    if (parameter.is_optional) return false;
    throw InputError(fmt::format("{}: {}: is missing", checkpoint_->source(), name), remedy);
  }
  const StoredTensor& tensor = found->second;
  if (!std::ranges::equal(tensor.shape, parameter.view.stored_shape)) {
    tensor.entry["shape"].fail(
        fmt::format("is [{}], but the plan's model needs [{}]", fmt::join(tensor.shape, ", "),
                    fmt::join(parameter.view.stored_shape, ", ")),
        remedy);
  }
  tensor.check_readable(parameter.view.in_digits);
  return true;
}

std::vector<std::string> Weights::check(const Program& program) const {
  if (!checkpoint_) return {};
  std::set<std::string> used;
  for (const StageProgram& stage_program : program.stage_programs) {
    for_each_stored(stage_program, [&](const BucketEntry&, const ParameterEntry& parameter,
                                       int layer, std::int64_t expert) {
      if (check(parameter, layer, expert)) used.insert(stored_name(parameter, layer, expert));
    });
  }
  std::vector<std::string> unused;
  for (const auto& [name, tensor] : checkpoint_->tensors()) {
    // Checkpoints also store masks and rotary tables, which are not weights.
    const bool is_weight =
        name.ends_with(".weight") || (name.ends_with(".bias") && tensor.shape.size() == 1);
    if (is_weight && !used.contains(name)) unused.push_back(name);
  }
  return unused;
}

std::vector<float> Weights::shard(const ParameterEntry& parameter, int layer,
                                  const Box& box) const {
  std::vector<float> values(box.size());
  std::span left(values);
  for_each_stored_part(parameter, box, [&](std::int64_t expert, const Box& part) {
    fill(parameter, layer, stored_name(parameter, layer, expert), part, left.first(part.size()));
    left = left.subspan(part.size());
  });
  return values;
}

void Weights::fill(const ParameterEntry& parameter, int layer, const std::string& name,
                   const Box& box, std::span<float> values) const {
  const StoredTensor* const stored = checkpoint_ && checkpoint_->tensors().contains(name)
                                         ? &checkpoint_->tensors().at(name)
                                         : nullptr;
  if (stored == nullptr && parameter.initial != Initial::Normal) {
    std::ranges::fill(values, parameter.initial == Initial::Ones ? 1.0F : 0.0F);
    return;
  }
  const std::uint64_t key = named_key(seed_, name);
  const auto deviation = static_cast<float>(parameter.deviation);
  const CheckpointView& view = parameter.view;
  float* row = values.data();
  for_each_row(box, [&](const Shape& index, std::int64_t count) {
    const std::int64_t first = view.offset_at(layer) + dot(index, view.strides);
    if (stored != nullptr) {
      stored->read(first, view.strides.back(), {row, row + count});
      for (std::int64_t i = 0; view.in_digits && i < count; ++i)
        row[i] = index.back() + i == 0 ? std::fmod(row[i], float{kDigitBase})
                                       : std::floor(row[i] / kDigitBase);
    } else {
      for (std::int64_t i = 0; i < count; ++i)
        row[i] = deviation * random_normal(key, first + (i * view.strides.back()));
    }
    row += count;
  });
  if (stored == nullptr) return;
  MappedFile::release(stored->bytes);
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); }))
    stored->entry.fail("holds NaN or infinity", "use a checkpoint from before training diverged");
}

}  // namespace tp_plan
