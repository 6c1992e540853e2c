#include "backend/cpu/reduction.hpp"

#include <array>

#include "backend/cpu/loops.hpp"
#include "core/precision.hpp"

namespace tp_plan {

// A run stays in the first-level cache, so each buffer crosses the memory bus once.
void reduce_on_host(const PeerReduction& reduction) {
  constexpr std::int64_t kRun = 1024;
  std::array<float, kRun> totals;   // NOLINT(*-member-init): written before it is read
  std::array<float, kRun> widened;  // NOLINT(*-member-init): likewise
  const DType dtype = reduction.dtype;
  float* const out = totals.data();
  for (std::int64_t done = 0; done < reduction.elements; done += kRun) {
    const std::int64_t count = std::min(kRun, reduction.elements - done);
    const std::int64_t offset = done * bytes_per_element(dtype);
    const auto run_of = [&](const std::byte* source, float* room) -> const float* {
      if (!is_half(dtype)) return reinterpret_cast<const float*>(source + offset);
      widen(dtype, source + offset, std::span(room, count));
      return room;
    };
    const float* so_far = run_of(reduction.sources.front(), out);
    for (const std::byte* source : std::span(reduction.sources).subspan(1)) {
      const float* const terms = run_of(source, widened.data());
      if (reduction.reduction == Reduction::Sum) {
        cpu::for_each_index(count, [=](std::int64_t i) { out[i] = so_far[i] + terms[i]; });
      } else {
        cpu::for_each_index(count, [=](std::int64_t i) { out[i] = std::max(so_far[i], terms[i]); });
      }
      so_far = out;
    }
    for (std::byte* destination : reduction.destinations)
      narrow(dtype, std::span(so_far, count), destination + offset);
  }
}

}  // namespace tp_plan
