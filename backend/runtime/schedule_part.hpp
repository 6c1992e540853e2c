#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "program/program.hpp"

namespace tp_plan {

/// What the ranks run before they next stop for the host. Both ends of a message are always in the
/// same part, and in the schedule's order, so a part cannot deadlock.
struct SchedulePart {
  Pass pass = Pass::Training;
  // In decoding, the steps from `first_step` up to `end_step`.
  std::int64_t first_step = 0;
  std::int64_t end_step = std::numeric_limits<std::int64_t>::max();
};

/// An entry of the schedule, as one part runs it.
struct SelectedEntry {
  const ScheduleEntry* entry;
  int first_loop = 0;
  std::int64_t cached_keys = 0;
};

/// With `evaluates`, only what the loss needs.
std::vector<SelectedEntry> select_entries(const Program& program, const StageProgram& stage_program,
                                          const SchedulePart& part, bool evaluates);

/// Whether a GPU can run the task as a graph: it never needs the host, and each run of it passes
/// its kernels the same arguments. `records_communication` says whether collectives can be in one.
bool suits_graph(const Task& task, const Program& program, bool records_communication);

}  // namespace tp_plan
