#pragma once

#include <map>
#include <optional>
#include <string>

#include "planner/plan.hpp"

// A target's settings say what it switches on where it can. Whether it can depends on the layout,
// and the lowering and the exports both ask here, so that what is priced is what is launched.

namespace tp_plan {

/// How tokens reach their experts. A plain all-to-all stands in where the setting's library does
/// not take a group of that size.
Dispatcher dispatcher_of(const Plan& plan);

/// Whether a serving engine sends tokens to their experts by an all-to-all. That moves less than
/// gathering all tokens does once there are more ranks than a token has experts.
bool exchanges_tokens(const Plan& plan);

/// Whether the target can replay CUDA graphs under this level of activation checkpointing.
bool graphs_allow(Recompute level, const Graph& graph, const Target& target);

/// Whether the plan's layers, or its whole step, are replayed as CUDA graphs.
bool replays_graphs(const Plan& plan);

/// Whether the layers' matrices are kept and gathered in fp8, with no 16-bit copy.
bool has_fp8_weights(const Plan& plan);

/// Whether another framework runs tp's collectives beside their GEMMs.
bool overlaps_tp(const Plan& plan);

/// Whether, under sequence parallelism, GEMMs save only a shard of their input and gather it again.
/// torchtitan's do so only where they overlap. It can be asked before the plan has strategies.
bool regathers_inputs(const Plan& plan);

/// Whether the target overlaps tp's collectives unless it is told not to.
bool usually_overlaps_tp(Platform platform);

/// The precision of a job in `--dtype`. With the recipe mxfp8, fp8 stands for that type.
DType precision_under(const Target& target, DType precision);

/// Why a setting that the user has pinned cannot be launched on these GPUs, or in this type.
std::optional<WorkloadFault> setting_fault(Platform platform, const Workload& workload);

/// Why a setting that the user has pinned would not act under this layout. Empty if all would.
std::string pinned_setting_obstacle(const Graph& graph, Platform platform, const Workload& workload,
                                    const Layout& layout);

/// Why the framework's sharded optimizer cannot take this layout. Empty if it can.
std::string sharded_optimizer_obstacle(const Graph& graph, const Target& target,
                                       const Workload& workload, const Layout& layout);

/// The target's settings that act on this plan, with the values that are in effect.
std::map<std::string, std::string> settings_in_effect(const Plan& plan);

}  // namespace tp_plan
