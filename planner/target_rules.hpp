#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cost/frameworks/target.hpp"
#include "planner/plan.hpp"

// Which layouts a target other than `native` can express. Functions that return a string give the
// reason for a refusal, or an empty string.

namespace tp_plan {

/// Whether one of the target's lists of rules has the word. `native` allows everything.
bool target_allows(const Target& target, std::vector<std::string> LayoutRules::* list,
                   std::string_view word);

/// Why the target refuses the layout's degrees, ZeRO stage or micro-batches; empty if it does not.
std::string target_obstacle(const Graph& graph, const Target& target, const Workload& workload,
                            const Layout& layout);

/// The same for a setting of sequence parallelism.
std::string sequence_parallel_obstacle(const Graph& graph, const Workload& workload,
                                       const Layout& layout, bool on);

/// The same for how cp, ep and expert-tp lie among the other ranks, in a layout that is complete.
std::string mesh_obstacle(const Graph& graph, const Target& target, const Layout& layout);

/// All of the above and the lists of choices, for a layout that lacks only its schedule and chunks.
std::string layout_obstacle(const Graph& graph, Platform platform, const Workload& workload,
                            const Layout& layout, bool sequence_parallel);

/// Checks every rule of the plan's target. A plan that breaks none can be exported.
std::string target_refusal(const Plan& plan);

/// If the target has several programs that each take different layouts, the program for this kind
/// of layout.
SharedTarget program_for_layout(const SharedTarget& target, const Cluster& cluster,
                                bool has_pipeline_or_sequence_parallel);

/// Whether the target puts each pipeline's ranks side by side in this layout.
bool orders_pipelines_inside(const Target& target, const Layout& layout);

/// What the target's selective activation checkpointing recomputes in this model.
SelectiveKind selective_kind(const Graph& graph, const Traits& traits);

/// The method by which weights that are not trained are quantised; empty if none are.
std::string frozen_quantisation(const Graph& graph);

/// The GPUs of one machine, which an NVLink domain may exceed.
int host_size(const Cluster& cluster);
/// Those of them that the cluster uses.
int ranks_on_host(const Cluster& cluster);

/// The GPUs of an engine that work together: a replica, or all replicas if they share experts.
int server_size(const Graph& graph, const Layout& layout);

/// The number of layers in each chunk, without the embedding and the head.
std::vector<int> decoder_layers(const Layout& layout);

/// Whether the target can divide the layers into this many chunks.
bool target_takes_chunks(const Graph& graph, const Target& target, int chunks);

/// One tp axis, or where tp does not divide the KV heads a second that splits their groups.
std::vector<int> conventional_mesh(const Graph& graph, const Target& target, int tp);

/// The layers of each chunk, as the target deals them out.
std::vector<int> conventional_chunks(const Graph& graph, int chunks, const Traits& traits);

/// Whether the target can checkpoint just the first layers of each chunk, as many in each.
bool recomputes_first_layers(const Graph& graph, const Target& target);

}  // namespace tp_plan
