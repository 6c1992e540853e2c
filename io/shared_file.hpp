#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tp_plan {

/// A file of which several threads and processes write different parts.
class SharedFile {
 public:
  /// Makes a file of zeros. One process does this before any opens it.
  static void create(const std::string& path, std::int64_t bytes);

  explicit SharedFile(std::string path);
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;
  ~SharedFile();

  void write(std::int64_t offset, std::string_view bytes) const;
  /// Returns once all that this process wrote is on the disk.
  void sync() const;

 private:
  std::string path_;
  int descriptor_;
};

/// Returns once the folder's list of names is on the disk.
void sync_folder(const std::string& path);

}  // namespace tp_plan
