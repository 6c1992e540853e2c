#include "planner/weight_storage.hpp"

#include <fmt/format.h>

#include "core/arithmetic.hpp"
#include "models/huggingface/quantisation.hpp"
#include "planner/architecture_rules.hpp"

namespace tp_plan {
namespace {

bool is_layer_matrix(const Graph& graph, const Tensor& tensor) {
  return !tensor.is_adapter && is_hidden_matrix(graph, tensor);
}

/// The number of shards along each dimension of a parameter.
Shape shard_counts(const Plan& plan, int index) {
  const Tensor& tensor = plan.graph.tensors[index];
  Shape counts = Shape::filled(tensor.dims.size(), 1);
  const Mesh mesh = plan.layout.mesh();
  for (int dim = 0; dim < counts.size(); ++dim)
    counts[dim] = mesh.size_of(axes_with(plan.tensor_shardings[index].sharding, split_on(dim)));
  if (tensor.of_experts) counts[plan.graph.expert_inner_dim(index)] = plan.layout.expert_tp;
  return counts;
}

/// The blocks in which a stored matrix shares its scales; nothing if it is not packed.
std::optional<Quantisation> scale_blocks(const Plan& plan, const Tensor& tensor) {
  if (!replaces_checkpoint(plan.graph, plan.workload))
    return tensor.frozen ? tensor.quantised : std::nullopt;
  if (!is_layer_matrix(plan.graph, tensor)) return std::nullopt;
  return Quantisation{.method = "", .block_columns = info_of(plan.workload.precision()).block_size};
}

/// A framework that trains a quantised checkpoint holds all of it in the dtype, frozen indexers
/// too.
bool widens_indexers(const Graph& graph, const Workload& workload, const Target& target) {
  const auto is_widened = [](const Tensor& tensor) { return tensor.quantised && !tensor.frozen; };
  return !workload.inference && !target.traits.own_backend &&
         std::ranges::count(graph.ops, OpKind::Indexer, &Operator::kind) > 0 &&
         std::ranges::any_of(graph.tensors, is_widened);
}

}  // namespace

bool runs_own_gpu_kernels(const Plan& plan) {
  return plan.target->traits.own_backend && plan.cluster.device.kind == DeviceKind::Gpu;
}

bool is_hidden_matrix(const Graph& graph, const Tensor& tensor) {
  if (tensor.role != TensorRole::Parameter || tensor.dims.size() < (tensor.of_experts ? 3 : 2))
    return false;
  if (tensor.is_adapter) return true;
  const Operator& op = graph.ops[tensor.uses[0].op];
  const int input = tensor.uses[0].input;
  const bool multiplies = input >= op.rule.first_matrix && input <= op.rule.last_matrix;
  return multiplies && !graph.is_router(op) &&
         (graph.blocks.size() == 1 || op.block != graph.loss().block);
}

std::optional<DType> imposed_dtype(const Graph& graph, const Workload& workload) {
  if (workload.quantised && workload.inference && has_matrices_in(graph, *workload.quantised))
    return std::nullopt;
  return workload.quantised;
}

bool replaces_checkpoint(const Graph& graph, const Workload& workload) {
  return workload.inference && is_block_scaled(workload.precision()) &&
         imposed_dtype(graph, workload);
}

WeightStorage weight_storage(const Graph& graph, const Workload& workload, Platform platform,
                             int tensor) {
  const Tensor& weight = graph.tensors[tensor];
  const auto if_computed = [&](std::optional<DType> dtype) {
    return dtype && platform.cluster.device.computes_in(*dtype) ? dtype : std::nullopt;
  };
  const std::optional<DType> imposed = imposed_dtype(graph, workload);
  if (weight.of_experts && !platform.target.traits.packs_experts && weight.quantised &&
      weight.quantised->method == "bitsandbytes")
    return {};
  if (weight.quantised && weight.frozen && !replaces_checkpoint(graph, workload) &&
      !widens_indexers(graph, workload, platform.target))
    return {static_cast<float>(weight.quantised->bits),
            if_computed(imposed ? imposed : weight.quantised->products)};
  if (!imposed || !is_layer_matrix(graph, weight)) return {};
  // Trainers keep weights in 16 bits, and cast them for each GEMM, since the backward pass reads
  // them along their other side.
  return {workload.inference ? info_of(*imposed).stored_bits() : 0.0F, if_computed(imposed)};
}

std::int64_t tower_bytes(const Plan& plan) {
  const Layout& layout = plan.layout;
  const std::int64_t ranks =
      std::int64_t{layout.tp()} * (layout.zero == 3 ? layout.zero_group().size : 1);
  return ceil_div(plan.graph.tower_parameters, ranks) * bytes_per_element(plan.workload.dtype);
}

std::int64_t loading_bytes(const Plan& plan) {
  if (!plan.target->traits.loads_packed_whole) return 0;
  const Graph& graph = plan.graph;
  double bits = 0;
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    if (!tensor.quantised) continue;
    bits += static_cast<double>(element_count(graph.shape_of(tensor.dims))) *
            graph.layer_count(tensor.block) * weight_storage(plan, index).packed_bits;
  }
  return static_cast<std::int64_t>(bits / 8);
}

std::optional<std::string> packing_method(const Plan& plan) {
  if (replaces_checkpoint(plan.graph, plan.workload)) return std::nullopt;
  for (const Tensor& tensor : plan.graph.tensors) {
    if (tensor.quantised && tensor.frozen) return tensor.quantised->method;
  }
  return std::nullopt;
}

std::string cut_scale_block(const Plan& plan) {
  const Graph& graph = plan.graph;
  if (!listed_type(graph, plan.target->rules.families_with_cut_blocks).empty()) return "";
  for (int index = 0; index < length(graph.tensors); ++index) {
    const Tensor& tensor = graph.tensors[index];
    const std::optional<Quantisation> packing = scale_blocks(plan, tensor);
    if (!packing) continue;
    const Operator& op = graph.ops[tensor.uses[0].op];
    const Dims& factors = op.rule.inputs[tensor.uses[0].input];
    const Shape shape = graph.shape_of(tensor.dims);
    const Shape counts = shard_counts(plan, index);
    const auto is_column = [&](int dim) {
      return dim + 1 == shape.size() || (op.kind == OpKind::Linear &&
                                         op.rule.factors[factors[dim]].kind == FactorKind::Reduced);
    };
    for (int dim = 0; dim < shape.size(); ++dim) {
      std::int64_t width = shape[dim];
      for (int inner = dim + 1; inner < shape.size() && is_column(inner) == is_column(dim); ++inner)
        width *= shape[inner];
      const std::int64_t block = is_column(dim) ? packing->block_columns : packing->block_rows;
      const std::int64_t unit = width / shape[dim];
      if (counts[dim] == 1 || unit % block == 0 ||
          (shape[dim] % counts[dim] == 0 && width / counts[dim] % block == 0))
        continue;
      return fmt::format("{} has {} features in {} shards, which are no whole blocks of {}",
                         graph.full_name(index), width, counts[dim], block);
    }
  }
  return "";
}

}  // namespace tp_plan
