#include "planner/search/ranking.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "planner/confidence.hpp"

namespace tp_plan {
namespace {

// A ranked plan is at most this many times slower than the second best.
constexpr double kSlowestRunnerUp = 1.5;

// A plan without headroom must take less than this share of the best time.
constexpr double kWorthARisk = 0.999;

/// A later plan must win by more than rounding, so that ties go to the plainer layout.
bool beats(double score, double other) { return score < other * (1 - 1e-9); }

}  // namespace

Ranking::Ranking(const SearchRequest& request)
    : places_(request.candidates),
      goal_(request.goal),
      takes_first_(request.takes_first),
      serves_(request.workload.inference.has_value()),
      is_by_sequence_(serves_ && goal_.objective == Objective::Throughput),
      seeks_riskier_(serves_ || (places_ > 1 && !takes_first_)) {}

/// Whether a plan is too slow to be worth a place. Without this cut-off, an empty place would make
/// the search visit every layout of training, for plans that nobody wants.
bool Ranking::is_far_behind(double score) const {
  return !serves_ && ranked_.size() > 1 && score > kSlowestRunnerUp * ranked_[1].score;
}

bool Ranking::is_open_to(double score) const {
  if (takes_first_ && !ranked_.empty()) return false;
  return beats(score, ceiling_) && !is_far_behind(score) &&
         (length(ranked_) < places_ || beats(score, ranked_.back().score));
}

bool Ranking::is_open_to(double score, const PlanKind& kind) const {
  if (kind.aim == Aim::FirstPlace) return beats(score, best());
  if (kind.aim == Aim::Riskier) {
    // If only one plan is wanted, a riskier one is sought only while no plan keeps its headroom.
    return seeks_riskier_ && (places_ > 1 || ranked_.empty()) && score < kWorthARisk * best() &&
           (!riskier_ || beats(score, this->score(*riskier_)));
  }
  const auto beats_rival = [&](bool setting) {
    PlanKind known = kind;
    known.sequence_parallel = setting;
    const auto rival = std::ranges::find(ranked_, known, &Entry::kind);
    return kind.sequence_parallel.value_or(setting) == setting &&
           (rival == ranked_.end() || beats(score, rival->score));
  };
  return is_open_to(score) && (beats_rival(false) || (kind.tp > 1 && beats_rival(true)));
}

bool Ranking::is_within_reach(int tp, double share) const {
  if (ranked_.empty()) return true;
  const auto own = std::ranges::find(ranked_, tp, [](const Entry& each) { return each.kind.tp; });
  // A tp that is not ranked is either behind the last place, or does not fit at all.
  if (own == ranked_.end() && length(ranked_) < places_) return true;
  return beats(share * (own == ranked_.end() ? ranked_.back() : *own).score, best());
}

bool Ranking::turn_to_riskier() {
  if (seeks_riskier_ || takes_first_ || !ranked_.empty()) return false;
  seeks_riskier_ = true;
  return true;
}

void Ranking::add(Candidate candidate) {
  if (!goal_.admits(candidate.prediction)) return;
  const double own = score(candidate);
  if (is_near_limit(candidate.plan, candidate.prediction)) {
    if (!riskier_ || beats(own, score(*riskier_))) riskier_ = std::move(candidate);
    return;
  }
  if (!beats(own, ceiling_)) return;
  const PlanKind kind(candidate.plan.layout, candidate.plan.sequence_parallel());
  const auto rival = std::ranges::find(ranked_, kind, &Entry::kind);
  if (rival != ranked_.end()) {
    if (candidate.prediction.has_run ? beats(rival->score, own) : !beats(own, rival->score)) return;
    ranked_.erase(rival);
  }
  const auto place =
      std::ranges::find_if(ranked_, [&](const Entry& other) { return beats(own, other.score); });
  ranked_.insert(place, {kind, own, std::move(candidate)});
  while (length(ranked_) > places_ || is_far_behind(ranked_.back().score)) ranked_.pop_back();
}

void Ranking::move_into(SearchResult& result) && {
  if (riskier_ && score(*riskier_) < kWorthARisk * best()) result.riskier = std::move(riskier_);
  for (Entry& entry : ranked_) result.ranked.push_back(std::move(entry.candidate));
}

}  // namespace tp_plan
