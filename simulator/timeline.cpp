#include "simulator/timeline.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "cost/price.hpp"

namespace tp_plan {
namespace {

LinkSide side_of(const Signature& signature, const Cluster& cluster) {
  if (!signature.communicates()) return LinkSide::None;
  return outermost_link(signature, cluster) == 0 ? LinkSide::Innermost : LinkSide::Outer;
}

}  // namespace

double Resources::ready_s(const Instruction& instruction, LinkSide links) const {
  double ready = std::max(stream_free_s_[instruction.stream], link_free_s_[ordinal(links)]);
  for (const int awaited : instruction.waits) ready = std::max(ready, instruction_ends_s_[awaited]);
  return ready;
}

void Resources::hold(const Instruction& instruction, const InstructionPrice& price,
                     double round_start_s, double until_s) {
  stream_free_s_[instruction.stream] = until_s;
  if (price.links != LinkSide::None) link_free_s_[ordinal(price.links)] = until_s;
  if (price.hindering_s > 0 && instruction.stream != kComputeStream) {
    double& compute_free_s = stream_free_s_[kComputeStream];
    compute_free_s = std::max(compute_free_s, round_start_s) + price.hindering_s;
  }
  instruction_ends_s_.push_back(until_s);
}

RoundTimes round_times(const Loop& loop, const Mesh& mesh, Platform platform, bool serves) {
  const Overheads overheads(platform, serves);
  RoundTimes times;
  Resources resources;
  double host_s = 0;
  for (const Instruction& instruction : loop.instructions) {
    const Signature signature = signature_of(instruction.action, mesh, platform);
    const double seconds = overheads.seconds(instruction.action, signature);
    const LinkSide links = side_of(signature, platform.cluster);
    const double end_s = resources.ready_s(instruction, links) + seconds;
    resources.hold(
        instruction,
        {seconds, links, seconds * overheads.hindering_share(instruction.action, signature)}, 0,
        end_s);
    if (!instruction.is_replayed) host_s += overheads.host_seconds(signature);
    times.seconds = std::max(times.seconds, end_s);
    (instruction.communicates() ? times.communication_s : times.compute_s) += seconds;
  }
  times.host_wait_s = overheads.host_wait_seconds(host_s, times.seconds);
  times.compute_s += times.host_wait_s;
  times.seconds += times.host_wait_s;
  return times;
}

Timeline::Timeline(const Program& program, const InstructionPrices& prices,
                   const ReplayOptions& options, int rank)
    : stage_program_(program.stage_program_of(rank)),
      options_(options),
      times_{rank},
      overheads_(prices.part(rank), program.generation.has_value()) {
  for (const Task& task : stage_program_.tasks) {
    std::vector<LoopRecord>& records = records_.emplace_back();
    for (const Loop& each : task.loops) {
      LoopRecord& record = records.emplace_back();
      record.prices.reserve(each.instructions.size());
      for (const Instruction& priced : each.instructions) {
        const Signature signature = prices.signature(priced);
        const double seconds = prices.seconds(priced, signature, rank);
        record.prices.push_back({seconds, side_of(signature, prices.part(rank).cluster),
                                 seconds * overheads_.hindering_share(priced.action, signature)});
        // The launch of a pipeline message overlaps with other work, so it adds no host time.
        if (!priced.is_replayed &&
            (!priced.communicates() || usage_of(priced.action).purpose != Purpose::Pipeline))
          record.host_s += overheads_.host_seconds(signature);
        if (!priced.communicates()) record.compute_s += seconds;
      }
      if (each.instructions.empty()) record.round_s = 0;
    }
  }
  seek_next_instruction();
}

double Timeline::ready_s() const {
  return std::max(round_start_s_, resources_.ready_s(instruction(), price().links));
}

bool Timeline::is_detailed() const {
  return options_.observer && entry().micro_batch < options_.detailed_micro_batches;
}

void Timeline::finish_instruction(double start_s, double end_s, bool with_others) {
  times_.bubble_s += std::max(0.0, start_s - std::max(times_.end_s, ready_s()));
  times_.end_s = std::max(times_.end_s, end_s);
  if (is_detailed()) {
    options_.observer({times_.rank, entry_, &instruction(),
                       loop().first_layer + loop().layer_at(round_), position_, start_s, end_s});
  }
  resources_.hold(instruction(), price(), round_start_s_, end_s);
  round_met_others_ |= with_others;
  ++position_;
  if (++instruction_ == length(loop().instructions)) finish_round();
}

void Timeline::finish_round() {
  LoopRecord& record = *record_at_;
  record.host_wait_s = overheads_.host_wait_seconds(record.host_s, times_.end_s - round_start_s_);
  times_.end_s += record.host_wait_s;
  if (!round_met_others_) record.round_s = times_.end_s - round_start_s_;
  times_.compute_s += record.compute_s + record.host_wait_s;
  times_.host_wait_s += record.host_wait_s;
  round_met_others_ = false;
  resources_.end_round();
  instruction_ = 0;
  ++round_;
  seek_next_instruction();
}

void Timeline::seek_next_instruction() {
  for (; entry_ < length(stage_program_.schedule); ++entry_) {
    const std::vector<Loop>& loops = stage_program_.tasks[entry().task].loops;
    std::vector<LoopRecord>& records = records_[entry().task];
    const bool detailed = is_detailed();
    for (; loop_ < length(loops); ++loop_, round_ = 0) {
      const Loop& each = loops[loop_];
      LoopRecord& record = records[loop_];
      const int rounds_left = each.count - round_;
      if (rounds_left > 0 && (record.round_s < 0 || (detailed && !each.instructions.empty()))) {
        loop_at_ = &each;
        record_at_ = &record;
        round_start_s_ = times_.end_s;
        return;
      }
      times_.end_s += rounds_left * record.round_s;
      times_.compute_s += rounds_left * (record.compute_s + record.host_wait_s);
      times_.host_wait_s += rounds_left * record.host_wait_s;
      position_ += rounds_left * std::ssize(each.instructions);
    }
    if (options_.observer)
      options_.observer({times_.rank, entry_, nullptr, 0, position_, entry_start_s_, times_.end_s});
    entry_start_s_ = times_.end_s;
    position_ = loop_ = 0;
  }
  loop_at_ = nullptr;
}

}  // namespace tp_plan
