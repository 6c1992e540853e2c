#include "planner/lowering/sibling_parameters.hpp"

#include <algorithm>

namespace tp_plan {

bool are_siblings(const Graph& graph, int parameter, int other) {
  const std::vector<Use>& uses = graph.tensors[parameter].uses;
  const std::vector<Use>& others = graph.tensors[other].uses;
  if (uses.size() != 1 || others.size() != 1 || uses[0].input != others[0].input) return false;
  const Operator& one = graph.ops[uses[0].op];
  const Operator& two = graph.ops[others[0].op];
  return one.kind == OpKind::Linear && two.kind == OpKind::Linear &&
         one.inputs[0] == two.inputs[0] && !graph.is_router(one) && !graph.is_router(two);
}

void group_siblings(std::vector<BucketMember>& members, const Graph& graph) {
  for (auto first = members.begin(); first != members.end();) {
    first = std::stable_partition(first + 1, members.end(), [&](const BucketMember& other) {
      return are_siblings(graph, first->tensor, other.tensor);
    });
  }
}

}  // namespace tp_plan
