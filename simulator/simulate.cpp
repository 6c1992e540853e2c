#include "simulator/simulate.hpp"

#include <algorithm>
#include <map>

#include "core/arithmetic.hpp"
#include "simulator/checks.hpp"
#include "simulator/instruction_prices.hpp"
#include "simulator/memory_curve.hpp"
#include "simulator/replay.hpp"

namespace tp_plan {
namespace {

constexpr std::string_view kHostShare = name_of(KernelCategory::Host);

void add_host_wait(std::vector<TimeShare>& shares, double seconds) {
  if (seconds <= 0) return;
  const auto known = std::ranges::find(shares, kHostShare, &TimeShare::name);
  (known != shares.end() ? *known : shares.emplace_back(std::string(kHostShare))).seconds +=
      seconds;
  std::ranges::stable_sort(shares, std::greater<>(), &TimeShare::seconds);
}

/// The time breakdown of a pass, divided by the number of times that it `runs`.
std::vector<TimeShare> time_shares(const StageProgram& stage_program,
                                   const InstructionPrices& prices, int rank,
                                   Pass pass = Pass::Training, std::int64_t runs = 1) {
  std::vector<TimeShare> shares;
  for (const auto& [instruction, all_calls, task] : counted_instructions(stage_program)) {
    if (task->pass != pass || all_calls == 0) continue;
    const std::int64_t calls = ceil_div(all_calls, runs);
    const Signature signature = prices.signature(*instruction);
    const auto known = std::ranges::find(shares, share_name(signature), &TimeShare::name);
    TimeShare& share =
        known != shares.end()
            ? *known
            : shares.emplace_back(std::string(share_name(signature)), instruction->communicates());
    share.calls += calls;
    share.seconds += static_cast<double>(calls) * prices.seconds(*instruction, signature, rank);
    if (share.communicates) share.wire_bytes += static_cast<double>(calls) * wire_bytes(signature);
  }
  std::ranges::stable_sort(shares, std::greater<>(), &TimeShare::seconds);
  return shares;
}

/// Records when the last stage finished each token for the whole batch.
class TokenClock {
 public:
  explicit TokenClock(const Program& program) : program_(program) {}

  void hear(const ReplayEvent& event) {
    const StageProgram& stage_program = program_.stage_program_of(event.rank);
    const ScheduleEntry& entry = stage_program.schedule[event.entry];
    const Task& task = stage_program.tasks[entry.task];
    if (!stage_program.sampled_tokens || task.phase != Phase::Forward) return;
    int& token = tokens_[event.rank];
    if (task.decodes() && entry.micro_batch == 0) ++token;
    ends_s_.resize(std::max(length(ends_s_), token + 1));
    ends_s_[token] = std::max(ends_s_[token], event.end_s);
  }

  [[nodiscard]] double first_s() const { return ends_s_.front(); }

  /// When the last of `tokens` is done. Decode steps that the schedule leaves out are taken to last
  /// as long as its second to last one, because the very last sends no tokens back.
  [[nodiscard]] double last_s(std::int64_t tokens) const {
    const std::int64_t left = tokens - std::ssize(ends_s_);
    const int count = length(ends_s_);
    if (left == 0) return ends_s_.back();
    ensure(count > 2, "a generation is priced by at least two decode steps");
    return ends_s_.back() + (static_cast<double>(left) * (ends_s_[count - 2] - ends_s_[count - 3]));
  }

