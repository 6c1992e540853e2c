#pragma once

#include <doctest/doctest.h>

#include "backend/cpu/vector_units.hpp"

namespace tp_plan::testing {

/// Those that this processor has. The widest comes last, and stays.
template <class Test>
void on_each_vector_unit(const Test& test) {
  for (int unit = 0; unit <= static_cast<int>(cpu::widest_vector_unit()); ++unit) {
    CAPTURE(unit);
    cpu::vector_unit = static_cast<cpu::VectorUnit>(unit);
    test();
  }
}

}  // namespace tp_plan::testing
