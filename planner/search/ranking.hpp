#pragma once

#include <cmath>
#include <optional>
#include <vector>

#include "planner/search/search.hpp"

namespace tp_plan {

/// The place in a ranking that a plan is sought for.
enum class Aim : std::uint8_t {
  AnyPlace,
  FirstPlace,
  Riskier,  // faster than the first place, by not keeping its headroom
};

/// The ranking keeps only the best plan of each kind: each tp, pp and setting of sequence
/// parallelism.
struct PlanKind {
  PlanKind(const Layout& layout, std::optional<bool> sequence_parallel, Aim aim = Aim::AnyPlace)
      : tp(layout.tp()), pp(layout.pp), sequence_parallel(sequence_parallel), aim(aim) {}
  friend bool operator==(const PlanKind&, const PlanKind&) = default;

  int tp;
  int pp;
  std::optional<bool> sequence_parallel;  // unset if it is not known yet
  Aim aim;
};

/// The best plans so far, with one of each kind. Less is better: a plan's score is its step time,
/// or where throughput is sought, its time for each sequence.
class Ranking {
 public:
  explicit Ranking(const SearchRequest& request);

  [[nodiscard]] double score(int batch, double seconds) const {
    return is_by_sequence_ ? seconds / batch : seconds;
  }
  [[nodiscard]] double score(const Candidate& candidate) const {
    return score(candidate.plan.workload.global_batch, candidate.prediction.step_time_s);
  }

  /// While the ranking is closed, only plans that beat the first place at the time of closing can
  /// enter.
  void set_closed(bool is_closed) { ceiling_ = is_closed ? best() : INFINITY; }
  /// Whether any plan with this score could enter.
  [[nodiscard]] bool is_open_to(double score) const;
  /// Whether a plan of this kind with this score could enter.
  [[nodiscard]] bool is_open_to(double score, const PlanKind& kind) const;
  /// Whether a plan that takes `share` of the time of the best plan with this tp could take first
  /// place. All other plans that could rank must have been added already.
  [[nodiscard]] bool is_within_reach(int tp, double share) const;
  /// A search for one plan of training first seeks only those that keep their headroom, for which
  /// its bounds are tighter. Returns true if that found nothing, and it should start over.
  bool turn_to_riskier();
  /// Ranks the candidate if the goal admits it and there is a place for it.
  void add(Candidate candidate);
  void move_into(SearchResult& result) &&;

 private:
  struct Entry {
    PlanKind kind;
    double score;
    Candidate candidate;
  };

  [[nodiscard]] double best() const { return ranked_.empty() ? INFINITY : ranked_[0].score; }
  [[nodiscard]] bool is_far_behind(double score) const;

  int places_;
  ServingGoal goal_;
  bool takes_first_;
  bool serves_;
  bool is_by_sequence_;
  bool seeks_riskier_;
  double ceiling_ = INFINITY;
  std::vector<Entry> ranked_;
  std::optional<Candidate> riskier_;
};

}  // namespace tp_plan
