#include "support/operations.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "tp_plan/custom.hpp"

namespace tp_plan::testing {
namespace {

DenseTensor ids_below(int end, const std::vector<Extent>& dims) {
  DenseTensor ids = random_tensor("ids", dims);
  for (float& id : ids.values) id = static_cast<float>(std::lround(std::abs(id) * 1000) % end);
  return ids;
}

void snake_forward(const std::vector<InputBlock>& inputs, const OutputBlock& y) {
  const auto x = inputs[0].values;
  const auto a = inputs[1].values;
  for (std::size_t i = 0; i < x.size(); ++i)
    y.values[i] = x[i] + std::pow(std::sin(a[i % a.size()] * x[i]), 2.0F);
}

void snake_backward(const std::vector<InputBlock>& inputs, const InputBlock& dy,
                    const std::vector<OutputBlock>& gradients) {
  const auto x = inputs[0].values;
  const auto a = inputs[1].values;
  for (std::size_t i = 0; i < x.size(); ++i) {
    const float slope = std::sin(2 * a[i % a.size()] * x[i]);
    gradients[0].values[i] = dy.values[i] * (1 + (a[i % a.size()] * slope));
    gradients[1].values[i % a.size()] += dy.values[i] * x[i] * slope;
  }
}

Values softmax_of(const InputBlock& x) {
  Values y(x.values.begin(), x.values.end());
  for (auto row = y.begin(); row != y.end(); row += x.shape.back()) {
    const std::span<float> own(row, x.shape.back());
    for (float& value : own) value = std::exp(value);
    const float sum = std::accumulate(own.begin(), own.end(), 0.0F);
    for (float& value : own) value /= sum;
  }
  return y;
}

void softmax_backward(const std::vector<InputBlock>& inputs, const InputBlock& dy,
                      const std::vector<OutputBlock>& gradients) {
  const Values y = softmax_of(inputs[0]);
  const std::int64_t width = dy.shape.back();
  for (std::int64_t row = 0; row < std::ssize(y); row += width) {
    const float mean =
        std::inner_product(y.begin() + row, y.begin() + row + width, dy.values.begin() + row, 0.0F);
    for (std::int64_t i = row; i < row + width; ++i)
      gradients[0].values[i] = y[i] * (dy.values[i] - mean);
  }
}

void check_as_said(const OperationStatistics& measured, const Requirements& said) {
  CHECK(std::ranges::max(measured.memory_bytes) == said.memory_bytes);
  CHECK((measured.bytes_moved == 0) == said.communication.empty());
}

}  // namespace

DenseTensor random_tensor(const std::string& name, const std::vector<Extent>& dims) {
  std::seed_seq seed(name.begin(), name.end());
  std::mt19937 generator(seed);
  std::size_t count = 1;
  for (const Extent& dim : dims) count *= dim.size;
  Values values(count);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return {name, dims, values};
}

double error_of(const Values& actual, const Values& expected) {
  REQUIRE(actual.size() == expected.size());
  double difference = 0;
  double largest = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (std::isnan(actual[i])) return INFINITY;
    difference = std::max<double>(difference, std::abs(actual[i] - expected[i]));
    largest = std::max<double>(largest, std::abs(expected[i]));
  }
  return difference / largest;
}

void register_test_kernels() {
  register_kernel("snake", {snake_forward, snake_backward});
  register_kernel("softmax", {[](const std::vector<InputBlock>& inputs, const OutputBlock& y) {
                                std::ranges::copy(softmax_of(inputs[0]), y.values.begin());
                              },
                              softmax_backward});
}

const std::vector<OperationCase>& operation_cases() {
  static const std::vector<OperationCase> cases = [] {
    register_test_kernels();
    const Extent seq{"seq", 7};
    const Extent batch{"batch", 5};
    const Extent hidden{"hidden", 11};
    const Extent inner{"inner", 13};
    const Extent vocab{"vocab", 17};
    const std::vector<Extent> heads = {seq, batch, {"heads", 5}, {"size", 8}};
    const DenseTensor x = random_tensor("x", {seq, batch, hidden});
    const DenseTensor other = random_tensor("other", x.dims);
    const DenseTensor scale = random_tensor("scale", {hidden});
    const DenseTensor weight = random_tensor("w", {inner, hidden});
    const DenseTensor q = random_tensor("q", heads);
    const DenseTensor ids = ids_below(17, {seq, batch});
    return std::vector<OperationCase>{
        {"linear", {x, weight}},
        {"linear", {x, weight, random_tensor("b", {inner})}},
        {"matmul", {x, weight}, {{"equation", "sbh,ih->sbi"}}},
        {"add", {x, other}},
        {"add", {x, x}},
        {"activation", {x, other}, {{"function", "silu"}}},
        {"layer_norm", {x, scale, random_tensor("shift", {hidden})}},
        {"rms_norm", {x, scale}, {{"epsilon", 1e-6}}},
        {"attention", {q, random_tensor("k", heads), random_tensor("v", heads)}},
        {"rotary", {q, {"positions", {seq}, {0, 1, 2, 3, 4, 5, 6}}}, {}, 1},
        {"embedding", {ids, random_tensor("table", {vocab, hidden})}, {}, 0},
        {"cross_entropy", {random_tensor("logits", {seq, batch, vocab}), ids}, {}, 1},
        {"mean_square", {x}},
        {"custom", {x, scale}, {{"kernel", "snake"}, {"equation", "sbh,h->sbh"}}},
        {"custom", {x}, {{"kernel", "softmax"}, {"equation", "sbh->sbh"}, {"whole", "h"}}}};
  }();
  return cases;
}

OperationResults execute_case(Coordinator& coordinator, const OperationCase& tested,
                              const Partitioning& inputs, const Partitioning& strategy,
                              const std::optional<Partitioning>& output) {
  NamedTensors tensors;
  OperationRequest request{"y", tested.kind, {}, tested.attributes, strategy, output};
  for (const DenseTensor& input : tested.inputs) {
    const bool holds_ids = std::ssize(request.inputs) == tested.ids;
    tensors[input.name] = coordinator.partition(input, holds_ids ? Split::Replicated : inputs);
    request.inputs.push_back(tensors[input.name]);
  }
  const Operation operation = coordinator.operation(request);
  check_as_said(coordinator.execute(operation, tensors), operation.forward());
  OperationResults results = {{"y", coordinator.whole(tensors["y"]).values}};

  NamedTensors gradients;
  if (const Distribution& y = operation.output(); !y.dims.empty()) {
    Words sharding = y.sharding;
    std::ranges::replace(sharding, std::string("partial"), std::string("replicated"));
    gradients["y"] =
        coordinator.partition(random_tensor("y", y.dims), Partitioning::along(sharding));
  }
  check_as_said(coordinator.backward(operation, tensors, gradients),
                operation.backward().value_or(Requirements{}));
  gradients.erase("y");
  CHECK_FALSE(gradients.empty());
  for (const auto& [name, gradient] : gradients) results[name] = coordinator.whole(gradient).values;
  return results;
}

void check_same(const OperationResults& actual, const OperationResults& expected,
                double tolerance) {
  REQUIRE(actual.size() == expected.size());
  for (const auto& result : expected)
    CHECK_MESSAGE(error_of(actual.at(result.first), result.second) <= tolerance, result.first);
}

}  // namespace tp_plan::testing