 private:
  const Program& program_;
  std::map<int, int> tokens_;  // by rank
  std::vector<double> ends_s_;
};

void add_generation(const Program& program, const Generation& generation, const TokenClock& clock,
                    const InstructionPrices& prices, int rank, Prediction& prediction) {
  const StageProgram& stage_program = program.stage_program_of(rank);
  const auto later = static_cast<double>(generation.output_len - 1);
  const double total_s = prediction.step_time_s = clock.last_s(generation.output_len);
  const GenerationTimes& times = prediction.generation.emplace(
      clock.first_s(), later > 0 ? (total_s - clock.first_s()) / later : 0,
      time_shares(stage_program, prices, rank, Pass::Prefill),
      time_shares(stage_program, prices, rank, Pass::Decode, generation.decode_steps));
  for (const auto& [shares, runs] :
       {std::pair{&times.prefill_shares, 1.0}, std::pair{&times.token_shares, later}}) {
    for (const TimeShare& share : *shares)
      (share.communicates ? prediction.exposed_communication_s : prediction.compute_s) +=
          runs * share.seconds;
  }
  prediction.bubble_s =
      std::max(0.0, total_s - prediction.compute_s - prediction.exposed_communication_s);
}

/// Replays a Program that has passed the other checks, and adds its times to the prediction.
Simulation with_times(Prediction prediction, const Program& program, Platform platform,
                      bool all_ranks, const Stragglers& stragglers) {
  TokenClock clock(program);
  ReplayOptions options{
      .all_ranks = all_ranks, .detailed_micro_batches = 0, .stragglers = stragglers};
  if (program.generation) options.observer = [&](const ReplayEvent& event) { clock.hear(event); };
  Replay played = replay(program, platform, options);
  if (played.finding) return {std::move(played.finding), {}};

  prediction.step_time_s = std::ranges::max(played.ranks, {}, &RankTimes::end_s).end_s;
  const RankTimes busiest = std::ranges::max(played.ranks, {}, &RankTimes::compute_s);
  const InstructionPrices prices(program, platform, all_ranks, stragglers);
  if (program.generation) {
    add_generation(program, *program.generation, clock, prices, busiest.rank, prediction);
    return {std::nullopt, std::move(prediction)};
  }
  prediction.compute_s = busiest.compute_s;
  prediction.bubble_s = busiest.bubble_s + (prediction.step_time_s - busiest.end_s);
  prediction.shares = time_shares(program.stage_program_of(busiest.rank), prices, busiest.rank);
  add_host_wait(prediction.shares, busiest.host_wait_s);
  if (std::ranges::any_of(prediction.shares, &TimeShare::communicates)) {
    prediction.exposed_communication_s =
        std::max(0.0, busiest.end_s - busiest.compute_s - busiest.bubble_s);
  }
  return {std::nullopt, std::move(prediction)};
}

}  // namespace

std::string_view share_name(const Signature& signature) {
  if (signature.communicates()) return signature.name();
  return name_of(info_of(std::get<KernelKind>(signature.kind)).category);
}

const StageMemory& Prediction::fullest_stage() const {
  return *std::ranges::min_element(stages, {}, &StageMemory::spare_bytes);
}

Simulation simulate(const Program& program, Platform platform, bool all_ranks,
                    const Stragglers& stragglers) {
  if (auto finding = check_structure(program)) return {std::move(finding), {}};
  const InstructionPrices of_stages(program, platform, false, {});
  std::vector<StageMemory> stages;
  for (const StageProgram& stage_program : program.stage_programs) {
    const TaskRanges ranges = live_ranges(stage_program);
    if (auto finding = check_buffers(stage_program, ranges, program))
      return {std::move(finding), {}};
    stages.push_back(stage_memory(stage_program, ranges,
                                  of_stages.part(length(stages) * program.ranks_per_stage)));
  }
  return with_times(memory_prediction(std::move(stages)), program, platform, all_ranks, stragglers);
}

ElapsedTimes elapsed_times(const Program& program, Platform platform) {
  TokenClock clock(program);
  ReplayOptions options{.detailed_micro_batches = 0};
  if (program.generation) options.observer = [&](const ReplayEvent& event) { clock.hear(event); };
  const Replay played = replay(program, platform, options);
  ensure(!played.finding, "a Program that is timed has passed its checks");
  if (program.generation) return {clock.last_s(program.generation->output_len), clock.first_s()};
  return {std::ranges::max(played.ranks, {}, &RankTimes::end_s).end_s};
}

Prediction predict(const Program& program, Platform platform) {
  Simulation simulation = simulate(program, platform);
  if (simulation.finding)
    fail_invariant("the simulator refused a plan: " + simulation.finding->message);
  return std::move(simulation.prediction);
}

bool Prediction::fits_hosts() const { return std::ranges::all_of(stages, &StageMemory::fits_host); }

Prediction memory_prediction(std::vector<StageMemory> stages) {
  Prediction prediction;
  prediction.stages = std::move(stages);
  prediction.capacity_bytes = prediction.fullest_stage().capacity_bytes;
  prediction.fits = std::ranges::all_of(prediction.stages, &StageMemory::fits);
  return prediction;
}

}  // namespace tp_plan
