#include "backend/datasets/token_files.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "core/error.hpp"
#include "io/files.hpp"
#include "io/foreign_files.hpp"

namespace tp_plan {
namespace {

constexpr const char* kWriteAgain = "the file is cut off or damaged; copy or write it again";

template <class Value>
Value value_at(std::string_view bytes, std::int64_t offset) {
  Value value{};
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

/// Megatron's index: a header, each sequence's length in 32 bits, each one's first byte in 64 bits,
/// and then which sequences form documents.
class MegatronIndex {
 public:
  explicit MegatronIndex(const std::string& path) : file_(path) {
    using namespace std::string_view_literals;
    const std::string_view bytes = file_.bytes();
    refuse_foreign_file(path, bytes);
    if (std::ssize(bytes) < kHeaderBytes || !bytes.starts_with("MMIDIDX\0\0\1\0\0\0\0\0\0\0"sv))
      throw InputError(path + ": is not version 1 of Megatron's index",
                       "write it with Megatron's tools/preprocess_data.py");
    switch (bytes[17]) {
      case 4: token_bytes_ = 4; break;
      case 5: token_bytes_ = 8; break;
      case 8: token_bytes_ = 2; break;
      default:
        throw InputError(fmt::format("{}: dtype code: {} is not that of uint16, int32 or int64",
                                     path, int{bytes[17]}),
                         "write the tokens in one of those");
    }
    size_.sequences = value_at<std::int64_t>(bytes, 18);
    if (size_.sequences < 1 || size_.sequences > (std::ssize(bytes) - kHeaderBytes) / 12)
      throw InputError(
          fmt::format("{}: states {} sequences, but has {} B", path, size_.sequences, bytes.size()),
          kWriteAgain);
    for (std::int64_t index = 0; index < size_.sequences; ++index) {
      constexpr std::int64_t kBetweenReleases = 1 << 16;
      const std::int64_t tokens = length_of(index);
      if (tokens < 0 || first_byte(index) != size_.tokens * token_bytes_)
        throw InputError(
            fmt::format("{}: sequence {} does not follow the one before it", path, index),
            kWriteAgain);
      size_.tokens += tokens;
      size_.shortest = std::min(size_.shortest, tokens);
      size_.longest = std::max(size_.longest, tokens);
      if (index % kBetweenReleases == 0) MappedFile::release(bytes);
    }
  }

  [[nodiscard]] int token_bytes() const { return token_bytes_; }
  [[nodiscard]] const CorpusSize& size() const { return size_; }
  /// A sequence's first token, and its length.
  [[nodiscard]] std::pair<std::int64_t, std::int64_t> place_of(std::int64_t index) const {
    const std::pair place(first_byte(index) / token_bytes_, length_of(index));
    MappedFile::release(file_.bytes());
    return place;
  }

 private:
  static constexpr std::int64_t kHeaderBytes = 34;

  [[nodiscard]] std::int64_t length_of(std::int64_t index) const {
    return value_at<std::int32_t>(file_.bytes(), kHeaderBytes + (4 * index));
  }
  [[nodiscard]] std::int64_t first_byte(std::int64_t index) const {
    return value_at<std::int64_t>(file_.bytes(),
                                  kHeaderBytes + (4 * size_.sequences) + (8 * index));
  }

  MappedFile file_;
  int token_bytes_ = 0;
  CorpusSize size_{.shortest = INT64_MAX};
};

class TokenFile final : public Corpus {
 public:
  TokenFile(const std::string& prefix, std::int64_t vocabulary, std::optional<TokenType> type)
      : path_(prefix + ".bin"), file_(path_), bytes_(file_.bytes()), vocabulary_(vocabulary) {
    constexpr std::int64_t kCheckedTokens = 1 << 16;
    if (std::error_code ignored; std::filesystem::exists(prefix + ".idx", ignored)) {
      const MegatronIndex& index = index_.emplace(prefix + ".idx");
      token_bytes_ = index.token_bytes();
      size_ = index.size();
    } else if (!read_header()) {
      take_as_bare(type);
    }
    if (size_.tokens * token_bytes_ != std::ssize(bytes_))
      throw InputError(fmt::format("{}: has {} B of tokens, but {} tokens of {} B are expected",
                                   path_, bytes_.size(), size_.tokens, token_bytes_),
                       kWriteAgain);
    if (size_.tokens < 2) throw InputError(path_ + ": has fewer than two tokens", "write it again");
    const TokenSequence start = read(0, std::min(size_.tokens, kCheckedTokens));
    if (is_bare_) refuse_if_wider(start.ids);
  }

  [[nodiscard]] CorpusSize size() const override { return size_; }
  [[nodiscard]] TokenSequence sequence(std::int64_t index) const override {
    if (!index_) fail_invariant("a file without an index was read by its sequences");
    const auto [first, count] = index_->place_of(index);
    return read(first, count);
  }
  [[nodiscard]] TokenSequence stretch(std::int64_t first, std::int64_t count) const override {
    return read(first, count);
  }

 private:
  /// llm.c and modded-nanogpt begin with 256 integers: a mark, a version and the number of tokens.
  bool read_header() {
    constexpr std::int64_t kHeaderBytes = 1024;
    constexpr std::int32_t kMarkOf16Bits = 20240520;
    constexpr std::int32_t kMarkOf32Bits = 20240801;
    if (std::ssize(bytes_) < kHeaderBytes) return false;
    const auto mark = value_at<std::int32_t>(bytes_, 0);
    if (mark != kMarkOf16Bits && mark != kMarkOf32Bits) return false;
    token_bytes_ = mark == kMarkOf16Bits ? 2 : 4;
    size_.tokens = value_at<std::int32_t>(bytes_, 8);
    bytes_.remove_prefix(kHeaderBytes);
    return true;
  }

  void take_as_bare(std::optional<TokenType> type) {
    refuse_foreign_file(path_, bytes_);
    if (bytes_.starts_with("\x93NUMPY"))
      throw InputError(path_ + ": is a .npy file, which has a header",
                       "write the array with its tofile method");
    if (bytes_.starts_with(R"({"input_ids")"))
      throw InputError(path_ + ": is JSON Lines", "give it a name that ends in .jsonl");
    is_bare_ = true;
    const bool is_wide = type ? *type == TokenType::Uint32 : vocabulary_ > UINT16_MAX + 1;
    token_bytes_ = is_wide ? 4 : 2;
    size_.tokens = (std::ssize(bytes_) + token_bytes_ - 1) / token_bytes_;
  }

  /// Wider ids that are read as narrow ones are all valid, so only their zeros give them away.
  void refuse_if_wider(const std::vector<std::int32_t>& ids) const {
    constexpr std::size_t kFewest = 16;
    if (ids.size() < kFewest) return;
    for (std::size_t i = 1; i < ids.size(); i += 2) {
      if (ids[i] != 0) return;
    }
    throw InputError(
        fmt::format("{}: read with {} bytes a token, every second one is 0", path_, token_bytes_),
        "write the ids as uint16 or uint32, not in NumPy's usual int64, and say which with "
        "--token-dtype");
  }

  [[nodiscard]] TokenSequence read(std::int64_t first, std::int64_t count) const {
    TokenSequence tokens;
    tokens.ids.reserve(count);
    for (std::int64_t at = first; at < first + count; ++at) {
      std::uint64_t id = 0;
      std::memcpy(&id, bytes_.data() + (at * token_bytes_), token_bytes_);
      if (id >= static_cast<std::uint64_t>(vocabulary_))
        throw InputError(fmt::format("{}: token {}: {} is not one of the model's {} tokens", path_,
                                     at, id, vocabulary_),
                         is_bare_ ? fmt::format("use the model's own tokenizer; if the ids are not "
                                                "uint{}, give --token-dtype",
                                                8 * token_bytes_)
                                  : "use the model's own tokenizer");
      tokens.ids.push_back(static_cast<std::int32_t>(id));
    }
    MappedFile::release(file_.bytes());
    return tokens;
  }

  std::string path_;
  MappedFile file_;
  std::string_view bytes_;
  std::int64_t vocabulary_;
  std::optional<MegatronIndex> index_;
  bool is_bare_ = false;
  int token_bytes_ = 0;
  CorpusSize size_;
};

}  // namespace

std::optional<std::string> token_file_prefix(const std::string& path) {
  if (path.ends_with(".bin") || path.ends_with(".idx")) return path.substr(0, path.rfind('.'));
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored) && std::filesystem::exists(path + ".bin", ignored))
    return path;
  return std::nullopt;
}

std::unique_ptr<Corpus> open_token_file(const std::string& prefix, std::int64_t vocabulary,
                                        std::optional<TokenType> type) {
  return std::make_unique<TokenFile>(prefix, vocabulary, type);
}

}  // namespace tp_plan
