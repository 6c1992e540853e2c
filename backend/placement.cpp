#include "backend/placement.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "backend/cpu/cpu_device.hpp"
#include "core/arithmetic.hpp"
#include "core/host.hpp"
#include "core/units.hpp"

namespace tp_plan {
namespace {

void check_host_memory(const Program& program, const Job& job) {
  std::int64_t bytes = 0;
  int ranks = 0;
  for (int rank = 0; rank < program.ranks(); ++rank) {
    if (job.processes() != nullptr && std::ranges::count(job.neighbours(), rank) == 0) continue;
    const Role& role = program.role_of(rank);
    bytes += role.arena_bytes() + CpuDevice::widening_bytes(role, program.mesh);
    ++ranks;
  }
  if (bytes <= host_memory_bytes()) return;
  throw RunError(
      fmt::format("the {} ranks need {}, but this machine has {}\n"
                  "  `tp-plan verify` runs the same sharding on a shrunken model",
                  ranks, format_bytes(bytes), format_bytes(host_memory_bytes())));
}

void check_gpu_memory(const Program& program, const RankPlacement& placement, const Site& site) {
  const std::int64_t nccl_bytes = std::ssize(collective_groups(program)) * kCommunicatorBytes;
  std::int64_t bytes = 0;
  for (int i = 0; i < placement.count; ++i) {
    bytes = (placement.share_gpu ? bytes : nccl_bytes) +
            program.role_of(placement.first + i).arena_bytes() + kGpuScratchBytes;
    if (placement.share_gpu && i + 1 < placement.count) continue;
    const int gpu = site.first_gpu + (placement.share_gpu ? 0 : i);
    const GpuInfo info = site.gpus->describe(gpu);
    if (bytes <= info.free_bytes) continue;
    throw RunError(
        fmt::format("the plan needs {} on GPU {} ({}), which has {} free\n"
                    "  end what else runs there, or plan with --cluster local",
                    format_bytes(bytes), gpu, info.name, format_bytes(info.free_bytes)));
  }
}

/// A launcher may show each process all of a host's GPUs or only its own, so they are told apart by
/// their ids.
void check_own_gpu(const Site& site) {
  const std::string own = site.gpus->describe(site.first_gpu).uuid;
  const std::vector<std::string> all = site.job->exchange(own, "to find their GPUs");
  std::vector<std::string> here;
  for (const int neighbour : site.job->neighbours()) {
    if (std::ranges::count(here, all[neighbour]) == 0) here.push_back(all[neighbour]);
  }
  if (here.size() == site.job->neighbours().size()) return;
  throw RunError(
      fmt::format("host {} has more processes ({}) than GPUs ({})\n"
                  "  start one process for each GPU, or check CUDA_VISIBLE_DEVICES; without a "
                  "launcher, `verify` can share one",
                  host_name(), site.job->neighbours().size(), here.size()));
}

}  // namespace

Site gpu_site(Gpus& gpus, Job& job) {
  const auto place = std::ranges::find(job.neighbours(), job.index()) - job.neighbours().begin();
  return {&job, &gpus, static_cast<int>(place % gpus.count())};
}

void check_process_count(int ranks, const Job& job) {
  if (job.processes() == nullptr || job.count() == ranks) return;
  throw InputError(fmt::format("the plan has {} ranks, but the launcher started {} process{}",
                               ranks, job.count(), job.count() == 1 ? "" : "es"),
                   fmt::format("start one for each rank: mpirun -np {0}, or srun -n {0}", ranks));
}

RankPlacement place_ranks(const Program& program, const Site& site) {
  const int ranks = program.ranks();
  const bool launched = site.job->processes() != nullptr;
  check_process_count(ranks, *site.job);
  RankPlacement placement{site.job->index(), launched ? 1 : ranks};
  if (placement.count > kMaxThreadRanks) {
    throw RunError(
        fmt::format("{} ranks are more than the {} that run as threads\n  plan for fewer devices",
                    ranks, kMaxThreadRanks));
  }
  if (site.gpus == nullptr) {
    check_host_memory(program, *site.job);
    // A launcher may have bound this process to fewer cores than its share.
    const int share = std::min(threads_per_rank(ranks, site.job->cores()), host_core_count());
    placement.threads = site.rank_threads > 0 ? site.rank_threads : share;
    return placement;
  }
  if (launched) check_own_gpu(site);
  placement.share_gpu = placement.count > site.gpus->count();
  if (placement.share_gpu && !site.may_share_gpu) {
    throw RunError(
        fmt::format("the plan needs {} GPUs, but this machine has {}\n"
                    "  plan with --cluster local, or span hosts with mpirun; `verify --backend "
                    "cuda` needs only one GPU",
                    ranks, site.gpus->count()));
  }
  check_gpu_memory(program, placement, site);
  return placement;
}

}  // namespace tp_plan
