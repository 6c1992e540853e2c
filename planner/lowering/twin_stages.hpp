#pragma once

#include <map>
#include <optional>
#include <vector>

#include "planner/plan.hpp"

namespace tp_plan {

/// Whether layers share a tensor, so that a stage's program depends on where the others lie. Tied
/// weights of the embedding and the head concern only the stages of those two.
bool ties_layers(const Graph& graph);

/// Two stages of a training pipeline that run the same instructions, on other layers and with other
/// neighbours. Most stages have a twin, and copying one is much faster than lowering it.
class TwinStages {
 public:
  /// `original` and `twin` list the chunks of each stage. There is no result if the stages differ
  /// in more than that. The plan must not tie its layers, and must outlive the result.
  static std::optional<TwinStages> match(const Plan& plan,
                                         const std::vector<std::vector<Segment>>& chunks,
                                         const std::vector<int>& original,
                                         const std::vector<int>& twin);

  /// The twin's chunk for each of the original's.
  [[nodiscard]] const std::map<int, int>& chunks() const { return chunks_; }
  /// The twin's program, but still with the original's schedule and places of activation slots.
  [[nodiscard]] StageProgram copy(StageProgram original) const;

 private:
  explicit TwinStages(const Layout& layout) : layout_(&layout) {}
  void readdress(const Task& task, Transfer& transfer) const;

  const Layout* layout_;
  std::map<int, int> chunks_;
  std::map<int, int> first_layers_;
};

}  // namespace tp_plan
