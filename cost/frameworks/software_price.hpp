#pragma once

#include "cost/frameworks/target.hpp"
#include "cost/hardware/cluster.hpp"
#include "cost/signature.hpp"

// How a target's coefficients change the price of one instruction.

namespace tp_plan {

/// The factor on all times: the more devices there are, the slower is the slowest of them.
double jitter_factor(const Target& target, int devices);

/// How long the host takes to issue the instruction.
double launch_seconds(const Signature& signature, const Target& target);

/// The factor on the links' own time, for communication with this purpose.
double exchange_slowdown(Purpose purpose, const Target& target);

/// The share of communication with this purpose that delays the compute it overlaps with.
/// `in_pieces` is for tp collectives that are cut into pieces and overlapped with their GEMMs.
double exposed_share(Purpose purpose, bool in_pieces, const Target& target);

/// Whether the instruction's price covers only its exposed part, with the overlap already deducted.
bool is_discounted(const Usage& usage);

}  // namespace tp_plan
