#include "tp_plan/coordinator.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iostream>

#include "backend/launch/modules.hpp"
#include "commands/common/local_cluster.hpp"
#include "commands/common/shared_world.hpp"
#include "coordinator/distributions.hpp"
#include "coordinator/execution.hpp"
#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

std::shared_ptr<ProcessWorld> world_for(const ProcessGroup& group,
                                        const CoordinatorOptions& options) {
  if (group.ranks) {
    if (*group.ranks >= 1 && *group.ranks <= kMaxThreadRanks)
      return std::make_shared<ProcessWorld>();
    throw InputError(fmt::format("a process group cannot have {} ranks", *group.ranks),
                     fmt::format("give from 1 to {}", kMaxThreadRanks));
  }
  if (!(options.timeout_s > 0))
    throw InputError(fmt::format("timeout_s: cannot be {}", options.timeout_s), "give seconds");
  if (std::shared_ptr<ProcessWorld> world = launched_world(options.timeout_s)) return world;
  throw InputError("an MPI process group needs a launcher, and none started this process",
                   "start it with mpirun or srun, or use ProcessGroup::threads or ::nccl");
}

std::vector<int> grid_for(int ranks, std::vector<int> grid) {
  if (grid.empty()) {
    const std::vector<int> sizes = divisors(ranks);
    grid = {sizes[(sizes.size() - 1) / 2], sizes[sizes.size() / 2]};
  }
  if (grid.size() > 2 || std::ranges::min(grid) < 1 ||
      std::int64_t{grid.front()} * (grid.size() > 1 ? grid.back() : 1) != ranks)
    throw InputError(fmt::format("grid: cannot be {}", fmt::join(grid, "×")),
                     fmt::format("give one or two sizes whose product is the {} ranks", ranks));
  std::erase(grid, 1);
  return grid;
}

Cluster cluster_for(int ranks, const std::string& name, const ExecutionContext& context,
                    const Reporter& reporter) {
  if (context.gpus != nullptr && context.world->processes() == nullptr &&
      ranks > context.gpus->count())
    throw RunError(
        fmt::format("the process group has {} GPUs, but this machine has {}\n  use "
                    "fewer, or span hosts with ProcessGroup::mpi_with_nccl",
                    ranks, context.gpus->count()));
  const std::string here = context.gpus != nullptr ? "local" : fmt::format("cpu:{}", ranks);
  Cluster cluster = find_cluster(name.empty() ? here : name, *context.world, reporter);
  if (name.empty()) cluster.devices = ranks;
  if (!cluster.groups.empty())
    throw InputError(fmt::format("cluster '{}': has several kinds of GPU", name), "name one kind");
  if (cluster.devices != ranks)
    throw InputError(fmt::format("cluster '{}': has {} devices", name, cluster.devices),
                     fmt::format("name one of {}, as the process group has", ranks));
  if (context.gpus != nullptr && cluster.device.kind == DeviceKind::Cpu)
    throw InputError(fmt::format("cluster '{}': has CPU ranks, but the process group GPUs", name),
                     "name a cluster of GPUs, or none");
  return cluster;
}

DType dtype_for(const std::string& word, const DeviceSpec& device) {
  const std::vector<std::string> known = runnable_dtype_names();
  if (std::ranges::count(known, lower_case(word)) == 0)
    throw InputError(fmt::format("dtype: cannot be '{}'", word), suggest(word, known));
  const DType dtype = enum_from<DType>(word).value();
  if (device.peak_flops[ordinal(dtype)] > 0) return dtype;
  throw InputError(fmt::format("dtype: {} has no {}", device.name, word), "use fp32");
}

std::shared_ptr<const Setting> setting_for(const ProcessGroup& group,
                                           const CoordinatorOptions& options, ProcessWorld& world) {
  auto setting = std::make_shared<Setting>();
  setting->reporter.note = options.note ? options.note : [&world](const std::string& note) {
    if (world.index() == 0) std::cerr << "note: " + note + '\n';
  };
  world.together("to make a coordinator", [&] {
    const int ranks = group.ranks.value_or(world.count());
    Plan& plan = setting->plan;
    plan.layout.tp_axes = grid_for(ranks, options.grid);
    setting->context =
        group.on_gpus ? gpu_context(open_cuda_module(), world) : ExecutionContext{&world};
    plan.cluster = cluster_for(ranks, options.cluster, setting->context, setting->reporter);
    plan.workload.dtype = dtype_for(options.dtype, plan.cluster.device);
  });
  return setting;
}

