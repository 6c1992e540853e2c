#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

namespace tp_plan {

/// A read-only view of a whole file.
class MappedFile {
 public:
  explicit MappedFile(const std::string& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  [[nodiscard]] std::string_view bytes() const { return {data_, size_}; }
  /// Takes a part of some file's bytes out of this process's resident memory. It stays readable.
  static void release(std::string_view part);

 private:
  char* data_ = nullptr;
  std::size_t size_ = 0;
};

/// The text as UTF-8, whatever its byte-order mark says.
std::string read_text(const std::string& path);

/// The same for a file that may be compressed with gzip. The limit on its size applies to the text.
std::string read_unpacked_text(const std::string& path);

/// Whether an argument is `word`, in any letter case. If a file of that name exists, the file wins.
bool is_keyword(const std::string& argument, std::string_view word);

/// Whether this is `-`, or a name or link that leads to standard output.
bool is_standard_output(const std::string& path);

/// Fails now if `path` could not be written, rather than after long work.
void check_writable(const std::string& path);

/// Replaces the file whole or not at all, and keeps its permissions and any link to it.
void write_atomically(const std::string& path, std::span<const std::string_view> parts);
void write_atomically(const std::string& path, std::string_view text);

}  // namespace tp_plan
