#include "support/operations.hpp"

#include <set>

#include "tp_plan/linear.hpp"

namespace tp_plan::testing {
namespace {

Words kinds_in(const Requirements& needs) {
  Words kinds;
  for (const Communication& step : needs.communication) kinds.push_back(step.kind);
  return kinds;
}

TEST_CASE("every operation under every strategy gives one rank's outputs and gradients") {
  Coordinator one(ProcessGroup::threads(1));
  std::set<Split> used;
  for (const int ranks : {3, 4}) {
    Coordinator many(ProcessGroup::threads(ranks));
    for (const OperationCase& tested : operation_cases()) {
      const OperationResults expected =
          execute_case(one, tested, Split::Replicated, Split::Automatic);
      for (int number = 0; number <= static_cast<int>(Split::Replicated); ++number) {
        const auto split = static_cast<Split>(number);
        INFO(tested.kind, " on ", ranks, " by strategy ", number);
        try {
          for (const Partitioning& inputs :
               {Partitioning(Split::Replicated), Partitioning(Split::Row),
                Partitioning::along({"partial"})})
            check_same(execute_case(many, tested, inputs, split), expected);
          used.insert(split);
        } catch (const InputError& error) {
          const std::string message = error.what();
          CHECK_MESSAGE((message.find("cannot be split by") != std::string::npos ||
                         message.find("two axes") != std::string::npos),
                        message);
          CHECK(split != Split::Automatic);
        }
      }
    }
  }
  CHECK(used.size() == 9);
}

TEST_CASE("the output lies where it is asked for") {
  Coordinator one(ProcessGroup::threads(1));
  Coordinator three(ProcessGroup::threads(3));
  const OperationCase& linear = operation_cases()[1];
  for (const char* word : {"seq", "inner", "replicated", "partial", "single"}) {
    INFO(word);
    check_same(execute_case(three, linear, Split::Column, Split::Row, Partitioning::along({word})),
               execute_case(one, linear, Split::Replicated, Split::Automatic));
  }
}

TEST_CASE("an operation derives its partitions, communication and memory") {
  const Coordinator four(ProcessGroup::threads(4),
                         {.dtype = "bf16", .cluster = "h100:4", .grid = {4}});
  const std::vector<Extent> x = {{"seq", 4096}, {"batch", 1}, {"in", 8192}};
  const std::vector<Extent> w = {{"out", 2048}, {"in", 8192}};
  const Operation row = four.operation(
      {"y", "linear", {four.distribute("x", x, Split::Row), four.distribute("w", w, Split::Row)}});
  CHECK(row.id() == "y");
  CHECK(row.kind() == "linear");
  CHECK(row.strategy() == "row");
  CHECK(row.inputs()[1].partitions[3].offset == std::vector<std::int64_t>{0, 6144});
  CHECK(row.output().sharding == Words{"replicated"});
  constexpr std::int64_t kOutputBytes = std::int64_t{4096} * 2048 * 2;
  REQUIRE(kinds_in(row.forward()) == Words{"all_reduce"});
  CHECK(row.forward().communication[0].ranks == 4);
  CHECK(row.forward().communication[0].bytes == kOutputBytes * 3 / 2);
  CHECK(row.forward().memory_bytes >= kOutputBytes * 5 / 2);
  CHECK(row.forward().memory_bytes <= kOutputBytes * 7 / 2);

  const Operation column = four.operation(
      {"y",
       "linear",
       {four.distribute("x", x, Split::Sequence), four.distribute("w", w, Split::Column)},
       {},
       Split::Column});
  CHECK(kinds_in(column.forward()) == Words{"all_gather"});
  CHECK(kinds_in(column.backward().value_or(Requirements{})).back() == "reduce_scatter");
}

TEST_CASE("statistics add up until they are reset") {
  Coordinator three(ProcessGroup::threads(3));
  execute_case(three, operation_cases()[0], Split::Row, Split::Row);
  const OperationStatistics total = three.statistics();
  CHECK(total.operations == 2);
  CHECK(total.partitions == 9);
  CHECK(total.bytes_moved == 2 * 2 * 7 * 5 * 13 * 4);
  CHECK(total.compute_s > 0);
  CHECK(total.communication_s > 0);
  CHECK(total.efficiency() > 0);
  CHECK(total.efficiency() < 1);
  CHECK(total.memory_bytes.size() == 3);
  three.reset_statistics();
  CHECK(three.statistics().operations == 0);
}

TEST_CASE("a layer without a bias adds up its gradients, and follows its input's shape") {
  Coordinator two(ProcessGroup::threads(2));
  ColumnParallelLinear layer(two, "up", {"w", {{"out", 3}, {"in", 2}}, {1, 2, 3, 4, 5, 6}});
  check_refused([&] { layer.bias(); }, {"'up'", "no bias"});
  check_refused([&] { std::ignore = layer.operation(); }, {"call forward"});
  const DistributedTensor y =
      layer.forward(two.partition({"x", {{"batch", 1}, {"in", 2}}, {1, -1}}, Split::Row));
  CHECK(y.sharding == Words{"out"});
  CHECK(two.whole(y).values == Values{-1, -1, -1});
  const DistributedTensor dx = layer.backward(y);
  CHECK(dx.name == "x");
  CHECK(dx.local[1].values == Values{-12});
  layer.backward(y);
  CHECK(two.whole(layer.weight_gradient()).values == Values{-2, 2, -2, 2, -2, 2});
  layer.zero_gradients();
  CHECK(two.whole(layer.weight_gradient()).values == Values(6));

  layer.weight().local[0].values[0] = 10;
  const DenseTensor rows = {"x", {{"batch", 2}, {"in", 2}}, {1, 0, 0, 1}};
  CHECK(two.whole(layer.forward(two.partition(rows, Split::Batch))).values ==
        Values{10, 3, 5, 2, 4, 6});
}

TEST_CASE("the projection after attention is cut by heads, and only sums its result") {
  Coordinator two(ProcessGroup::threads(2));
  RowParallelLinear layer(two, "out",
                          {"w", {{"hidden", 3}, {"heads", 2}, {"size", 2}}, Values(12, 1)});
  const DenseTensor x = {"x", {{"batch", 1}, {"heads", 2}, {"size", 2}}, {1, 2, 3, 4}};
  CHECK(two.whole(layer.forward(two.partition(x, Split::AttentionHead))).values == Values(3, 10));
  CHECK(layer.operation().forward().communication.size() == 1);
}

TEST_CASE("a tensor from another grid is refused") {
  const Coordinator wide(ProcessGroup::threads(6), {.grid = {2, 3}});
  Coordinator tall(ProcessGroup::threads(6), {.grid = {3, 2}});
  const DistributedTensor tensor =
      wide.partition({"t", {{"a", 6}, {"b", 6}}, Values(36)}, Split::Block2d);
  check_refused([&] { std::ignore = tall.whole(tensor); }, {"'t'", "another grid"});
}

TEST_CASE("a wrong request or tensor is refused, and the coordinator goes on") {
  Coordinator three(ProcessGroup::threads(3));
  const OperationCase& linear = operation_cases()[0];
  NamedTensors tensors = {{"x", three.partition(linear.inputs[0], Split::Row)},
                          {"w", three.partition(linear.inputs[1], Split::Row)}};
  const std::vector<Distribution> inputs = {tensors["x"], tensors["w"]};
  const auto refuses = [&](const OperationRequest& request, const Words& parts) {
    check_refused([&] { std::ignore = three.operation(request); }, parts);
  };
  refuses({"y", "liner", inputs}, {"operation 'y'", "linear"});
  refuses({"y", "linear", {inputs[0]}}, {"operation 'y'", "inputs"});
  refuses({"y", "linear", inputs, {{"scael", 2}}}, {"scael", "scale"});
  refuses({"y", "linear", inputs, {{"dropout", 0.1}}}, {"dropout"});
  refuses({"x", "linear", inputs}, {"name of one of its inputs"});
  refuses({"y", "linear", inputs, {}, Split::AttentionHead}, {"cannot be split by", "column"});
  refuses(
      {"y", "linear", {inputs[0], three.distribute("w", {{"out", 3}, {"hidden", 4}}, Split::Row)}},
      {"hidden has size 4", "11"});

  const Operation operation = three.operation({"y", "linear", inputs});
  const auto refuses_tensors = [&](NamedTensors given, const Words& parts) {
    check_refused([&] { three.execute(operation, given); }, parts);
  };
  refuses_tensors({{"x", tensors["x"]}}, {"no tensor 'w'"});
  refuses_tensors({{"x", three.partition(linear.inputs[0], Split::Batch)}, {"w", tensors["w"]}},
                  {"along {batch}", "along {hidden}", "repartition"});
  NamedTensors shortened = tensors;
  shortened["w"].local[1].values.pop_back();
  refuses_tensors(shortened, {"'w'", "on rank 1"});
  NamedTensors none;
  check_refused([&] { three.backward(operation, tensors, none); }, {"no gradient of 'y'"});
  check_refused([&] { Coordinator(ProcessGroup::threads(3)).execute(operation, tensors); },
                {"another coordinator"});
  CHECK(three.execute(operation, tensors).operations == 1);

  OperationCase lookup = operation_cases()[10];
  lookup.inputs[0].values[3] = 17;
  check_refused([&] { execute_case(three, lookup, Split::Replicated, Split::Vocabulary); },
                {"holds 17", "0 to 16"});
}

}  // namespace
}  // namespace tp_plan::testing
