#include "support/operations.hpp"
#include "tp_plan/custom.hpp"

namespace tp_plan::testing {
namespace {

using Sizes = std::vector<std::int64_t>;

DenseTensor counting() {
  return {"t", {{"rows", 4}, {"columns", 3}}, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}};
}

TEST_CASE("each strategy cuts its dimension") {
  const Coordinator three(ProcessGroup::threads(3));
  const std::vector<Extent> dims = {{"out", 5},   {"batch", 4}, {"seq", 7},
                                    {"heads", 8}, {"vocab", 9}, {"in", 10}};
  for (const auto& [split, dim] :
       std::vector<std::pair<Split, std::string>>{{Split::Column, "out"},
                                                  {Split::Batch, "batch"},
                                                  {Split::Sequence, "seq"},
                                                  {Split::AttentionHead, "heads"},
                                                  {Split::Vocabulary, "vocab"},
                                                  {Split::Row, "in"},
                                                  {Split::Automatic, "vocab"},
                                                  {Split::Replicated, "replicated"}})
    CHECK(three.distribute("t", dims, split).sharding == Words{dim});
}

TEST_CASE("a partition has its rank, offset, shape and values") {
  const Coordinator three(ProcessGroup::threads(3));
  const DistributedTensor rows = three.partition(counting(), Split::Column);
  REQUIRE(rows.partitions.size() == 3);
  REQUIRE(rows.local.size() == 3);
  CHECK(rows.partitions[2].shape == Sizes{2, 3});
  CHECK(rows.partitions[2].rank == 2);
  CHECK(rows.partitions[2].offset == Sizes{2, 0});
  CHECK(rows.local[1].values == Values{3, 4, 5});
  CHECK(three.partition(counting(), Split::Row).local[1].values == Values{1, 4, 7, 10});

  const Coordinator six(ProcessGroup::threads(6));
  CHECK(six.grid() == std::vector{2, 3});
  const DistributedTensor blocks = six.partition(counting(), Split::Block2d);
  CHECK(blocks.local[5].offset == Sizes{2, 2});
  CHECK(blocks.local[5].values == Values{8, 11});
  CHECK(six.partition(counting(), Partitioning::along({"single", "rows"})).partitions.size() == 3);
}

TEST_CASE("any sharding goes to any other") {
  Coordinator four(ProcessGroup::threads(4));
  const DenseTensor dense = random_tensor("t", {{"rows", 5}, {"columns", 7}});
  const Words words = {"rows", "columns", "replicated", "partial", "single"};
  std::vector<Words> all;
  for (const std::string& outer : words) {
    for (const std::string& inner : words) all.push_back({outer, inner});
  }
  for (const Words& from : all) {
    const DistributedTensor source = four.partition(dense, Partitioning::along(from));
    for (const Words& to : all) {
      INFO(from, " to ", to);
      const DistributedTensor moved =
          four.combine(source, Combination::repartition(Partitioning::along(to)));
      CHECK(moved.sharding == to);
      CHECK(four.whole(moved).values == dense.values);
    }
  }
}

TEST_CASE("the built-in combinations") {
  Coordinator three(ProcessGroup::threads(3));
  const DistributedTensor columns = three.partition(counting(), Split::Row);
  const DistributedTensor joined = three.combine(columns, Combination::concatenate("columns"));
  CHECK(joined.local.at(2).values == counting().values);

  const DistributedTensor gathered = three.combine(columns, Combination::gather());
  REQUIRE(gathered.local.size() == 1);
  CHECK(gathered.local[0].rank == 0);
  CHECK(gathered.local[0].values == counting().values);

  DistributedTensor terms =
      three.zeros(three.distribute("t", {{"n", 3}}, Partitioning::along({"partial"})));
  for (LocalPartition& own : terms.local) own.values = {1, static_cast<float>(own.rank), 0};
  const Operation sum = three.combination("sum", terms, Combination::all_reduce());
  CHECK(sum.kind() == "all_reduce");
  REQUIRE(sum.forward().communication.size() == 1);
  CHECK(sum.forward().communication[0].bytes == 16);  // 2·(3 − 1)/3 of its 12
  NamedTensors tensors = {{"t", terms}};
  CHECK(three.execute(sum, tensors).bytes_moved == 48);
  CHECK(tensors["sum"].local[1].values == Values{3, 3, 0});
}

TEST_CASE("the gradient of a concatenation is cut again") {
  Coordinator three(ProcessGroup::threads(3));
  const DistributedTensor columns = three.partition(counting(), Split::Row);
  const Operation joining =
      three.combination("joined", columns, Combination::concatenate("columns"));
  NamedTensors gradients = {{"joined", three.partition(counting(), Split::Replicated)}};
  CHECK(three.backward(joining, {}, gradients).bytes_moved == 0);
  CHECK(gradients["t"].local[2].values == Values{2, 5, 8, 11});
}

TEST_CASE("a custom pattern gets every partition, and adds its cost") {
  const auto firsts = [](const std::vector<Extent>&, const std::vector<LocalPartition>& parts) {
    Values result(12);
    for (const LocalPartition& part : parts) result[part.offset[0] * 3] = part.values.back();
    return result;
  };
  register_pattern("free", {firsts, [](int, std::int64_t) { return 0.0; }});
  register_pattern("dear", {firsts, [](int parts, std::int64_t elements) {
                              return parts + (0.1 * static_cast<double>(elements));
                            }});
  Coordinator three(ProcessGroup::threads(3));
  const DistributedTensor rows = three.partition(counting(), Split::Column);
  const auto price = [&](const char* name) {
    return three.combination("c", rows, Combination::custom(name)).forward().predicted_s;
  };
  CHECK(price("free") > 0);
  CHECK(price("dear") - price("free") == about(3.6));
  CHECK(three.combine(rows, Combination::custom("free")).local[1].values ==
        Values{2, 0, 0, 5, 0, 0, 11, 0, 0, 0, 0, 0});
  check_refused([&] { price("deer"); }, {"pattern", "deer", "dear"});
  const DistributedTensor longer =
      three.partition(random_tensor("t", {{"rows", 4}, {"columns", 4}}), Split::Column);
  check_refused([&] { std::ignore = three.combine(longer, Combination::custom("free")); },
                {"returned 12 values", "16"});
}

TEST_CASE("what cannot be partitioned or combined is refused") {
  Coordinator five(ProcessGroup::threads(5));
  const auto refuses = [&](const DenseTensor& tensor, const Partitioning& how, const Words& parts) {
    check_refused([&] { std::ignore = five.partition(tensor, how); }, parts);
  };
  refuses(counting(), Split::Column, {"'t'", "rows has size 4", "5 parts"});
  refuses(counting(), Split::Vocabulary, {"no dimension called vocab"});
  refuses(counting(), Split::Block2d, {"two axes"});
  refuses(counting(), Partitioning::along({"row"}), {"'row'", "rows"});
  refuses({"t", {{"n", 5}}, {1}}, Split::Row, {"has 1 values", "give 5"});
  refuses({"t", {{"n", 0}}, {}}, Split::Row, {"n has size 0"});
  const DistributedTensor copies = five.partition(counting(), Split::Replicated);
  check_refused([&] { std::ignore = five.combine(copies, Combination::all_reduce()); },
                {"no partial sum"});
  check_refused([&] { std::ignore = five.combine(copies, Combination::concatenate("rows")); },
                {"not cut along rows"});
}

TEST_CASE("a coordinator that cannot be is refused") {
  const auto refuses = [](const ProcessGroup& group, const CoordinatorOptions& options,
                          const Words& parts) {
    check_refused([&] { const Coordinator made(group, options); }, parts);
  };
  refuses(ProcessGroup::threads(0), {}, {"0 ranks"});
  refuses(ProcessGroup::mpi(), {}, {"needs a launcher", "mpirun"});
  refuses(ProcessGroup::threads(4), {.grid = {3, 2}}, {"grid", "4 ranks"});
  refuses(ProcessGroup::threads(4), {.dtype = "bf61"}, {"dtype", "bf16"});
  refuses(ProcessGroup::threads(4), {.cluster = "h100:8"}, {"8 devices"});
}

}  // namespace
}  // namespace tp_plan::testing
