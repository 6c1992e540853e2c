#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cost/frameworks/target.hpp"
#include "program/program.hpp"
#include "simulator/finding.hpp"
#include "simulator/memory.hpp"
#include "simulator/straggler.hpp"

namespace tp_plan {

/// The time of one kind of instruction on one rank, over a training step. Communication counts in
/// full, whether or not it is overlapped.
struct TimeShare {
  std::string name;
  bool communicates = false;
  std::int64_t calls = 0;
  double seconds = 0;
  double wire_bytes = 0;
};

/// The latencies of a generation. `first_token_s` is the TTFT: the whole batch waits until all its
/// prompts have been prefilled.
struct GenerationTimes {
  double first_token_s = 0;
  double token_s = 0;  // the TPOT: the mean time of each later token
  // The breakdowns of prefill and of one decode step, on the rank that computes most.
  std::vector<TimeShare> prefill_shares{};
  std::vector<TimeShare> token_shares{};
};

struct Prediction {
  bool fits = false;
  std::int64_t capacity_bytes = 0;  // of the fullest stage
  std::vector<StageMemory> stages;

  // The step time, which in inference is that of the whole generation. Compute, exposed
  // communication and bubble add up to it, and are those of the rank that computes most.
  double step_time_s = 0;
  double compute_s = 0;
  double exposed_communication_s = 0;
  double bubble_s = 0;
  std::vector<TimeShare> shares;  // longest first
  std::optional<GenerationTimes> generation{};

  // The planner sets these.
  Headroom headroom{};    // the headroom by which the fit is judged
  bool is_timed = false;  // the times are those that the cluster's owner measured
  bool has_run = false;   // this very plan is known to fit there

  /// The stage with the least spare memory.
  [[nodiscard]] const StageMemory& fullest_stage() const;
  [[nodiscard]] bool fits_hosts() const;
};

struct Simulation {
  std::optional<Finding> finding;  // if this is set, there is no prediction
  Prediction prediction;
};

/// Checks a Program without trusting whoever made it, and predicts its time and memory.
Simulation simulate(const Program& program, Platform platform, bool all_ranks = false,
                    const Stragglers& stragglers = {});

/// For a Program of this project's own making, where a finding is a bug.
Prediction predict(const Program& program, Platform platform);

/// A prediction without times.
Prediction memory_prediction(std::vector<StageMemory> stages);

struct ElapsedTimes {
  double step_time_s = 0;
  double first_token_s = 0;  // the TTFT, for a generation
};

/// The prediction's times alone, for a Program that is known to pass the checks.
ElapsedTimes elapsed_times(const Program& program, Platform platform);

/// The line of the time breakdown that an instruction counts towards.
std::string_view share_name(const Signature& signature);

}  // namespace tp_plan
