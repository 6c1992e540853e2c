#pragma once

#include <map>
#include <span>
#include <vector>

#include "planner/lowering/ops/expert_rows.hpp"

namespace tp_plan {

/// What the experts compute on the rows that have reached them, with their biases and adapters.
///
/// An adapter normally adds x·Aᵀ·Bᵀ to the rows' results. With eager modules it is applied as PEFT
/// does: each pass builds W + B·A for all experts, and backward reduces that sum's whole gradient
/// to those of A and B.
class ExpertMlp {
 public:
  ExpertMlp(const OperatorCall& call, ExpertRows rows);

  /// Returns the results.
  Operand forward(const Operand& rows);
  /// What `forward` leaves for the backward pass, which hands it to `restore`.
  [[nodiscard]] std::vector<Operand> saved() const;
  void restore(std::span<const Operand> saved);

  /// Returns the gradient of the rows, given that of the results.
  Operand backward(const Operand& incoming);
  /// The gradients that `backward` leaves, so that its result can travel meanwhile.
  void finish_backward(const Operand& rows);

 private:
  [[nodiscard]] bool learns(int input) const;
  [[nodiscard]] bool is_merged(int matrix) const;
  [[nodiscard]] bool has_low_rank_rows(int matrix) const;
  [[nodiscard]] Operand weight(int matrix) const;
  [[nodiscard]] MatmulOptions of_matrix(int matrix, MatmulOptions options) const;
  [[nodiscard]] MatmulOptions scaled(MatmulOptions options) const;

  Operand activate();
  Operand project(const Operand& rows, int matrix, const Operand& result);
  void project_back(const Operand& incoming, int matrix, const Operand& result);
  [[nodiscard]] bool needs_input_rows(int matrix) const;
  void add_matrix_gradients(const Operand& incoming, const Operand& rows, int matrix);

  [[nodiscard]] int bias_of(int matrix) const;
  [[nodiscard]] bool is_padded(int matrix) const;
  Operand padded_like(const Operand& bias);
  void add_bias_gradient(int matrix, const Operand& incoming);

  void merge(int matrix);
  void reduce_merged_gradients();
  void through_b(const Operand& incoming, int matrix);
  void through_a(int matrix, const Operand& result);
  void add_gradient_of_a(int matrix, const Operand& rows);

  const OperatorCall& call_;
  const Operator& op_;
  ExpertRows rows_;
  Emitter& emitter_;
  ExpertInputs places_;
  std::int64_t inner_;
  std::int64_t outer_;
  std::vector<Operand> branches_;  // the inputs of the activation
  std::vector<Operand> of_branches_;
  /// x·Aᵀ by the input A, or W + B·A by the input W.
  std::map<int, Operand> adapted_;
  std::map<int, Operand> of_adapted_;
};

}  // namespace tp_plan