const DistributedTensor& tensor_called(const std::string& name, const NamedTensors& tensors,
                                       const std::string& doing, const char* what) {
  if (const auto found = tensors.find(name); found != tensors.end()) return found->second;
  std::vector<std::string> known;
  for (const auto& entry : tensors) known.push_back(entry.first);
  throw InputError(fmt::format("{}: there is no {} '{}'", doing, what, name),
                   known.empty() ? "enter it under that name" : suggest(name, known));
}

void add_to(OperationStatistics& total, const OperationStatistics& more) {
  total.operations += more.operations;
  total.partitions += more.partitions;
  total.time_s += more.time_s;
  total.compute_s += more.compute_s;
  total.communication_s += more.communication_s;
  total.bytes_moved += more.bytes_moved;
  std::ranges::transform(total.memory_bytes, more.memory_bytes, total.memory_bytes.begin(),
                         std::ranges::max);
}

}  // namespace

struct Coordinator::State {
  State(const ProcessGroup& group, const CoordinatorOptions& options)
      : world(world_for(group, options)),
        setting(setting_for(group, options, *world)),
        mesh(setting->plan.layout.mesh()),
        execution(setting->context, mesh) {}

  /// Runs the work so that an exception in one process is thrown in all of them.
  Execution::Outcome run(const LoweredOperation& operation, const NamedTensors& tensors,
                         const NamedTensors* gradients) {
    const std::string doing =
        fmt::format("{}operation '{}'", gradients != nullptr ? "backward of " : "", operation.id);
    Execution::Outcome outcome;
    world->together("to end " + doing, [&] {
      if (operation.setting.lock() != setting)
        throw InputError(doing + ": was made by another coordinator", "make it with this one");
      if (gradients != nullptr && !operation.backward)
        throw InputError(doing + ": a custom pattern has no gradient",
                         "use a custom operator, or a built-in combination");
      const BoundProgram& bound = gradients != nullptr ? *operation.backward : operation.forward;
      std::vector<const DistributedTensor*> inputs;
      inputs.reserve(bound.inputs.size());
      for (const OperandBinding& input : bound.inputs)
        inputs.push_back(&tensor_called(input.tensor.name, input.is_gradient ? *gradients : tensors,
                                        doing, input.is_gradient ? "gradient of" : "tensor"));
      for (const OperandBinding& output : bound.outputs) {
        if (output.is_gradient && gradients->contains(output.tensor.name))
          execution.check(gradients->at(output.tensor.name), output.tensor, doing);
      }
      outcome = operation.pattern ? execution.run_pattern(operation, *inputs[0])
                                  : execution.run(bound, inputs, doing);
    });
    add_to(total, outcome.statistics);
    return outcome;
  }

  [[nodiscard]] std::shared_ptr<const LoweredOperation> own(LoweredOperation lowered) const {
    lowered.setting = setting;
    return std::make_shared<const LoweredOperation>(std::move(lowered));
  }

  std::shared_ptr<ProcessWorld> world;
  std::shared_ptr<const Setting> setting;
  Mesh mesh;
  Execution execution;
  OperationStatistics total;
};

Coordinator::Coordinator(const ProcessGroup& group, const CoordinatorOptions& options)
    : state_(std::make_unique<State>(group, options)) {
  reset_statistics();
}

Coordinator::~Coordinator() = default;

int Coordinator::ranks() const { return state_->mesh.size(); }
std::vector<int> Coordinator::local_ranks() const { return state_->execution.local_ranks(); }
std::vector<int> Coordinator::grid() const { return state_->setting->plan.layout.tp_axes; }

Distribution Coordinator::distribute(const std::string& name, const std::vector<Extent>& dims,
                                     const Partitioning& how) const {
  return distribution_of(name, dims, sharding_for(name, dims, how, state_->mesh), state_->mesh);
}

