#include "planner/lowering/ops/expert_mlp.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "core/arithmetic.hpp"

namespace tp_plan {

ExpertMlp::ExpertMlp(const OperatorCall& call, ExpertRows rows)
    : call_(call),
      op_(rows.emitter.graph.ops[call.op]),
      rows_(std::move(rows)),
      emitter_(rows_.emitter),
      places_(emitter_.graph, op_),
      inner_(call.inputs[places_.down].layout.shape[2]),
      outer_(call.inputs[places_.down].layout.shape[1]) {}

Operand ExpertMlp::forward(const Operand& rows) {
  for (int matrix = kFirstExpertMatrix; matrix <= places_.down; ++matrix) merge(matrix);
  for (int matrix = kFirstExpertMatrix; matrix < places_.down; ++matrix)
    branches_.push_back(project(rows, matrix, rows_.allocate_inner(inner_)));
  const Operand results = rows_.allocate(outer_);
  return project(activate(), places_.down, results);
}

std::vector<Operand> ExpertMlp::saved() const {
  std::vector<Operand> all = branches_;
  for (const Operand& each : adapted_ | std::views::values) all.push_back(each);
  return all;
}

void ExpertMlp::restore(std::span<const Operand> saved) {
  auto next = saved.begin();
  for (int matrix = kFirstExpertMatrix; matrix <= places_.down; ++matrix) {
    if (matrix < places_.down) branches_.push_back(*next++);
    if (places_.a_of(matrix) >= 0) adapted_[is_merged(matrix) ? matrix : places_.a_of(matrix)] = {};
  }
  for (auto& [input, each] : adapted_) each = *next++;
}

Operand ExpertMlp::backward(const Operand& incoming) {
  const int down = places_.down;
  through_b(incoming, down);
  const Operand activated = needs_input_rows(down) ? activate() : Operand{};
  add_matrix_gradients(incoming, activated, down);
  add_gradient_of_a(down, activated);

  std::vector inputs = {rows_.allocate_inner(inner_)};
  project_back(incoming, down, inputs[0]);
  through_a(down, inputs[0]);
  reduce_merged_gradients();
  inputs.insert(inputs.end(), branches_.begin(), branches_.end());
  of_branches_.resize(branches_.size());
  std::ranges::generate(of_branches_, [&] { return rows_.allocate_inner(inner_); });
  rows_.elementwise(KernelKind::ActivationBackward, inputs, of_branches_,
                    op_.as<ExpertsAttributes>().activation);

  const Operand of_rows = rows_.allocate(outer_);
  for (int branch = 0; branch < length(branches_); ++branch) {
    const int matrix = kFirstExpertMatrix + branch;
    project_back(of_branches_[branch], matrix, accumulating(of_rows, branch > 0));
    through_b(of_branches_[branch], matrix);
  }
  through_a(kFirstExpertMatrix, of_rows);
  return of_rows;
}

void ExpertMlp::finish_backward(const Operand& rows) {
  for (int branch = 0; branch < length(branches_); ++branch)
    add_matrix_gradients(of_branches_[branch], rows, kFirstExpertMatrix + branch);
  add_gradient_of_a(kFirstExpertMatrix, rows);
  reduce_merged_gradients();
}

bool ExpertMlp::learns(int input) const {
  return input >= 0 && emitter_.graph.tensors[op_.inputs[input]].has_gradient();
}

bool ExpertMlp::is_merged(int matrix) const {
  return places_.a_of(matrix) >= 0 && emitter_.traits.eager_modules;
}

bool ExpertMlp::has_low_rank_rows(int matrix) const {
  return places_.a_of(matrix) >= 0 && !emitter_.traits.eager_modules;
}

Operand ExpertMlp::weight(int matrix) const {
  return is_merged(matrix) ? adapted_.at(matrix) : call_.inputs[matrix];
}

MatmulOptions ExpertMlp::of_matrix(int matrix, MatmulOptions options) const {
  if (!is_merged(matrix)) options.quantised = emitter_.gemm_dtype(op_);
  return options;
}

MatmulOptions ExpertMlp::scaled(MatmulOptions options) const {
  options.scale = op_.as<ExpertsAttributes>().adapter_scale;
  return options;
}

Operand ExpertMlp::activate() {
  const Operand activated = rows_.allocate_inner(inner_);
  rows_.elementwise(KernelKind::Activation, branches_, {activated},
                    op_.as<ExpertsAttributes>().activation);
  return activated;
}

Operand ExpertMlp::project(const Operand& rows, int matrix, const Operand& result) {
  std::vector inputs = {rows, weight(matrix)};
  if (places_.first_bias >= 0) {
    const Operand& bias = call_.inputs[bias_of(matrix)];
    inputs.push_back(is_padded(matrix) ? padded_like(bias) : bias);
    if (is_padded(matrix)) emitter_.kernel(KernelKind::Copy, {bias}, {inputs.back()});
  }
  MatmulOptions options = of_matrix(matrix, ExpertRows::kProject);
  if (emitter_.options.pass != Pass::Training && emitter_.traits.joins_projections &&
      matrix != places_.down)
    options.joint_share = 1.0F / static_cast<float>(places_.down - kFirstExpertMatrix);
  rows_.gemm(std::move(inputs), result, options);
  if (!has_low_rank_rows(matrix)) return result;
  const int a = places_.a_of(matrix);
  if (!adapted_.contains(a)) {
    adapted_[a] = rows_.allocate(call_.inputs[a].layout.shape[1]);
    rows_.gemm({rows, call_.inputs[a]}, adapted_[a], ExpertRows::kProject);
  }
  rows_.gemm({adapted_[a], call_.inputs[places_.b_of(matrix)]}, accumulating(result),
             scaled(ExpertRows::kProject));
  return result;
}

void ExpertMlp::project_back(const Operand& incoming, int matrix, const Operand& result) {
  rows_.gemm({incoming, weight(matrix)}, result, of_matrix(matrix, ExpertRows::kProjectBack));
}

bool ExpertMlp::needs_input_rows(int matrix) const {
  return learns(matrix) || learns(places_.a_of(matrix)) || is_merged(matrix);
}

void ExpertMlp::add_matrix_gradients(const Operand& incoming, const Operand& rows, int matrix) {
  const MatmulOptions options = of_matrix(matrix, ExpertRows::kOuterProduct);
  if (learns(matrix)) rows_.gemm({incoming, rows}, call_.input_gradients[matrix], options);
  if (is_merged(matrix)) {
    of_adapted_[matrix] = emitter_.allocate(weight(matrix).layout);
    rows_.gemm({incoming, rows}, of_adapted_[matrix], options);
  } else if (const int b = places_.b_of(matrix); learns(b)) {
    rows_.gemm({incoming, adapted_.at(places_.a_of(matrix))}, call_.input_gradients[b],
               scaled(ExpertRows::kOuterProduct));
  }
  add_bias_gradient(matrix, incoming);
}

int ExpertMlp::bias_of(int matrix) const {
  return places_.first_bias + matrix - kFirstExpertMatrix;
}

/// Whether the matrix's bias is padded with zeros to its full width. Under expert-tp, each rank
/// adds only its own features of the last bias to its partial result.
bool ExpertMlp::is_padded(int matrix) const {
  return matrix == places_.down && emitter_.mesh.expert_tp > 1;
}

Operand ExpertMlp::padded_like(const Operand& bias) {
  TensorLayout layout = bias.layout;
  layout.sharding[kExpertTpAxis] = {};
  return emitter_.allocate(layout);
}

void ExpertMlp::add_bias_gradient(int matrix, const Operand& incoming) {
  if (places_.first_bias < 0 || !learns(bias_of(matrix))) return;
  const Operand& gradient = call_.input_gradients[bias_of(matrix)];
  const Operand sums = is_padded(matrix) ? padded_like(gradient) : gradient;
  if (is_padded(matrix)) emitter_.kernel(KernelKind::Zero, {}, {sums});
  rows_.sum(incoming, accumulating(sums));
  if (is_padded(matrix)) emitter_.kernel(KernelKind::Copy, {sums}, {gradient});
}

void ExpertMlp::merge(int matrix) {
  if (!is_merged(matrix)) return;
  TensorLayout layout = call_.inputs[matrix].layout;
  layout.packed_bits = 0;
  const Operand& sum = adapted_[matrix] = emitter_.allocate(layout);
  emitter_.kernel(KernelKind::Copy, {call_.inputs[matrix]}, {sum});
  emitter_.kernel(KernelKind::Matmul,
                  {call_.inputs[places_.b_of(matrix)], call_.inputs[places_.a_of(matrix)]},
                  {accumulating(sum)}, scaled({1, 1}));
}

void ExpertMlp::reduce_merged_gradients() {
  if (!emitter_.traits.eager_modules) return;
  for (const auto& [matrix, whole] : std::exchange(of_adapted_, {})) {
    const int a = places_.a_of(matrix);
    const int b = places_.b_of(matrix);
    if (learns(b))
      emitter_.kernel(KernelKind::Matmul, {whole, call_.inputs[a]}, {call_.input_gradients[b]},
                      scaled({1, 1, false, true}));
    if (learns(a))
      emitter_.kernel(KernelKind::Matmul, {call_.inputs[b], whole}, {call_.input_gradients[a]},
                      scaled({1, 1, true, false}));
  }
}

/// Adds a matrix's share to the gradient of x·Aᵀ.
void ExpertMlp::through_b(const Operand& incoming, int matrix) {
  if (!has_low_rank_rows(matrix)) return;
  const int a = places_.a_of(matrix);
  const auto [entry, is_new] = of_adapted_.try_emplace(a);
  if (is_new) entry->second = emitter_.allocate(adapted_.at(a).layout);
  rows_.gemm({incoming, call_.inputs[places_.b_of(matrix)]}, accumulating(entry->second, !is_new),
             scaled(ExpertRows::kProjectBack));
}

/// Adds the adapter's share to the gradient of the matrix's input.
void ExpertMlp::through_a(int matrix, const Operand& result) {
  if (!has_low_rank_rows(matrix)) return;
  const int a = places_.a_of(matrix);
  rows_.gemm({of_adapted_.at(a), call_.inputs[a]}, accumulating(result), ExpertRows::kProjectBack);
}

void ExpertMlp::add_gradient_of_a(int matrix, const Operand& rows) {
  if (const int a = places_.a_of(matrix); has_low_rank_rows(matrix) && learns(a))
    rows_.gemm({of_adapted_.at(a), rows}, call_.input_gradients[a], ExpertRows::kOuterProduct);
}

}  // namespace tp_plan
