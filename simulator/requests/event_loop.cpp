#include "simulator/requests/event_loop.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/arithmetic.hpp"

namespace tp_plan {

EventLoop::EventLoop(const ServingSystem& system, const Load& load, int stride, bool staggers,
                     ServingLog* log)
    : system_(system),
      load_(load),
      total_(load.trace ? std::ssize(*load.trace) : load.requests),
      log_(log),
      source_(load, stride) {
  sequences_.reserve(total_);
  const auto add_pool = [&](Servers& servers, const ServerPool& pool, Speculation speculation) {
    servers.all.assign(pool.servers, SimulatedServer(pool, speculation, load, sequences_));
    servers.assigned.resize(pool.servers);
    servers.front_free_s.resize(pool.servers);
    servers.sending_until_s.resize(pool.servers);
  };
  add_pool(pools_[0], system.decode, system.speculation);
  if (system.prefill) add_pool(pools_[1], *system.prefill, {});
  if (load.arrivals != Arrivals::Closed) {
    coming_ = source_.next();
    events_.push({0, Kind::Arrive, 0, 0, 0});
    return;
  }
  for (int user = 0; user < load.users && has_more(); ++user) {
    ServedRequest request = source_.next();
    if (staggers) {
      // Multiples of the golden ratio spread evenly over any stretch of users.
      const double left = std::fmod((user + 1) * std::numbers::phi, 1);
      request.output_len =
          static_cast<std::int64_t>(std::ceil(left * static_cast<double>(request.output_len)));
    }
    arrive(request);
  }
}

int EventLoop::choose_server(int pool, bool in_turn) {
  Servers& servers = pools_[pool];
  const int count = length(servers.all);
  int best = servers.next;
  for (int turn = 1; !in_turn && turn < count; ++turn) {
    const int index = (servers.next + turn) % count;
    if (servers.assigned[index] < servers.assigned[best]) best = index;
  }
  servers.next = (best + 1) % count;
  ++servers.assigned[best];
  return best;
}

/// A server's front end parses and tokenizes one request at a time.
void EventLoop::arrive(const ServedRequest& request) {
  const int id = length(sequences_);
  Sequence& sequence = sequences_.emplace_back();
  sequence.request = request;
  sequence.request.arrival_s = now_s_;
  const auto prompt = static_cast<double>(request.input_len);
  sequence.shared =
      std::min(request.input_len - 1, static_cast<std::int64_t>(load_.shared_prefix * prompt));
  sequence.to_generate = system_.prefill ? 1 : request.output_len;
  // The users of a closed loop spread evenly, as a slow server keeps its own for longer.
  const int server = choose_server(entry_pool(), load_.arrivals != Arrivals::Closed);
  double& free_s = pools_[entry_pool()].front_free_s[server];
  free_s =
      std::max(free_s, now_s_) + system_.request_host_s + (prompt * system_.prompt_token_delay_s);
  events_.push({free_s + system_.request_delay_s, Kind::Reach, entry_pool(), server, id});
}

void EventLoop::reach(const Event& event) {
  SimulatedServer& server = pools_[event.pool].all[event.server];
  sequences_[event.subject].reached_s = now_s_;
  const auto [lane, ends_sooner] = server.take(event.subject, now_s_);
  if (!server.is_running(lane)) events_.push({now_s_, Kind::Start, event.pool, event.server, lane});
  if (ends_sooner) events_.push({server.end_s(lane), Kind::End, event.pool, event.server, lane});
}

void EventLoop::start(const Event& event) {
  SimulatedServer& server = pools_[event.pool].all[event.server];
  const int lane = event.subject;
  if (server.is_running(lane)) return;
  moved_lanes_.clear();
  server.start(lane, now_s_, moved_lanes_);
  if (server.is_running(lane)) moved_lanes_.push_back(lane);
  for (const int each : moved_lanes_)
    events_.push({server.end_s(each), Kind::End, event.pool, event.server, each});
}

void EventLoop::end(const Event& event) {
  Servers& servers = pools_[event.pool];
  SimulatedServer& server = servers.all[event.server];
  const int lane = event.subject;
  // A batch that was cut short has left its first event behind.
  if (!server.is_running(lane) || server.end_s(lane) != event.time_s) return;
  if (log_ != nullptr)
    server.describe(lane, {.of_prefill_pool = event.pool == 1, .server = event.server},
                    log_->iterations);
  finished_.clear();
  server.complete(lane, servers.totals, finished_);
  servers.assigned[event.server] -= length(finished_);
  for (const int id : finished_) {
    if (event.pool == 1 && sequences_[id].request.output_len > 1) {
      transfer(id, event.server);
    } else {
      answer(id);
    }
  }
  start(event);
}

/// A server sends one cache at a time for each rank of data-parallel attention.
void EventLoop::transfer(int id, int sender) {
  Sequence& sequence = sequences_[id];
  sequence.has_cache = true;
  sequence.to_generate = sequence.request.output_len;
  const double sending_s =
      system_.block_transfer_s *
      static_cast<double>(own_blocks(system_.decode.cache, sequence, sequence.cached));
  double& until_s = pools_[1].sending_until_s[sender];
  const double begin_s = std::max(until_s, now_s_);
  until_s = begin_s + (sending_s / system_.prefill.value().attention_ranks);
  sequence.transfer_s = begin_s + sending_s + system_.transfer_latency_s - now_s_;
  events_.push({now_s_ + sequence.transfer_s, Kind::Reach, 0, choose_server(0, false), id});
}

void EventLoop::answer(int id) {
  sequences_[id].finished_s = now_s_;
  ++answered_;
  if (load_.arrivals == Arrivals::Closed && has_more()) arrive(source_.next());
}

bool EventLoop::step() {
  if (events_.empty() || (total_ > 0 && answered_ == total_)) return false;
  const Event event = events_.top();
  events_.pop();
  request_seconds_ += static_cast<double>(arrived() - answered_) * (event.time_s - now_s_);
  now_s_ = event.time_s;
  switch (event.kind) {
    case Kind::Arrive:
      arrive(coming_);
      if (!has_more()) break;
      coming_ = source_.next();
      events_.push({coming_.arrival_s, Kind::Arrive, 0, 0, 0});
      break;
    case Kind::Reach: reach(event); break;
    case Kind::Start: start(event); break;
    case Kind::End: end(event); break;
  }
  return true;
}

}  // namespace tp_plan
