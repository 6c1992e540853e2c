#pragma once

#include <string>
#include <vector>

#include "models/graph.hpp"
#include "planner/lowering/schedules/schedule_table.hpp"
#include "program/instruction.hpp"

namespace tp_plan {

enum class Recompute : std::uint8_t {
  None,
  Selective,  // the outputs of norms and activations, whose inputs are kept anyway
  Full,       // everything but the layer's input
};
constexpr auto enum_names(Recompute) { return name_list("none", "selective", "full"); }

/// How attention sees the parts of a sequence that other ranks hold.
enum class ContextExchange : std::uint8_t {
  Ring,      // keys and values pass from rank to rank
  AllToAll,  // ranks trade their tokens of all heads for all tokens of some heads
};
constexpr auto enum_names(ContextExchange) { return name_list("ring", "all-to-all"); }

/// Consecutive layers of one pipeline stage; the embedding and the head count as one layer each.
/// Among those that allow activation checkpointing, the first `full` are recomputed fully, and the
/// next `selective` selectively.
struct Chunk {
  int layers = 0;
  int full = 0;
  int selective = 0;

  friend auto operator<=>(const Chunk&, const Chunk&) = default;
};

/// The choices of the outer search.
struct Layout {
  int dp = 1;
  std::vector<int> tp_axes{};  // sizes above 1, outer first; their product is tp
  int micro_batches = 1;

  int pp = 1;
  Schedule schedule = Schedule::OneFOneB;
  std::vector<Chunk> chunks{};    // in the order of the layers
  bool pipelines_inside = false;  // a pipeline's ranks are consecutive, rather than a stage's

  int zero = 0;
  int zero_shards = 1;  // the number of consecutive replicas that ZeRO shards the state over
  int cp = 1;
  ContextExchange cp_exchange = ContextExchange::Ring;
  // The mesh of experts reuses a stage's ranks, with expert_tp innermost.
  int ep = 1;
  int expert_tp = 1;
  // The number of prompts that a replica prefills at once. In inference, `micro_batches` applies to
  // decoding.
  int prefill_batch = 1;
  /// Set by `plain_stage`: the number of stages that lay between neighbouring replicas in the
  /// original layout.
  int expert_gap = 1;

  [[nodiscard]] int tp() const {
    int ranks = 1;
    for (const int size : tp_axes) ranks *= size;
    return ranks;
  }
  /// The number of replicas of the weights outside the experts.
  [[nodiscard]] int replicas() const { return dp * cp; }
  [[nodiscard]] int stage_size() const { return replicas() * tp(); }
  [[nodiscard]] int devices() const { return stage_size() * pp; }
  [[nodiscard]] int virtual_stages() const { return static_cast<int>(chunks.size()) / pp; }
  [[nodiscard]] PipelineShape pipeline_shape() const {
    return {pp, virtual_stages(), micro_batches};
  }
  [[nodiscard]] bool interleaves() const { return info_of(schedule).interleaves; }
  [[nodiscard]] bool folds() const { return info_of(schedule).folds; }
  [[nodiscard]] bool splits_backward() const { return info_of(schedule).splits_backward; }
  [[nodiscard]] int stage_of(int chunk) const { return info_of(schedule).stage_of(chunk, pp); }
  /// The chunks of each stage, in ascending order.
  [[nodiscard]] std::vector<std::vector<int>> chunks_by_stage() const;
  /// The most that any layer recomputes.
  [[nodiscard]] Recompute recompute() const;
  /// The same mesh of tp, cp and experts with this dp: one stage, one micro-batch, and no ZeRO.
  [[nodiscard]] Layout plain_stage(int stage_dp) const;

  /// The mesh of one stage: dp and cp, if they are above 1, and then the tp axes.
  [[nodiscard]] Mesh mesh() const;
  [[nodiscard]] int first_tp_axis() const { return (dp > 1 ? 1 : 0) + (cp > 1 ? 1 : 0); }
  [[nodiscard]] int cp_axis() const { return first_tp_axis() - 1; }
  /// The ranks that hold each sequence in zigzag order.
  [[nodiscard]] RankStride attention_ring() const;
  [[nodiscard]] RankStride stages() const { return {pp, pipelines_inside ? tp() : stage_size()}; }
  [[nodiscard]] RankStride zero_group(bool of_experts = false) const;
  /// One rank from each ZeRO group.
  [[nodiscard]] RankStride across_zero_groups(bool of_experts = false) const;
  /// The rank in the same place of stage `to`, as stage `from` sees it.
  [[nodiscard]] Peer peer_in_stage(int from, int to) const;

  friend bool operator==(const Layout&, const Layout&) = default;
};

int total_layers(const Graph& graph);

/// Whether a block allows activation checkpointing. A block without an input saves too little to
/// gain from it, and the block with the loss starts its backward pass at once.
bool can_recompute(const Graph& graph, int block);

/// Layers of one chunk that are of one kind and recompute alike.
struct Segment {
  LayerRun run;
  Recompute recompute = Recompute::None;
};

/// Whether the segment at `index` and the one before it are in one chain, along which the traffic
/// of weights and gradients overlaps with the neighbouring layer. The embedding and the head stand
/// alone.
bool continues_chain(const Graph& graph, const std::vector<Segment>& chunk, int index);

/// The segments of each chunk.
std::vector<std::vector<Segment>> segments_of(const Graph& graph, const std::vector<Chunk>& chunks);

/// Such as "interleaved×4", "2 ring", "3 over 8" and "full 12 + selective 68/80".
std::string schedule_text(const Layout& layout);
std::string context_text(const Layout& layout);
std::string zero_text(const Layout& layout);
std::string recompute_text(const Graph& graph, const Layout& layout);

}  // namespace tp_plan
