#include "planner/search/ranking.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

constexpr double kSlowestRunnerUp = 1.5;  // against the second best

/// A later plan must win by more than rounding, so that ties go to the plainer layout.
bool beats(double seconds, double other_s) { return seconds < other_s * (1 - 1e-9); }

}  // namespace

bool Ranking::is_open_to(double seconds) const {
  // Places that stay empty would have the whole space searched, for plans that nobody wants.
  if (ranked_.size() > 1 && seconds > kSlowestRunnerUp * ranked_[1].seconds()) return false;
  return length(ranked_) < places_ || beats(seconds, ranked_.back().seconds());
}

bool Ranking::is_open_to(double seconds, const PlanKind& kind) const {
  const auto beats_rival = [&](bool setting) {
    PlanKind known = kind;
    known.sequence_parallel = setting;
    const auto rival = std::ranges::find(ranked_, known, &Entry::kind);
    return kind.sequence_parallel.value_or(setting) == setting &&
           (rival == ranked_.end() || beats(seconds, rival->seconds()));
  };
  return is_open_to(seconds) && (beats_rival(false) || (kind.tp > 1 && beats_rival(true)));
}

void Ranking::add(Finalist finalist) {
  const double seconds = finalist.prediction.step_time_s;
  const PlanKind kind(finalist.plan.layout, finalist.plan.sequence_parallel());
  const auto rival = std::ranges::find(ranked_, kind, &Entry::kind);
  if (rival != ranked_.end()) {
    if (!beats(seconds, rival->seconds())) return;
    ranked_.erase(rival);
  }
  const auto place = std::ranges::find_if(
      ranked_, [&](const Entry& other) { return beats(seconds, other.seconds()); });
  ranked_.insert(place, {kind, std::move(finalist)});
  while (length(ranked_) > places_ ||
         (ranked_.size() > 2 && ranked_.back().seconds() > kSlowestRunnerUp * ranked_[1].seconds()))
    ranked_.pop_back();
}

std::vector<Finalist> Ranking::take() && {
  std::vector<Finalist> finalists;
  finalists.reserve(ranked_.size());
  for (Entry& entry : ranked_) finalists.push_back(std::move(entry.finalist));
  return finalists;
}

}  // namespace tp_plan
