#pragma once

#include <vector>

#include "planner/layout.hpp"
#include "program/program.hpp"

namespace tp_plan {

/// What each stage does with the micro-batches, in order, with its sends and receives. Both ends
/// of all messages follow one order, so nothing deadlocks even if they block. Where
/// neighbouring chunks share a stage, there is only the receive.
std::vector<std::vector<ScheduledTask>> pipeline_schedule(const Layout& layout,
                                                          Overlap overlap = {});

/// The most forward passes, each of one chunk and one micro-batch, that a stage has run without
/// their backward pass. It holds the activations of that many. The further forward pass of a
/// schedule with pairs does not count, as its partner frees a layer for each that it adds.
int forwards_in_flight(const Layout& layout, int stage);

/// So many of the layout's micro-batches hold as much memory at once as all of them do.
int micro_batches_to_peak(const Layout& layout);

/// The most backward passes that a stage has run whose weight gradients are still deferred.
int weight_gradients_in_flight(const Layout& layout, int stage);

}  // namespace tp_plan
