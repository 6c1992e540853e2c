#include "planner/lowering/passes/fuse_kernels.hpp"

#include <algorithm>
#include <string>

#include "planner/lowering/fp8_products.hpp"
#include "planner/lowering/passes/fusion/rewrites.hpp"
#include "planner/weight_storage.hpp"
#include "program/text.hpp"

namespace tp_plan {

void fuse_kernels(const std::vector<Loop*>& loops, int first_buffer, const Block& block,
                  ProgramRecorder& emitter) {
  if (!runs_own_gpu_kernels(emitter.plan)) return;
  const auto text = [&] {
    std::string all;
    for (const Loop* loop : loops) all += loop->instructions.empty() ? "" : to_text(*loop);
    return all;
  };
  const auto scores_classes = [&](int op) {
    return emitter.graph.ops[op].kind == OpKind::CrossEntropy;
  };
  run_pass(LoweringPass::FuseKernels, emitter.options.observer, text, [&] {
    if (emitter.options.fuses_kernels) {
      LayerCode code(loops, first_buffer, block, emitter);
      fuse_additions(code);
      rotate_in_place(code);
      join_projections(code);
      join_rotations(code);
      if (std::ranges::any_of(block.ops, scores_classes)) pad_logits(code);
    }
    for (Loop* loop : loops) complete_fp8_products(*loop, emitter);
  });
}

}  // namespace tp_plan
