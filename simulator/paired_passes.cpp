#include "simulator/paired_passes.hpp"

#include <algorithm>
#include <utility>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

bool is_token_exchange(const Instruction& instruction) {
  const auto* collective = std::get_if<Collective>(&instruction.action);
  return collective != nullptr && collective->kind == CommKind::AllToAll &&
         collective->usage.purpose == Purpose::Experts;
}

/// One pass's way through its loops.
struct LayerCursor {
  const Task& task;
  int lane;
  int loop = 0;
  int round = 0;

  [[nodiscard]] bool has_exchanges() const {
    return std::any_of(task.loops.begin() + loop, task.loops.end(), exchanges_tokens);
  }
  [[nodiscard]] int rounds_left() const { return task.loops[loop].count - round; }

  void join(Stretch& stretch) {
    stretch.loops[lane] = loop;
    stretch.first_rounds[lane] = round;
    round += stretch.rounds;
    if (rounds_left() > 0) return;
    ++loop;
    round = 0;
  }

  void run_alone(std::vector<Stretch>& stretches, bool to_end) {
    while (loop < length(task.loops) && (to_end || !exchanges_tokens(task.loops[loop]))) {
      stretches.push_back({.rounds = rounds_left()});
      join(stretches.back());
    }
  }
};

/// One loop's way through a round that it shares.
class Lane {
 public:
  Lane(const Loop& loop, int lane) : instructions_(loop.instructions), lane_(lane) {
    last_on_stream_.fill(-1);
    // Megatron adds the returned rows up on the exchange's stream, so a forward pass can end first.
    for (int index = 0; lane == kForwardLane && index < length(instructions_); ++index) {
      if (is_token_exchange(instructions_[index])) last_exchange_ = index;
    }
  }

  [[nodiscard]] bool done() const { return next() == length(instructions_); }

  void take_turn(std::vector<PairedStep>& steps) {
    while (!done() && !is_token_exchange(instructions_[next()])) issue(steps);
    const int exchange = next();
    while (!done() && is_token_exchange(instructions_[next()])) issue(steps);
    while (!done() && (is_in_tail() || !needs(exchange))) issue(steps);
  }

 private:
  [[nodiscard]] int next() const { return length(places_); }
  [[nodiscard]] bool is_in_tail() const { return last_exchange_ >= 0 && next() > last_exchange_; }

  [[nodiscard]] bool needs(int exchange) const {
    const Instruction& own = instructions_[next()];
    return own.stream == instructions_[exchange].stream ||
           std::ranges::any_of(own.waits, [&](int awaited) { return awaited >= exchange; });
  }

  void issue(std::vector<PairedStep>& steps) {
    const Instruction& own = instructions_[next()];
    const bool is_exchange = is_token_exchange(own);
    PairedStep step{
        lane_, next(), is_exchange || is_in_tail() ? kExchangeStream : own.stream, {}, is_exchange};
    for (const int awaited : own.waits) step.waits.push_back(places_[awaited]);
    // A step that has moved to another stream must still keep the order of its own.
    const int before = std::exchange(last_on_stream_[own.stream], length(steps));
    if (before >= 0 && steps[before].stream != step.stream) step.waits.push_back(before);
    places_.push_back(length(steps));
    steps.push_back(std::move(step));
  }

  const std::vector<Instruction>& instructions_;
  int lane_;
  int last_exchange_ = -1;
  std::vector<int> places_;  // of the instructions issued so far, among the steps
  std::array<int, kMaxStreams> last_on_stream_{};
};

}  // namespace

bool exchanges_tokens(const Loop& loop) {
  return std::ranges::any_of(loop.instructions, is_token_exchange);
}

std::vector<Stretch> pair_layers(const Task& forward, const Task& backward) {
  std::vector<Stretch> stretches;
  LayerCursor ahead{forward, kForwardLane};
  LayerCursor back{backward, kBackwardLane};
  while (ahead.has_exchanges() && back.has_exchanges()) {
    ahead.run_alone(stretches, false);
    back.run_alone(stretches, false);
    stretches.push_back({.rounds = std::min(ahead.rounds_left(), back.rounds_left())});
    ahead.join(stretches.back());
    back.join(stretches.back());
  }
  back.run_alone(stretches, true);
  ahead.run_alone(stretches, true);
  return stretches;
}

std::vector<PairedStep> take_turns(const Loop& forward, const Loop& backward) {
  std::vector<PairedStep> steps;
  steps.reserve(forward.instructions.size() + backward.instructions.size());
  Lane ahead(forward, kForwardLane);
  Lane back(backward, kBackwardLane);
  while (!ahead.done() || !back.done()) {
    back.take_turn(steps);
    ahead.take_turn(steps);
  }
  return steps;
}

double exchange_hindering(Platform platform) {
  constexpr int kOfH100 = 132;  // for a GPU that does not state its own
  const int stated = platform.cluster.device.multiprocessors;
  return std::min(1.0, static_cast<double>(platform.target.traits.exchange_multiprocessors) /
                           (stated > 0 ? stated : kOfH100));
}

}  // namespace tp_plan
