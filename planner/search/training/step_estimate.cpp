#include "planner/search/training/step_estimate.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/arithmetic.hpp"
#include "cost/frameworks/overheads.hpp"
#include "cost/price.hpp"

namespace tp_plan {
namespace {

double longest_update_s(const PipelineTimes& times) {
  return std::ranges::max(times.tails, {}, &StageTail::update_s).update_s;
}

/// The time of the message from `chunk` to the next chunk.
double transfer_seconds(const Layout& layout, int chunk, std::int64_t bytes, Platform platform) {
  int stage = layout.stage_of(chunk);
  if (layout.folds()) {
    if (chunk + 1 == layout.pp) return 0;
    stage = std::min(stage, layout.stage_of(chunk + 1));
  }
  const Action send = Transfer{stage_message(layout, stage, bytes, platform.cluster), {}};
  return Overheads(platform, false).seconds(send, signature_of(send, {}, platform));
}

double stall_seconds(StallCause cause, Platform platform) {
  if (platform.target.traits.own_backend) return 0;
  const Kernel stall{KernelKind::Stall, {}, {}, StallOptions{cause, 1}};
  return price_seconds(signature_of(stall, {}, platform), platform);
}

/// How many of a stage's messages, on average, hold it up for their whole time. Of a batch, only
/// the sends must follow each other.
double blocking_share(Messaging messaging) {
  if (messaging == Messaging::Overlapped) return 0;
  return messaging == Messaging::Batched ? 0.5 : 1;
}

}  // namespace

Message stage_message(const Layout& layout, int stage, std::int64_t bytes, const Cluster& cluster) {
  Message message{layout.peer_in_stage(stage, (stage + 1) % layout.pp), {}, bytes};
  // On a part of the cluster, the stages do not repeat in the idle rest.
  if (message.peer.period == layout.devices()) message.peer.period = cluster.devices;
  return message;
}

PipelineTimes pipeline_times(const Graph& graph, const Layout& layout, StagePlanner& stages,
                             WorkProfile& work, Platform platform) {
  const std::vector<std::vector<Segment>> chunks = segments_of(graph, layout.chunks);
  const double task_stall_s = stall_seconds(StallCause::Task, platform);
  const auto bytes_after = [&](int chunk) {
    return work.output_bytes(chunks[chunk].back().run.block);
  };
  PipelineTimes times;
  times.chunks.reserve(chunks.size());
  times.transfers_s.reserve(chunks.size());
  times.start_s = stall_seconds(StallCause::TrainingStep, platform);
  for (int chunk = 0; chunk < length(chunks); ++chunk) {
    ChunkTimes& own =
        times.chunks.emplace_back(stages.times(chunks[chunk], layout.stage_of(chunk)));
    own.forward_s += task_stall_s;
    own.backward_s += task_stall_s;
    if (chunk + 1 == length(chunks)) break;
    const std::int64_t bytes = bytes_after(chunk);
    // A chunk whose message takes the same link.
    const int earlier = layout.folds() ? (2 * layout.pp) - 2 - chunk : chunk - layout.pp;
    times.transfers_s.push_back(earlier >= 0 && earlier < chunk && bytes_after(earlier) == bytes
                                    ? times.transfers_s[earlier]
                                    : transfer_seconds(layout, chunk, bytes, platform));
  }
  times.tails = stages.tails(chunks);
  return times;
}

double least_transfer_seconds(const Layout& layout, WorkProfile& work, Platform platform) {
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  for (const LayerRun& run : work.runs()) {
    if (&run != &work.runs().back() || run.count > 1)
      least = std::min(least, work.output_bytes(run.block));
  }
  return transfer_seconds(layout, 0, least, platform);
}

double least_step_seconds(const Layout& layout, Overlap overlap, const ModelTimes& model,
                          double slowest_s, double transfer_s) {
  const double count = layout.micro_batches;
  const int virtual_stages = layout.virtual_stages();
  // A stage also waits for a share of the time of the stages before it. The best cut then makes
  // each stage a little lighter than the one before, in a geometric series.
  double share = layout.splits_backward() ? model.work.forward_s / model.work.seconds() : 1;
  if (virtual_stages > 1) share *= 0.5 / virtual_stages;  // the first chunks may be the small ones
  const double work_s = model.work.seconds() - (overlap.pairs_passes ? model.work.hidden_s : 0);
  const double even_s = share * work_s / (1 - std::pow(1 - (share / count), layout.pp));
  const double whole_layers_s = count * static_cast<double>(ceil_div(model.layers, layout.pp)) *
                                (overlap.pairs_passes ? model.paired_layer_s : model.layer_s);
  const int each = layout.folds() ? 4 : (4 * virtual_stages) - 2;  // at an end of the pipeline
  const double messages = layout.pp == 1 ? 0 : count * each * blocking_share(overlap.messaging);
  return (std::max({even_s, whole_layers_s, count * slowest_s}) * (1 - 1e-3)) +
         (count * std::max(0, virtual_stages - 2) * model.restart_s) + (messages * transfer_s) +
         (model.once_s / layout.pp);
}

double least_step_seconds(const Layout& layout, const PipelineTimes& times) {
  std::vector<double> busy_s(layout.pp);
  const double both_ways = 2 * blocking_share(times.overlap.messaging);
  for (int chunk = 0; chunk < length(times.chunks); ++chunk) {
    double& own_s = busy_s[layout.stage_of(chunk)];
    own_s += times.chunks[chunk].seconds();
    if (times.overlap.pairs_passes) own_s -= times.chunks[chunk].hidden_s;
    if (chunk > 0) own_s += both_ways * times.transfers_s[chunk - 1];
    if (chunk < length(times.transfers_s)) own_s += both_ways * times.transfers_s[chunk];
  }
  double least = 0;
  double fill_s = times.start_s;
  double drain_s = 0;  // after a stage's last backward pass, the earlier stages have theirs to run
  for (int stage = 0; stage < layout.pp; ++stage) {
    least = std::max(least, fill_s + (layout.micro_batches * busy_s[stage]) +
                                std::max(times.tails[stage].reduce_s, drain_s));
    fill_s += times.chunks[stage].forward_s;
    if (!layout.splits_backward())
      drain_s = times.chunks[stage].backward_s + std::max(drain_s, times.tails[stage].reduce_s);
  }
  return least + longest_update_s(times);
}

double StepEstimator::seconds(const Layout& layout, const PipelineTimes& times) {
  // A long schedule settles into a period of pp micro-batches, so replay two short ones and
  // extrapolate. A V and pairs of passes take one more period to settle.
  const int pp = layout.pp;
  const int played =
      ((layout.folds() || times.overlap.pairs_passes ? 4 : 3) * pp) + (layout.micro_batches % pp);
  if (layout.micro_batches <= played + pp) return play(layout, layout.micro_batches, times);
  const double shorter_s = play(layout, played - pp, times);
  const double longer_s = play(layout, played, times);
  return longer_s + ((longer_s - shorter_s) * (layout.micro_batches - played) / pp);
}

double StepEstimator::play(Layout layout, int micro_batches, const PipelineTimes& times) {
  const int pp = layout.pp;
  layout.micro_batches = micro_batches;
  const std::tuple key{layout.schedule,         pp,
                       layout.virtual_stages(), micro_batches,
                       times.overlap.messaging, times.overlap.pairs_passes};
  const std::vector<double> clock_s =
      orders_.try_emplace(key, layout, times.overlap).first->second.replay(times);
  double reduced_s = 0;
  for (int stage = 0; stage < pp; ++stage)
    reduced_s = std::max(reduced_s, clock_s[stage] + times.tails[stage].reduce_s);
  return reduced_s + longest_update_s(times);
}

}  // namespace tp_plan
