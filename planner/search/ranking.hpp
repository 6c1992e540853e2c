#pragma once

#include <optional>
#include <vector>

#include "planner/search/search.hpp"

namespace tp_plan {

/// What sets the places of a ranking apart.
struct PlanKind {
  PlanKind(const Layout& layout, std::optional<bool> sequence_parallel)
      : tp(layout.tp()), pp(layout.pp), sequence_parallel(sequence_parallel) {}
  friend bool operator==(const PlanKind&, const PlanKind&) = default;

  int tp;
  int pp;
  std::optional<bool> sequence_parallel;  // either, if it is not known yet
};

/// The fastest plans so far, with one of each kind.
class Ranking {
 public:
  explicit Ranking(int places) : places_(places) {}

  /// Whether any plan that takes `seconds` could enter.
  [[nodiscard]] bool is_open_to(double seconds) const;
  /// Whether one of this kind could.
  [[nodiscard]] bool is_open_to(double seconds, const PlanKind& kind) const;
  void add(Finalist finalist);
  std::vector<Finalist> take() &&;

 private:
  struct Entry {
    PlanKind kind;
    Finalist finalist;

    [[nodiscard]] double seconds() const { return finalist.prediction.step_time_s; }
  };

  int places_;
  std::vector<Entry> ranked_;
};

}  // namespace tp_plan
