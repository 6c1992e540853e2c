#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "models/transformer.hpp"
#include "planner/plan.hpp"

// A plan's choices, in the terms that other frameworks use.

namespace tp_plan {

/// How many of the config's layers each chunk has. The graph's further ones, such as those of
/// multi-token prediction, go with the head.
std::vector<int> config_layers(const Layout& layout, const TransformerSpec& spec);

/// The level of activation checkpointing that all layers share. Throws an Obstacle if they differ.
Recompute uniform_recompute(const Plan& plan);

/// A sentence that tells the user which dtype and sizes their own script must use.
std::string workload_step(const Plan& plan);

/// Whether a pipeline's ranks lie between those of its replicas.
bool has_pipelines_inside(const Layout& layout);

/// Throws an Obstacle unless tp splits the GEMMs of attention and the MLP as Megatron does: by
/// columns on the way in, and by rows on the way out.
void require_column_then_row(const Plan& plan);

/// Pins for those splits, such as down=row.
std::vector<std::string> column_then_row_pins(const Graph& graph);

/// Throws an Obstacle if the model has layers of multi-token prediction. `why` follows "which".
void check_no_mtp(const TransformerSpec& spec, std::string_view why);

/// Throws an Obstacle if a setting was pinned that the framework lacks. `plan` refuses such a pin,
/// but a plan file can be edited, or moved to other GPUs.
void check_pinned_settings(Platform platform, const Workload& workload);

void check_no_tp_overlap_on_amd(const Workload& workload, const DeviceSpec& device);

}  // namespace tp_plan
