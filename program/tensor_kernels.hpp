#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "core/enum_table.hpp"
#include "core/shape.hpp"

// The options of the general kernels, which know nothing of sequences or heads.

namespace tp_plan {

/// For each dimension of the smaller or the permuted operand, its place in the first input.
using DimensionMap = InlineVector<int, kMaxRank>;

/// A function of the arguments a, b and c.
enum class ScalarFunction : std::uint8_t {
  Copy,
  Detach,
  Exp,
  Log,
  Abs,
  Sin,
  Cos,
  Erf,
  Softplus,
  Add,
  Subtract,
  Multiply,
  Divide,
  Power,
  Maximum,
  Minimum,
  Greater,
  Equal,
  LeakyRelu,
  Elu,
  Where,
  Clamp,
  IfEqual,
};

constexpr int kMostArguments = 3;

/// The arguments that the derivative by one argument depends on.
enum class Slope : std::uint8_t { None, Others, All };

struct ScalarFunctionInfo {
  std::string_view name;
  int arguments;
  Slope reads;
};

constexpr ScalarFunctionInfo table_row(ScalarFunction function) {
  using enum ScalarFunction;
  switch (function) {
    case Copy: return {"copy", 1, Slope::None};
    case Detach: return {"detach", 1, Slope::None};
    case Exp: return {"exp", 1, Slope::All};
    case Log: return {"log", 1, Slope::All};
    case Abs: return {"abs", 1, Slope::All};
    case Sin: return {"sin", 1, Slope::All};
    case Cos: return {"cos", 1, Slope::All};
    case Erf: return {"erf", 1, Slope::All};
    case Softplus: return {"softplus", 1, Slope::All};
    case Add: return {"add", 2, Slope::None};
    case Subtract: return {"subtract", 2, Slope::None};
    case Multiply: return {"multiply", 2, Slope::Others};
    case Divide: return {"divide", 2, Slope::All};
    case Power: return {"power", 2, Slope::All};
    case Maximum: return {"maximum", 2, Slope::All};
    case Minimum: return {"minimum", 2, Slope::All};
    case Greater: return {"greater", 2, Slope::None};
    case Equal: return {"equal", 2, Slope::None};
    case LeakyRelu: return {"leaky_relu", 2, Slope::All};
    case Elu: return {"elu", 2, Slope::All};
    case Where: return {"where", 3, Slope::All};
    case Clamp: return {"clamp", 3, Slope::All};
    case IfEqual: return {"if_equal", 3, Slope::All};
  }
  return {};
}

/// A function whose arguments are each an operand or a number.
struct ScalarCall {
  ScalarFunction function{};
  std::array<int, kMostArguments> operands{0, -1, -1};  // -1 for a number
  std::array<float, kMostArguments> numbers{};
};

/// Each map gives the factor behind each dimension of an operand, and the factors that the output
/// lacks are summed.
struct ElementwiseOptions {
  ScalarCall call;
  std::vector<DimensionMap> inputs;
  DimensionMap output;
  /// Unless it is -1, the result is the derivative by this argument times the last input.
  int derivative = -1;
  bool takes_maximum = false;  // in place of the sum
};

enum class RowFunction : std::uint8_t { Softmax, LogSoftmax, Standardise, UnitRms };

/// A row runs along the dimensions `over`, which need not be neighbours.
struct RowOptions {
  RowFunction function{};
  DimensionMap over;
  float epsilon = 0;
};

/// The tap t of window i reads the position start + i · step + t · dilation.
struct WindowAxis {
  std::int64_t size = 1;
  std::int64_t count = 1;
  std::int64_t taps = 1;
  std::int64_t start = 0;
  std::int64_t step = 1;
  std::int64_t dilation = 1;
};

constexpr int kMostWindowAxes = 3;

/// The whole tensor is [outer, positions, inner], and its windows are [outer, windows, inner,
/// taps]. The positions, the windows and the taps are each a grid over `axes`.
struct WindowOptions {
  std::array<WindowAxis, kMostWindowAxes> axes{};
  int outer_dims = 0;
  int inner_dims = 0;
  float fill = 0;  // stands for the positions outside the grid
};

/// All operands have the same outer and inner dimensions.
struct ConcatOptions {
  int outer_dims = 0;
  int inner_dims = 0;
};

/// The maps are those of an einsum, whose last factor runs along the pairs.
struct TableRotaryOptions {
  std::vector<DimensionMap> inputs;
  bool interleaved = false;
  bool transposed = false;  // which turns the output's gradient into the input's
};

}  // namespace tp_plan
