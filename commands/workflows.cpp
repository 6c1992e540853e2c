#include "tp_plan/workflows.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <set>

#include "commands/commands.hpp"
#include "commands/common/shared_world.hpp"
#include "commands/execution.hpp"
#include "core/caller.hpp"

namespace tp_plan {
namespace {

std::string option_text(bool on) { return on ? "on" : "off"; }
std::string option_text(const auto& value) { return fmt::format("{}", value); }

/// A call from C++ or Python. It sets the command's variables through the command's option table.
class WorkflowCall {
 public:
  explicit WorkflowCall(const CommandInfo& info)
      : name_(info.name), command_(info.create()), table_(command_->options()) {}

  /// `name` is that of the table's entry, such as "PLAN" or "--cluster".
  WorkflowCall& input(const std::string& name, const std::optional<Source>& source) {
    if (source) claim(name).value.read_input(input_for(*source));
    return *this;
  }

  WorkflowCall& options(const Options& options) {
    for (const auto& [key, value] : options) {
      const std::string flag = "--" + replace_all(key, "_", "-");
      const std::string text =
          std::visit([](const auto& each) { return option_text(each); }, value);
      if (key == "help" || key == "json")
        throw InputError(flag + ": is no option of a function", "a Result has both text and json");
      if (text.empty()) throw InputError(flag + ": is empty", "give a value, or leave it out");
      claim(flag).read(text);
    }
    return *this;
  }

  Result operator()(const Callbacks& callbacks = {}) {
    check_combinations();
    const Caller caller(callbacks.should_stop);
    try {
      return result(callbacks);
    } catch (const RunError&) {
      // When one rank is interrupted, the others report that it has failed.
      if (caller.has_stopped()) throw Interrupted();
      throw;
    }
  }

 private:
  /// Finds the entry of that name, and counts it as given.
  const OptionEntry& claim(const std::string& name) {
    const auto entry = std::ranges::find(table_, name, &OptionEntry::name);
    if (entry != table_.end()) {
      given_.insert(name);
      return *entry;
    }
    std::vector<std::string> flags;
    for (const OptionEntry& each : table_) {
      if (each.is_flag()) flags.push_back(each.name);
    }
    refuse_unknown_flag(name, name_, flags);
  }

  void check_combinations() const {
    const std::string remedy = fmt::format("see `tp-plan {} --help`", name_);
    for (const OptionEntry& entry : table_) {
      const std::size_t times = given_.count(entry.name);
      if (times > 1 && entry.value.arity == Arity::Single)
        throw InputError(fmt::format("{}: At Most 1 required but received {}", entry.name, times),
                         remedy);
      if (times > 0 && given_.contains(entry.excludes))
        throw InputError(fmt::format("{} excludes {}", entry.excludes, entry.name), remedy);
    }
  }

  Input input_for(const Source& source) {
    if (source.text) {
      // Documents of the same name get a number, so that a message can tell them apart.
      titles_.insert(source.name);
      const std::size_t copy = titles_.count(source.name);
      return Input::in_memory(copy == 1 ? source.name : fmt::format("{} {}", source.name, copy),
                              *source.text);
    }
    if (source.name.empty()) throw InputError("a name or path is empty", "give one");
    // The answer may quote the path in a command, where a leading dash would make it a flag.
    return source.name.starts_with('-') ? "./" + source.name : source.name;
  }

  [[nodiscard]] Result result(const Callbacks& callbacks) const {
    Result result;
    std::mutex speaking;
    const Reporter reporter{[&](const std::string& message) {
                              const std::scoped_lock lock(speaking);
                              if (callbacks.progress) callbacks.progress(message);
                            },
                            [&](const std::string& note) {
                              const std::scoped_lock lock(speaking);
                              if (std::ranges::count(result.notes, note) == 0)
                                result.notes.push_back(note);
                            }};
    const std::shared_ptr<ProcessWorld> launched =
        command_->uses_ranks() ? launched_world(command_->timeout_s) : nullptr;
    ProcessWorld& world = launched ? *launched : lone_process();
    Answer answer;
    world.together("to end", [&] { answer = execute_and_write(*command_, {reporter, world}); });
    result.ok = answer.is_yes;
    result.json = json_text(*answer.document);
    result.text = answer.text + answer.refusal;
    result.file = std::move(answer.file);
    if (!answer.afterword.empty()) result.notes.push_back(answer.afterword);
    return result;
  }

