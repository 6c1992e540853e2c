#include "backend/checkpoint/tensor_file.hpp"

#include <nlohmann/json.hpp>
#include <utility>

#include "backend/checkpoint/checksum.hpp"
#include "backend/checkpoint/safetensors.hpp"

namespace tp_plan {

TensorFile::TensorFile(std::string path, const TensorRooms& tensors, const Json& metadata,
                       ProcessWorld& world)
    : path_(std::move(path)), world_(world) {
  // An ordered object would search all its members for each new one, and experts have thousands.
  Json::object_t entries = {{"__metadata__", metadata}};
  // The format allows no gaps, so tensors are aligned by taking them in order of their alignment.
  for (const std::int64_t alignment : {8, 4, 2, 1}) {
    for (const auto& [name, room] : tensors) {
      if (room.bytes % alignment != 0 || !starts_.emplace(name, size_).second) continue;
      entries.emplace_back(name, Json{{"dtype", room.dtype},
                                      {"shape", room.shape},
                                      {"data_offsets", {size_, size_ + room.bytes}}});
      size_ += room.bytes;
    }
  }
  const std::string header = safetensors_header(std::move(entries));
  header_bytes_ = std::ssize(header);
  size_ += header_bytes_;
  world.together("to create " + path_, [&] {
    if (world.index() == 0) SharedFile::create(path_, size_);
  });
  world.together("to open " + path_, [&] {
    file_.emplace(path_);
    if (world.index() == 0) write_at(0, header);
  });
}

void TensorFile::write(const std::string& tensor, std::int64_t offset, std::string_view bytes) {
  write_at(header_bytes_ + starts_.at(tensor) + offset, bytes);
}

void TensorFile::write_at(std::int64_t offset, std::string_view bytes) {
  if (!file_) fail_invariant("a finished file was written to");
  file_->write(offset, bytes);
  checksum_ += checksum_of(bytes, offset);
}

std::uint64_t TensorFile::finish() {
  world_.together("to write " + path_, [&] {
    if (file_) file_->sync();
    file_.reset();
  });
  const std::uint64_t written = world_.sum(checksum_.load(), "to finish " + path_);
  // Not every network file system keeps the writes of several hosts to one file apart.
  if (world_.count() > 1 && file_checksum(path_, world_) != written)
    throw RunError(path_ + ": does not read back as the processes wrote it");
  return written;
}

}  // namespace tp_plan
