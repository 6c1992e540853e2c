#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "core/arithmetic.hpp"
#include "planner/lowering/passes/fusion/rewrites.hpp"
#include "program/matmul_inputs.hpp"

namespace tp_plan {
namespace {

/// The kernels of a projection y = x·wᵀ + bias.
enum class ProjectionPart : std::uint8_t { Forward, InputGradient, WeightGradient, BiasGradient };

/// One such kernel, by the roles of its operands.
struct Projection {
  int position;
  ProjectionPart part;
  Kernel* kernel;
  Operand* columns;    // y or its gradient
  Operand* parameter;  // w, or the gradient of w or of the bias
  Operand* shared;     // x or its gradient; null for the bias
};

std::optional<Projection> as_projection(Loop& loop, int position) {
  using enum ProjectionPart;
  if (Kernel* const sum = dense_kernel(loop.instructions[position], KernelKind::Sum)) {
    const auto& kept = std::get<DimensionMap>(sum->options);
    if (kept.empty() || kept[0] != 2 || !std::ranges::is_sorted(kept) ||
        kept.size() + 2 != sum->inputs[0].layout.shape.size())
      return std::nullopt;
    return Projection{position,           BiasGradient,        sum,
                      sum->inputs.data(), sum->outputs.data(), nullptr};
  }
  Kernel* const gemm = dense_kernel(loop.instructions[position], KernelKind::Matmul);
  if (gemm == nullptr) return std::nullopt;
  const auto& options = std::get<MatmulOptions>(gemm->options);
  Operand* const a = gemm->inputs.data();
  Operand* const b = &gemm->inputs[1];
  Operand* const result = gemm->outputs.data();
  if (options.batch_dims > 0 || options.has_addend) return std::nullopt;
  const bool is_backward = options.gradient_input == 0 && !options.transpose_b;
  if (options.transpose_a) {
    if (!is_backward || a->layout.shape.size() != options.m_dims + 2) return std::nullopt;
    return Projection{position, WeightGradient, gemm, a, result, b};
  }
  if (options.m_dims != 2) return std::nullopt;
  if (is_backward) return Projection{position, InputGradient, gemm, a, b, result};
  if (!options.transpose_b || result->accumulate) return std::nullopt;
  return Projection{position, Forward, gemm, result, b, a};
}

/// Whether `right` starts where `left` ends, on every rank.
bool follows_in_buffer(const Operand& left, const Operand& right, const Mesh& mesh) {
  BufferRef end = left.ref;
  end.offset += largest_shard_bytes(left.layout, mesh);
  return end == right.ref && left.accumulate == right.accumulate &&
         divides_evenly(left.layout, mesh) && divides_evenly(right.layout, mesh);
}

bool can_follow(const Projection& left, const Projection& right, const Mesh& mesh) {
  if (left.part != right.part || !follows_in_buffer(*left.parameter, *right.parameter, mesh))
    return false;
  if (left.part == ProjectionPart::BiasGradient)
    return follows_in_token(*left.columns, *right.columns, mesh);
  const std::vector<Operand>& inputs = left.kernel->inputs;
  const auto& one = std::get<MatmulOptions>(left.kernel->options);
  const auto& other = std::get<MatmulOptions>(right.kernel->options);
  return left.shared->ref == right.shared->ref && left.shared->layout == right.shared->layout &&
         one.scale == other.scale && one.quantised == other.quantised &&
         one.gradient_input == other.gradient_input &&
         inputs.size() == right.kernel->inputs.size() &&
         (inputs.size() == 2 || follows_in_buffer(inputs[2], right.kernel->inputs[2], mesh));
}

class ProjectionJoiner {
 public:
  ProjectionJoiner(Loop& loop, LayerCode& code) : loop_(loop), code_(code), mesh_(code.mesh) {}

  /// Joins the first run of projections that can be joined, and says whether there was one.
  bool join_some() {
    std::vector<Projection> all;
    all.reserve(loop_.instructions.size());
    for (int position = 0; position < length(loop_.instructions); ++position) {
      if (const auto found = as_projection(loop_, position)) all.push_back(*found);
    }
    std::ranges::sort(all, {}, [](const Projection& each) {
      return std::tie(each.part, each.parameter->ref, each.position);
    });
    for (auto first = all.begin(); first != all.end();) {
      auto end = first + 1;
      while (end != all.end() && can_follow(*(end - 1), *end, mesh_) &&
             can_lie_together(*(end - 1)->columns, *end->columns))
        ++end;
      if (end - first > 1 && can_meet({first, end})) {
        join({first, end});
        return true;
      }
      first = end;
    }
    return false;
  }

