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

/// An exchange shares its links with the other lane's collectives, and does not queue with them.
/// What follows it on its stream needs the whole device.
InstructionPrice paired_price(const PairedStep& step, InstructionPrice alone, double hindering) {
  if (step.stream != kExchangeStream) return alone;
  return {alone.seconds, LinkSide::None, alone.seconds * (step.is_exchange ? hindering : 1)};
}

/// For each task, the one whose results it sends to another stage, or -1.
std::vector<int> producers_of(const std::vector<Task>& tasks) {
  std::vector<int> producers;
  producers.reserve(tasks.size());
  for (const Task& task : tasks) {
    const auto found = std::ranges::find_if(tasks, [&](const Task& other) {
      return other.chunk == task.chunk &&
             ((task.phase == Phase::SendOutput && other.phase == Phase::Forward) ||
              (task.phase == Phase::SendGradient && other.phase == Phase::Backward));
    });
    producers.push_back(found == tasks.end() ? -1 : static_cast<int>(found - tasks.begin()));
  }
  return producers;
}

}  // namespace

double Resources::ready_s(const Issue& issue, LinkSide links) const {
  double ready = std::max(stream_free_s_[issue.stream], link_free_s_[ordinal(links)]);
  for (const int awaited : issue.waits) ready = std::max(ready, instruction_ends_s_[awaited]);
  return ready;
}

void Resources::hold(int stream, const InstructionPrice& price, double round_start_s,
                     double until_s) {
  stream_free_s_[stream] = until_s;
  if (price.links != LinkSide::None) link_free_s_[ordinal(price.links)] = until_s;
  if (price.hindering_s > 0 && stream != kComputeStream) {
    double& compute_free_s = stream_free_s_[kComputeStream];
    compute_free_s = std::max(compute_free_s, round_start_s) + price.hindering_s;
  }
  instruction_ends_s_.push_back(until_s);
}

