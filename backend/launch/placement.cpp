#include "backend/launch/placement.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "backend/cpu/cpu_device.hpp"
#include "core/arithmetic.hpp"
#include "core/host.hpp"
#include "core/units.hpp"

namespace tp_plan {
namespace {

/// Ranks on GPUs take only what they offload.
void check_host_memory(const Program& program, const ExecutionContext& execution) {
  const ProcessWorld& world = *execution.world;
  const bool on_gpus = execution.gpus != nullptr;
  std::int64_t bytes = 0;
  int ranks = 0;
  for (int rank = 0; rank < program.ranks(); ++rank) {
    if (world.processes() != nullptr && std::ranges::count(world.neighbours(), rank) == 0) continue;
    const StageProgram& stage_program = program.stage_program_of(rank);
    bytes += stage_program.host_bytes;
    if (!on_gpus)
      bytes += stage_program.arena_bytes() + CpuDevice::widening_bytes(stage_program, program.mesh);
    ++ranks;
  }
  if (bytes <= host_memory_bytes()) return;
  throw RunError(
      fmt::format("the {} ranks need {}{}, but this machine has {}\n"
                  "  `tp-plan verify` runs the same sharding on a shrunken model",
                  ranks, format_bytes(bytes), on_gpus ? " of the host's memory to offload to" : "",
                  format_bytes(host_memory_bytes())));
}

void check_gpu_memory(const Program& program, const RankPlacement& placement,
                      const ExecutionContext& execution) {
  const std::int64_t nccl_bytes = std::ssize(collective_groups(program)) * kCommunicatorBytes;
  std::int64_t bytes = 0;
  for (int i = 0; i < placement.count; ++i) {
    bytes = (placement.share_gpu ? bytes : nccl_bytes) +
            program.stage_program_of(placement.first + i).arena_bytes() + kGpuScratchBytes;
    if (placement.share_gpu && i + 1 < placement.count) continue;
    const int gpu = execution.first_gpu + (placement.share_gpu ? 0 : i);
    const GpuInfo info = execution.gpus->describe(gpu);
    if (bytes <= info.free_bytes) continue;
    throw RunError(
        fmt::format("the plan needs {} on GPU {} ({}), which has {} free\n"
                    "  end what else runs there, or plan with --cluster local",
                    format_bytes(bytes), gpu, info.name, format_bytes(info.free_bytes)));
  }
}

/// Checks that no two processes use the same GPU. A launcher may show each process all of a host's
/// GPUs or only its own, so GPUs are compared by their UUIDs.
void check_own_gpu(const ExecutionContext& execution) {
  const std::string own = execution.gpus->describe(execution.first_gpu).uuid;
  const std::vector<std::string> all = execution.world->exchange(own, "to find their GPUs");
  std::vector<std::string> here;
  for (const int neighbour : execution.world->neighbours()) {
    if (std::ranges::count(here, all[neighbour]) == 0) here.push_back(all[neighbour]);
  }
  if (here.size() == execution.world->neighbours().size()) return;
  throw RunError(
      fmt::format("host {} has more processes ({}) than GPUs ({})\n"
                  "  start one process for each GPU, or check CUDA_VISIBLE_DEVICES; without a "
                  "launcher, `verify` can share one",
                  host_name(), execution.world->neighbours().size(), here.size()));
}

}  // namespace

ExecutionContext gpu_context(Gpus& gpus, ProcessWorld& world) {
  const auto place =
      std::ranges::find(world.neighbours(), world.index()) - world.neighbours().begin();
  return {&world, &gpus, static_cast<int>(place % gpus.count())};
}

void check_process_count(int ranks, const ProcessWorld& world) {
  if (world.processes() == nullptr || world.count() == ranks) return;
  throw InputError(fmt::format("the plan has {} ranks, but the launcher started {} process{}",
                               ranks, world.count(), world.count() == 1 ? "" : "es"),
                   fmt::format("start one for each rank: mpirun -np {0}, or srun -n {0}", ranks));
}

RankPlacement place_ranks(const Program& program, const ExecutionContext& execution) {
  const int ranks = program.ranks();
  const bool launched = execution.world->processes() != nullptr;
  check_process_count(ranks, *execution.world);
  RankPlacement placement{execution.world->index(), launched ? 1 : ranks};
  if (placement.count > kMaxThreadRanks) {
    throw RunError(
        fmt::format("{} ranks are more than the {} that run as threads\n  plan for fewer devices",
                    ranks, kMaxThreadRanks));
  }
  check_host_memory(program, execution);
  if (execution.gpus == nullptr) {
    // A launcher may have bound this process to fewer cores than its share.
    const int share =
        std::min(threads_per_rank(ranks, execution.world->cores()), host_core_count());
    placement.threads = execution.rank_threads > 0 ? execution.rank_threads : share;
    return placement;
  }
  if (launched) check_own_gpu(execution);
  placement.share_gpu = placement.count > execution.gpus->count();
  if (placement.share_gpu && !execution.may_share_gpu) {
    throw RunError(
        fmt::format("the plan needs {} GPUs, but this machine has {}\n"
                    "  plan with --cluster local, or span hosts with mpirun; `verify --backend "
                    "cuda` needs only one GPU",
                    ranks, execution.gpus->count()));
  }
  check_gpu_memory(program, placement, execution);
  return placement;
}

}  // namespace tp_plan
