#pragma once

#include <cstdint>
#include <vector>

#include "core/cluster.hpp"
#include "simulator/liveness.hpp"
#include "simulator/memory.hpp"

namespace tp_plan {

/// Live bytes over one training step.
class MemoryCurve {
 public:
  MemoryCurve(const Role& role, const BodyRanges& ranges);

  /// During the step at `position`, loops unrolled, of the schedule's entry.
  [[nodiscard]] std::int64_t live_bytes(int entry, std::int64_t position) const;
  /// The most between two shares of the entry's steps.
  [[nodiscard]] std::int64_t most_bytes(int entry, double from, double to) const;
  [[nodiscard]] const BytesByKind& peak() const { return peak_; }

 private:
  const Role& role_;
  std::vector<std::vector<std::int64_t>> growth_;  // in each body, since its start
  std::vector<std::int64_t> most_growth_;
  std::vector<std::int64_t> at_entry_;
  BytesByKind peak_{};
};

StageMemory stage_memory(const Role& role, const BodyRanges& ranges, const Cluster& cluster);

}  // namespace tp_plan
