#include "planner/lowering/twin_stages.hpp"

#include <algorithm>
#include <tuple>

#include "core/arithmetic.hpp"
#include "planner/lowering/boundaries.hpp"

namespace tp_plan {
namespace {

bool lower_alike(const Segment& one, const Segment& other) {
  const auto shape = [](const Segment& each) {
    return std::tuple(each.run.block, each.run.count, each.run.first_layer == 0, each.recompute);
  };
  return shape(one) == shape(other);
}

}  // namespace

bool ties_layers(const Graph& graph) {
  const auto is_of_layer = [&](Use use) {
    const int block = graph.ops[use.op].block;
    return block != graph.layers.front().block && block != graph.layers.back().block;
  };
  const auto is_alone = [&](const LayerRun& run) { return graph.layer_count(run.block) == 1; };
  const bool has_lone_ends = is_alone(graph.layers.front()) && is_alone(graph.layers.back());
  return std::ranges::any_of(graph.tensors, [&](const Tensor& tensor) {
    return tensor.is_shared || (tensor.role == TensorRole::Parameter && tensor.block < 0 &&
                                (!has_lone_ends || std::ranges::any_of(tensor.uses, is_of_layer)));
  });
}

std::optional<TwinStages> TwinStages::match(const Plan& plan,
                                            const std::vector<std::vector<Segment>>& chunks,
                                            const std::vector<int>& original,
                                            const std::vector<int>& twin) {
  const Layout& layout = plan.layout;
  const auto is_inner = [&](int chunk) {
    return chunk > 0 && chunk + 1 < length(chunks) &&
           layout.stage_of(chunk - 1) != layout.stage_of(chunk) &&
           layout.stage_of(chunk + 1) != layout.stage_of(chunk);
  };
  const auto are_alike = [&](int one, int other) {
    return is_inner(one) && is_inner(other) &&
           chunks[one - 1].back().run.block == chunks[other - 1].back().run.block &&
           std::ranges::equal(chunks[one], chunks[other], lower_alike);
  };
  if (!std::ranges::equal(original, twin, are_alike)) return std::nullopt;
  TwinStages twins(layout);
  for (int place = 0; place < length(original); ++place) {
    twins.chunks_[original[place]] = twin[place];
    for (int index = 0; index < length(chunks[twin[place]]); ++index) {
      const int from = chunks[original[place]][index].run.first_layer;
      const int to = chunks[twin[place]][index].run.first_layer;
      // An encoder and a decoder number their layers each from 0.
      if (twins.first_layers_.try_emplace(from, to).first->second != to) return std::nullopt;
    }
  }
  return twins;
}

void TwinStages::readdress(const Task& task, Transfer& transfer) const {
  for (std::optional<Message>* message : {&transfer.send, &transfer.receive}) {
    if (!*message || (*message)->peer.period == 0) continue;  // it stays within the stage
    (*message)->peer = layout_->peer_in_stage(
        layout_->stage_of(task.chunk), layout_->stage_of(partner_chunk(task.phase, task.chunk)));
    (*message)->tag = message_tag(task.phase, task.chunk);
  }
}

StageProgram TwinStages::copy(StageProgram original) const {
  for (Task& task : original.tasks) {
    if (task.phase != Phase::Prepare && task.phase < Phase::Reduce)
      task.chunk = chunks_.at(task.chunk);
    for (Loop& loop : task.loops) {
      if (!loop.block.empty()) loop.first_layer = first_layers_.at(loop.first_layer);
      for (Instruction& instruction : loop.instructions) {
        if (auto* const transfer = std::get_if<Transfer>(&instruction.action))
          readdress(task, *transfer);
      }
    }
  }
  for (BucketEntry& bucket : original.buckets) {
    for (ParameterEntry& parameter : bucket.parameters)
      parameter.first_layer = first_layers_.at(parameter.first_layer);
  }
  return original;
}

}  // namespace tp_plan
