#include "simulator/replay.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "core/arithmetic.hpp"
#include "simulator/rank_classes.hpp"
#include "simulator/timeline.hpp"

namespace tp_plan {
namespace {

/// A cached lookup of the actor that receives messages to one peer. A schedule has few routes and
/// uses each very often.
struct Route {
  Peer peer;
  int receiver = 0;
  // The receiver's peer, once it is known to lead back to the sender.
  std::optional<Peer> reverse{};
  double free_s = 0;  // when the last overlapped message on it arrived
};

/// The ranks that one timeline stands for.
struct Actor {
  Timeline timeline;
  RankSpan ranks;
  std::map<Group, std::vector<int>> partners{};
  std::vector<Route> routes{};

  // The two halves of a transfer may meet their partners at different times.
  bool sent = false;
  bool received = false;
  bool met_others = false;
  double transfer_start_s = 0;
  // Batched messages leave one after another, and arrive so, but both directions work at once.
  double sent_until_s = 0;
  double received_until_s = 0;

  template <class Kind>
  [[nodiscard]] const Kind* at() const {
    return timeline.done() ? nullptr : std::get_if<Kind>(&timeline.instruction().action);
  }

  [[nodiscard]] std::string describe() const {
    if (timeline.done()) return fmt::format("rank {} has finished", ranks.first);
    return fmt::format("rank {} is at {} of {}", ranks.first,
                       action_name(timeline.instruction().action), timeline.instruction().label);
  }
};

class Replayer {
 public:
  Replayer(const Program& program, Platform platform, const ReplayOptions& options)
      : classes_(program, options.all_ranks, options.stragglers), messaging_(program.messaging) {
    const InstructionPrices prices(program, platform, options.all_ranks, options.stragglers);
    actors_.reserve(classes_.spans().size());
    for (const RankSpan& ranks : classes_.spans())
      actors_.push_back({Timeline(program, prices, options, ranks.first), ranks});
  }

  Replay run() && {
    for (bool moved = true; moved && !result_.finding;) {
      moved = false;
      for (Actor& actor : actors_) {
        while (!actor.timeline.done() && !result_.finding && try_instruction(actor)) moved = true;
      }
    }
    std::vector<std::string> stuck;
    for (const Actor& actor : actors_) {
      result_.ranks.push_back(actor.timeline.times());
      if (!actor.timeline.done() && stuck.size() < kMostNamed) stuck.push_back(actor.describe());
    }
    if (!stuck.empty() && !result_.finding) {
      result_.finding = {Check::Deadlock, "no rank can go on: " + join(stuck, "; ")};
    }
    return std::move(result_);
  }

 private:
  static constexpr std::size_t kMostNamed = 4;

  bool try_instruction(Actor& actor) {
    if (const auto* collective = actor.at<Collective>()) return try_collective(actor, *collective);
    if (const auto* transfer = actor.at<Transfer>()) return try_transfer(actor, *transfer);
    finish(actor, actor.timeline.ready_s(), false);
    return true;
  }

  static void finish(Actor& actor, double start_s, bool with_others) {
    actor.timeline.finish_instruction(start_s, start_s + actor.timeline.instruction_seconds(),
                                      with_others);
  }

  /// The actors that stand for the group's members.
  const std::vector<int>& partners_of(Actor& actor, const Group& group) {
    const auto [entry, is_new] = actor.partners.try_emplace(group);
    if (is_new) entry->second = classes_.in_group(group, actor.ranks.first);
    return entry->second;
  }

  bool try_collective(Actor& actor, const Collective& mine) {
    const std::vector<int>& partners = partners_of(actor, mine.group);
    double start_s = 0;
    double seconds = 0;
    for (const int index : partners) {
      const Actor& partner = actors_[index];
      const auto* theirs = partner.at<Collective>();
      if (theirs == nullptr || theirs->group != mine.group) return false;
      if (theirs->kind != mine.kind || theirs->dtype != mine.dtype ||
          theirs->chunk_elements != mine.chunk_elements || theirs->reduction != mine.reduction) {
        return mismatch(actor, mine.chunk_bytes(), partner, theirs->chunk_bytes());
      }
      start_s = std::max(start_s, partner.timeline.ready_s());
      seconds = std::max(seconds, partner.timeline.instruction_seconds());
    }
    for (const int partner : partners)
      actors_[partner].timeline.finish_instruction(start_s, start_s + seconds, partners.size() > 1);
    return true;
  }

