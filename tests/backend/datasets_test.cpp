#include <numeric>
#include <set>

#include "backend/datasets/dataset.hpp"
#include "backend/launch/world.hpp"
#include "backend/runtime/batch.hpp"
#include "planner/lowering/lower.hpp"
#include "support/token_data.hpp"

namespace tp_plan::testing {
namespace {

using Ids = std::vector<std::int32_t>;
using Samples = std::vector<Ids>;

template <class Value>
std::string bytes_of(const std::vector<Value>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Value)};
}

struct DataFiles {
  [[nodiscard]] Dataset open(const std::string& name, std::string_view content,
                             const DataOptions& options = {}, std::int64_t vocabulary = 100) const {
    return {scratch.file(name, content), options, 4, vocabulary, 0, lone_process()};
  }
  [[nodiscard]] Samples read(const std::string& name, std::string_view content,
                             const DataOptions& options = {}, std::int64_t vocabulary = 100) const {
    const Dataset data = open(name, content, options, vocabulary);
    Samples all;
    for (std::int64_t place = 0; place < data.size(); ++place)
      all.push_back(data.sample(place).ids);
    return all;
  }
  void refused(const std::string& name, std::string_view content, const Words& parts,
               const DataOptions& options = {}) const {
    check_refused([&] { std::ignore = read(name, content, options); }, parts);
  }
  void write_index(char dtype_code, std::int64_t token_bytes) const {
    using namespace std::string_literals;
    std::ignore = scratch.file(
        "m.idx", "MMIDIDX\0\0"s + bytes_of<std::int64_t>({1}) + dtype_code +
                     bytes_of<std::int64_t>({3, 4}) + bytes_of<std::int32_t>({3, 5, 2}) +
                     bytes_of<std::int64_t>({0, 3 * token_bytes, 8 * token_bytes}) +
                     bytes_of<std::int64_t>({0, 1, 2, 3}));
  }

  Scratch scratch;
  const std::string lines =
      "{\"input_ids\": [1, 2, 3]}\n{\"input_ids\": [4, 5, 6, 7, 8]}\n{\"input_ids\": [9, 10]}\n";
  const Samples padded = {{1, 2, 3}, {4, 5, 6, 7, 8}, {9, 10}};
  const Samples packed = {{1, 2, 3, 4, 5}, {5, 6, 7, 8, 9}, {9, 10}};
  const std::string narrow = bytes_of<std::uint16_t>({1, 2, 3, 4, 5, 6, 7, 8, 9, 10});
  const std::string wide = bytes_of<std::uint32_t>({1, 2, 3, 4, 5, 6, 7, 8, 9, 10});
};

TEST_CASE_FIXTURE(DataFiles, "TRL's masks take the labels off a prompt") {
  for (const std::string key : {"completion_mask", "assistant_masks"}) {
    CHECK(open("a.jsonl", R"({"input_ids": [1, 2, 3], ")" + key + R"(": [0, 0, 1]})")
              .sample(0)
              .labels == Ids{kNoLabel, kNoLabel, 3});
  }
}

TEST_CASE_FIXTURE(DataFiles, "bare ids in 64 bits are refused, whatever type is stated") {
  const std::string ids = bytes_of<std::int64_t>({1, 2, 3, 4, 5, 6, 7, 8, 9, 10});
  refused("a.bin", ids, {"int64"});
  refused("a.bin", ids, {"int64"}, {.token_type = TokenType::Uint32});
}

