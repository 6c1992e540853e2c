#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <queue>
#include <tuple>
#include <vector>

#include "simulator/requests/request_source.hpp"
#include "simulator/requests/server.hpp"

namespace tp_plan {

/// Moves a load's requests through a system's front end, its pools and the links between them.
class EventLoop {
 public:
  /// `stride` is that of the RequestSource. If the loop `staggers`, the first requests of a closed
  /// loop are part of the way through their answers, as those in a steady state are.
  EventLoop(const ServingSystem& system, const Load& load, int stride, bool staggers,
            ServingLog* log);
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;
  ~EventLoop() = default;

  /// Handles one event. Returns false if there is none.
  bool step();

  [[nodiscard]] double now_s() const { return now_s_; }
  [[nodiscard]] const Sequences& sequences() const { return sequences_; }
  [[nodiscard]] std::int64_t arrived() const { return std::ssize(sequences_); }
  [[nodiscard]] std::int64_t answered() const { return answered_; }
  /// The integral over time of the requests that have arrived and are not answered.
  [[nodiscard]] double request_seconds() const { return request_seconds_; }
  [[nodiscard]] const PoolActivity& totals(bool of_prefill) const {
    return pools_[of_prefill ? 1 : 0].totals;
  }

 private:
  /// Events at one time are handled in this order, so a server starts on all that has come by then.
  enum class Kind : std::uint8_t { Arrive, Reach, End, Start };
  struct Event {
    double time_s;
    Kind kind;
    int pool;
    int server;
    int subject;  // a request or a lane

    friend bool operator>(const Event& left, const Event& right) {
      if (left.time_s != right.time_s) return left.time_s > right.time_s;
      return std::tie(left.kind, left.subject, left.server, left.pool) >
             std::tie(right.kind, right.subject, right.server, right.pool);
    }
  };
  struct Servers {
    std::vector<SimulatedServer> all{};
    std::vector<int> assigned{};         // the requests that each has, or that are on their way
    std::vector<double> front_free_s{};  // when each one's front end is free
    std::vector<double> sending_until_s{};
    PoolActivity totals{};
    int next = 0;
  };

  [[nodiscard]] int entry_pool() const { return system_.prefill ? 1 : 0; }
  [[nodiscard]] bool has_more() const { return total_ == 0 || arrived() < total_; }
  int choose_server(int pool, bool in_turn);
  void arrive(const ServedRequest& request);
  void reach(const Event& event);
  void start(const Event& event);
  void end(const Event& event);
  void transfer(int id, int sender);
  void answer(int id);

  const ServingSystem& system_;
  const Load& load_;
  std::int64_t total_;  // 0 if the load is endless
  ServingLog* log_;
  RequestSource source_;
  ServedRequest coming_{};
  Sequences sequences_;
  std::array<Servers, 2> pools_;  // for decoding and for prefill
  std::priority_queue<Event, std::vector<Event>, std::greater<>> events_;
  std::vector<int> finished_;
  std::vector<int> moved_lanes_;  // whose ends a start has set
  double now_s_ = 0;
  std::int64_t answered_ = 0;
  double request_seconds_ = 0;
};

}  // namespace tp_plan
