#include "planner/layout.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "core/arithmetic.hpp"

namespace tp_plan {

std::vector<std::vector<int>> Layout::chunks_by_stage() const {
  std::vector<std::vector<int>> own(pp);
  for (std::vector<int>& each : own) each.reserve(virtual_stages());
  for (int chunk = 0; chunk < length(chunks); ++chunk) own[stage_of(chunk)].push_back(chunk);
  return own;
}

Recompute Layout::recompute() const {
  const auto any = [&](int Chunk::* count) {
    return std::ranges::any_of(chunks, [&](const Chunk& chunk) { return chunk.*count > 0; });
  };
  if (any(&Chunk::full)) return Recompute::Full;
  return any(&Chunk::selective) ? Recompute::Selective : Recompute::None;
}

Layout Layout::plain_stage(int stage_dp) const {
  return {.dp = stage_dp,
          .tp_axes = tp_axes,
          .cp = cp,
          .cp_exchange = cp_exchange,
          .ep = ep,
          .expert_tp = expert_tp,
          .expert_gap = pipelines_inside && ep * expert_tp > tp() ? pp : expert_gap};
}

Mesh Layout::mesh() const {
  Mesh grid{{}, ep, expert_tp};
  grid.axes.reserve(2 + tp_axes.size());
  if (dp > 1) grid.axes.push_back({"dp", dp, pipelines_inside ? pp : 1});
  if (cp > 1) grid.axes.push_back({"cp", cp});
  for (int axis = 0; axis < length(tp_axes); ++axis) {
    grid.axes.push_back({tp_axes.size() == 1 ? "tp" : "tp" + std::to_string(axis), tp_axes[axis]});
  }
  return grid;
}

RankStride Layout::attention_ring() const {
  return cp > 1 && cp_exchange == ContextExchange::Ring ? RankStride{cp, tp()} : RankStride{};
}

RankStride Layout::zero_group(bool of_experts) const {
  if (!of_experts) return {zero_shards, tp() * (pipelines_inside ? pp : 1)};
  // An expert is sharded over those of its replicas that lie within the ranks of one ZeRO group of
  // the other weights.
  const int stride = ep * expert_tp;
  const int span = zero > 0 ? zero_shards * tp() : 1;
  return {std::gcd(stage_size() / stride, std::max(1, span / stride)), stride};
}

RankStride Layout::across_zero_groups(bool of_experts) const {
  const RankStride group = zero_group(of_experts);
  return {(of_experts ? stage_size() / group.stride : replicas()) / group.size,
          group.size * group.stride};
}

Peer Layout::peer_in_stage(int from, int to) const {
  const int stride = stages().stride;
  return {.offset = (to - from) * stride,
          .first_rank = std::min(from, to) * stride,
          .last_rank = ((std::max(from, to) + 1) * stride) - 1,
          .period = pp * stride};
}

int total_layers(const Graph& graph) {
  int layers = 0;
  for (const LayerRun& run : graph.layers) layers += run.count;
  return layers;
}

bool can_recompute(const Graph& graph, int block) {
  // A traced module can be checkpointed only where it has a submodule.
  return graph.blocks[block].input >= 0 && block != graph.loss().block &&
         (graph.module.empty() || !graph.blocks[block].module.empty());
}

bool continues_chain(const Graph& graph, const std::vector<Segment>& chunk, int index) {
  return index > 0 && index < length(chunk) && can_recompute(graph, chunk[index - 1].run.block) &&
         can_recompute(graph, chunk[index].run.block);
}

std::vector<std::vector<Segment>> segments_of(const Graph& graph,
                                              const std::vector<Chunk>& chunks) {
  std::vector<std::vector<Segment>> all;
  all.reserve(chunks.size());
  auto run = graph.layers.begin();
  int taken = 0;  // layers of `run` that earlier segments hold
  for (Chunk left : chunks) {
    std::vector<Segment>& segments = all.emplace_back();
    while (left.layers > 0) {
      ensure(run != graph.layers.end(), "the chunks have no more layers than the graph");
      Segment segment{
          {run->block, std::min(left.layers, run->count - taken), run->first_layer + taken}};
      if (can_recompute(graph, run->block) && left.full + left.selective > 0) {
        segment.recompute = left.full > 0 ? Recompute::Full : Recompute::Selective;
        int& wanted = left.full > 0 ? left.full : left.selective;
        segment.run.count = std::min(segment.run.count, wanted);
        wanted -= segment.run.count;
      }
      left.layers -= segment.run.count;
      taken += segment.run.count;
      if (taken == run->count) {
        ++run;
        taken = 0;
      }
      segments.push_back(segment);
    }
  }
  return all;
}

std::string schedule_text(const Layout& layout) {
  const std::string name(name_of(layout.schedule));
  return layout.interleaves() && layout.virtual_stages() > 1
             ? fmt::format("{}×{}", name, layout.virtual_stages())
             : name;
}

std::string context_text(const Layout& layout) {
  return layout.cp == 1 ? "1" : fmt::format("{} {}", layout.cp, name_of(layout.cp_exchange));
}

std::string zero_text(const Layout& layout) {
  return layout.zero == 0 || layout.zero_shards == layout.replicas()
             ? std::to_string(layout.zero)
             : fmt::format("{} over {}", layout.zero, layout.zero_shards);
}

std::string recompute_text(const Graph& graph, const Layout& layout) {
  const Recompute most = layout.recompute();
  int able = 0;
  std::map<Recompute, int> doing;
  for (const std::vector<Segment>& segments : segments_of(graph, layout.chunks)) {
    for (const auto& [run, recompute] : segments) {
      able += can_recompute(graph, run.block) ? run.count : 0;
      doing[recompute] += run.count;
    }
  }
  if (doing[most] >= able) return std::string(name_of(most));
  if (most == Recompute::Full && doing[Recompute::Selective] > 0)
    return fmt::format("full {} + selective {}/{}", doing[most], doing[Recompute::Selective], able);
  return fmt::format("{} {}/{}", name_of(most), doing[most], able);
}

}  // namespace tp_plan