TEST_CASE_FIXTURE(DataFiles, "every format gives the same samples") {
  CHECK(read("a.jsonl", lines) == padded);
  CHECK(read("a.jsonl", lines, {.packs = true}) == packed);
  CHECK(read("a.bin", narrow) == packed);
  CHECK(read("a.bin", wide, {}, 100'000) == packed);
  CHECK(read("a.bin", wide, {.token_type = TokenType::Uint32}) == packed);
  Ids header(256);
  std::ranges::copy(Ids{20240520, 1, 10}, header.begin());
  CHECK(read("a.bin", bytes_of(header) + narrow, {}, 100'000) == packed);
  write_index(8, 2);
  CHECK(read("m.bin", narrow) == packed);
  write_index(4, 4);
  CHECK(read("m.bin", wide, {.packs = false}) == padded);
  CHECK(Dataset(scratch.path("m"), {}, 4, 100, 0, lone_process()).fingerprint() ==
        open("a.jsonl", lines, {.packs = true}).fingerprint());
}

TEST_CASE_FIXTURE(DataFiles, "JSON Lines read alike however they were saved") {
  for (const std::string& text :
       {replace_all(lines, "\n", "\r\n"), replace_all(lines, "\n", "\r"), "\xEF\xBB\xBF" + lines,
        "\n" + replace_all(lines, "\n", " \n\n"), lines.substr(0, lines.size() - 1),
        replace_all(replace_all(lines, "{\"input_ids\":", ""), "}", ""),
        replace_all(lines, "}", R"(, "text": "a"})")})
    CHECK(read("a.jsonl", text) == padded);
}

TEST_CASE_FIXTURE(DataFiles, "labels stay with their tokens, and a mask removes padding") {
  const std::string text =
      R"({"input_ids": [0, 1, 2, 3], "labels": [0, -100, -100, 7], "attention_mask": [0, 1, 1, 1]})"
      "\n"
      R"({"input_ids": [4, 5]})";
  const TokenSequence alone = open("a.jsonl", text).sample(0);
  CHECK(alone.ids == Ids{1, 2, 3});
  CHECK(alone.labels == Ids{kNoLabel, kNoLabel, 7});
  CHECK(open("a.jsonl", text, {.packs = true}).sample(0).labels ==
        Ids{kNoLabel, kNoLabel, 7, 4, 5});
}

TEST_CASE_FIXTURE(DataFiles, "a file of many blocks is read at any place") {
  std::string text;
  Ids stream;
  Samples sequences;
  for (int line = 0; line < 3000; ++line) {
    Ids& ids = sequences.emplace_back(line % 500 == 7 ? 9000 : line % 5);
    std::iota(ids.begin(), ids.end(), static_cast<int>(stream.size()));
    stream.insert(stream.end(), ids.begin(), ids.end());
    text += Json{{"input_ids", ids}}.dump() + "\r\n";
    ids.resize(std::min<std::size_t>(ids.size(), 5));
  }
  CHECK(read("a.jsonl", text, {.truncates = true}, 100'000) == sequences);
  const Dataset data = open("a.jsonl", text, {.packs = true}, 100'000);
  for (std::int64_t place = 0; place + 1 < data.size(); place += 97)
    CHECK(data.sample(place).ids ==
          Ids(stream.begin() + (4 * place), stream.begin() + (4 * place) + 5));
}

TEST_CASE_FIXTURE(DataFiles,
                  "shuffling takes each sample once in an epoch, in a new order each time") {
  for (const std::int64_t count : {1, 2, 3, 17, 1000}) {
    std::set<std::int64_t> seen;
    for (std::int64_t index = 0; index < count; ++index)
      seen.insert(shuffled_index(index, count, 5));
    CHECK(std::ssize(seen) == count);
    CHECK(*seen.rbegin() == count - 1);
  }
  std::vector<int> firsts(5);
  for (std::uint64_t key = 0; key < 5000; ++key) ++firsts[shuffled_index(0, 5, key)];
  for (const int times : firsts) CHECK(times == about(1000, 0.1));
  const Dataset data = open("a.jsonl", random_lines(50, 5), {.shuffles = true});
  std::array<Samples, 2> epochs;
  for (int place = 0; place < 100; ++place) epochs.at(place / 50).push_back(data.sample(place).ids);
  CHECK(epochs[0] != epochs[1]);
  CHECK(std::ranges::is_permutation(epochs[0], epochs[1]));
}

TEST_CASE_FIXTURE(DataFiles, "a rank reads only its own samples") {
  // The second sample is damaged past the part that is checked at the start.
  std::vector<std::uint16_t> ids(70'009, 1);
  ids[70'006] = 60'000;
  const Dataset data = open("a.bin", bytes_of(ids));
  const Program program = lower(HandPlan(small_gpt2(), {.dp = 2}, 2, 4).plan);
  const InputEntry& input =
      *std::ranges::find(program.stage_programs[0].inputs, InputKind::Tokens, &InputEntry::kind);
  const auto shard_of = [&](int rank) {
    return Batch(program, 0, data, 17'500)
        .shard(input, 0, local_box(input.operand.layout, program.mesh, rank));
  };
  CHECK(shard_of(0).size() == 16);
  check_refused([&] { shard_of(1); }, {"token 70006: 60000"});
}

TEST_CASE_FIXTURE(DataFiles, "bad data is refused with its place and its cause") {
  using namespace std::string_literals;
  refused("a.jsonl", lines + R"({"input_ids": [1, 100]})",
          {"line 4", "input_ids[1]", "own tokenizer"});
  refused("a.jsonl", lines + R"({"input_ids": [1, 2.5]})", {"line 4", "input_ids[1]"});
  refused("a.jsonl", lines + R"({"input_ids": [1, 2)", {"line 4"});
  refused("a.jsonl", R"({"input_ids": [1, 2], "labels": [2]})", {"labels", "has 1 values"});
  refused("a.jsonl", R"({"input_ids": [1, 2], "label": [1, 2]})", {"labels"});
  refused("a.jsonl", R"({"input_ids": [1, 2], "labels": [1, -100]})", {"nothing to learn"});
  refused("a.jsonl", R"({"text": "Once"})", {"tp_plan.tokenize"});
  refused("a.jsonl", "[[1, 2], [3, 4]]", {"JSON Lines"});
  refused("a.jsonl", "[1, 2, 3, 4, 5, 6]", {"6 tokens", "--pack on", "--truncate"});
  refused("a.jsonl", "\xFF\xFE[\0"s, {"UTF-16"});
  refused("a.jsonl", "", {"is empty"});
  refused("a.bin", narrow + "x", {"cut off"});
  refused("a.bin", wide + wide, {"--token-dtype"});
  refused("a.bin", narrow, {"--pack off"}, {.packs = false});
  write_index(8, 2);
  refused("m.bin", narrow.substr(2), {"10 tokens", "cut off"});
}

}  // namespace
}  // namespace tp_plan::testing
