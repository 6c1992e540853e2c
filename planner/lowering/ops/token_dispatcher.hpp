#pragma once

#include <vector>

#include "planner/lowering/emitter.hpp"

namespace tp_plan {

/// How another framework takes tokens to their experts and back. Its instructions are priced but
/// never run.
class TokenDispatcher {
 public:
  /// `tokens` is the layout of the experts' input. The other arguments must outlive this.
  TokenDispatcher(Emitter& emitter, const Routing& routing, const RouteOptions& options,
                  const TensorLayout& tokens);

  /// Returns the rows that this rank's experts get. `inputs` are those of a Dispatch.
  Operand dispatch(std::vector<Operand> inputs);
  /// Returns a row for each choice of the rank's own tokens.
  Operand send_back(Operand held);

 private:
  Operand allocate_rows(std::int64_t count);
  Operand move(CommKind kind, const Group& group, const Operand& from, std::int64_t chunk_rows,
               std::int64_t result_rows);
  Operand exchange(const Operand& from, std::int64_t result_rows);
  Operand sort_by_expert(const Operand& rows);
  [[nodiscard]] Group along(ExpertAxis axis) const;
  [[nodiscard]] double sent_share() const;

  Emitter& emitter_;
  const Routing& routing_;
  const RouteOptions& options_;
  Dispatcher kind_;
  DType dtype_;
  std::int64_t width_;
};

}  // namespace tp_plan
