#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "backend/launch/placement.hpp"
#include "backend/runtime/executor.hpp"

namespace tp_plan {

class MeetingPlace;

/// The ranks of a Program that this process drives, each with its device and its communicator.
class Ranks {
 public:
  /// Refuses a Program that the execution context cannot hold.
  Ranks(const Program& program, const ExecutionContext& execution);
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  ~Ranks();

  /// Switches to another Program but keeps the communicators, which take seconds to create on GPUs.
  /// The new Program must have the same ranks and stages, and only groups that the first one had.
  void load(const Program& program);

  using Work = std::function<void(Executor&)>;
  /// Runs `work` on all ranks at once. No rank may wait for another in it. A failure is thrown in
  /// every process, so that all close their communicators together.
  void separately(const Work& work, std::string_view activity = "loading weights and inputs");
  /// Runs work that communicates, under the ProcessWorld's Watch. If a rank throws, the others are
  /// released and the exception is rethrown.
  void together(const Work& work);

  /// The first of this process's ranks, and the one after its last.
  [[nodiscard]] std::pair<int, int> own() const {
    return {first_rank_, first_rank_ + static_cast<int>(ranks_.size())};
  }

 private:
  struct Rank {
    std::unique_ptr<Device> device;
    std::unique_ptr<Communicator> communicator;
    std::unique_ptr<Executor> executor;
  };

  void open(const Program& program, const RankPlacement& placement);
  void close() noexcept;
  void in_threads(const std::function<void(int)>& work, bool ranks_meet);
  void abandon();
  [[nodiscard]] std::string doing(std::string_view what) const;
  [[nodiscard]] std::string whereabouts() const;

  ExecutionContext execution_;
  int first_rank_ = 0;
  std::unique_ptr<MeetingPlace> place_;
  std::vector<Rank> ranks_;
};

}  // namespace tp_plan