DistributedTensor Coordinator::zeros(const Distribution& distribution) const {
  return state_->execution.zeros(
      distribute(distribution.name, distribution.dims, Partitioning::along(distribution.sharding)));
}

DistributedTensor Coordinator::partition(const DenseTensor& tensor, const Partitioning& how) const {
  const Mesh& mesh = state_->mesh;
  const Distribution distribution = distribute(tensor.name, tensor.dims, how);
  const TensorLayout layout = layout_of(distribution, mesh);
  if (std::ssize(tensor.values) != element_count(layout.shape))
    throw InputError(
        fmt::format("tensor '{}': has {} values", tensor.name, tensor.values.size()),
        fmt::format("give {}, for {}", element_count(layout.shape), fmt::join(layout.shape, "×")));
  DistributedTensor distributed = zeros(distribution);
  const Group terms = mesh.group(axes_with(layout.sharding, {PlacementKind::Partial}));
  for (LocalPartition& own : distributed.local) {
    if (terms.position(own.rank) == 0)
      own.values =
          values_within(tensor.values, whole_box(layout.shape), local_box(layout, mesh, own.rank));
  }
  return distributed;
}

DenseTensor Coordinator::whole(const DistributedTensor& tensor) {
  Plan in_fp32 = state_->setting->plan;
  in_fp32.workload.dtype = DType::Fp32;
  DenseTensor dense{tensor.name, tensor.dims, {}};
  state_->world->together("to gather " + tensor.name, [&] {
    const LoweredOperation gathering = lower_combination(
        tensor.name, tensor, Combination::repartition(Split::Replicated), in_fp32);
    dense.values = std::move(state_->execution.run(gathering.forward, {&tensor}, "gathering")
                                 .outputs[0]
                                 .local[0]
                                 .values);
  });
  return dense;
}

Operation Coordinator::operation(const OperationRequest& request) const {
  return Operation(state_->own(lower_operator(request, *state_->setting)));
}

Operation Coordinator::combination(const std::string& id, const Distribution& input,
                                   const Combination& how) const {
  if (id == input.name)
    throw InputError(fmt::format("operation '{}': has the name of its input", id),
                     "give it an id of its own");
  return Operation(state_->own(lower_combination(id, input, how, state_->setting->plan)));
}

OperationStatistics Coordinator::execute(const Operation& operation, NamedTensors& tensors) {
  Execution::Outcome outcome = state_->run(*operation.lowered_, tensors, nullptr);
  tensors[operation.id()] = std::move(outcome.outputs[0]);
  return outcome.statistics;
}

OperationStatistics Coordinator::backward(const Operation& operation, const NamedTensors& tensors,
                                          NamedTensors& gradients) {
  const bool is_loss = operation.kind() == "cross_entropy" || operation.kind() == "mean_square";
  if (is_loss && gradients.contains(operation.id()))
    throw InputError(
        fmt::format("operation '{}': is a loss, whose gradient is always 1", operation.id()),
        "leave it out of the gradients, and scale those of the inputs");
  Execution::Outcome outcome = state_->run(*operation.lowered_, tensors, &gradients);
  for (DistributedTensor& gradient : outcome.outputs) {
    const auto earlier = gradients.find(gradient.name);
    if (earlier != gradients.end()) {
      for (LocalPartition& own : gradient.local) {
        const auto terms = std::ranges::find(earlier->second.local, own.rank, &Partition::rank);
        std::ranges::transform(own.values, terms->values, own.values.begin(), std::plus<>());
      }
    }
    const std::string name = gradient.name;
    gradients[name] = std::move(gradient);
  }
  return outcome.statistics;
}

DistributedTensor Coordinator::combine(const DistributedTensor& tensor, const Combination& how) {
  const auto lowered =
      state_->own(lower_combination(tensor.name, tensor, how, state_->setting->plan));
  return std::move(state_->run(*lowered, {{tensor.name, tensor}}, nullptr).outputs[0]);
}

const OperationStatistics& Coordinator::statistics() const { return state_->total; }

void Coordinator::reset_statistics() {
  state_->total = {};
  state_->total.memory_bytes.resize(ranks());
}

}  // namespace tp_plan
