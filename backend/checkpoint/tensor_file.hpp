#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backend/launch/world.hpp"
#include "io/json.hpp"
#include "io/shared_file.hpp"

namespace tp_plan {

struct TensorRoom {
  std::string dtype;
  std::vector<std::int64_t> shape;
  std::int64_t bytes = 0;
};
using TensorRooms = std::map<std::string, TensorRoom>;

/// A safetensors file that all ranks fill at once, each with its own shards. What none writes is
/// zero. All processes construct and finish it together.
class TensorFile {
 public:
  TensorFile(std::string path, const TensorRooms& tensors, const Json& metadata,
             ProcessWorld& world);

  /// Any thread may call this, for bytes that no other call writes.
  void write(const std::string& tensor, std::int64_t offset, std::string_view bytes);
  /// Puts the file on the disk, and returns its checksum.
  std::uint64_t finish();
  [[nodiscard]] std::int64_t size() const { return size_; }

 private:
  void write_at(std::int64_t offset, std::string_view bytes);

  std::string path_;
  ProcessWorld& world_;
  std::map<std::string, std::int64_t> starts_;
  std::int64_t header_bytes_ = 0;
  std::int64_t size_ = 0;
  std::optional<SharedFile> file_;
  std::atomic<std::uint64_t> checksum_ = 0;
};

}  // namespace tp_plan
