#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "io/files.hpp"
#include "io/json.hpp"

namespace tp_plan {

struct StoredTensor {
  JsonNode entry;  // Its entry in the file's header, for error messages.
  std::string dtype;
  std::vector<std::int64_t> shape;
  std::string_view bytes;

  /// Refuses a size that does not match the shape, and a type other than F32, F16 and BF16, or if
  /// they may be integers I32 and I64.
  void check_readable(bool may_be_integers = false) const;
  /// Converts the elements from `first` on, `stride` apart.
  void read(std::int64_t first, std::int64_t stride, std::span<float> values) const;
};

/// The memory-mapped tensors of a Hugging Face folder, in one file or in shards with an index.
class Checkpoint {
 public:
  explicit Checkpoint(const std::string& folder);

  [[nodiscard]] const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  /// The `__metadata__` of a file, if it has any.
  [[nodiscard]] const std::optional<JsonNode>& metadata() const { return metadata_; }
  [[nodiscard]] const std::string& source() const { return source_; }

 private:
  void add_file(const std::string& path);

  std::string source_;
  std::vector<std::unique_ptr<MappedFile>> files_;
  std::map<std::string, StoredTensor> tensors_;
  std::optional<JsonNode> metadata_;
};

/// The files that a Checkpoint of the folder would read. The folder need not hold one.
std::vector<std::string> checkpoint_files(const std::string& folder);

struct HostTensor {
  std::vector<std::int64_t> shape;
  std::vector<float> values;
  bool holds_ids = false;  // Token ids are written as int64.
};
using HostTensors = std::map<std::string, HostTensor>;

/// The bytes of a file before its tensors.
std::string safetensors_header(const Json& entries);

void write_safetensors(const std::string& path, const HostTensors& tensors);

}  // namespace tp_plan
