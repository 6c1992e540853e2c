#pragma once

#include <string>

#include "backend/checkpoint/safetensors.hpp"
#include "backend/launch/placement.hpp"
#include "commands/common/tensor_comparison.hpp"
#include "core/reporter.hpp"
#include "planner/lowering/emitter.hpp"

namespace tp_plan {

/// Trains for two steps with clipping. Gives the first step's loss, output, gradients and gradient
/// norm, and the loss after the update.
HostTensors results_of(const Program& program, const ExecutionContext& context = {});

/// Compares those results with the results of the unsharded model on one CPU rank, without offload
/// and with a whole loss.
Verification verify_against_unsharded(Plan plan, const LoweringOptions& options = {},
                                      const ExecutionContext& context = {},
                                      const Reporter& reporter = {});

/// Replaces ReLU, clipping and top-k routing with smooth functions, and lets indexers choose all
/// keys. In 16 bits, a sharded run may round a value to the other side of such a threshold, which
/// would change whole gradients.
void smooth_out(Plan& plan);

struct VerifiedPlan {
  Plan shrunken;
  Verification verification;
  bool on_gpus = false;
  bool shared_gpu = false;
};

/// The same for a plan of any size, on a shrunken model.
VerifiedPlan verify_plan(const Plan& plan, DType dtype = DType::Fp32, ExecutionContext context = {},
                         const Reporter& reporter = {});

Json verification_document(const Verification& verification);

std::string verification_text(const Plan& plan, const VerifiedPlan& verified);

}  // namespace tp_plan
