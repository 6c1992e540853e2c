#pragma once

#include <optional>
#include <vector>

#include "planner/search/search.hpp"

namespace tp_plan {

/// The fastest plans so far, with one for each tp, pp and setting of sequence parallelism.
class Ranking {
 public:
  explicit Ranking(int places) : places_(places) {}

  /// Whether any plan that takes `seconds` could enter.
  [[nodiscard]] bool is_open_to(double seconds) const;
  /// Whether one of this layout could.
  [[nodiscard]] bool is_open_to(double seconds, const Layout& layout,
                                std::optional<bool> sequence_parallel) const;
  void add(Finalist finalist);
  std::vector<Finalist> take() && { return std::move(ranked_); }

 private:
  [[nodiscard]] std::vector<Finalist>::const_iterator rival(const Layout& layout,
                                                            bool sequence_parallel) const;

  int places_;
  std::vector<Finalist> ranked_;
};

}  // namespace tp_plan
