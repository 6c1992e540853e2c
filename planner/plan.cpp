#include "planner/plan.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/arithmetic.hpp"
#include "cost/frameworks/target.hpp"
#include "models/huggingface/quantisation.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

/// Keeps every byte count of a Program far from the limit of 64 bits.
constexpr double kMaxLiveElements = 1e17;

WorkloadFault missing_type(DType dtype, const DeviceSpec& device) {
  std::vector<std::string> types = plannable_dtype_names();
  std::erase_if(types, [&](const std::string& name) {
    return !device.computes_in(enum_from<DType>(name).value());
  });
  return {"dtype", fmt::format("{} cannot be planned on {}", name_of(dtype), device.name),
          "use a type that the device has a peak for: " + join(types)};
}

/// What is wrong with the lengths and the batch, whatever the model.
std::optional<WorkloadFault> size_fault(const Workload& workload) {
  if (workload.seq_len > kMaxSeqLen)
    return WorkloadFault{"input_len",
                         fmt::format("with the output, it makes {} tokens", workload.seq_len + 1),
                         fmt::format("use at most {}", kMaxSeqLen)};
  if (workload.mean_len > workload.seq_len)
    return WorkloadFault{"mean_len",
                         fmt::format("is more than the {} tokens of a sequence", workload.seq_len),
                         "raise --seq-len, to which longer samples are cut"};
  if (workload.has_reference && workload.global_batch % 2 != 0)
    return WorkloadFault{"global_batch",
                         "is odd, but each pair of a chosen and a rejected answer is two sequences",
                         fmt::format("use {}", workload.global_batch + 1)};
  return std::nullopt;
}

}  // namespace

const Inference& inference_of(const Workload& workload) {
  if (!workload.inference) fail_invariant("a workload of training where inference is meant");
  return *workload.inference;
}

DType usual_dtype(const DeviceSpec& device) {
  for (const DType narrow : {DType::Bf16, DType::Fp16}) {
    if (device.kind == DeviceKind::Gpu && device.peak_flops[ordinal(narrow)] > 0) return narrow;
  }
  return DType::Fp32;
}

int Plan::replica_batch() const {
  return static_cast<int>(ceil_div(workload.global_batch, layout.dp));
}

int Plan::micro_batch() const {
  if (workload.inference) return static_cast<int>(graph.dims[kSeqDim].size);
  return static_cast<int>(ceil_div(graph.dims[kBatchDim].size, layout.dp));
}

bool Plan::sequence_parallel() const {
  for (int op = 0; op < length(graph.ops); ++op) {
    if (graph.ops[op].is_norm() &&
        splits_tokens(*this, factor_dims(graph.ops[op].rule), strategies[op])) {
      return true;
    }
  }
  return false;
}

Plan empty_plan(Graph graph, Cluster cluster, SharedTarget target, const Workload& workload,
                Layout layout) {
  graph.dims[kBatchDim].size = workload.global_batch / layout.micro_batches;
  graph.dims[kSeqDim].size = workload.seq_len;
  if (workload.inference) {
    graph.dims[kBatchDim].size = layout.dp;
    graph.dims[kSeqDim].size =
        ceil_div(ceil_div(workload.global_batch, layout.dp), layout.micro_batches);
  }
  if (const Traits& traits = target->traits; graph.loss().kind == OpKind::CrossEntropy) {
    std::int64_t& vocabulary = graph.dims[graph.tensors[graph.loss().inputs[0]].dims.back()].size;
    vocabulary = round_up(vocabulary, std::int64_t{traits.vocabulary_multiple} *
                                          (traits.pads_each_shard ? layout.tp() : 1));
  }
  if (layout.chunks.empty()) layout.chunks = {{total_layers(graph)}};
  return {std::move(graph), std::move(cluster), std::move(target), workload, std::move(layout)};
}

Plan with_layout(Plan plan, Cluster cluster, const Workload& workload, Layout layout) {
  if (plan.target->rules.any_layout) {
    layout.pipelines_inside = layout.pipelines_inside && !plan.graph.has_experts();
  } else if (!plan.target->rules.either_order) {
    layout.pipelines_inside = orders_pipelines_inside(plan.target, layout);
  }
  Plan moved = empty_plan(std::move(plan.graph), std::move(cluster), plan.target, workload,
                          std::move(layout));
  const auto move = [&](Sharding& sharding, const Dims& dims) {
    sharding = data_placements(moved.layout, dims) +
               sharding.slice(plan.layout.first_tp_axis(), sharding.size());
  };
  const Graph& graph = moved.graph;
  moved.strategies = std::move(plan.strategies);
  moved.tensor_shardings = std::move(plan.tensor_shardings);
  moved.headroom = plan.headroom;
  moved.max_token_s = plan.max_token_s;
  moved.offered_devices = plan.offered_devices;
  for (int op = 0; op < length(graph.ops); ++op)
    move(moved.strategies[op], factor_dims(graph.ops[op].rule));
  for (int index = 0; index < length(graph.tensors); ++index) {
    if (graph.tensors[index].has_sharding())
      move(moved.tensor_shardings[index].sharding, graph.tensors[index].dims);
  }
  return moved;
}

