#include "backend/checkpoint/shard_writing.hpp"

#include <algorithm>
#include <numeric>

namespace tp_plan {
namespace {

/// `values` are those of `piece` from its element `first` on, and may end before it does. They are
/// taken in the file's order, so that a transposed tensor too is written in long runs.
void write_values(std::span<const float> values, std::int64_t first, const Box& piece,
                  const CheckpointView& view, int layer, const std::string& name,
                  TensorFile& file) {
  std::vector<int> dims(piece.extent.size());
  std::iota(dims.begin(), dims.end(), 0);
  std::ranges::stable_sort(dims, std::greater<>(), [&](int dim) {
    return piece.extent[dim] == 1 ? INT64_MAX : view.strides[dim];
  });
  const auto sorted = [&](const Shape& shape) {
    Shape result;
    for (const int dim : dims) result.push_back(shape[dim]);
    return result;
  };
  const Shape in_file = sorted(view.strides);
  const Shape in_piece = sorted(dense_strides(piece.extent));
  const std::int64_t origin = view.offset_at(layer) + dot(piece.offset, view.strides);

  std::vector<float> run;
  std::int64_t run_start = 0;
  const auto flush = [&] {
    if (run.empty()) return;
    file.write(name, run_start * bytes_per_element(DType::Fp32),
               {reinterpret_cast<const char*>(run.data()), run.size() * sizeof(float)});
    run.clear();
  };
  for_each_row(whole_box(sorted(piece.extent)), [&](const Shape& index, std::int64_t count) {
    std::int64_t from = dot(index, in_piece) - first;
    std::int64_t to = origin + dot(index, in_file);
    for (std::int64_t i = 0; i < count; ++i, from += in_piece.back(), to += in_file.back()) {
      if (from < 0 || from >= std::ssize(values)) continue;
      if (to != run_start + std::ssize(run)) flush();
      if (run.empty()) run_start = to;
      run.push_back(values[from]);
    }
  });
  flush();
}

}  // namespace

void write_bucket(const BucketEntry& bucket, const std::optional<Operand>& operand,
                  const Weights& names, const std::function<bool(const std::string&)>& is_wanted,
                  const Mesh& mesh, const Executor& executor, TensorFile& file) {
  // The members of a ZeRO group divide the work even for frozen weights, which each may hold whole.
  const std::int64_t share = bucket.elements / bucket.zero_group.size;
  const std::int64_t own = share * bucket.zero_group.coordinate(executor.rank());
  const auto write_piece = [&](const ParameterEntry& parameter, int copy, const std::string& name,
                               const Box& piece, std::int64_t at) {
    const std::int64_t start = std::max(at, own);
    const std::int64_t count = std::min(at + piece.size(), own + share) - start;
    if (count <= 0 || !is_wanted(name)) return;
    const int layer = parameter.first_layer + copy;
    std::vector<float> values;
    if (operand) {
      BufferRef ref = operand->ref;
      ref.offset += (start - first_held(bucket, *operand, executor.rank())) *
                    bytes_per_element(operand->layout.dtype);
      values = executor.read(ref, copy, 0, operand->layout.dtype, count);
    } else {
      values = names.shard(parameter, layer, piece);
    }
    write_values(std::span(values).subspan(operand ? 0 : start - at, count), start - at, piece,
                 parameter.view, layer, name, file);
  };
  for (int copy = 0; copy < layer_count(executor.stage_program(), bucket); ++copy) {
    for (const ParameterEntry& parameter : bucket.parameters) {
      std::int64_t at = parameter.start;
      for_each_stored_part(parameter, reported_box(bucket, parameter, mesh, executor.rank()),
                           [&](std::int64_t expert, const Box& part) {
                             const std::string name =
                                 names.stored_name(parameter, parameter.first_layer + copy, expert);
                             for (const Box& piece : pieces_of(part)) {
                               write_piece(parameter, copy, name, piece, at);
                               at += piece.size();
                             }
                           });
    }
  }
}

}  // namespace tp_plan
