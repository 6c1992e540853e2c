#pragma once

#include "planner/lowering/recording_sink.hpp"

namespace tp_plan {

/// Turns an all-gather before products, and a reduce-scatter after one, into a ring of messages
/// between the products' pieces, wherever that is priced lower.
void overlap_with_products(Loop& loop, RecordingSink& sink);

}  // namespace tp_plan