  std::string name_;
  std::unique_ptr<Command> command_;
  OptionTable table_;
  std::multiset<std::string> given_;
  std::multiset<std::string> titles_;
};

void require_file(const Result& result) {
  if (!result.file.empty()) return;
  throw InputError(result.ok ? "this result has no file" : "this result has no plan or launch",
                   result.ok ? "only a command that takes -o makes one"
                             : "check `ok` first; its text says what would help");
}

}  // namespace

void Result::save(const std::filesystem::path& path) const {
  require_file(*this);
  write_atomically(path, file);
}

Source::Source(const Result& result) : name("result"), text(result.file) { require_file(result); }

Source Source::from_text(std::string text, std::string name) {
  Source source(std::move(name));
  source.text = std::move(text);
  return source;
}

Result presets() { return WorkflowCall(presets_command())(); }

Result inspect(const Source& model) {
  return WorkflowCall(inspect_command()).input("MODEL", model)();
}

Result plan(const Source& model, const Source& cluster, const Options& options,
            const Callbacks& callbacks) {
  return WorkflowCall(plan_command())
      .input("MODEL", model)
      .input("--cluster", cluster)
      .options(options)(callbacks);
}

Result simulate(const Source& plan, const std::optional<Source>& cluster, const Options& options,
                const Callbacks& callbacks) {
  return WorkflowCall(simulate_command())
      .input("PLAN", plan)
      .input("--cluster", cluster)
      .options(options)(callbacks);
}

Result verify(const Source& plan, const Options& options, const Callbacks& callbacks) {
  return WorkflowCall(verify_command()).input("PLAN", plan).options(options)(callbacks);
}

Result run(const Source& plan, const std::optional<Source>& tokens, const Options& options,
           const Callbacks& callbacks) {
  return WorkflowCall(run_command())
      .input("PLAN", plan)
      .input("--tokens", tokens)
      .options(options)(callbacks);
}

Result compare(const Source& plan, const std::optional<Source>& measured,
               const std::optional<Source>& cluster, const Options& options) {
  return WorkflowCall(compare_command())
      .input("PLAN", plan)
      .input("FILE", measured)
      .input("--cluster", cluster)
      .options(options)();
}

Result compare_runs(const Source& runs, const std::optional<Source>& cluster,
                    const Callbacks& callbacks) {
  return WorkflowCall(compare_command()).input("PLAN", runs).input("--cluster", cluster)(callbacks);
}

Result calibrate(const Source& cluster, const std::vector<Source>& measurements,
                 const Options& options, const Callbacks& callbacks) {
  WorkflowCall call(calibrate_command());
  call.input("CLUSTER", cluster);
  for (const Source& source : measurements) call.input("FILE", source);
  return call.options(options)(callbacks);
}

Result tune(const Source& model, const Source& cluster, const Options& options,
            const Callbacks& callbacks) {
  return WorkflowCall(tune_command())
      .input("MODEL", model)
      .input("--cluster", cluster)
      .options(options)(callbacks);
}

Result export_launch(const Source& plan, const Options& options, const Callbacks& callbacks) {
  return WorkflowCall(export_command()).input("PLAN", plan).options(options)(callbacks);
}

Result report(const Source& plan, const std::optional<Source>& stats, const Callbacks& callbacks) {
  return WorkflowCall(report_command()).input("PLAN", plan).input("STATS", stats)(callbacks);
}

}  // namespace tp_plan
