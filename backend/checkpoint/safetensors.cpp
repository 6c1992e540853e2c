#include "backend/checkpoint/safetensors.hpp"

#include <fmt/format.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "core/arithmetic.hpp"
#include "core/error.hpp"
#include "core/precision.hpp"
#include "io/foreign_files.hpp"

// A file is the header's length as 8 little-endian bytes, a JSON header, and the tensors' bytes.

namespace tp_plan {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little);
constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;
constexpr std::int64_t kLargest = std::int64_t{1} << 52U;
constexpr const char* kFetchAgain = "the file is cut off or damaged; download or copy it again";

template <class Stored, class Convert>
void read_as(std::string_view bytes, std::int64_t first, std::int64_t stride,
             std::span<float> values, Convert convert) {
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    Stored stored{};  // The value is copied, because a tensor need not be aligned in its file.
    std::memcpy(&stored, bytes.data() + ((first + (i * stride)) * sizeof stored), sizeof stored);
    values[i] = convert(stored);
  }
}

constexpr const char* kIndexName = "model.safetensors.index.json";

std::vector<fs::path> tensor_files(const fs::path& folder) {
  std::error_code ignored;
  if (fs::is_regular_file(folder, ignored)) return {folder};
  const fs::path single = folder / "model.safetensors";
  if (fs::exists(single, ignored)) return {single};
  const fs::path index = folder / kIndexName;
  if (!fs::exists(index, ignored)) {
    if (fs::exists(folder / "adapter_model.safetensors", ignored))
      throw InputError(folder.string() + ": holds only adapters",
                       "to train them on, give it as --resume; to generate, first merge them into "
                       "their model with PEFT's merge_and_unload, and save that");
    throw InputError(
        fmt::format("{}: holds neither model.safetensors nor model.safetensors.index.json",
                    folder.string()),
        "name a Hugging Face model folder; convert a .bin checkpoint with save_pretrained");
  }
  std::set<fs::path> shards;
  for (const auto& [tensor, file] : JsonNode::load(index)["weight_map"].members()) {
    if (!fs::exists(folder / file.text(), ignored)) {
      file.fail(file.text() + " is not in the folder", "download all the shards");
    }
    shards.insert(folder / file.text());
  }
  return {shards.begin(), shards.end()};
}

}  // namespace

std::vector<std::string> checkpoint_files(const std::string& folder) {
  std::vector<std::string> files;
  try {
    for (const fs::path& file : tensor_files(folder)) files.push_back(file);
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): whoever reads it will say so
  }
  files.push_back(fs::path(folder) / kIndexName);
  return files;
}

void StoredTensor::check_readable(bool may_be_integers) const {
  const bool has_integers = may_be_integers && (dtype == "I32" || dtype == "I64");
  if (!has_integers && dtype != "F32" && dtype != "F16" && dtype != "BF16") {
    entry["dtype"].fail(dtype + " cannot be read", "save the checkpoint as F32, F16 or BF16");
  }
  double needed = dtype.ends_with("32") ? 4 : 2;
  if (dtype == "I64") needed = 8;
  for (const std::int64_t extent : shape) needed *= static_cast<double>(extent);
  if (needed != static_cast<double>(bytes.size())) {
    entry["data_offsets"].fail(
        fmt::format("span {} B, but shape and dtype need {:.0f}", bytes.size(), needed),
        kFetchAgain);
  }
}

void StoredTensor::read(std::int64_t first, std::int64_t stride, std::span<float> values) const {
  const auto to_float = [](auto value) { return static_cast<float>(value); };
  if (dtype == "F32") {
    read_as<float>(bytes, first, stride, values, to_float);
  } else if (dtype == "I32") {
    read_as<std::int32_t>(bytes, first, stride, values, to_float);
  } else if (dtype == "I64") {
    read_as<std::int64_t>(bytes, first, stride, values, to_float);
  } else {
    read_as<std::uint16_t>(bytes, first, stride, values, dtype == "F16" ? from_fp16 : from_bf16);
  }
}

Checkpoint::Checkpoint(const std::string& folder) : source_(folder) {
  for (const fs::path& path : tensor_files(folder)) add_file(path);
}

void Checkpoint::add_file(const std::string& path) {
  const std::string_view file = files_.emplace_back(std::make_unique<MappedFile>(path))->bytes();
  refuse_foreign_file(path, file);
  std::uint64_t header_bytes = 0;
  if (file.size() >= kLengthBytes) std::memcpy(&header_bytes, file.data(), kLengthBytes);
  if (header_bytes == 0 ||
      header_bytes > std::min<std::uint64_t>(kMaxHeaderBytes, file.size() - kLengthBytes)) {
    throw InputError(fmt::format("{}: header length: {} B does not suit a file of {} B", path,
                                 header_bytes, file.size()),
                     std::string("this is no safetensors file, or ") + kFetchAgain);
  }
  std::map<std::int64_t, std::int64_t> starts;  // Maps the end of each tensor so far to its start.
  const std::string_view data = file.substr(kLengthBytes + header_bytes);
  for (const auto& [name, entry] :
       JsonNode::parse(file.substr(kLengthBytes, header_bytes), path).members()) {
    if (name == "__metadata__") {
      metadata_ = entry;
      continue;
    }
    const std::vector<JsonNode> offsets = entry["data_offsets"].items();
    if (offsets.size() != 2) entry["data_offsets"].fail("must be a start and an end", kFetchAgain);
    const std::int64_t start = offsets[0].integer(0, kLargest);
    const std::int64_t end = offsets[1].integer(start, kLargest);
    if (end > std::ssize(data)) {
      entry["data_offsets"].fail(
          fmt::format("end at byte {}, but the file has {} B of data", end, data.size()),
          kFetchAgain);
    }
    const auto next = starts.upper_bound(start);
    if (next != starts.end() && next->second < end)
      entry["data_offsets"].fail("overlap another tensor's", kFetchAgain);
    if (end > start) starts[end] = start;
    StoredTensor tensor{entry, entry["dtype"].text(), {}, data.substr(start, end - start)};
    for (const JsonNode& extent : entry["shape"].items())
      tensor.shape.push_back(extent.integer(0, kLargest));
    if (!tensors_.emplace(name, std::move(tensor)).second) {
      entry.fail("is in two shards", "remove the files of an older checkpoint from the index");
    }
  }
}

std::string safetensors_header(const Json& entries) {
  std::string text = entries.dump();
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  const auto bytes = std::bit_cast<std::array<char, kLengthBytes>>(std::uint64_t{text.size()});
  return std::string(bytes.data(), bytes.size()) + text;
}

void write_safetensors(const std::string& path, const HostTensors& tensors) {
  Json header = Json::object();
  std::vector<std::string_view> parts(1);
  std::size_t offset = 0;
  std::deque<std::vector<std::int64_t>> ids;
  const auto add_part = [&](const auto& values) {
    parts.emplace_back(reinterpret_cast<const char*>(values.data()),
                       values.size() * sizeof values[0]);
  };
  for (const auto& [name, tensor] : tensors) {
    if (tensor.holds_ids) {
      add_part(ids.emplace_back(tensor.values.begin(), tensor.values.end()));
    } else {
      add_part(tensor.values);
    }
    header[name] = {{"dtype", tensor.holds_ids ? "I64" : "F32"},
                    {"shape", tensor.shape},
                    {"data_offsets", {offset, offset + parts.back().size()}}};
    offset += parts.back().size();
  }
  const std::string start = safetensors_header(header);
  parts[0] = start;
  write_atomically(path, parts);
}

}  // namespace tp_plan
