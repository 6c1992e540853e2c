#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "tests/cuda/doubles/machine/world.hpp"
#include "tests/cuda/doubles/nccl/operation.hpp"

// The state behind NCCL's calls.

namespace tp_plan::doubles {

/// The calls that make one operation: a seat for each rank, or for the sender and the receiver.
struct Meeting {
  struct Seat {
    int gpu = 0;
    std::optional<Operation> call;  // once the host has made it
    bool running = false;           // once the GPU has come to it
  };

  std::vector<Seat> seats;
  Nanoseconds time = 0;  // of the last arrival, then of the end
  bool done = false;
};

/// The sender and the receiver. Collectives have a channel of their own.
using Channel = std::pair<int, int>;
inline constexpr Channel kCollectiveChannel{-1, -1};

/// What the communicators of one group share.
struct Clique {
  std::vector<int> gpus;  // by rank
  /// By channel and place in it, until all seats have their calls.
  std::map<std::pair<Channel, std::int64_t>, std::shared_ptr<Meeting>> open_meetings;
  bool closing = false;  // a rank has aborted, and the others are due to
};

/// Host threads that wait for each other in ncclCommInitRank or ncclCommSplit.
struct Rendezvous {
  struct Member {
    int gpu = 0;
    int color = 0;
    int key = 0;
  };

  int ranks = 0;
  std::map<int, Member> members;                   // by rank
  std::map<int, std::shared_ptr<Clique>> cliques;  // by color
};

/// The splits of one clique, in order.
using Splits = std::map<std::int64_t, Rendezvous>;

struct Communicator {
  std::shared_ptr<Clique> clique;
  int rank = 0;
  bool aborted = false;
  bool blocking = true;
  /// What is left of a call that did not block. Polls run it, until it says that it is over.
  std::function<bool()> in_progress;
  std::int64_t splits_made = 0;
  std::shared_ptr<int> in_graphs = std::make_shared<int>();    // each captured call shares it
  std::map<std::pair<Channel, int>, std::int64_t> calls_made;  // by channel and seat
  std::int64_t launches_made = 0;
  std::int64_t launches_finished = 0;

  [[nodiscard]] int gpu() const { return clique->gpus[rank]; }
  [[nodiscard]] int ranks() const { return std::ssize(clique->gpus); }
};

/// A call, or a group of calls, which holds its GPU until all of them are done.
struct NcclLaunch {
  struct Part {
    std::shared_ptr<Communicator> communicator;
    std::shared_ptr<Meeting> meeting;
    int seat = 0;

    [[nodiscard]] bool pending() const { return !meeting->done && !communicator->aborted; }
  };

  int gpu = 0;
  std::int64_t place_on_gpu = 0;
  std::map<std::shared_ptr<Communicator>, std::int64_t> place_on_communicator;
  std::vector<Part> parts;
};

struct Fabric {
  struct Gpu {
    std::shared_ptr<NcclLaunch> running;
    std::int64_t launches_made = 0;
    std::int64_t launches_finished = 0;
  };

  std::vector<Gpu> gpus;
  std::map<std::uintptr_t, Rendezvous> rendezvous_by_id;
  std::map<std::shared_ptr<Clique>, Splits> splits;
  bool launches_in_host_order = false;  // NCCL_LAUNCH_ORDER_IMPLICIT
  bool failed = false;                  // Fault::NcclAsyncError has struck
  std::string last_error;
};

Fabric& fabric_of(World& world);
/// Whether this thread is between ncclGroupStart and ncclGroupEnd.
bool is_in_group(const World& world);

/// Refuses one whose last call is still in progress, as NCCL does.
std::shared_ptr<Communicator> ready_communicator(World& world, ncclComm_t handle);
/// A blocking communicator waits for `rest` here. Another leaves it to its polls.
ncclResult_t finish_call(World& world, Communicator& communicator, std::function<bool()> rest);

/// The frame of an NCCL call.
ncclResult_t nccl_call(const Origin& origin, const std::function<ncclResult_t(World&)>& body,
                       AfterViolation after = AfterViolation::Skip);

}  // namespace tp_plan::doubles