RoundTimes round_times(const Loop& loop, const Mesh& mesh, Platform platform, bool serves) {
  const Overheads overheads(platform, serves);
  RoundTimes times;
  Resources resources(loop.instructions.size());
  double host_s = 0;
  for (const Instruction& instruction : loop.instructions) {
    const Signature signature = signature_of(instruction.action, mesh, platform);
    const double seconds = overheads.seconds(instruction.action, signature);
    const LinkSide links = side_of(signature, platform.cluster);
    const double end_s =
        resources.ready_s({instruction.stream, instruction.waits}, links) + seconds;
    resources.hold(
        instruction.stream,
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

double paired_round_seconds(const Loop& forward, const Loop& backward, const Mesh& mesh,
                            Platform platform) {
  const Overheads overheads(platform, false);
  Resources resources;
  double host_s = 0;
  double round_s = 0;
  for (const PairedStep& step : take_turns(forward, backward)) {
    const Instruction& instruction =
        (step.lane == kForwardLane ? forward : backward).instructions[step.instruction];
    const Action& action = instruction.action;
    const Signature signature = signature_of(action, mesh, platform);
    const double seconds = overheads.seconds(action, signature);
    const InstructionPrice price =
        paired_price(step,
                     {seconds, side_of(signature, platform.cluster),
                      seconds * overheads.hindering_share(action, signature)},
                     exchange_hindering(platform));
    const double end_s = resources.ready_s({step.stream, step.waits}, price.links) + seconds;
    resources.hold(step.stream, price, 0, end_s);
    if (!instruction.is_replayed) host_s += overheads.host_seconds(signature);
    round_s = std::max(round_s, end_s);
  }
  return round_s + overheads.host_wait_seconds(host_s, round_s);
}

Timeline::Timeline(const Program& program, const InstructionPrices& prices,
                   const ReplayOptions& options, int rank)
    : stage_program_(program.stage_program_of(rank)),
      options_(options),
      times_{rank},
      overheads_(prices.part(rank), program.generation.has_value()),
      exchange_hindering_(exchange_hindering(prices.part(rank))) {
  for (const Task& task : stage_program_.tasks) {
    Records& records = records_.emplace_back();
    for (const Loop& each : task.loops) {
      records.push_back({{{length(records), -1}, {}, each.count}});
      LoopRecord& record = records.back();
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
  if (program.messaging == Messaging::Overlapped) {
    producers_ = producers_of(stage_program_.tasks);
    results_s_.resize(producers_.size());
    for (const int producer : producers_) {
      if (producer >= 0) results_s_[producer].resize(program.micro_batches);
    }
  }
  seek_next_instruction();
}

double Timeline::ready_s() const {
  return std::max(round_start_s_, resources_.ready_s(issue_, price().links));
}

double Timeline::data_ready_s() const {
  const int producer = producers_[entry().task];
  return producer < 0 ? worked_until_s_ : results_s_[producer][entry().micro_batch];
}

bool Timeline::is_detailed() const {
  // In a pair, the backward pass has the earlier micro-batch.
  return options_.observer &&
         entry_of(is_paired() ? kBackwardLane : 0).micro_batch < options_.detailed_micro_batches;
}

Timeline::Records& Timeline::current_records() {
  if (!is_paired()) return records_[entry_of(0).task];
  const std::array tasks = {entry_of(kForwardLane).task, entry_of(kBackwardLane).task};
  const auto [known, is_new] = paired_.try_emplace({tasks[0], tasks[1]});
  Records& records = known->second;
  if (!is_new) return records;
  for (const Stretch& stretch :
       pair_layers(stage_program_.tasks[tasks[0]], stage_program_.tasks[tasks[1]])) {
    const auto alone = [&](int lane) -> const LoopRecord& {
      return records_[tasks[lane]][stretch.loops[lane]];
    };
    if (std::ranges::min(stretch.loops) < 0) {
      records.emplace_back(alone(stretch.loops[0] < 0 ? 1 : 0)).stretch = stretch;
      continue;
    }
    records.push_back({.stretch = stretch,
                       .steps = take_turns(loop_of(0, stretch), loop_of(1, stretch)),
                       .compute_s = alone(0).compute_s + alone(1).compute_s,
                       .host_s = alone(0).host_s + alone(1).host_s});
    LoopRecord& record = records.back();
    for (const PairedStep& step : record.steps)
      record.prices.push_back(
          paired_price(step, alone(step.lane).prices[step.instruction], exchange_hindering_));
  }
  return records;
}

void Timeline::point_at_step() {
  const LoopRecord& record = *record_at_;
  if (record.steps.empty()) {
    lane_ = record.stretch.loops[0] < 0 ? 1 : 0;
    instruction_at_ = &loop_of(lane_, record.stretch).instructions[step_];
    issue_ = {instruction_at_->stream, instruction_at_->waits};
    return;
  }
  const PairedStep& step = record.steps[step_];
  lane_ = step.lane;
  instruction_at_ = &loop_of(lane_, record.stretch).instructions[step.instruction];
  issue_ = {step.stream, step.waits};
}

void Timeline::finish_instruction(double start_s, double end_s, bool with_others) {
  times_.bubble_s += std::max(0.0, start_s - std::max(times_.end_s, ready_s()));
  times_.end_s = std::max(times_.end_s, end_s);
  if (lane_ == kForwardLane) forward_end_s_ = std::max(forward_end_s_, end_s);
  if (is_detailed()) {
    const Stretch& stretch = record_at_->stretch;
    const Loop& loop = loop_of(lane_, stretch);
    options_.observer({times_.rank, entry_ + lane_, &instruction(),
                       loop.first_layer + loop.layer_at(stretch.first_rounds[lane_] + round_),
                       positions_[lane_], start_s, end_s, issue_.stream});
  }
  resources_.hold(issue_.stream, price(), round_start_s_, end_s);
  round_met_others_ |= with_others;
  ++positions_[lane_];
  if (++step_ == length(record_at_->prices)) {
    finish_round();
  } else {
    point_at_step();
  }
}

void Timeline::finish_round() {
  LoopRecord& record = *record_at_;
  if (!record.steps.empty()) record.lead_s = times_.end_s - forward_end_s_;
  record.host_wait_s = overheads_.host_wait_seconds(record.host_s, times_.end_s - round_start_s_);
  times_.end_s += record.host_wait_s;
  if (!round_met_others_) record.round_s = times_.end_s - round_start_s_;
  times_.compute_s += record.compute_s + record.host_wait_s;
  times_.host_wait_s += record.host_wait_s;
  round_met_others_ = false;
  resources_.end_round();
  step_ = 0;
  ++round_;
  seek_next_instruction();
}

void Timeline::skip_rounds(const LoopRecord& record, int rounds) {
  times_.end_s += rounds * record.round_s;
  times_.compute_s += rounds * (record.compute_s + record.host_wait_s);
  times_.host_wait_s += rounds * record.host_wait_s;
  if (record.stretch.loops[kForwardLane] >= 0) forward_end_s_ = times_.end_s - record.lead_s;
  for (int lane = 0; options_.observer && lane < 2; ++lane) {
    if (record.stretch.loops[lane] >= 0)
      positions_[lane] += rounds * std::ssize(loop_of(lane, record.stretch).instructions);
  }
}

/// Tasks that are tied give up their results together, except for a forward lane that ends first.
void Timeline::note_results(int last) {
  const std::vector<ScheduleEntry>& schedule = stage_program_.schedule;
  if (results_s_.empty() || schedule[last].tie != Tie::None) return;
  for (int index = last; index == last || (index >= 0 && schedule[index].tie != Tie::None);
       --index) {
    const auto [task, micro_batch, tie] = schedule[index];
    if (results_s_[task].empty()) continue;
    results_s_[task][micro_batch] =
        tie == Tie::Beside && index + 1 == last ? forward_end_s_ : times_.end_s;
  }
}

void Timeline::finish_entry() {
  const int last = entry_ + (is_paired() ? 1 : 0);
  if (options_.observer) {
    double start_s = entry_start_s_;
    if (is_paired()) {
      // The two passes are shown one after the other, and share the time by their compute.
      const auto compute_s = [&](int lane) {
        double sum_s = 0;
        for (const LoopRecord& record : records_[entry_of(lane).task])
          sum_s += record.stretch.rounds * record.compute_s;
        return sum_s;
      };
      start_s += (times_.end_s - start_s) * compute_s(0) / (compute_s(0) + compute_s(1));
      options_.observer({times_.rank, entry_, nullptr, 0, positions_[0], entry_start_s_, start_s});
    }
    options_.observer(
        {times_.rank, last, nullptr, 0, positions_[last - entry_], start_s, times_.end_s});
  }
  if (!is_message(stage_program_.tasks[entry_of(0).task].phase)) worked_until_s_ = times_.end_s;
  note_results(last);
  entry_start_s_ = times_.end_s;
  positions_ = {};
  stretch_ = 0;
  entry_ = last + 1;
}

void Timeline::seek_next_instruction() {
  while (entry_ < length(stage_program_.schedule)) {
    Records& records = current_records();
    const bool detailed = is_detailed();
    for (; stretch_ < length(records); ++stretch_, round_ = 0) {
      LoopRecord& record = records[stretch_];
      const int rounds_left = record.stretch.rounds - round_;
      if (rounds_left > 0 && (record.round_s < 0 || (detailed && !record.prices.empty()))) {
        record_at_ = &record;
        round_start_s_ = times_.end_s;
        point_at_step();
        return;
      }
      skip_rounds(record, rounds_left);
    }
    finish_entry();
  }
  record_at_ = nullptr;
}

}  // namespace tp_plan
