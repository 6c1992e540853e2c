#include "models/huggingface/peft_layout.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";

/// PEFT wraps the module of experts once for each adapted parameter, and down_proj last.
CheckpointView expert_view(const Graph& graph, int adapter) {
  CheckpointView view = graph.checkpoint_view(adapter);
  const bool adapts_down =
      graph.ops[graph.tensors[adapter].uses[0].op].as<ExpertsAttributes>().adapts_down;
  for (const char* first : {".gate_up_proj.lora_", ".up_proj.lora_"})
    view.name = replace_all(view.name, first, adapts_down ? ".base_layer.lora_" : ".lora_");
  view.name = replace_all(view.name, ".down_proj.lora_", ".lora_");
  return view;
}

CheckpointView linear_view(const Graph& graph, int adapter) {
  const Tensor& own = graph.tensors[adapter];
  CheckpointView view = graph.checkpoint_view(adapter);
  const std::string adapted = own.name.substr(0, own.name.rfind(".lora_"));
  const auto base = std::ranges::find_if(graph.ops, [&](const Operator& op) {
    return op.kind == OpKind::Linear && op.block == own.block &&
           graph.tensors[op.output].name == adapted;
  });
  if (base == graph.ops.end()) return view;
  const Tensor& weight = graph.tensors[base->inputs[1]];
  const CheckpointView stored = graph.checkpoint_view(base->inputs[1]);
  const bool is_b = own.name.ends_with(".lora_b.weight");
  const std::string end = is_b ? ".lora_B.weight" : ".lora_A.weight";
  if (weight.block < 0 && base->block == graph.loss().block) view.name = "lm_head" + end;  // tied
  if (weight.block < 0 || stored.stored_shape.size() != 2 || stored.layer_stride != 0 ||
      !stored.name.ends_with(".weight"))
    return view;
  view.name = stored.name.substr(0, stored.name.rfind('.')) + end;
  if (!is_b) return view;

  // B's rows are in the order of the module's outputs. GPT-2 stores those as its weight's columns.
  const int features = own.dims.size() - 1;
  const std::int64_t rank = graph.dims[own.dims.back()].size;
  const bool is_transposed = stored.strides.back() != 1;
  const std::int64_t per_output = is_transposed ? 1 : stored.stored_shape[1];
  view.stored_shape = {stored.stored_shape[is_transposed ? 1 : 0], rank};
  view.offset = stored.offset / per_output * rank;
  for (int dim = 0; dim < features; ++dim)
    view.strides[dim] = stored.strides[dim] / per_output * rank;
  return view;
}

}  // namespace

std::map<std::string, CheckpointView> peft_views(const Graph& graph) {
  std::map<std::string, CheckpointView> views;
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (tensor.role != TensorRole::Parameter || tensor.frozen) continue;
    if (!tensor.is_adapter) return {};
    CheckpointView& view = views[graph.full_name(index)] =
        tensor.of_experts ? expert_view(graph, index) : linear_view(graph, index);
    view.name.insert(0, kPeftPrefix);
  }
  return views;
}

}  // namespace tp_plan
