#include "simulator/requests/server.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

/// Repeated steps are all priced at their mean context, so a stretch of them adds at most this
/// share to the context.
constexpr double kStretchShare = 0.1;

bool has_prompts(const ScheduledBatch& batch) { return !batch.chunks.empty(); }

bool yields_tokens(const ScheduledBatch& batch) {
  return batch.decoding > 0 || std::ranges::any_of(batch.chunks, &PromptChunk::is_last);
}

}  // namespace

SimulatedServer::SimulatedServer(const ServerPool& pool, const Speculation& speculation,
                                 const Load& load, Sequences& sequences)
    : pool_(&pool), tokens_per_step_(speculation.tokens_per_step()), lanes_(pool.stages) {
  SchedulerRules rules = pool.rules;
  rules.sequences = static_cast<int>(ceil_div(rules.sequences, pool.stages));
  const auto prefix =
      static_cast<std::int64_t>(load.shared_prefix * static_cast<double>(load.longest_prompt()));
  const std::int64_t blocks =
      std::max((pool.cache.blocks - (prefix > 0 ? pool.cache.blocks_for(prefix) : 0)) / pool.stages,
               pool.cache.blocks_for(load.longest_request()));
  for (Lane& lane : lanes_) {
    lane.schedulers.assign(pool.attention_ranks,
                           BatchScheduler(rules, pool.cache, blocks, speculation, sequences));
    lane.batches.resize(pool.attention_ranks);
  }
}

double SimulatedServer::end_s(int lane) const {
  return lanes_[lane].start_s + (static_cast<double>(lanes_[lane].steps) * lanes_[lane].step_s);
}

SimulatedServer::Taken SimulatedServer::take(int id, double now_s) {
  const int ranks = pool_->attention_ranks;
  const int count = ranks * length(lanes_);
  const auto at = [&](int index) -> BatchScheduler& {
    return lanes_[index / ranks].schedulers[index % ranks];
  };
  // Among equals, they take turns.
  int best = next_scheduler_;
  for (int turn = 1, least = at(best).load(); turn < count && least > 0; ++turn) {
    const int index = (next_scheduler_ + turn) % count;
    if (at(index).load() >= least) continue;
    best = index;
    least = at(index).load();
  }
  next_scheduler_ = (best + 1) % count;
  at(best).enqueue(id);
  const bool looks_ahead = pool_->rules.looks_ahead && length(lanes_) == 1;
  return {best / ranks, cut_short(lanes_[best / ranks], now_s, looks_ahead ? 1 : 0)};
}

bool SimulatedServer::cut_short(Lane& lane, double now_s, int more) {
  const std::int64_t planned = lane.steps;
  if (planned <= 1) return false;
  const double ended = std::max(0.0, (now_s - lane.start_s) / lane.step_s);
  lane.steps = std::min(planned, static_cast<std::int64_t>(ended) + 1 + more);
  return lane.steps < planned;
}

bool SimulatedServer::form(Lane& lane, double known_s) {
  lane.known_s = known_s;
  for (int rank = 0; rank < length(lane.batches); ++rank)
    lane.schedulers[rank].form(known_s, lane.start_s, lane.batches[rank]);
  return !std::ranges::all_of(lane.batches, &ScheduledBatch::empty);
}

std::int64_t SimulatedServer::repeats(Lane& lane) const {
  std::int64_t steps = kMaxRequests;
  for (int rank = 0; rank < length(lane.batches) && steps > 1; ++rank) {
    const ScheduledBatch& batch = lane.batches[rank];
    if (batch.decoding > 0)
      steps = std::min(steps, 1 + static_cast<std::int64_t>(kStretchShare * batch.mean_context /
                                                            tokens_per_step_));
    steps = lane.schedulers[rank].repeats(batch, steps);
  }
  return steps;
}

