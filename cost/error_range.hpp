#pragma once

#include <cstdint>

#include "cost/frameworks/target.hpp"

namespace tp_plan {

/// The share of measured runs that an ErrorRange covers.
constexpr double kRangeCoverage = 0.8;

/// The times that are predicted about equally well. The last three are those under a load.
enum class JobKind : std::uint8_t { Dense, Experts, Inference, Token, FirstToken, Throughput };
constexpr auto enum_names(JobKind) {
  return name_list("dense", "experts", "infer", "token", "first_token", "throughput");
}

/// What a prediction is based on, and its relative error: 0.1 means within 10%.
struct ErrorRange {
  Basis basis = Basis::Datasheet;
  double time = 0;
  double memory = 0;  // relative to the memory that is estimated rather than counted
};

/// The relative error that comes on top of the usual one for the kind of job, where the GPU, the
/// target or the network has not been measured. `exposed_share` is the part of the step in which
/// devices wait for communication.
double added_doubt(Platform platform, double exposed_share);

/// The range for this cluster and target, from the errors on sources that the fit left out.
ErrorRange error_range(Platform platform, JobKind kind, double exposed_share = 0);

}  // namespace tp_plan
