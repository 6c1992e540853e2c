#include "planner/search/ranking.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

constexpr double kSlowestRunnerUp = 1.5;  // against the second best

/// A later plan must win by more than rounding, so that ties go to the plainer layout.
bool beats(double seconds, const Finalist& other) {
  return seconds < other.prediction.step_time_s * (1 - 1e-9);
}

}  // namespace

std::vector<Finalist>::const_iterator Ranking::rival(const Layout& layout,
                                                     bool sequence_parallel) const {
  return std::ranges::find_if(ranked_, [&](const Finalist& other) {
    return other.plan.layout.tp() == layout.tp() && other.plan.layout.pp == layout.pp &&
           other.plan.sequence_parallel() == sequence_parallel;
  });
}

bool Ranking::is_open_to(double seconds) const {
  // Places that stay empty would have the whole space searched, for plans that nobody wants.
  if (ranked_.size() > 1 && seconds > kSlowestRunnerUp * ranked_[1].prediction.step_time_s)
    return false;
  return length(ranked_) < places_ || beats(seconds, ranked_.back());
}

bool Ranking::is_open_to(double seconds, const Layout& layout,
                         std::optional<bool> sequence_parallel) const {
  const auto beats_rival = [&](bool setting) {
    const auto other = rival(layout, setting);
    return sequence_parallel.value_or(setting) == setting &&
           (other == ranked_.end() || beats(seconds, *other));
  };
  return is_open_to(seconds) && (beats_rival(false) || (layout.tp() > 1 && beats_rival(true)));
}

void Ranking::add(Finalist finalist) {
  const double seconds = finalist.prediction.step_time_s;
  const auto same_kind = rival(finalist.plan.layout, finalist.plan.sequence_parallel());
  if (same_kind != ranked_.end()) {
    if (!beats(seconds, *same_kind)) return;
    ranked_.erase(same_kind);
  }
  const auto place =
      std::ranges::find_if(ranked_, [&](const Finalist& other) { return beats(seconds, other); });
  ranked_.insert(place, std::move(finalist));
  while (length(ranked_) > places_ ||
         (ranked_.size() > 2 && ranked_.back().prediction.step_time_s >
                                    kSlowestRunnerUp * ranked_[1].prediction.step_time_s))
    ranked_.pop_back();
}

}  // namespace tp_plan
