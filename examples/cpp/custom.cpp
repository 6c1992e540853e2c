// Adds an operator and a way to combine partitions: example-custom examples/custom-operator.json

#include <algorithm>
#include <cmath>
#include <iostream>
#include <tp_plan/tp_plan.hpp>

namespace {

using tp_plan::InputBlock;
using tp_plan::OutputBlock;

/// y = x + sin²(a·x), with a frequency a for each feature. The graph file declares it "bi,i->bi".
void snake(const std::vector<InputBlock>& inputs, const OutputBlock& y) {
  const auto x = inputs[0].values;
  const auto a = inputs[1].values;
  for (std::size_t i = 0; i < x.size(); ++i) {
    const float sine = std::sin(a[i % a.size()] * x[i]);
    y.values[i] = x[i] + (sine * sine);
  }
}

/// A rank that has only some samples gives its part of a's gradient, and the plan adds those up.
void snake_backward(const std::vector<InputBlock>& inputs, const InputBlock& dy,
                    const std::vector<OutputBlock>& gradients) {
  const auto x = inputs[0].values;
  const auto a = inputs[1].values;
  for (std::size_t i = 0; i < x.size(); ++i) {
    const std::size_t feature = i % a.size();
    const float slope = std::sin(2 * a[feature] * x[i]);
    gradients[0].values[i] = dy.values[i] * (1 + (a[feature] * slope));
    gradients[1].values[feature] += dy.values[i] * x[i] * slope;
  }
}

bool plans_and_verifies(const char* graph) {
  tp_plan::register_kernel("snake", {snake, snake_backward});
  const tp_plan::Result plan =
      tp_plan::plan(graph, "cpu:6", {{"global_batch", 64}, {"dp", 2}, {"tp", 3}});
  const tp_plan::Result proof = tp_plan::verify(plan);
  std::cout << plan.text << '\n' << proof.text << '\n';
  return proof.ok;
}

std::vector<float> largest(const std::vector<tp_plan::Extent>& /*dims*/,
                           const std::vector<tp_plan::LocalPartition>& partitions) {
  std::vector<float> result = partitions[0].values;
  for (const tp_plan::LocalPartition& partition : partitions)
    std::ranges::transform(result, partition.values, result.begin(), std::ranges::max);
  return result;
}

bool combines_by_maximum() {
  const auto cost_s = [](int partitions, std::int64_t elements) {
    return 1e-9 * static_cast<double>(partitions * elements);
  };
  tp_plan::register_pattern("maximum", {largest, cost_s});

  tp_plan::Coordinator coordinator(tp_plan::ProcessGroup::threads(3));
  tp_plan::NamedTensors tensors;
  tensors["scores"] = coordinator.zeros(coordinator.distribute(
      "scores", {{"classes", 3}}, tp_plan::Partitioning::along({"partial"})));
  for (tp_plan::LocalPartition& own : tensors["scores"].local) {
    std::ranges::fill(own.values, 1.0F);
    own.values[own.rank] = static_cast<float>(5 + own.rank);
  }
  const tp_plan::Operation best =
      coordinator.combination("best", tensors["scores"], tp_plan::Combination::custom("maximum"));
  coordinator.execute(best, tensors);
  const std::vector<float> values = coordinator.whole(tensors["best"]).values;
  std::cout << "The maximum over 3 ranks is " << values[0] << ' ' << values[1] << ' ' << values[2]
            << ", and is priced at " << best.forward().predicted_s * 1e6 << " us\n";
  return values == std::vector<float>{5, 6, 7};
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("give the path of custom-operator.json");
  return plans_and_verifies(argv[1]) && combines_by_maximum() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
