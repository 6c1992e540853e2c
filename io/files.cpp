#include "io/files.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <system_error>

#include "core/error.hpp"
#include "core/names.hpp"
#include "io/foreign_files.hpp"
#include "io/text_decoding.hpp"

namespace tp_plan {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxTextBytes = 256U << 20U;

struct CloseFile {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

std::string last_error() { return std::generic_category().message(errno); }

File open_to_read(const fs::path& path) {
  File file(std::fopen(path.c_str(), "rb"));
  if (!file) {
    throw InputError(fmt::format("{}: cannot be read: {}", path.string(), last_error()),
                     "check the path");
  }
  if (fs::is_directory(path)) throw InputError(path.string() + ": is a folder", "name a file");
  return file;
}

[[noreturn]] void refuse_size(const fs::path& path) {
  throw InputError(fmt::format("{}: is larger than {} MiB", path.string(), kMaxTextBytes >> 20U),
                   "check that this is the right file; of a log, keep the tables or the first "
                   "steps; for a trace, profile fewer steps and no stacks");
}

/// `read` fills a chunk and returns its size, which is 0 at the end.
template <class Read>
std::string text_in_chunks(const std::string& path, const Read& read) {
  std::error_code is_pipe;
  const std::uintmax_t stated = fs::file_size(path, is_pipe);
  const std::size_t size = is_pipe ? 0 : stated;
  std::string text;
  std::array<char, 1U << 16U> chunk{};
  while (const std::size_t filled = read(chunk)) {
    const std::string_view part(chunk.data(), filled);
    if (text.empty()) refuse_all_but_text(path, part);
    if (std::max(size, text.size() + part.size()) > kMaxTextBytes) refuse_size(path);
    if (text.empty()) text.reserve(size);
    text += part;
  }
  return decoded_text(path, std::move(text));
}

bool write_parts(std::FILE* file, std::span<const std::string_view> parts) {
  for (const std::string_view part : parts) {
    if (std::fwrite(part.data(), 1, part.size(), file) != part.size()) return false;
  }
  return std::fflush(file) == 0;
}

bool write_parts(const fs::path& path, std::span<const std::string_view> parts, bool sync) {
  const File file(std::fopen(path.c_str(), "wb"));
  return file && write_parts(file.get(), parts) && (!sync || fsync(fileno(file.get())) == 0);
}

/// Writes an unnamed file and links it as `draft` only when it is complete, so that a killed
/// process leaves nothing behind. Some network file systems have no unnamed files, and there the
/// draft is written directly.
bool write_draft(const fs::path& draft, std::span<const std::string_view> parts) {
  const int unnamed = open(draft.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  if (unnamed >= 0) {
    const std::string handle = fmt::format("/proc/self/fd/{}", unnamed);
    const bool reachable = access(handle.c_str(), W_OK) == 0;
    const bool written = reachable && write_parts(handle, parts, true);
    const bool named = written && linkat(AT_FDCWD, handle.c_str(), AT_FDCWD, draft.c_str(),
                                         AT_SYMLINK_FOLLOW) == 0;
    close(unnamed);
    if (named) return true;
    // The disk is probably full, so a named draft would fail too.
    if (reachable && !written) return false;
  }
  return write_parts(draft, parts, true);
}

void copy_permissions(const fs::path& from, const fs::path& to) {
  std::error_code ignored;  // Some file systems have no permissions.
  if (const fs::file_status old = fs::status(from, ignored); fs::exists(old))
    fs::permissions(to, old.permissions() & fs::perms::all, ignored);
}

/// A pipe or a device such as /dev/null must be written to, never replaced.
bool is_stream(const fs::path& path) {
  std::error_code ignored;
  return fs::is_other(path, ignored);
}

/// The open stream that `path` names, or null. The shell may have redirected it to a log, which
/// opening the path again would truncate.
std::FILE* standard_stream(const fs::path& path) {
  const auto names = [&](const char* device, const char* number) {
    const fs::path plain = path.lexically_normal();
    return plain == fs::path("/dev") / device || plain == fs::path("/dev/fd") / number ||
           plain == fs::path("/proc/self/fd") / number;
  };
  if (path == "-" || names("stdout", "1")) return stdout;
  return names("stderr", "2") ? stderr : nullptr;
}

/// Where writing to `path` leads. The end of a chain of links need not exist yet.
fs::path destination(const fs::path& path) {
  constexpr int kMostLinks = 40;  // as in Linux
  fs::path end = path;
  std::error_code ignored;
  for (int links = 0; standard_stream(end) == nullptr && fs::is_symlink(end, ignored); ++links) {
    if (links == kMostLinks)
      throw InputError(path.string() + ": is a link that leads in a circle", "name another file");
    end = fs::absolute(end).parent_path() / fs::read_symlink(end);
  }
  return end;
}

}  // namespace

MappedFile::MappedFile(const std::string& path) {
  if (is_stream(path)) throw InputError(path + ": is a pipe or a device", "name a file");
  const File file = open_to_read(path);
  size_ = fs::file_size(path);
  if (size_ == 0) return;
  void* const mapping = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, fileno(file.get()), 0);
  if (mapping == MAP_FAILED) {
    throw RunError(fmt::format("{}: cannot be mapped: {}", path, last_error()));
  }
  data_ = static_cast<char*>(mapping);
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) munmap(data_, size_);
}

