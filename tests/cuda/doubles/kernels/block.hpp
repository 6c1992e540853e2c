#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>
#include <source_location>
#include <string>
#include <vector>

#include "tests/cuda/doubles/kernels/fiber.hpp"

namespace tp_plan::doubles {

inline constexpr int kLanes = 32;

/// A shuffle or a vote, as one lane asks for it.
struct WarpRequest {
  unsigned mask = 0;
  std::uint32_t bits = 0;
  int source_lane = -1;  // none for a vote
};

/// An asynchronous copy that has not arrived.
struct PendingCopy {
  void* into = nullptr;
  const void* from = nullptr;
  std::size_t bytes = 0;
  std::size_t commits = 0;  // that its thread has made since
};

/// Runs the blocks of one launch. Threads follow each other on one fiber, and only one that has to
/// wait keeps a fiber to itself. Each warp runs as far ahead as it can, which is the order in which
/// a missing barrier shows best.
class Block {
 public:
  Block(int threads, std::function<void()> run_thread, std::mt19937_64& random);

  /// Runs each thread to its end. Throws a Violation if they diverge.
  void run();

  // For the running thread.
  static Block& running();
  void wait_at_barrier(std::source_location where);
  std::uint32_t meet_in_warp(const WarpRequest& request);
  std::vector<PendingCopy>& pending_copies();
  [[noreturn]] void fail(const std::string& problem);

 private:
  struct Warp {
    unsigned alive = 0;
    unsigned waiting = 0;
    std::array<WarpRequest, kLanes> requests{};
    std::array<std::uint32_t, kLanes> results{};
  };

  void shuffle_order();
  void start_threads();
  void pause_thread();
  void resume_thread(int thread);
  void release_if_complete(int warp_index, int lane);
  void unwind_threads();

  int threads_;
  std::function<void()> run_thread_;
  std::mt19937_64& random_;
  std::vector<Warp> warps_;
  std::vector<Fiber*> paused_;                    // by thread
  std::vector<std::vector<PendingCopy>> copies_;  // by thread
  std::vector<int> order_;
  std::vector<int> unstarted_;
  std::vector<int> ready_;
  int finished_ = 0;
  int at_barrier_ = 0;
  std::source_location barrier_;
  std::string problem_;
};

}  // namespace tp_plan::doubles
