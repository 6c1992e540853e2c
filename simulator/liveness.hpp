#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "program/program.hpp"

namespace tp_plan {

/// The pairs of instructions, earlier first, that may run at once because neither a stream nor an
/// event orders them.
std::vector<std::pair<int, int>> concurrent_instructions(const Loop& loop);

/// A value for each copy of those buffers of a stage that have live ranges.
template <class Value>
class CopyTable {
 public:
  CopyTable(const StageProgram& stage_program, const Value& initial) {
    int copies = 0;
    first_copy_.reserve(stage_program.buffers.size());
    for (const Buffer& buffer : stage_program.buffers) {
      first_copy_.push_back(copies);
      if (!is_lasting(buffer.region)) copies += buffer.copies;
    }
    values_.resize(copies, initial);
  }

  Value& operator[](BufferCopy copy) { return values_[first_copy_[copy.buffer] + copy.copy]; }

 private:
  std::vector<int> first_copy_;  // by buffer
  std::vector<Value> values_;
};

/// When a copy of a buffer is in use, counted in instructions from the start of its task, with
/// loops unrolled.
struct LiveRange {
  BufferCopy copy;
  std::int64_t first = 0;
  std::int64_t end = 0;  // the first instruction that is sure to begin after the last use has ended
  const Instruction* first_instruction = nullptr;
  bool read_first = false;
};

/// The live ranges of a task's buffers, except the persistent ones, in order of first use.
std::vector<LiveRange> live_ranges(const StageProgram& stage_program, const Task& task);

/// The live ranges of each task of a stage.
using TaskRanges = std::vector<std::vector<LiveRange>>;
TaskRanges live_ranges(const StageProgram& stage_program);

/// The most bytes of scratch buffers that are live at once in the task.
std::int64_t scratch_peak(const StageProgram& stage_program, const Task& task);

/// The end of the highest scratch buffer that the loop's first layer uses.
std::int64_t scratch_extent(const StageProgram& stage_program, const Loop& loop);

/// When a micro-batch's activation slot is in use, in entries of the schedule.
struct SlotLife {
  int activation_slot = 0;
  int micro_batch = 0;
  int first = 0;
  int end = 0;
};

/// The lives of all activation slots, in order of first use. `users` lists the tasks that use each
/// slot.
std::vector<SlotLife> slot_lives(const std::vector<ScheduleEntry>& schedule,
                                 const std::vector<std::vector<int>>& users, int micro_batches);

}  // namespace tp_plan
