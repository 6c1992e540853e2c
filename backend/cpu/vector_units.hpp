#pragma once

#include <atomic>
#include <cstdint>
#include <type_traits>

// The program is built for any processor of its architecture. Hot loops are built again for each
// wider vector unit, and the widest that is there runs.

namespace tp_plan::cpu {

enum class VectorUnit : std::uint8_t { Baseline, Avx2, Avx512 };

VectorUnit widest_vector_unit();

/// The widest, unless a test or a benchmark has set a narrower one.
inline std::atomic<VectorUnit> vector_unit = widest_vector_unit();

/// The floats in a vector register.
template <int Count>
using Lanes = std::integral_constant<int, Count>;

#ifdef __x86_64__
template <class Loop>
[[gnu::target("avx512f,avx512vl,avx512bw,avx512dq,fma"), gnu::flatten]] auto on_avx512(Loop loop) {
  return loop(Lanes<16>());
}

template <class Loop>
[[gnu::target("avx2,fma"), gnu::flatten]] auto on_avx2(Loop loop) {
  return loop(Lanes<8>());
}
#endif

/// Calls `loop(Lanes)`, with all that it calls inlined and built for the vector unit. It should
/// capture by value: the compiler reloads what a reference leads to after every store.
template <class Loop>
auto vectorised(const Loop& loop) {
#ifdef __x86_64__
  const VectorUnit unit = vector_unit.load(std::memory_order_relaxed);
  if (unit == VectorUnit::Avx512) return on_avx512(loop);
  if (unit == VectorUnit::Avx2) return on_avx2(loop);
#endif
  return loop(Lanes<4>());
}

}  // namespace tp_plan::cpu