void MappedFile::release(std::string_view part) {
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(part.data()) % getpagesize();
  madvise(const_cast<char*>(part.data()) - lead, part.size() + lead, MADV_DONTNEED);
}

std::string read_text(const std::string& path) {
  const File file = open_to_read(path);
  return text_in_chunks(path, [&](std::span<char> chunk) {
    const std::size_t size = std::fread(chunk.data(), 1, chunk.size(), file.get());
    if (std::ferror(file.get()) != 0) throw RunError(path + ": " + last_error());
    return size;
  });
}

std::string read_unpacked_text(const std::string& path) {
  const File file = open_to_read(path);
  // zlib passes a file that is not compressed through as it is.
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> stream(gzdopen(dup(fileno(file.get())), "rb"),
                                                             gzclose);
  if (!stream) throw RunError(path + ": " + last_error());
  return text_in_chunks(path, [&](std::span<char> chunk) {
    const int size = gzread(stream.get(), chunk.data(), static_cast<unsigned>(chunk.size()));
    int status = Z_OK;
    gzerror(stream.get(), &status);
    if (status == Z_ERRNO) throw RunError(path + ": " + last_error());
    if (status != Z_OK)
      throw InputError(fmt::format("{}: is compressed with gzip, and {}", path,
                                   status == Z_BUF_ERROR ? "cut off" : "damaged"),
                       "copy it again, once the job has finished writing it");
    return static_cast<std::size_t>(size);
  });
}

bool is_keyword(const std::string& argument, std::string_view word) {
  std::error_code ignored;
  return folded(argument) == word && !fs::is_regular_file(argument, ignored);
}

bool is_standard_output(const std::string& path) {
  return standard_stream(destination(path)) == stdout;
}

void check_writable(const std::string& path) {
  if (path.empty()) throw InputError("the name of the file to write is empty", "give one");
  const fs::path target = destination(path);
  if (standard_stream(target) != nullptr || is_stream(path)) return;
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) {
    throw InputError(path + ": is a folder", "name a file to write");
  }
  const fs::path folder = target.has_parent_path() ? target.parent_path() : ".";
  if (access((folder / ".").c_str(), W_OK) != 0) {
    throw InputError(fmt::format("{}: cannot be written: {}", path, last_error()),
                     "name a file in a folder that exists and that you may write to");
  }
}

void write_atomically(const std::string& path, std::span<const std::string_view> parts) {
  check_writable(path);
  const fs::path target = destination(path);
  if (std::FILE* const standard = standard_stream(target); standard != nullptr || is_stream(path)) {
    if (standard != nullptr ? write_parts(standard, parts) : write_parts(path, parts, false))
      return;
    throw RunError(fmt::format("{}: cannot be written: {}", path, last_error()));
  }
  const fs::path draft = fmt::format("{}.{}.part", fs::absolute(target).string(), getpid());
  if (write_draft(draft, parts)) {
    copy_permissions(target, draft);
    if (std::rename(draft.c_str(), target.c_str()) == 0) return;
  }
  const std::string cause = last_error();
  std::error_code ignored;
  fs::remove(draft, ignored);
  throw RunError(fmt::format("{}: cannot be written: {}\n  {}make room, or name another place",
                             path, cause,
                             fs::exists(target, ignored) ? "the old file is unchanged; " : ""));
}

void write_atomically(const std::string& path, std::string_view text) {
  write_atomically(path, std::span(&text, 1));
}

}  // namespace tp_plan
