#include "backend/datasets/json_lines.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "core/arithmetic.hpp"
#include "core/caller.hpp"
#include "io/files.hpp"
#include "io/foreign_files.hpp"
#include "io/json.hpp"
#include "program/model_io.hpp"

namespace tp_plan {
namespace {

constexpr std::int64_t kIgnoredLabel = -100;  // as in PyTorch
constexpr std::size_t kLongestLine = 16U << 20U;

/// The checked accessors are slow, so they only see a value that is not plainly right.
std::vector<std::int32_t> integers_of(const JsonNode& list, std::int64_t end,
                                      bool are_labels = false) {
  if (!list.value().is_array()) static_cast<void>(list.items());
  std::vector<std::int32_t> values;
  values.reserve(list.value().size());
  std::vector<JsonNode> checked;
  for (const Json& item : list.value()) {
    const double value = item.is_number_integer() ? item.get<double>() : -1;
    if (are_labels && item == kIgnoredLabel) {
      values.push_back(kNoLabel);
    } else if (value >= 0 && value < static_cast<double>(end)) {
      values.push_back(static_cast<std::int32_t>(value));
    } else {
      if (checked.empty()) checked = list.items();
      const JsonNode& node = checked[values.size()];
      if (item.is_number() && end > 2)
        if (const double id = item.get<double>(); id < 0 || id >= static_cast<double>(end))
          node.fail(fmt::format("{} is not one of the model's {} tokens", item.dump(), end),
                    are_labels ? "use the model's own tokenizer, and -100 for no label"
                               : "use the model's own tokenizer");
      values.push_back(static_cast<std::int32_t>(node.integer(0, end - 1)));
    }
  }
  return values;
}

TokenSequence sequence_of(const JsonNode& line, std::int64_t vocabulary) {
  if (line.value().is_array()) return {integers_of(line, vocabulary)};
  if (line.has("text") || line.has("messages") || line.has("prompt")) {
    if (!line.has("input_ids"))
      line.fail("has text, and no input_ids",
                "turn it into token ids with Python's tp_plan.tokenize");
  }
  line.refuse_slips(
      {"input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks"});
  TokenSequence sequence{integers_of(line["input_ids"], vocabulary)};
  const auto beside_ids = [&](const char* key, std::int64_t end, bool are_labels) {
    const std::optional<JsonNode> list = line.find(key);
    if (!list) return std::vector<std::int32_t>();
    std::vector<std::int32_t> values = integers_of(*list, end, are_labels);
    if (values.size() != sequence.ids.size())
      list->fail(
          fmt::format("has {} values, but input_ids has {}", values.size(), sequence.ids.size()),
          "give one for each token, not shifted");
    return values;
  };
  sequence.labels = beside_ids("labels", vocabulary, true);
  for (const char* key : {"completion_mask", "assistant_masks"}) {  // as TRL writes them
    const std::vector<std::int32_t> learnt = beside_ids(key, 2, false);
    if (!learnt.empty() && sequence.labels.empty()) sequence.labels = sequence.ids;
    for (std::size_t i = 0; i < learnt.size(); ++i) {
      if (learnt[i] == 0) sequence.labels[i] = kNoLabel;
    }
  }
  const std::vector<std::int32_t> mask = beside_ids("attention_mask", 2, false);
  const auto drop_padding = [&](std::vector<std::int32_t>& values) {
    if (mask.empty() || values.empty()) return;
    std::size_t kept = 0;
    for (std::size_t i = 0; i < mask.size(); ++i) {
      if (mask[i] != 0) values[kept++] = values[i];
    }
    values.resize(kept);
  };
  drop_padding(sequence.ids);
  drop_padding(sequence.labels);
  return sequence;
}

std::size_t line_length(std::string_view text) {
  return std::ranges::find_if(text, [](char byte) { return byte == '\n' || byte == '\r'; }) -
         text.begin();
}

/// The file is cut into blocks of equal size, and a line belongs to the block in which it starts.
/// The index counts what each block holds. Their number is bounded, so its size is too.
class JsonLines final : public Corpus {
 public:
  JsonLines(std::string path, std::int64_t vocabulary, ProcessWorld& world)
      : path_(std::move(path)), file_(path_), text_(file_.bytes()), vocabulary_(vocabulary) {
    constexpr std::int64_t kSmallestBlock = 16 << 10;
    constexpr std::int64_t kMostBlocks = 1 << 16;
    refuse_other_forms();
    block_bytes_ = std::max(kSmallestBlock, ceil_div(std::ssize(text_), kMostBlocks));
    const std::int64_t blocks = ceil_div(std::ssize(text_), block_bytes_);
    std::string own;
    world.together("to check the data", [&] {
      for (std::int64_t block = blocks * world.index() / world.count();
           block < blocks * (world.index() + 1) / world.count(); ++block) {
        const Counts counts = count_block(block);
        own.append(reinterpret_cast<const char*>(&counts), sizeof counts);
      }
    });
    index_blocks(join(world.exchange(own, "to count the data"), ""));
  }

  [[nodiscard]] CorpusSize size() const override { return size_; }

  [[nodiscard]] TokenSequence sequence(std::int64_t index) const override {
    const auto start = std::ranges::upper_bound(starts_, index, {}, &Start::sequence) - 1;
    std::int64_t at = start->sequence;
    TokenSequence found;
    for_each_line(start - starts_.begin(), [&](std::string_view line) {
      if (at++ < index) return true;
      found = parse(line);
      return false;
    });
    return found;
  }