void SimulatedServer::start(int lane_index, double now_s, std::vector<int>& shortened) {
  Lane& lane = lanes_[lane_index];
  const bool is_pipeline = length(lanes_) > 1;
  lane.start_s = is_pipeline ? std::max(now_s, free_s_) : now_s;
  const bool looks_ahead = pool_->rules.looks_ahead && !is_pipeline && lane.last_step_s >= 0;
  // If the batch that was formed ahead is empty, the engine forms another now. So it does after a
  // sequence has pre-empted itself.
  if (!form(lane, looks_ahead ? lane.last_step_s : lane.start_s) && !form(lane, lane.start_s)) {
    lane.last_step_s = -1;
    return;
  }
  // A prompt holds up every batch behind it in a pipeline, so those then go step by step.
  const bool reads = std::ranges::any_of(lane.batches, has_prompts);
  for (int other = 0; reads && other < length(lanes_); ++other) {
    if (cut_short(lanes_[other], now_s, 0)) shortened.push_back(other);
  }
  const bool is_calm = !reads && lane.start_s >= prompts_end_s_;
  lane.steps = is_calm ? repeats(lane) : 1;
  for (ScheduledBatch& batch : lane.batches)
    batch.mean_context += 1 + (static_cast<double>(lane.steps - 1) * tokens_per_step_ / 2);
  const IterationTime time = pool_->prices->time(lane.batches);
  lane.step_s = lane.period_s = time.seconds;
  if (!is_pipeline) return;
  start_in_pipeline(lane, time, is_calm);
  if (reads) prompts_end_s_ = drained_s_;
}

void SimulatedServer::start_in_pipeline(Lane& lane, IterationTime time, bool is_calm) {
  lane.period_s = time.period_s;
  if (is_calm) {
    // The batches that decode take turns at the slowest stage.
    double round_s = 0;
    for (const Lane& each : lanes_) round_s += each.steps > 0 ? each.period_s : 0;
    lane.step_s = std::max(time.seconds, round_s);
    return;
  }
  free_s_ = lane.start_s + time.period_s;
  drained_s_ = std::max(lane.start_s + time.seconds, drained_s_ + time.period_s);
  // The next chunk of a prompt need not wait for this one to leave the pipeline.
  lane.step_s =
      (std::ranges::any_of(lane.batches, yields_tokens) ? drained_s_ : free_s_) - lane.start_s;
}

void SimulatedServer::complete(int lane_index, PoolActivity& totals, std::vector<int>& finished) {
  Lane& lane = lanes_[lane_index];
  const double end = end_s(lane_index);
  const auto steps = static_cast<double>(lane.steps);
  totals.busy_s += steps * lane.period_s;
  for (int rank = 0; rank < length(lane.batches); ++rank) {
    BatchScheduler& scheduler = lane.schedulers[rank];
    const ScheduledBatch& batch = lane.batches[rank];
    totals.sequence_s += (scheduler.running() + length(batch.chunks)) * steps * lane.step_s;
    totals.preemptions += length(scheduler.preempted());
    totals.peak_cache_share = std::max(totals.peak_cache_share,
                                       1 - (static_cast<double>(scheduler.free_blocks(batch, 1)) /
                                            static_cast<double>(scheduler.blocks())));
    scheduler.complete(batch, lane.steps, end, finished);
  }
  lane.last_step_s = end - lane.step_s;
  lane.steps = 0;
}

void SimulatedServer::describe(int lane_index, const IterationRecord& base,
                               std::vector<IterationRecord>& log) const {
  const Lane& lane = lanes_[lane_index];
  for (int rank = 0; rank < length(lane.batches); ++rank) {
    const BatchScheduler& scheduler = lane.schedulers[rank];
    const ScheduledBatch& batch = lane.batches[rank];
    if (batch.empty() && scheduler.preempted().empty()) continue;
    log.push_back({base.of_prefill_pool, base.server, rank, lane.known_s, lane.start_s,
                   end_s(lane_index), lane.steps,
                   batch.decoding > 0 ? scheduler.decoding() : std::vector<int>{}, batch.chunks,
                   scheduler.preempted(), scheduler.free_blocks(batch, lane.steps)});
  }
}

}  // namespace tp_plan
