#include "coordinator/execution.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>

#include "backend/runtime/custom_kernels.hpp"
#include "backend/runtime/runner.hpp"
#include "coordinator/distributions.hpp"
#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

template <class Tensor>
auto* partition_on(Tensor& tensor, int rank) {
  const auto found = std::ranges::find(tensor.local, rank, &Partition::rank);
  return found == tensor.local.end() ? nullptr : &*found;
}

std::int64_t elements_of(const Partition& partition) {
  return std::accumulate(partition.shape.begin(), partition.shape.end(), std::int64_t{1},
                         std::multiplies<>());
}

void check_ids(const DistributedTensor& tensor, const OperandBinding& binding,
               const std::string& doing) {
  constexpr std::int64_t kExactInFloat = 1 << 24;
  const std::int64_t end = std::min(binding.id_range, kExactInFloat);
  const float least = binding.holds_labels ? kNoLabel : 0;
  for (const LocalPartition& partition : tensor.local) {
    for (const float id : partition.values) {
      if (id >= least && id < static_cast<float>(end) && id == std::floor(id)) continue;
      throw InputError(fmt::format("{}: '{}' holds {}", doing, tensor.name, id),
                       fmt::format("ids are whole numbers from 0 to {}{}", end - 1,
                                   binding.holds_labels ? ", or -1 for no label" : ""));
    }
  }
}

OperationStatistics statistics_of(const StepStatistics& step, const BoundProgram& bound) {
  OperationStatistics statistics;
  statistics.operations = 1;
  for (const OperandBinding& output : bound.outputs)
    statistics.partitions += length(output.tensor.partitions);
  statistics.time_s = step.time_s;
  for (const RankStatistics& rank : step.ranks) {
    statistics.compute_s += rank.compute_s / length(step.ranks);
    statistics.communication_s += rank.communication_s / length(step.ranks);
    statistics.bytes_moved += rank.bytes_moved;
    statistics.memory_bytes.push_back(rank.peak_memory_bytes);
  }
  return statistics;
}

}  // namespace

std::vector<int> Execution::local_ranks() const {
  std::vector<int> ranks(context_.world->processes() != nullptr ? 1 : mesh_.size());
  std::iota(ranks.begin(), ranks.end(), context_.world->index());
  return ranks;
}

DistributedTensor Execution::zeros(const Distribution& distribution) const {
  DistributedTensor tensor{distribution, {}};
  const std::vector<int> own = local_ranks();
  for (const Partition& partition : distribution.partitions) {
    if (std::ranges::binary_search(own, partition.rank))
      tensor.local.push_back({partition, std::vector<float>(elements_of(partition))});
  }
  return tensor;
}

void Execution::check(const DistributedTensor& tensor, const Distribution& expected,
                      const std::string& doing) const {
  if (tensor.dims != expected.dims || tensor.sharding != expected.sharding)
    throw InputError(
        fmt::format("{}: '{}' is {}, but must be {}", doing, expected.name,
                    distribution_text(tensor), distribution_text(expected)),
        "make an operation for this tensor, or bring it there by Combination::repartition");
  const auto is_same = [](const Partition& one, const Partition& other) {
    return one.rank == other.rank && one.offset == other.offset && one.shape == other.shape;
  };
  if (!std::ranges::equal(tensor.partitions, expected.partitions, is_same))
    throw InputError(fmt::format("{}: '{}' is cut for another grid of ranks", doing, expected.name),
                     "take its `whole` from the coordinator that made it, and partition that");
  const std::vector<int> own = local_ranks();
  for (const Partition& partition : expected.partitions) {
    if (!std::ranges::binary_search(own, partition.rank)) continue;
    const LocalPartition* const held = partition_on(tensor, partition.rank);
    if (held != nullptr && std::ssize(held->values) == elements_of(partition)) continue;
    throw InputError(
        fmt::format("{}: '{}' has {} values on rank {}, and needs {}", doing, expected.name,
                    held != nullptr ? held->values.size() : 0, partition.rank,
                    elements_of(partition)),
        "make tensors with this coordinator's `partition` or `zeros`, and change only values");
  }
}

void Execution::load(const Program& program) {
  const std::set<Group> wanted = collective_groups(program);
  auto next = std::make_unique<Program>(program);
  if (ranks_ && std::ranges::includes(groups_, wanted)) {
    ranks_->load(*next);
  } else {
    ranks_.reset();
    groups_.insert(wanted.begin(), wanted.end());
    next->spare_groups = groups_;
    ranks_ = std::make_unique<Ranks>(*next, context_);
  }
  program_ = std::move(next);
}

void Execution::write(Executor& executor, const OperandBinding& binding,
                      const DistributedTensor& tensor) const {
  const LocalPartition* const held = partition_on(tensor, executor.rank());
  if (held == nullptr) return;
  if (binding.id_range == 0) {
    executor.write(binding.operand, 0, held->values);
    return;
  }
  const std::vector<float> own =
      values_within(held->values, local_box(layout_of(tensor, mesh_), mesh_, executor.rank()),
                    local_box(binding.operand.layout, mesh_, executor.rank()));
  const std::vector<std::int32_t> ids(own.begin(), own.end());
  executor.write(binding.operand.ref, 0, std::as_bytes(std::span(ids)));
}

