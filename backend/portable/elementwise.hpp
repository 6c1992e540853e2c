#pragma once

#include "backend/kernel_math/scalar_functions.hpp"
#include "backend/portable/factor_walk.hpp"

// Functions of single elements and of pairs, on operands that are broadcast.

namespace tp_plan::portable {

struct ElementwiseWork {
  EinsumLoops loops;
  ScalarCall call;
  int derivative;
  int last_input;
  bool takes_maximum;

  /// The places stay in registers only if no index into them is a variable.
  template <class Team>
  [[nodiscard]] TP_PLAN_ON_ANY_DEVICE float read(const Team& team, const Places& at,
                                                 int input) const {
    std::int64_t place = 0;
    for (int each = 0; each < kMostTerms; ++each) place += each == input ? at[each] : 0;
    return team.in(input)[place];
  }

  template <class Team>
  TP_PLAN_ON_ANY_DEVICE void operator()(const Team& team, std::int64_t item) const {
    loops.write(team, item, 1, takes_maximum, [&](const Places& at) {
      const auto argument = [&](int index) {
        const int input = call.operands[index];
        return input < 0 ? call.numbers[index] : read(team, at, input);
      };
      const ScalarResult result =
          scalar_result(call.function, argument(0), argument(1), argument(2));
      if (derivative < 0) return result.value;
      const float by_later = derivative == 1 ? result.by_b : result.by_c;
      return (derivative == 0 ? result.by_a : by_later) * read(team, at, last_input);
    });
  }
};

template <class Device>
void elementwise(const Device& device, const KernelCall& call) {
  const auto& options = options_of<ElementwiseOptions>(call);
  const ElementwiseWork work{{call, options.inputs, options.output},
                             options.call,
                             options.derivative,
                             static_cast<int>(call.inputs.size()) - 1,
                             options.takes_maximum};
  run_call(device, call, work, work.loops.items.count, work.loops.width());
}

/// y = x · cos + x' · sin, where x' turns each pair (a, b) of x into (−b, a).
struct TableRotaryWork {
  EinsumLoops loops;
  bool interleaved, transposed;

  template <class Team>
  TP_PLAN_ON_ANY_DEVICE void operator()(const Team& team, std::int64_t item) const {
    const Places start = loops.items.moved({}, item);
    const std::int64_t distance = interleaved ? 1 : loops.row.count / 2;
    team.finish(loops.row.count, [&](std::int64_t feature) {
      const bool is_first = feature / distance % 2 == 0;
      const Places own = loops.row.moved(start, feature);
      const Places other = loops.row.moved(start, feature + (is_first ? distance : -distance));
      const float turned = team.in(0)[other[0]] * team.in(2)[transposed ? other[2] : own[2]];
      team.out(0).put(own[0], (team.in(0)[own[0]] * team.in(1)[own[1]]) +
                                  (is_first == transposed ? turned : -turned));
    });
  }
};

template <class Device>
void table_rotary(const Device& device, const KernelCall& call) {
  const auto& options = options_of<TableRotaryOptions>(call);
  const TableRotaryWork work{
      {call, options.inputs, options.inputs[0]}, options.interleaved, options.transposed};
  run_call(device, call, work, work.loops.items.count, work.loops.width());
}

}  // namespace tp_plan::portable
