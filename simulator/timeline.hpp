#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "cost/frameworks/overheads.hpp"
#include "simulator/instruction_prices.hpp"
#include "simulator/paired_passes.hpp"
#include "simulator/replay.hpp"

namespace tp_plan {

/// The links that an instruction occupies. Instructions on the same side run one after another. All
/// traffic that leaves the innermost level starts out over the same links, however far it goes.
enum class LinkSide : std::uint8_t { None, Innermost, Outer };

/// The time of an instruction, and the links that it occupies meanwhile.
struct InstructionPrice {
  double seconds = 0;
  LinkSide links = LinkSide::None;
  double hindering_s = 0;  // how long it delays the compute that it overlaps with
};

/// The stream that an instruction runs on, and the earlier ones of its round that it waits for.
struct Issue {
  int stream = kComputeStream;
  std::span<const int> waits{};
};

/// When a rank's streams and links become free, and when each instruction of the current loop round
/// ended.
class Resources {
 public:
  Resources() = default;
  explicit Resources(std::size_t instructions) { instruction_ends_s_.reserve(instructions); }

  [[nodiscard]] double ready_s(const Issue& issue, LinkSide links) const;
  void hold(int stream, const InstructionPrice& price, double round_start_s, double until_s);
  void end_round() { instruction_ends_s_.clear(); }

 private:
  std::vector<double> instruction_ends_s_;
  std::array<double, kMaxStreams> stream_free_s_{};
  std::array<double, 3> link_free_s_{};  // of each LinkSide
};

struct RoundTimes {
  double seconds = 0;
  double compute_s = 0;        // including any wait for the host
  double communication_s = 0;  // hidden or not
  double host_wait_s = 0;
};

/// One round of a loop, on a rank that need not wait for partners.
RoundTimes round_times(const Loop& loop, const Mesh& mesh, Platform platform, bool serves = false);

/// A round of a forward loop beside one of a backward loop, on such a rank.
double paired_round_seconds(const Loop& forward, const Loop& backward, const Mesh& mesh,
                            Platform platform);

/// One rank's way through its schedule: where it stands, and when its streams and links are free.
class Timeline {
 public:
  Timeline(const Program& program, const InstructionPrices& prices, const ReplayOptions& options,
           int rank);
  // A Timeline cannot be copied, as it points into its own records. A move keeps them in place.
  Timeline(Timeline&&) = default;

  [[nodiscard]] bool done() const { return record_at_ == nullptr; }
  [[nodiscard]] const ScheduleEntry& entry() const { return entry_of(lane_); }
  [[nodiscard]] const Task& task() const { return stage_program_.tasks[entry().task]; }
  [[nodiscard]] const Instruction& instruction() const { return *instruction_at_; }
  [[nodiscard]] double instruction_seconds() const { return price().seconds; }
  /// The earliest start of the current instruction, ignoring other ranks.
  [[nodiscard]] double ready_s() const;
  /// Ends the current instruction and moves on. `with_others` says that its time depended on
  /// another timeline.
  void finish_instruction(double start_s, double end_s, bool with_others);
  [[nodiscard]] const RankTimes& times() const { return times_; }

  /// When the last task ended that was not a message between stages.
  [[nodiscard]] double worked_until_s() const { return worked_until_s_; }
  /// When the data that the current task sends was ready. It is known if messages are overlapped.
  [[nodiscard]] double data_ready_s() const;

 private:
  /// A loop that meets no other timeline takes the same time in every round, so it is played once.
  struct LoopRecord {
    Stretch stretch;
    std::vector<PairedStep> steps{};  // empty unless both lanes run
    std::vector<InstructionPrice> prices{};
    double compute_s = 0;
    double host_s = 0;
    double round_s = -1;     // the time of one round; negative until it is known
    double host_wait_s = 0;  // the part of `round_s` in which the device waited for the host
    double lead_s = 0;       // by which the forward lane ends before the round does
  };
  using Records = std::vector<LoopRecord>;

  [[nodiscard]] const ScheduleEntry& entry_of(int lane) const {
    return stage_program_.schedule[entry_ + lane];
  }
  [[nodiscard]] const Loop& loop_of(int lane, const Stretch& stretch) const {
    return stage_program_.tasks[entry_of(lane).task].loops[stretch.loops[lane]];
  }
  [[nodiscard]] bool is_paired() const { return entry_of(0).tie == Tie::Beside; }
  [[nodiscard]] const InstructionPrice& price() const { return record_at_->prices[step_]; }
  [[nodiscard]] bool is_detailed() const;
  /// The records of the current entry, or of the current pair of entries.
  Records& current_records();
  void point_at_step();
  void finish_round();
  void skip_rounds(const LoopRecord& record, int rounds);
  void finish_entry();
  void note_results(int last);
  void seek_next_instruction();

  const StageProgram& stage_program_;
  const ReplayOptions& options_;
  std::vector<Records> records_;                   // by task
  std::map<std::pair<int, int>, Records> paired_;  // by forward and backward task
  RankTimes times_;
  Overheads overheads_;
  double exchange_hindering_;

  int entry_ = 0;  // of a pair, the first
  int stretch_ = 0;
  LoopRecord* record_at_ = nullptr;
  int round_ = 0;
  int step_ = 0;
  int lane_ = 0;
  const Instruction* instruction_at_ = nullptr;
  Issue issue_;
  std::array<std::int64_t, 2> positions_{};  // by lane

  double entry_start_s_ = 0;
  double round_start_s_ = 0;
  double forward_end_s_ = 0;  // of the forward lane, so far
  double worked_until_s_ = 0;
  bool round_met_others_ = false;
  Resources resources_;

  // Both are empty unless messages are overlapped.
  std::vector<int> producers_;                  // by task, the one whose results it sends
  std::vector<std::vector<double>> results_s_;  // by task and micro-batch
};

}  // namespace tp_plan