  [[nodiscard]] TokenSequence stretch(std::int64_t first, std::int64_t count) const override {
    const auto start = std::ranges::upper_bound(starts_, first, {}, &Start::token) - 1;
    std::int64_t at = start->token;
    TokenSequence all;
    for_each_line(start - starts_.begin(), [&](std::string_view line) {
      const TokenSequence own = parse(line);
      for (std::int64_t i = std::max<std::int64_t>(0, first - at);
           i < std::min(std::ssize(own.ids), first + count - at); ++i) {
        all.ids.push_back(own.ids[i]);
        all.labels.push_back(own.label(i));
      }
      at += std::ssize(own.ids);
      return at < first + count;
    });
    return all;
  }

 private:
  struct Counts {
    CorpusSize size{.shortest = INT64_MAX};
    std::int64_t labels = 0;
  };
  /// What lies before a block.
  struct Start {
    std::int64_t sequence = 0;
    std::int64_t token = 0;
  };

  void refuse_other_forms() {
    constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";
    refuse_all_but_text(path_, text_.substr(0, kLongestLine));
    if (text_.starts_with("PAR1") || text_.starts_with("ARROW1") ||
        text_.starts_with("\xFF\xFF\xFF\xFF"))
      throw InputError(path_ + ": is a Parquet or Arrow file",
                       "write JSON Lines with the data set's to_json");
    if (text_.substr(0, 64).find('\0') != std::string_view::npos)
      throw InputError(path_ + ": is UTF-16, UTF-32 or binary, and not JSON Lines in UTF-8",
                       "save it as UTF-8; the name of a binary file of tokens must end in .bin");
    if (text_.starts_with(kUtf8Mark)) text_.remove_prefix(kUtf8Mark.size());
  }

  /// Visits the lines that are not blank, from a block's first on, until `visit` returns false.
  template <class Visit>
  void for_each_line(std::int64_t block, const Visit& visit,
                     std::size_t end = std::string_view::npos) const {
    const std::size_t first = block * block_bytes_;
    const std::string_view searched = text_.substr(0, end);
    std::size_t at = block == 0 ? 0 : first + line_length(searched.substr(first - 1));
    for (bool goes_on = true; goes_on && at < searched.size();) {
      const std::string_view line =
          text_.substr(at, line_length(text_.substr(at, kLongestLine + 1)));
      if (line.find_first_not_of(" \t") != std::string_view::npos) goes_on = visit(line);
      at += line.size() + 1;
    }
    MappedFile::release(file_.bytes());
  }

  [[nodiscard]] TokenSequence parse(std::string_view line) const {
    const auto read = [&](const std::string& source) {
      if (line.size() > kLongestLine)
        throw InputError(fmt::format("{}: is longer than {} MiB", source, kLongestLine >> 20U),
                         "put each sequence on a line of its own, and cut very long ones");
      const std::string_view bare = line.substr(line.find_first_not_of(" \t"));
      if (bare == "[" || bare == "{" || bare.starts_with("[[") || bare.starts_with("[{"))
        throw InputError(source + ": begins a JSON document, and not one sequence",
                         R"(write JSON Lines: one {"input_ids": [...]} on each line)");
      return sequence_of(JsonNode::parse(line, source), vocabulary_);
    };
    try {
      return read(path_);
    } catch (const InputError&) {
      // Only now is it worth counting the lines before this one.
      return read(
          fmt::format("{}, line {}", path_,
                      1 + std::ranges::count(text_.substr(0, line.data() - text_.data()), '\n')));
    }
  }

  [[nodiscard]] Counts count_block(std::int64_t block) const {
    check_interrupt();
    Counts counts;
    const auto count = [&](std::string_view line) {
      const TokenSequence own = parse(line);
      const std::int64_t tokens = std::ssize(own.ids);
      add({1, tokens, tokens, tokens}, counts.size);
      for (std::int64_t i = 1; i < tokens; ++i) counts.labels += own.label(i) == kNoLabel ? 0 : 1;
      return true;
    };
    for_each_line(block, count, (block + 1) * block_bytes_);
    return counts;
  }

  static void add(const CorpusSize& part, CorpusSize& total) {
    total = {total.sequences + part.sequences, total.tokens + part.tokens,
             std::min(total.shortest, part.shortest), std::max(total.longest, part.longest)};
  }

  void index_blocks(std::string_view all_counts) {
    Counts total;
    for (; !all_counts.empty(); all_counts.remove_prefix(sizeof(Counts))) {
      Counts own;
      std::memcpy(&own, all_counts.data(), sizeof own);
      starts_.push_back({total.size.sequences, total.size.tokens});
      add(own.size, total.size);
      total.labels += own.labels;
    }
    size_ = total.size;
    if (size_.sequences == 0)
      throw InputError(path_ + ": is empty", R"(write one {"input_ids": [...]} on each line)");
    if (total.labels == 0)
      throw InputError(path_ + ": has no token with a label, so there is nothing to learn",
                       "give sequences of two tokens or more, whose labels are not all -100");
  }

  std::string path_;
  MappedFile file_;
  std::string_view text_;
  std::int64_t vocabulary_;
  std::int64_t block_bytes_ = 0;
  std::vector<Start> starts_;
  CorpusSize size_;
};

}  // namespace

std::unique_ptr<Corpus> open_json_lines(const std::string& path, std::int64_t vocabulary,
                                        ProcessWorld& world) {
  return std::make_unique<JsonLines>(path, vocabulary, world);
}

}  // namespace tp_plan
