#include "tests/cuda/doubles/kernels/block.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <span>

#include "doubles/device_language.hpp"
#include "tests/cuda/doubles/machine/violation.hpp"

namespace tp_plan::doubles {
namespace {

constexpr int kMostWarps = 1024 / kLanes;
Block* running_block = nullptr;

/// Unwinds a thread of a block that has failed, which frees its fiber.
struct Abandoned {};

constexpr unsigned lane_bit(int lane) { return 1U << lane; }

int pop_thread(std::vector<int>& threads) {
  const int thread = threads.back();
  threads.pop_back();
  return thread;
}

}  // namespace

Block::Block(int threads, std::function<void()> run_thread, std::mt19937_64& random)
    : threads_(threads),
      run_thread_(std::move(run_thread)),
      random_(random),
      warps_((threads + kLanes - 1) / kLanes),
      paused_(threads),
      copies_(threads) {}

Block& Block::running() { return *running_block; }

std::vector<PendingCopy>& Block::pending_copies() { return copies_[threadIdx.x]; }

void Block::shuffle_order() {
  std::array<int, kMostWarps> numbers{};
  const std::span warps = std::span(numbers).first(warps_.size());
  std::iota(warps.begin(), warps.end(), 0);
  std::ranges::shuffle(warps, random_);
  order_.clear();
  for (const int warp : warps) {
    // An odd stride visits each lane once, for one random number.
    const std::uint64_t bits = random_();
    const int first = bits % kLanes;
    const int stride = ((bits / kLanes) % kLanes) | 1;
    for (int i = 0; i < kLanes; ++i) {
      const int thread = (warp * kLanes) + ((first + (i * stride)) % kLanes);
      if (thread < threads_) order_.push_back(thread);
    }
  }
}

void Block::run() {
  running_block = this;
  finished_ = 0;
  for (int i = 0; i < std::ssize(warps_); ++i) {
    warps_[i].alive = ~0U >> std::max(0, ((i + 1) * kLanes) - threads_);
  }
  shuffle_order();
  unstarted_ = order_;

  while (problem_.empty() && !(ready_.empty() && unstarted_.empty())) {
    if (ready_.empty()) {
      Fiber::start([this] { start_threads(); });
    } else {
      resume_thread(pop_thread(ready_));
    }
  }
  if (problem_.empty() && finished_ < threads_) {
    problem_ = fmt::format(
        "divergence: {} threads wait in __syncthreads, {} in a warp operation, and {} have ended",
        at_barrier_, threads_ - finished_ - at_barrier_, finished_);
  }
  if (problem_.empty()) return;
  unwind_threads();
  throw Violation(problem_);
}

void Block::start_threads() {
  try {
    while (ready_.empty() && !unstarted_.empty()) {
      const int thread = pop_thread(unstarted_);
      threadIdx.x = thread;
      run_thread_();
      if (!copies_[thread].empty()) fail("a thread has ended without waiting for its copies");
      ++finished_;
      Warp& warp = warps_[thread / kLanes];
      warp.alive &= ~lane_bit(thread % kLanes);
      // A warp operation does not wait for lanes that have ended.
      for (unsigned lanes = warp.waiting; lanes != 0; lanes &= (lanes - 1) & warp.waiting) {
        release_if_complete(thread / kLanes, std::countr_zero(lanes));
      }
    }
  } catch (const Abandoned&) {
    unstarted_.clear();
  }
}

void Block::pause_thread() {
  Fiber& fiber = Fiber::running();
  paused_[threadIdx.x] = &fiber;
  fiber.pause();
  if (!problem_.empty()) throw Abandoned{};
}

void Block::resume_thread(int thread) {
  threadIdx.x = thread;
  std::exchange(paused_[thread], nullptr)->resume();
}

void Block::unwind_threads() {
  for (int thread = 0; thread < threads_; ++thread) {
    if (paused_[thread] != nullptr) resume_thread(thread);
  }
}

void Block::fail(const std::string& problem) {
  problem_ = problem;
  throw Abandoned{};
}

void Block::wait_at_barrier(std::source_location where) {
  if (at_barrier_ == 0) barrier_ = where;
  if (where.line() != barrier_.line() || where.column() != barrier_.column()) {
    fail(fmt::format("divergence: threads wait in different __syncthreads, on lines {} and {}",
                     barrier_.line(), where.line()));
  }
  if (++at_barrier_ == threads_) {
    at_barrier_ = 0;
    shuffle_order();
    ready_ = order_;
  }
  pause_thread();
}

std::uint32_t Block::meet_in_warp(const WarpRequest& request) {
  const int warp_index = threadIdx.x / kLanes;
  const int lane = threadIdx.x % kLanes;
  if ((request.mask & lane_bit(lane)) == 0) {
    fail(fmt::format("lane {} is not in its own mask {:#x}", lane, request.mask));
  }
  Warp& warp = warps_[warp_index];
  warp.requests[lane] = request;
  warp.waiting |= lane_bit(lane);
  release_if_complete(warp_index, lane);
  pause_thread();
  return warp.results[lane];
}

void Block::release_if_complete(int warp_index, int lane) {
  Warp& warp = warps_[warp_index];
  const WarpRequest& last = warp.requests[lane];
  const unsigned members = last.mask & warp.alive;
  if ((members & ~warp.waiting) != 0) return;

  unsigned votes = 0;
  for (unsigned lanes = members; lanes != 0; lanes &= lanes - 1) {
    const int member = std::countr_zero(lanes);
    const WarpRequest& request = warp.requests[member];
    // A lane in another operation may still come to this one. If not, the block ends up stuck.
    if (request.mask != last.mask || (request.source_lane < 0) != (last.source_lane < 0)) return;
    if (request.bits != 0) votes |= lane_bit(member);
  }

  const int flip = random_() % kLanes;
  for (int i = 0; i < kLanes; ++i) {
    const int member = i ^ flip;
    if ((members & lane_bit(member)) == 0) continue;
    const int source = warp.requests[member].source_lane;
    if (source >= 0 && (members & lane_bit(source)) == 0) {
      fail(fmt::format("divergence: lane {} shuffles from lane {}, which takes no part", member,
                       source));
    }
    warp.results[member] = source < 0 ? votes : warp.requests[source].bits;
    ready_.push_back((warp_index * kLanes) + member);
  }
  warp.waiting &= ~members;
}

}  // namespace tp_plan::doubles
