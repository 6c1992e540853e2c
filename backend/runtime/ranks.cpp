#include "backend/runtime/ranks.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <thread>

#include "backend/cpu/blas.hpp"
#include "backend/cpu/cpu_device.hpp"
#include "backend/threads/lockstep.hpp"
#include "backend/threads/thread_communicator.hpp"
#include "core/arithmetic.hpp"
#include "core/names.hpp"

namespace tp_plan {

Ranks::Ranks(const Program& program, const ExecutionContext& execution) : execution_(execution) {
  const RankPlacement placement = place_ranks(program, execution);
  try {
    open(program, placement);
  } catch (...) {
    close();
    throw;
  }
}

Ranks::~Ranks() { close(); }

void Ranks::open(const Program& program, const RankPlacement& placement) {
  ProcessWorld& world = *execution_.world;
  Gpus* const gpus = execution_.gpus;
  first_rank_ = placement.first;
  place_ = std::make_unique<MeetingPlace>(program, placement.count);
  if (gpus == nullptr) cpu::prepare_blas();
  for (int i = 0; i < placement.count; ++i) {
    const int gpu = execution_.first_gpu + (placement.share_gpu ? 0 : i);
    ranks_.push_back({gpus == nullptr
                          ? std::make_unique<CpuDevice>(place_->seat(i).clock, placement.threads)
                          : gpus->device(gpu),
                      nullptr, nullptr});
  }
  // Memory is allocated first, so that a rank without enough fails before any other waits for it.
  load(program);

  const bool uses_nccl = gpus != nullptr && !placement.share_gpu && program.ranks() > 1;
  const std::string rendezvous = world.exchange(
      uses_nccl && world.index() == 0 ? gpus->new_rendezvous() : "", "to allocate their memory")[0];
  const auto connect = [&](int i) {
    Rank& rank = ranks_[i];
    if (uses_nccl) {
      rank.communicator = gpus->communicator(program, first_rank_ + i, *rank.device, rendezvous);
      if (placement.count > 1)
        rank.communicator = std::make_unique<Lockstep>(std::move(rank.communicator), *place_, i,
                                                       program.stages > 1);
    } else if (world.count() > 1) {
      rank.communicator = world.processes()->communicator(program, place_->seat(i).clock);
    } else {
      rank.communicator = std::make_unique<ThreadCommunicator>(*place_, *rank.device, i);
    }
    rank.executor->connect(*rank.communicator);
  };
  world.watched({[&] { return doing("creating communicators"); }},
                [&] { in_threads(connect, true); });
}

void Ranks::load(const Program& program) {
  const auto allocate = [&](int i) {
    Rank& rank = ranks_[i];
    rank.executor = std::make_unique<Executor>(program, first_rank_ + i, *rank.device);
    if (rank.communicator) rank.executor->connect(*rank.communicator);
  };
  execution_.world->watched({[&] { return doing("allocating memory"); }},
                            [&] { in_threads(allocate, false); });
}

void Ranks::close() noexcept {
  if (execution_.gpus == nullptr) return;
  // NCCL wants the ranks of a node to end their communicators at the same time.
  try {
    execution_.world->watched({[&] { return doing("closing communicators"); }}, [&] {
      in_threads([&](int i) { ranks_[i].communicator.reset(); }, false);
    });
  } catch (const std::exception&) {
    return;  // The GPU has failed, and that has been reported already.
  }
}

void Ranks::separately(const Work& work, std::string_view activity) {
  const auto progress = [&] {
    std::int64_t copies = 0;
    for (const Rank& rank : ranks_) copies += rank.executor->host_copies();
    return copies;
  };
  execution_.world->together(fmt::format("to finish {}", activity), [&] {
    execution_.world->watched({[&] { return doing(activity); }, progress}, [&] {
      in_threads([&](int i) { work(*ranks_[i].executor); }, false);
    });
  });
}

std::string Ranks::doing(std::string_view what) const {
  return ranks_.size() == 1 ? fmt::format("rank {} was {}", first_rank_, what)
                            : fmt::format("the ranks were {}", what);
}

void Ranks::together(const Work& work) {
  const auto progress = [&] {
    std::int64_t instructions = 0;
    for (const Rank& rank : ranks_) instructions += rank.device->finished_instructions();
    return instructions;
  };
  try {
    execution_.world->watched({[&] { return whereabouts(); }, progress},
                              [&] { in_threads([&](int i) { work(*ranks_[i].executor); }, true); });
  } catch (const RunError& error) {
    throw RunError(fmt::format("{}\n  {}", error.what(), whereabouts()));
  }
}

void Ranks::in_threads(const std::function<void(int)>& work, bool ranks_meet) {
  std::mutex mutex;
  std::exception_ptr first_failure;
  const auto guarded = [&](int i) {
    try {
      ranks_[i].device->make_current();
      work(i);
    } catch (const RankAbandoned&) {
      return;  // The rank that failed reports the cause.
    } catch (const std::exception& error) {
      const std::scoped_lock lock(mutex);
      if (first_failure) return;
      first_failure = std::current_exception();
      if (!ranks_meet) return;
      const RunError named(fmt::format("rank {}: {}", first_rank_ + i, error.what()));
      first_failure = std::make_exception_ptr(named);
      execution_.world->fail_midway(named.what());
      abandon();
    }
  };
  {
    std::vector<std::jthread> threads;
    try {
      for (int i = 1; i < length(ranks_); ++i) threads.emplace_back(guarded, i);
    } catch (const std::system_error& error) {
      const std::string problem =
          fmt::format("a thread for each rank could not be started: {}", error.what());
      execution_.world->fail_midway(problem);
      abandon();
      throw RunError(problem);
    }
    if (!ranks_.empty()) guarded(0);
  }
  if (first_failure) std::rethrow_exception(first_failure);
}

void Ranks::abandon() {
  place_->abandon();
  for (const Rank& rank : ranks_) rank.device->abandon();
}

/// The ranks that are furthest behind come first, as the others wait for them.
std::string Ranks::whereabouts() const {
  constexpr int kMostShown = 8;
  std::vector<std::pair<std::int64_t, int>> positions;
  positions.reserve(ranks_.size());
  for (int i = 0; i < length(ranks_); ++i)
    positions.emplace_back(ranks_[i].device->finished_instructions(), i);
  std::ranges::sort(positions);
  positions.resize(std::min(length(positions), kMostShown));
  std::vector<std::string> lines;
  for (const auto& [finished, i] : positions) {
    const Executor& executor = *ranks_[i].executor;
    const auto [training_step, inside] = executor.position_after(finished);
    if (!inside) {
      lines.push_back(fmt::format("rank {} was in step {}, with no instruction under way",
                                  executor.rank(), training_step));
      continue;
    }
    const InstructionPosition& position = *inside;
    const Instruction& instruction = position.loop.instructions[position.instruction];
    std::string& line = lines.emplace_back(
        fmt::format("rank {} was in step {}, at {} of {}", executor.rank(), training_step,
                    action_name(instruction.action), instruction.label));
    if (position.loop.count > 1)
      line += fmt::format(" in layer {}", position.loop.first_layer + position.layer);
    if (const auto peers = peers_of(instruction.action, executor.rank()); !peers.empty())
      line += " with " + rank_list(peers);
  }
  return join(lines, "\n  ");
}

}  // namespace tp_plan
