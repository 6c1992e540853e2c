#include "backend/cpu/reduction.hpp"

#include <algorithm>
#include <array>

#include "core/precision.hpp"

namespace tp_plan {

void reduce_on_host(const PeerReduction& reduction) {
  constexpr std::int64_t kRun = 2048;
  std::array<float, kRun> totals;   // NOLINT(*-member-init): written before it is read
  std::array<float, kRun> widened;  // NOLINT(*-member-init): likewise
  const DType dtype = reduction.dtype;
  for (std::int64_t done = 0; done < reduction.elements; done += kRun) {
    const std::span run(totals.data(), std::min(kRun, reduction.elements - done));
    const std::int64_t offset = done * bytes_per_element(dtype);
    widen(dtype, reduction.sources.front() + offset, run);
    for (const std::byte* source : std::span(reduction.sources).subspan(1)) {
      const auto* terms = reinterpret_cast<const float*>(source + offset);
      if (is_half(dtype)) {
        widen(dtype, source + offset, {widened.data(), run.size()});
        terms = widened.data();
      }
      if (reduction.reduction == Reduction::Sum) {
        std::ranges::transform(run, std::span(terms, run.size()), run.begin(), std::plus<>());
      } else {
        std::ranges::transform(run, std::span(terms, run.size()), run.begin(), std::ranges::max);
      }
    }
    for (std::byte* destination : reduction.destinations) narrow(dtype, run, destination + offset);
  }
}

}  // namespace tp_plan
