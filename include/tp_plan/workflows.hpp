#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tp_plan/error.hpp"
#include "tp_plan/options.hpp"

// The commands of `tp-plan` as functions. Options are their flags, with underscores for dashes.
// They print nothing, and throw InputError, RunError or Interrupted.

namespace tp_plan {

struct TP_PLAN_API Result {
  bool ok = false;   // false where the answer is no: nothing fits, or a check failed
  std::string json;  // what the command prints with --json
  std::string text;  // what it prints without --json
  std::vector<std::string> notes;
  std::string file;  // what -o would write, if anything

  /// Replaces the file whole or not at all.
  void save(const std::filesystem::path& path) const;
};

/// Whatever a command takes as an argument: a preset's name, a path, or a file's contents.
struct TP_PLAN_API Source {
  Source(std::string name_or_path) : name(std::move(name_or_path)) {}
  Source(const char* name_or_path) : name(name_or_path) {}
  Source(const std::filesystem::path& path) : name(path.string()) {}
  /// The file that an earlier workflow made.
  Source(const Result& result);
  /// Messages call it by `name`.
  static Source from_text(std::string text, std::string name);

  std::string name;
  std::optional<std::string> text;
};

struct Callbacks {
  /// Called from any of the workflow's threads, by one at a time.
  std::function<void(const std::string&)> progress{};
  /// Asked on the calling thread, some twenty times a second. True ends the work with Interrupted.
  std::function<bool()> should_stop{};
};

TP_PLAN_API Result presets();
TP_PLAN_API Result inspect(const Source& model);
TP_PLAN_API Result plan(const Source& model, const Source& cluster, const Options& options = {},
                        const Callbacks& callbacks = {});
/// With a `cluster`, it predicts on that instead of the plan's own, as `compare` and `compare_runs`
/// do.
TP_PLAN_API Result simulate(const Source& plan, const std::optional<Source>& cluster = {},
                            const Options& options = {}, const Callbacks& callbacks = {});
TP_PLAN_API Result verify(const Source& plan, const Options& options = {},
                          const Callbacks& callbacks = {});
TP_PLAN_API Result run(const Source& plan, const std::optional<Source>& tokens = {},
                       const Options& options = {}, const Callbacks& callbacks = {});
/// `measured` is the stats of `run`, or another framework's log or trace. The option `step_time` or
/// `out_of_memory` can take its place.
TP_PLAN_API Result compare(const Source& plan, const std::optional<Source>& measured,
                           const std::optional<Source>& cluster = {}, const Options& options = {});
/// `runs` may also be a Megatron log, which needs a `cluster`.
TP_PLAN_API Result compare_runs(const Source& runs, const std::optional<Source>& cluster = {},
                                const Callbacks& callbacks = {});
/// Without `measurements`, it benchmarks this machine.
TP_PLAN_API Result calibrate(const Source& cluster, const std::vector<Source>& measurements = {},
                             const Options& options = {}, const Callbacks& callbacks = {});
TP_PLAN_API Result tune(const Source& model, const Source& cluster, const Options& options = {},
                        const Callbacks& callbacks = {});
/// The command `export`, which is a keyword in C++.
TP_PLAN_API Result export_launch(const Source& plan, const Options& options = {},
                                 const Callbacks& callbacks = {});
TP_PLAN_API Result report(const Source& plan, const std::optional<Source>& stats = {},
                          const Callbacks& callbacks = {});

/// The whole `tp-plan` command, for a program that has registered kernels of its own. It prints,
/// and returns the exit status. It is in libtp_plan_cli, which the CMake target links too.
TP_PLAN_API int command_line(const std::vector<std::string>& arguments);

}  // namespace tp_plan
