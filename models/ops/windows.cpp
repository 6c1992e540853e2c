#include <array>
#include <cfloat>
#include <tuple>

#include "models/ops/definition.hpp"

// Slices and sliding windows. A convolution is `unfold` and `linear`, and pooling is `unfold` and
// `reduce`.

namespace tp_plan {
namespace {

WindowAxis read_window_axis(const JsonNode& node) {
  WindowAxis axis;
  const auto read = [&](const char* key, std::int64_t& value, std::int64_t least) {
    if (const auto stated = node.find(key)) value = stated->integer(least, kMaxDimensionSize);
  };
  read("size", axis.size, 1);
  read("count", axis.count, 1);
  read("taps", axis.taps, 1);
  read("start", axis.start, -kMaxDimensionSize);
  read("step", axis.step, -kMaxDimensionSize);
  read("dilation", axis.dilation, 1);
  if (axis.step == 0) node["step"].fail("is 0", "to repeat a tensor, copy it with `elementwise`");
  return axis;
}

/// A grid's sizes must multiply to those of the positions, the windows and the taps.
void read_grid(const Definition& def, const std::array<Dims, 3>& dims, WindowAttributes& window) {
  const std::vector<JsonNode> items = def.node["grid"].items();
  if (items.empty() || items.size() > kMostWindowAxes)
    def.node["grid"].fail("has the wrong length", "give one to three axes");
  std::array<double, 3> left{};
  for (int kind = 0; kind < 3; ++kind) {
    left[kind] = dims[kind].contains(kSeqDim) ? 0 : 1;
    for (const int dim : dims[kind]) left[kind] *= static_cast<double>(def.size_of(dim));
  }
  for (std::size_t index = 0; index < items.size(); ++index) {
    items[index].allow_keys({"size", "count", "taps", "start", "step", "dilation"});
    const WindowAxis axis = window.options.axes[index] = read_window_axis(items[index]);
    left[0] /= static_cast<double>(axis.size);
    left[1] /= static_cast<double>(axis.count);
    left[2] /= static_cast<double>(axis.taps);
  }
  if (left != std::array{1.0, 1.0, 1.0})
    def.node["grid"].fail("does not match the dimensions",
                          "its sizes, counts and taps must multiply to those of the positions, the "
                          "windows and the window, and none of those can be seq");
  window.has_grid = true;
}

/// Replaces the input's dimensions `from` by `to`. The input ends in `taps` if `folds`, and
/// otherwise the output does.
void define_windows(const Definition& def, const Dims& taps, bool folds) {
  def.require_ids_at(-1);
  const Dims& all = def.input(0).dims;
  const Dims x = all.slice(0, all.size() - (folds ? 1 : 0));
  const Dims from = def.read_run("from", x);
  const Dims to = def.read_dims("to");
  if (to.contains(kBatchDim) || taps.contains(kBatchDim))
    def.node.fail("would mix the samples of a batch", "leave batch where it is");
  const Dims outer = def.add_factors(x.slice(0, from[0]), FactorKind::Free);
  const Dims read = x.slice(from[0], from.back() + 1);
  const Dims old = def.add_factors(read, FactorKind::Unsplittable);
  const Dims inner = def.add_factors(x.slice(from.back() + 1, x.size()), FactorKind::Free);
  const Dims made = def.add_factors(to, FactorKind::Unsplittable);
  const Dims window = def.add_factors(taps, FactorKind::Unsplittable);
  def.rule.inputs = {outer + old + inner + (folds ? window : Dims{})};
  def.rule.output = outer + made + inner + (folds ? Dims{} : window);
  if (def.rule.output.empty()) def.node["to"].fail("leaves no dimension", "name one of size 1");
  WindowAttributes attributes{{{read_window_axis(def.node)}, outer.size(), inner.size()}};
  def.read_number("fill", attributes.options.fill, -FLT_MAX, FLT_MAX);
  if (def.node.has("grid"))
    read_grid(def, {folds ? to : read, folds ? read : to, taps}, attributes);
  def.op.attributes = attributes;
}

void define_slice(const Definition& def) {
  def.takes(1, 1, "one tensor", {"from", "to", "start", "step", "fill", "dropout"});
  define_windows(def, {}, false);
}

void define_unfold(const Definition& def) {
  def.takes(1, 1, "one tensor", {"from", "to", "window", "grid", "fill"});
  const Dims window = def.read_dims("window");
  if (window.size() != 1) def.node["window"].fail("is not one dimension", "name one");
  std::ignore = def.node["grid"];
  define_windows(def, window, false);
  def.rule.keeps_input = {true};  // the windows are made again, and not saved
}

void define_fold(const Definition& def) {
  def.takes(1, 1, "one tensor", {"from", "to", "grid", "dropout"});
  std::ignore = def.node["grid"];
  define_windows(def, last_dims(def.input(0).dims, 1), true);
}

/// The shrunk sizes are unrelated, so the windows become one row that still overlaps its edge.
void shrink_windows(Operator& op, const ShardMultiples&, Graph&) {
  auto& [options, has_grid] = op.as<WindowAttributes>();
  const WindowAxis& first = options.axes[0];
  options.axes = {WindowAxis{.start = std::clamp<std::int64_t>(first.start, -1, 1)}};
  options.fill = std::clamp(options.fill, -1.0F, 1.0F);
  has_grid = false;
}

}  // namespace

const OperatorType kSliceOperator{
    .define = define_slice,
    .training_flops = no_training_flops,
    .sequence_state = no_sequence_state,
    .shrink = shrink_windows,
    .first_parameter = std::nullopt,
    .ids = std::nullopt,
};

const OperatorType kUnfoldOperator{
    .define = define_unfold,
    .training_flops = no_training_flops,
    .sequence_state = no_sequence_state,
    .shrink = shrink_windows,
    .first_parameter = std::nullopt,
    .ids = std::nullopt,
};

const OperatorType kFoldOperator{
    .define = define_fold,
    .training_flops = no_training_flops,
    .sequence_state = no_sequence_state,
    .shrink = shrink_windows,
    .first_parameter = std::nullopt,
    .ids = std::nullopt,
};

}  // namespace tp_plan