  bool try_transfer(Actor& actor, const Transfer& transfer) {
    if (messaging_ != Messaging::InTurn && is_message(actor.timeline.task().phase))
      return transfer.send && try_post(actor, *transfer.send);
    const bool matched = transfer.send && !actor.sent && try_send(actor, *transfer.send);
    if (actor.sent != transfer.send.has_value() || actor.received != transfer.receive.has_value()) {
      return matched;
    }
    finish(actor, actor.transfer_start_s, actor.met_others);
    actor.sent = actor.received = actor.met_others = false;
    return true;
  }

  Route& route_of(Actor& sender, const Peer& peer) const {
    for (Route& route : sender.routes) {
      if (route.peer == peer) return route;
    }
    return sender.routes.emplace_back(peer, classes_.of(peer.of(sender.ranks.first)));
  }

  /// Whether the receiver has reached this very message.
  bool is_expected(const Actor& sender, const Message& message, Route& route) {
    const Actor& receiver = actors_[route.receiver];
    const auto* theirs = receiver.at<Transfer>();
    if (theirs == nullptr || !theirs->receive || receiver.received) return false;
    const Message& expected = *theirs->receive;
    const auto is_awaited = [&](int rank) {
      return expected.peer.of(message.peer.of(rank)) == rank;
    };
    if (route.reverse != expected.peer) {
      if (!is_awaited(sender.ranks.first) || !is_awaited(sender.ranks.last)) return false;
      route.reverse = expected.peer;
    }
    if (expected.bytes != message.bytes || expected.tag != message.tag ||
        sender.timeline.entry().micro_batch != receiver.timeline.entry().micro_batch) {
      return mismatch(sender, message.bytes, receiver, expected.bytes);
    }
    return true;
  }

  /// Times a message between stages that may have begun before both ends reached it. Each end is
  /// held up only by what is left of it, and the sender of an overlapped one not at all.
  bool try_post(Actor& sender, const Message& message) {
    Route& route = route_of(sender, message.peer);
    if (!is_expected(sender, message, route)) return false;
    Actor& receiver = actors_[route.receiver];
    const bool overlaps = messaging_ == Messaging::Overlapped;
    const double start_s =
        overlaps ? std::max(sender.timeline.data_ready_s(), route.free_s)
                 : std::max({sender.timeline.worked_until_s(), sender.sent_until_s,
                             receiver.timeline.worked_until_s(), receiver.received_until_s});
    const double end_s = start_s + sender.timeline.instruction_seconds();
    route.free_s = sender.sent_until_s = receiver.received_until_s = end_s;
    const auto wait = [](Timeline& timeline, double from_s, double until_s) {
      const double now_s = timeline.ready_s();
      timeline.finish_instruction(std::max(now_s, from_s), std::max(now_s, until_s), true);
    };
    wait(sender.timeline, overlaps ? 0 : start_s, overlaps ? 0 : end_s);
    wait(receiver.timeline, start_s, end_s);
    return true;
  }

  bool try_send(Actor& sender, const Message& message) {
    Route& route = route_of(sender, message.peer);
    if (!is_expected(sender, message, route)) return false;
    Actor& receiver = actors_[route.receiver];
    const double start_s = std::max(sender.timeline.ready_s(), receiver.timeline.ready_s());
    for (Actor* party : {&sender, &receiver}) {
      party->transfer_start_s = std::max(party->transfer_start_s, start_s);
      party->met_others |= &sender != &receiver;
    }
    sender.sent = receiver.received = true;
    return true;
  }

  bool mismatch(const Actor& one, std::int64_t bytes, const Actor& other,
                std::int64_t other_bytes) {
    result_.finding = {Check::Mismatch,
                       fmt::format("partners disagree: {} with {} B, while {} with {} B",
                                   one.describe(), bytes, other.describe(), other_bytes)};
    return false;
  }

  RankClasses classes_;
  Messaging messaging_;
  std::vector<Actor> actors_;
  Replay result_;
};

}  // namespace

Replay replay(const Program& program, Platform platform, const ReplayOptions& options) {
  return Replayer(program, platform, options).run();
}

}  // namespace tp_plan