 private:
  using Run = std::span<const Projection>;

  /// cuDNN and the fast GEMM kernels need each operand's columns to start at an aligned place.
  [[nodiscard]] bool can_move(const Operand& columns) const {
    return token_width(columns.layout, mesh_) % kAlignedSide == 0 && code_.can_stride(columns);
  }

  [[nodiscard]] bool can_lie_together(const Operand& left, const Operand& right) const {
    return follows_in_token(left, right, mesh_) || (can_move(left) && can_move(right));
  }

  static std::pair<Projection, Projection> first_and_last(Run run) {
    const auto [first, last] = std::ranges::minmax(run, {}, &Projection::position);
    return {first, last};
  }

  /// The forward pass runs where its first kernel did, and a gradient where its last did. Says
  /// whether the instructions between them allow that. The gradient of y is complete before any
  /// kernel reads it, so it can be read later too.
  [[nodiscard]] bool can_meet(Run run) const {
    const auto [first, last] = first_and_last(run);
    std::set<BufferRef> columns;
    std::set<int> positions;
    for (const Projection& each : run) {
      if (!columns.insert(each.columns->ref).second) return false;
      positions.insert(each.position);
    }
    if (first.shared == nullptr) return true;
    if (first.part != ProjectionPart::InputGradient)
      return !written_between(loop_, first.position, last.position, first.shared->ref);
    // Other terms of x's gradient may come first, unless the run's earliest term overwrites it.
    const auto is_in_the_way = [&](const Access& access) {
      return !first.shared->accumulate || !access.reads || !access.writes;
    };
    return std::ranges::adjacent_find(positions, [&](int one, int next) {
             return accessed_between(loop_, one, next, first.shared->ref, is_in_the_way);
           }) == positions.end();
  }

  /// Returns the columns of all projections, as one operand.
  Operand gather_columns(Run run) {
    std::int64_t width = 0;
    for (const Projection& each : run) width += token_width(each.columns->layout, mesh_);
    if (run[0].columns->layout.token_stride == 0) {
      BufferRef place = run[0].columns->ref;
      for (const Projection& each : run) {
        code_.move(*each.columns, place, width);
        place.offset += each.columns->layout.bytes_of(token_width(each.columns->layout, mesh_));
      }
    }
    return as_columns(*run[0].columns, {width});
  }

  /// `first` and the parameters after it, as the `rows` rows that each rank holds of them.
  void stack(Operand& first, std::int64_t own_rows, std::int64_t rows) const {
    TensorLayout& layout = first.layout;
    const std::int64_t depth = largest_shard_elements(layout, mesh_) / own_rows;
    layout.shape = depth == 1 ? Shape{rows} : Shape{rows, depth};
    layout.sharding = Sharding::filled(mesh_.axis_count(), {});
  }

  void join(Run run) {
    const auto [first, last] = first_and_last(run);
    const Projection& joined = run[0];
    const std::int64_t own_rows = token_width(joined.columns->layout, mesh_);
    *joined.columns = gather_columns(run);
    const std::int64_t rows = joined.columns->layout.shape[2];
    stack(*joined.parameter, own_rows, rows);
    Kernel& kernel = *joined.kernel;
    if (kernel.inputs.size() > 2) stack(kernel.inputs[2], own_rows, rows);
    switch (joined.part) {
      case ProjectionPart::Forward: break;
      case ProjectionPart::InputGradient:
        joined.shared->accumulate = first.shared->accumulate;
        break;
      case ProjectionPart::WeightGradient:
        std::get<MatmulOptions>(kernel.options).m_dims = 1;
        break;
      case ProjectionPart::BiasGradient: kernel.options = DimensionMap{2}; break;
    }
    Instruction instruction = loop_.instructions[joined.position];
    std::set<int, std::greater<>> positions;
    for (const Projection& each : run) {
      positions.insert(each.position);
      if (&each != &joined) add_label(instruction, loop_.instructions[each.position]);
    }
    int kept = joined.part == ProjectionPart::Forward ? first.position : last.position;
    loop_.instructions[kept] = std::move(instruction);
    positions.erase(kept);
    for (const int position : positions) {
      code_.erase(loop_, position, kept);
      if (position < kept) --kept;
    }
  }

  Loop& loop_;
  LayerCode& code_;
  const Mesh& mesh_;
};

}  // namespace

void join_projections(LayerCode& code) {
  for (Loop* loop : code.loops) {
    ProjectionJoiner joiner(*loop, code);
    while (joiner.join_some()) {
    }
  }
}

}  // namespace tp_plan
