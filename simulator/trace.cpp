#include "simulator/trace.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/caller.hpp"
#include "simulator/memory_curve.hpp"
#include "simulator/paired_passes.hpp"
#include "simulator/replay.hpp"

namespace tp_plan {
namespace {

constexpr int kScheduleTrack = 1;
constexpr int kFirstStreamTrack = 2;

/// Whole nanoseconds, so that rounding never makes a slice overlap its neighbour.
double nanoseconds(double seconds) { return std::round(seconds * 1e9); }

class TraceWriter {
 public:
  TraceWriter(const Program& program, Platform platform) : program_(program), platform_(platform) {
    for (const StageProgram& stage_program : program.stage_programs)
      curves_.emplace_back(stage_program, live_ranges(stage_program));
  }

  void add(const ReplayEvent& event) {
    check_interrupt();
    const StageProgram& stage_program = program_.stage_program_of(event.rank);
    const ScheduleEntry& entry = stage_program.schedule[event.entry];
    if (event.instruction == nullptr) {
      const Task& task = stage_program.tasks[entry.task];
      const std::string pass =
          task.pass == Pass::Training ? "" : fmt::format("{} ", name_of(task.pass));
      add_slice(event, pass + std::string(name_of(task.phase)), kScheduleTrack,
                {{"micro_batch", entry.micro_batch}, {"chunk", task.chunk}});
    } else {
      Json details =
          signature_json(signature_of(event.instruction->action, program_.mesh, platform_));
      details["layer"] = event.layer;
      add_slice(
          event,
          fmt::format("{} {}", action_name(event.instruction->action), event.instruction->label),
          kFirstStreamTrack + event.stream, details);
      if (event.stream != kComputeStream) return;
    }
    const MemoryCurve& curve = curves_[program_.stage_of(event.rank)];
    append({{"name", "memory"},
            {"ph", "C"},
            {"pid", event.rank + 1},
            {"ts", nanoseconds(event.instruction == nullptr ? event.end_s : event.start_s) / 1e3},
            {"args", {{"live_bytes", curve.live_bytes(event.entry, event.position)}}}});
  }

  void name_tracks(int rank, const Stragglers& stragglers) {
    std::string title = fmt::format("rank {}", rank);
    for (const auto& [slow_rank, factor, link] : stragglers) {
      if (slow_rank != rank) continue;
      title += fmt::format(", {} {:g}× slower",
                           link < 0 ? "device" : platform_.cluster.links[link].name, factor);
    }
    const auto name = [&](const char* what, int track, const std::string& text) {
      append({{"name", what},
              {"ph", "M"},
              {"pid", rank + 1},
              {"tid", track},
              {"args", {{"name", text}}}});
    };
    name("process_name", kScheduleTrack, title);
    name("thread_name", kScheduleTrack, "schedule");
    name("thread_name", kFirstStreamTrack + kComputeStream, "compute");
    name("thread_name", kFirstStreamTrack + kCommStream, "communication");
    name("thread_name", kFirstStreamTrack + kReplicaStream, "weights and gradients");
    if (std::ranges::count(program_.stage_program_of(rank).schedule, Tie::Beside,
                           &ScheduleEntry::tie) > 0)
      name("thread_name", kFirstStreamTrack + kExchangeStream, "the experts' exchange");
  }

  [[nodiscard]] std::string text() const { return "{\"traceEvents\":[\n" + events_ + "\n]}\n"; }

 private:
  void add_slice(const ReplayEvent& event, const std::string& name, int track,
                 const Json& details) {
    append({{"name", name},
            {"ph", "X"},
            {"pid", event.rank + 1},
            {"tid", track},
            {"ts", nanoseconds(event.start_s) / 1e3},
            {"dur", (nanoseconds(event.end_s) - nanoseconds(event.start_s)) / 1e3},
            {"args", details}});
  }

  void append(const Json& event) { events_ += (events_.empty() ? "" : ",\n") + event.dump(); }

  const Program& program_;
  Platform platform_;
  std::vector<MemoryCurve> curves_;
  std::string events_;
};

}  // namespace

std::string perfetto_trace(const Program& program, Platform platform, bool all_ranks,
                           const Stragglers& stragglers) {
  TraceWriter writer(program, platform);
  const ReplayOptions options{.all_ranks = all_ranks,
                              .observer = [&](const ReplayEvent& event) { writer.add(event); },
                              .stragglers = stragglers};
  for (const RankTimes& times : replay(program, platform, options).ranks)
    writer.name_tracks(times.rank, stragglers);
  return writer.text();
}

}  // namespace tp_plan
