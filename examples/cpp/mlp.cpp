// A column- then row-parallel MLP on 3 ranks, with sizes that 3 does not divide, held against plain
// loops: example-mlp threads | nccl; or mpirun -np 3 example-mlp mpi | mpi-nccl

#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <random>
#include <tp_plan/linear.hpp>

namespace {

using tp_plan::DenseTensor;
using tp_plan::Extent;
using tp_plan::ProcessGroup;
using Values = std::vector<float>;

constexpr int kRanks = 3;
constexpr int kBatch = 5;
constexpr int kHidden = 7;
constexpr int kInner = 11;

DenseTensor random_tensor(const std::string& name, const std::vector<Extent>& dims,
                          std::mt19937& generator) {
  std::size_t count = 1;
  for (const Extent& dim : dims) count *= dim.size;
  Values values(count);
  std::ranges::generate(values, [&] { return std::normal_distribution<float>()(generator); });
  return {name, dims, values};
}

/// The unsharded layer, with the gradients of its last `backward`.
struct PlainLinear {
  Values forward(const Values& input) {
    x = input;
    Values y(kBatch * bias.size());
    for_each_term([&](std::size_t at_x, std::size_t at_w, std::size_t at_y) {
      y[at_y] += x[at_x] * weight[at_w];
    });
    for (std::size_t i = 0; i < y.size(); ++i) y[i] += bias[i % bias.size()];
    return y;
  }

  Values backward(const Values& dy) {
    Values dx(x.size());
    for_each_term([&](std::size_t at_x, std::size_t at_w, std::size_t at_y) {
      dx[at_x] += dy[at_y] * weight[at_w];
      weight_gradient[at_w] += dy[at_y] * x[at_x];
    });
    for (std::size_t i = 0; i < dy.size(); ++i) bias_gradient[i % bias.size()] += dy[i];
    return dx;
  }

  template <class Visit>
  void for_each_term(const Visit& visit) const {
    const std::size_t outputs = bias.size();
    const std::size_t inputs = weight.size() / outputs;
    for (std::size_t at_y = 0; at_y < kBatch * outputs; ++at_y) {
      for (std::size_t i = 0; i < inputs; ++i)
        visit((at_y / outputs * inputs) + i, (at_y % outputs * inputs) + i, at_y);
    }
  }

  Values weight;
  Values bias;
  Values x{};
  Values weight_gradient = Values(weight.size());
  Values bias_gradient = Values(bias.size());
};

double relative_error(const Values& actual, const Values& expected) {
  double difference = 0;
  double size = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    difference += std::pow(actual.at(i) - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(difference / size);
}

bool matches_unsharded(const ProcessGroup& group) {
  std::mt19937 generator(1);  // every process draws the same
  const Extent batch{"batch", kBatch};
  const Extent hidden{"hidden", kHidden};
  const Extent inner{"inner", kInner};
  const DenseTensor x = random_tensor("x", {batch, hidden}, generator);
  const DenseTensor dy = random_tensor("dy", {batch, hidden}, generator);
  const DenseTensor w1 = random_tensor("w1", {inner, hidden}, generator);
  const DenseTensor b1 = random_tensor("b1", {inner}, generator);
  const DenseTensor w2 = random_tensor("w2", {hidden, inner}, generator);
  const DenseTensor b2 = random_tensor("b2", {hidden}, generator);

  tp_plan::Coordinator coordinator(group);
  tp_plan::ColumnParallelLinear up(coordinator, "up", w1, b1);
  tp_plan::RowParallelLinear down(coordinator, "down", w2, b2);

  tp_plan::NamedTensors tensors;
  tensors["up"] = up.forward(coordinator.partition(x, tp_plan::Split::Replicated));
  const tp_plan::Operation tanh = coordinator.operation({.id = "tanh",
                                                         .kind = "activation",
                                                         .inputs = {tensors["up"]},
                                                         .attributes = {{"function", "tanh"}}});
  coordinator.execute(tanh, tensors);
  const tp_plan::DistributedTensor y = down.forward(tensors["tanh"]);

  tp_plan::NamedTensors gradients;
  gradients["tanh"] = down.backward(coordinator.partition(dy, tp_plan::Split::Replicated));
  coordinator.backward(tanh, tensors, gradients);
  const tp_plan::DistributedTensor dx = up.backward(gradients["up"]);

  PlainLinear plain_up{w1.values, b1.values};
  PlainLinear plain_down{w2.values, b2.values};
  Values activated = plain_up.forward(x.values);
  for (float& value : activated) value = std::tanh(value);
  const Values plain_y = plain_down.forward(activated);
  Values inner_gradient = plain_down.backward(dy.values);
  for (std::size_t i = 0; i < activated.size(); ++i)
    inner_gradient[i] *= 1 - (activated[i] * activated[i]);
  const Values plain_dx = plain_up.backward(inner_gradient);

  std::ostream silent(nullptr);
  std::ostream& out = coordinator.local_ranks()[0] == 0 ? std::cout : silent;
  for (const tp_plan::Partition& part : up.weight().partitions)
    out << "rank " << part.rank << " has " << part.shape[0] << " rows of w1, from "
        << part.offset[0] << '\n';
  for (const tp_plan::Communication& step : down.operation().forward().communication)
    out << "down needs an " << step.kind << ", in which a rank sends " << step.bytes << " bytes\n";
  const tp_plan::OperationStatistics& measured = coordinator.statistics();
  out << measured.operations << " operations moved " << measured.bytes_moved << " bytes\n";

  bool matches = true;
  const auto check = [&](const char* name, const tp_plan::DistributedTensor& actual,
                         const Values& expected) {
    const double error = relative_error(coordinator.whole(actual).values, expected);
    out << "error of " << name << ": " << error << '\n';
    matches = matches && error < 1e-5;
  };
  check("y", y, plain_y);
  check("dx", dx, plain_dx);
  check("dw1", up.weight_gradient(), plain_up.weight_gradient);
  check("db1", up.bias_gradient(), plain_up.bias_gradient);
  check("dw2", down.weight_gradient(), plain_down.weight_gradient);
  check("db2", down.bias_gradient(), plain_down.bias_gradient);
  out << (matches ? "matches" : "differs from") << " the unsharded MLP\n";
  return matches;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, ProcessGroup> groups = {{"threads", ProcessGroup::threads(kRanks)},
                                                      {"mpi", ProcessGroup::mpi()},
                                                      {"nccl", ProcessGroup::nccl(kRanks)},
                                                      {"mpi-nccl", ProcessGroup::mpi_with_nccl()}};
  const auto group = groups.find(argc > 1 ? argv[1] : "threads");
  if (group == groups.end()) throw std::invalid_argument("give threads, mpi, nccl or mpi-nccl");
  return matches_unsharded(group->second) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
