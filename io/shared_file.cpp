#include "io/shared_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/error.hpp"

namespace tp_plan {
namespace {

[[noreturn]] void fail_to_write(const std::string& path, int error) {
  throw RunError(
      fmt::format("{}: cannot be written: {}", path, std::generic_category().message(error)));
}

}  // namespace

void SharedFile::create(const std::string& path, std::int64_t bytes) {
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) fail_to_write(path, errno);
  const int error = ftruncate(descriptor, bytes) == 0 ? 0 : errno;
  close(descriptor);
  if (error != 0) fail_to_write(path, error);
}

/// It is opened for writing only. An NFS client that had read a page might send all of it back,
/// over another host's bytes.
SharedFile::SharedFile(std::string path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_WRONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) fail_to_write(path_, errno);
}

SharedFile::~SharedFile() { close(descriptor_); }

void SharedFile::write(std::int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (written < 0) fail_to_write(path_, errno);
    bytes.remove_prefix(written);
    offset += written;
  }
}

void SharedFile::sync() const {
  if (fsync(descriptor_) != 0) fail_to_write(path_, errno);
}

void sync_folder(const std::string& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) fail_to_write(path, errno);
  const int error = fsync(descriptor) == 0 ? 0 : errno;
  close(descriptor);
  // EINVAL comes from a file system whose folders need no syncing.
  if (error != 0 && error != EINVAL) fail_to_write(path, error);
}

}  // namespace tp_plan
