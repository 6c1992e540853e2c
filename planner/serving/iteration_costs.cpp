#include "planner/serving/iteration_costs.hpp"

#include <algorithm>
#include <utility>

#include "core/arithmetic.hpp"
#include "cost/frameworks/overheads.hpp"

namespace tp_plan {
namespace {

std::vector<LayerRun> runs_by_block(const std::vector<Segment>& segments) {
  std::vector<LayerRun> runs;
  for (const Segment& segment : segments) {
    const auto known = std::ranges::find(runs, segment.run.block, &LayerRun::block);
    if (known == runs.end()) {
      runs.push_back(segment.run);
    } else {
      known->count += segment.run.count;
    }
  }
  return runs;
}

}  // namespace

IterationCosts::IterationCosts(const Plan& server, const Speculation& speculation)
    : table_(server, 1 + speculation.draft_tokens) {
  const Graph& graph = server.graph;
  for (const std::vector<Segment>& stage : segments_of(graph, server.layout.chunks))
    shape_.stages.push_back(runs_by_block(stage));
  shape_.blocks = length(graph.blocks);
  shape_.head = graph.loss().block;
  shape_.last_layer = graph.layers[std::max(0, length(graph.layers) - 2)].block;
  shape_.draft_tokens = speculation.draft_tokens;
  shape_.has_experts = graph.has_experts();
}

IterationCosts::IterationCosts(const IterationCosts& lowered, Cluster cluster, SharedTarget target)
    : shape_(lowered.shape_), table_(lowered.table_, std::move(cluster), std::move(target)) {}

double IterationCosts::tokens_of(const ScheduledBatch& batch) const {
  std::int64_t tokens = std::int64_t{batch.decoding} * (1 + shape_.draft_tokens);
  for (const PromptChunk& chunk : batch.chunks) tokens += chunk.tokens;
  return static_cast<double>(tokens);
}

void IterationCosts::add_sequences(const ScheduledBatch& batch, std::span<LayerTime> times) const {
  if (batch.decoding > 0)
    table_.add(IterationPart::Decoding, batch.decoding, batch.mean_context, 1, times);
  // The prompts share their kernels, so each takes its share of a batch of prompts like it.
  const double prompts = length(batch.chunks);
  const auto add_prompt = [&](std::int64_t tokens, double weight) {
    table_.add(IterationPart::Prompts, prompts, static_cast<double>(tokens), weight / prompts,
               times);
  };
  for (const PromptChunk& chunk : batch.chunks) {
    add_prompt(chunk.cached + chunk.tokens, 1);
    if (chunk.cached == 0) continue;
    // A later chunk does what its tokens add to the prompt, and launches the kernels again.
    add_prompt(chunk.cached, -1);
    add_prompt(1, 1);
  }
}

/// The drafts come from one more layer, as those of multi-token prediction and of EAGLE do. It sees
/// all the iteration's tokens once, and then one token of each sequence for each further draft.
double IterationCosts::drafting_seconds(std::span<const ScheduledBatch> batches) const {
  const ScheduledBatch& fullest = std::ranges::max(batches, {}, &ScheduledBatch::decoding);
  const double sequences = std::max(1, fullest.decoding);
  std::ranges::fill(scratch_, LayerTime{});
  table_.add(IterationPart::Tokens, sequences, 1, scratch_);
  table_.add(IterationPart::Experts, sequences, 1, scratch_);
  table_.add(IterationPart::Decoding, sequences, fullest.mean_context, 1, scratch_);
  table_.add(IterationPart::DecodeHead, sequences, 1, scratch_);
  const int drafts = shape_.draft_tokens;
  return times_[shape_.last_layer].device_s + (drafts * scratch_[shape_.head].device_s) +
         ((drafts - 1) * scratch_[shape_.last_layer].device_s);
}

IterationTime IterationCosts::time(std::span<const ScheduledBatch> batches) const {
  const int stages = length(shape_.stages);
  times_.assign(shape_.blocks + stages, {});
  scratch_.resize(times_.size());
  // Ranks wait for the slowest in each layer. That is the one with the most tokens if any reads a
  // prompt, and otherwise the one with the most context.
  const bool has_prompts = std::ranges::any_of(
      batches, [](const ScheduledBatch& batch) { return !batch.chunks.empty(); });
  const ScheduledBatch& slowest = *std::ranges::max_element(batches, {}, [&](const auto& batch) {
    return has_prompts ? tokens_of(batch) : batch.decoding * batch.mean_context;
  });
  const Target& target = platform().target;
  table_.add(IterationPart::Tokens, tokens_of(slowest), 1, times_);
  if (shape_.has_experts) {
    double tokens = 0;
    for (const ScheduledBatch& batch : batches) tokens += tokens_of(batch);
    table_.add(IterationPart::Experts, tokens / length(batches), 1, times_);
  }
  if (tokens_of(slowest) <= target.traits.graphed_tokens) {
    for (LayerTime& layer : times_) layer.host_s = 0;
  }
  add_sequences(slowest, times_);
  table_.add(has_prompts ? IterationPart::PromptsHead : IterationPart::DecodeHead,
             (slowest.decoding * (1 + shape_.draft_tokens)) + length(slowest.chunks), 1, times_);

  const Overheads overheads(platform(), true);
  const bool is_replayed = !has_prompts && target.traits.graph_scope == GraphScope::Step;
  IterationTime time;
  for (int stage = 0; stage < stages; ++stage) {
    // Each stage of a pipeline prepares its batch only when the one before has described it.
    double stage_s =
        times_[shape_.blocks + stage].device_s + (stages > 1 ? target[Coefficient::TaskStall] : 0);
    for (const LayerRun& run : shape_.stages[stage]) {
      const auto [device_s, host_s] = times_[run.block];
      stage_s += run.count *
                 (device_s + (is_replayed ? 0 : overheads.host_wait_seconds(host_s, device_s)));
    }
    if (stage + 1 == stages && shape_.draft_tokens > 0) stage_s += drafting_seconds(batches);
    time.seconds += stage_s;
    time.period_s = std::max(time.period_s, stage_s);
  }
  return time;
}

}  // namespace tp_plan
