#include "commands/common/traced_model.hpp"

#include <fmt/format.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

#include "io/files.hpp"
#include "io/plain_text.hpp"
#include "models/graph_reader.hpp"

namespace tp_plan {
namespace {

// Python would otherwise import from the current folder, which may be a downloaded model's.
constexpr const char* kTracerProgram =
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from tp_plan._tracing.pretrained import main; main()";

/// Files in memory for a child's standard input, output and errors. Unlike pipes they never fill.
class ChildStreams {
 public:
  ChildStreams() {
    posix_spawn_file_actions_init(&actions_);
    for (int stream = 0; stream < std::ssize(files_); ++stream) {
      files_[stream] = memfd_create("tp-plan", MFD_CLOEXEC);
      posix_spawn_file_actions_adddup2(&actions_, files_[stream], stream);
    }
  }
  ChildStreams(const ChildStreams&) = delete;
  ChildStreams& operator=(const ChildStreams&) = delete;
  ~ChildStreams() {
    posix_spawn_file_actions_destroy(&actions_);
    for (const int file : files_) close(file);
  }

  [[nodiscard]] std::string path(int stream) const {
    return fmt::format("/proc/self/fd/{}", files_[stream]);
  }

  /// Says why the program failed, by the last line of its errors. Empty if it did not.
  [[nodiscard]] std::string run(std::string python) const {
    std::string flag = "-c";
    std::string program = kTracerProgram;
    const std::array<char*, 4> words = {python.data(), flag.data(), program.data(), nullptr};
    pid_t child = 0;
    if (const int error = posix_spawnp(&child, words[0], &actions_, nullptr, words.data(), environ))
      return fmt::format("{}: {}", python, std::generic_category().message(error));
    int status = 0;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
    }
    if (status == 0) return "";
    std::string last = python + " ended without a message";
    std::ifstream errors(path(STDERR_FILENO));
    for (std::string line; std::getline(errors, line);) last = line.empty() ? last : line;
    return last;
  }

 private:
  std::array<int, 3> files_{};
  posix_spawn_file_actions_t actions_{};
};

}  // namespace

Graph traced_model(const UnknownArchitecture& refusal) {
  const char* const stated = std::getenv("TP_PLAN_PYTHON");  // NOLINT(concurrency-mt-unsafe)
  const ChildStreams streams;
  std::ofstream(streams.path(STDIN_FILENO)) << json_text(refusal.config().value());
  const std::string fault = streams.run(stated != nullptr ? stated : "python3");
  if (fault.empty())
    return read_graph(JsonNode::parse(read_text(streams.path(STDOUT_FILENO)),
                                      "the trace of " + refusal.config().source()));
  const bool lacks_package = fault.find("No module named") != std::string::npos;
  throw InputError(fmt::format(
      "{}\n  It cannot be traced either: {}{}", refusal.what(), shortened(fault, 600),
      lacks_package ? "\n  Tracing needs the Python packages tp-plan, torch, and transformers or "
                      "diffusers, in python3 or in the interpreter that TP_PLAN_PYTHON names"
                    : ""));
}

}  // namespace tp_plan