std::optional<WorkloadFault> platform_fault(const Graph& graph, Platform platform,
                                            const Workload& workload) {
  const DeviceSpec& device = platform.cluster.device;
  const Target& target = platform.target;
  if (device.is_amd() && target.rules.nvidia_only)
    return WorkloadFault{
        "target",
        fmt::format("{} runs only on NVIDIA's GPUs, and the {} is AMD's",
                    target.traits.own_backend ? "native, tp-plan's own backend," : target.name,
                    device.name),
        workload.inference
            ? "plan for --target vllm, and export that"
            : "plan for --target torchtitan, megatron or deepspeed, and export that"};
  const DType precision = workload.precision();
  if (device.computes_in(precision) || target.traits.widens_weights ||
      has_matrices_in(graph, precision))
    return std::nullopt;
  WorkloadFault fault = missing_type(precision, device);
  if (!device.is_amd())
    fault.remedy += "; or --target vllm, which keeps the weights in it and multiplies in bf16";
  return fault;
}

std::optional<WorkloadFault> workload_fault(const Graph& graph, const Cluster& cluster,
                                            const Workload& workload) {
  for (const DType dtype : {workload.precision(), workload.dtype}) {
    // Whether an engine can widen such weights is for `platform_fault` to say.
    const bool may_widen = workload.inference && is_block_scaled(dtype);
    if (cluster.device.computes_in(dtype) || may_widen) continue;
    // A quantised type needs bf16 beside it, and is what the user asked for.
    return missing_type(
        cluster.device.computes_in(workload.precision()) ? dtype : workload.precision(),
        cluster.device);
  }
  if (auto fault = size_fault(workload)) return fault;
  double elements = 0;
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (tensor.holds_ids() && tensor.input_kind == InputKind::Positions &&
        workload.seq_len > graph.id_range(index)) {
      if (workload.inference)
        return WorkloadFault{
            "input_len",
            fmt::format("with the output, it needs {} positions, but {} has learned {}",
                        workload.seq_len, graph.name, graph.id_range(index)),
            fmt::format("make the two lengths add up to {} or less", graph.id_range(index) + 1)};
      return WorkloadFault{"seq_len",
                           fmt::format("{} is more than the {} positions that {} has learned",
                                       workload.seq_len, graph.id_range(index), graph.name),
                           fmt::format("use {} or less", graph.id_range(index))};
    }
    if (tensor.holds_ids() && tensor.input_kind == InputKind::NextTokens && workload.seq_len < 2 &&
        !workload.inference) {
      return WorkloadFault{"seq_len", "one token has no next token to predict", "use 2 or more"};
    }
    double size = graph.layer_count(tensor.block);
    for (const int dim : tensor.dims) {
      const std::int64_t stated = dim == kSeqDim ? workload.seq_len : graph.dims[dim].size;
      size *= static_cast<double>(dim == kBatchDim ? workload.global_batch : stated);
    }
    elements += size;
  }
  if (elements <= kMaxLiveElements) return std::nullopt;
  return WorkloadFault{workload.inference ? "batch" : "global_batch",
                       fmt::format("one step would hold {:.2g} elements", elements),
                       "use a smaller batch or a shorter sequence"};
}

bool splits_tokens(const Plan& plan, const Dims& dims, const Sharding& sharding) {
  return std::any_of(
      sharding.begin() + plan.layout.first_tp_axis(), sharding.end(), [&](Placement placement) {
        return placement.kind == PlacementKind::Split && dims[placement.dim] == kSeqDim;
      });
}

Sharding data_placements(const Layout& layout, const Dims& dims) {
  Sharding sharding;
  for (const auto& [size, dim] : {std::pair{layout.dp, kBatchDim}, std::pair{layout.cp, kSeqDim}}) {
    if (size > 1)
      sharding.push_back(dims.contains(dim) ? split_on(dims.index_of(dim))
                                            : Placement{PlacementKind::Replicated});
  }
  return sharding;
}

std::string offload_text(const Workload& workload) {
  std::vector<std::string> parts;
  if (workload.offload != Offload::None) parts.emplace_back(name_of(workload.offload));
  if (workload.offload_activations) parts.emplace_back("activations");
  return join(parts, "+");
}

std::string describe_layout(const Plan& plan) {
  const Layout& layout = plan.layout;
  std::string text = fmt::format("dp={} tp={}", layout.dp, layout.tp());
  if (layout.tp_axes.size() > 1) text += fmt::format(" ({})", fmt::join(layout.tp_axes, "×"));
  if (layout.cp > 1) text += " cp=" + context_text(layout);
  if (plan.graph.has_experts()) text += fmt::format(" ep={}", layout.ep);
  if (layout.expert_tp > 1) text += fmt::format(" expert-tp={}", layout.expert_tp);
  if (plan.workload.inference)
    return text + fmt::format("{} batch={}", layout.pp > 1 ? fmt::format(" pp={}", layout.pp) : "",
                              plan.workload.global_batch);
  if (layout.pp > 1) text += fmt::format(" pp={} {}", layout.pp, schedule_text(layout));
  text += fmt::format(" micro-batch={}", plan.micro_batch());
  if (layout.tp() > 1) text += plan.sequence_parallel() ? " sp=on" : " sp=off";
  if (layout.zero > 0) text += " zero=" + zero_text(layout);
  if (layout.recompute() != Recompute::None)
    text += " recompute=" + recompute_text(plan.graph, layout);
  if (const std::string offload = offload_text(plan.workload); !offload.empty())
    text += " offload=" + offload;
  if (plan.workload.chunked_loss) text += " loss=chunked";
  return text;
}

}  // namespace tp_plan