float Execution::label_scale(const BoundProgram& bound,
                             const std::vector<const DistributedTensor*>& inputs) const {
  const auto binding = std::ranges::find_if(bound.inputs, &OperandBinding::holds_labels);
  if (binding == bound.inputs.end()) return 1;
  const DistributedTensor& labels = *inputs[binding - bound.inputs.begin()];
  std::int64_t own = 0;
  for (const LocalPartition& partition : labels.local) {
    if (holds_first_copy(layout_of(labels, mesh_), mesh_, partition.rank))
      own += std::ranges::count_if(partition.values, [](float label) { return label >= 0; });
  }
  std::int64_t all = 0;
  for (const std::string& each :
       context_.world->exchange(std::to_string(own), "to count their labels"))
    all += std::stoll(each);
  return 1 / static_cast<float>(std::max<std::int64_t>(all, 1));
}

Execution::Outcome Execution::run(const BoundProgram& bound,
                                  const std::vector<const DistributedTensor*>& inputs,
                                  const std::string& doing) {
  ProcessWorld& world = *context_.world;
  check_custom_kernels(bound.program);
  std::string own = doing;
  for (int input = 0; input < length(inputs); ++input) {
    const OperandBinding& binding = bound.inputs[input];
    check(*inputs[input], binding.tensor, doing);
    if (binding.id_range > 0) check_ids(*inputs[input], binding, doing);
    own += " on " + distribution_text(binding.tensor);
  }
  for (const OperandBinding& output : bound.outputs)
    own += " to " + distribution_text(output.tensor);
  const std::vector<std::string> all = world.exchange(own, "to begin " + doing);
  if (const auto other = std::ranges::adjacent_find(all, std::not_equal_to<>()); other != all.end())
    throw InputError(fmt::format("rank {} is at {}, but the next at {}", other - all.begin(),
                                 other[0], other[1]),
                     "every process must make the same calls in the same order");

  const StepContext context{.label_scale = label_scale(bound, inputs)};
  Outcome outcome;
  for (const OperandBinding& output : bound.outputs)
    outcome.outputs.push_back(zeros(output.tensor));
  try {
    load(bound.program);
    ranks_->separately([&](Executor& executor) {
      for (int input = 0; input < length(inputs); ++input)
        write(executor, bound.inputs[input], *inputs[input]);
    });
    const StepResult result =
        measure_step(*program_, context_, *ranks_, ++runs_,
                     [&](Executor& executor, const auto&) { return executor.run(context, {}); });
    outcome.statistics = statistics_of(result.statistics, bound);
    ranks_->separately([&](Executor& executor) {
      for (int output = 0; output < length(bound.outputs); ++output) {
        const Operand& operand = bound.outputs[output].operand;
        if (LocalPartition* const held = partition_on(outcome.outputs[output], executor.rank()))
          held->values =
              executor.read(operand.ref, 0, 0, operand.layout.dtype, std::ssize(held->values));
      }
    });
  } catch (...) {
    // After a failure the ranks' communicators are unusable, so the next call makes new ones.
    ranks_.reset();
    throw;
  }
  return outcome;
}

Execution::Outcome Execution::run_pattern(const LoweredOperation& operation,
                                          const DistributedTensor& input) {
  const std::string doing = fmt::format("pattern '{}'", operation.kind);
  check(input, operation.inputs[0], doing);
  DistributedTensor rows = zeros(operation.forward.inputs[0].tensor);
  for (LocalPartition& row : rows.local) {
    if (const LocalPartition* const held = partition_on(input, row.rank))
      std::ranges::copy(held->values, row.values.begin());
  }
  Outcome outcome = run(operation.forward, {&rows}, doing);
  const std::vector<float>& gathered = outcome.outputs[0].local[0].values;
  std::vector<LocalPartition> partitions;
  for (const Partition& partition : operation.inputs[0].partitions) {
    const auto first = gathered.begin() + (partition.rank * rows.dims[1].size);
    partitions.push_back({partition, {first, first + elements_of(partition)}});
  }
  const auto start = std::chrono::steady_clock::now();
  const std::vector<float> combined = operation.pattern->combine(input.dims, partitions);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  outcome.statistics.time_s += taken.count();
  outcome.statistics.compute_s += taken.count();
  outcome.outputs = {zeros(operation.output)};
  for (LocalPartition& partition : outcome.outputs[0].local) {
    if (combined.size() != partition.values.size())
      throw InputError(fmt::format("{}: returned {} values", doing, combined.size()),
                       fmt::format("return the whole tensor's {}", partition.values.size()));
    partition.values = combined;
  }
  return outcome;
}

}  // namespace tp_plan
