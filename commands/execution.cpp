#include "commands/execution.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <iterator>
#include <utility>

#include "backend/checkpoint/safetensors.hpp"
#include "commands/common/table.hpp"

namespace tp_plan {
namespace {

std::vector<Input*> inputs_of(const OptionTable& table) {
  std::vector<Input*> inputs;
  for (const OptionEntry& entry : table) {
    if (entry.value.inputs) std::ranges::copy(entry.value.inputs(), std::back_inserter(inputs));
  }
  return inputs;
}

struct NamedOutput {
  std::string flag;
  std::string path;
};

/// The file of -o comes first.
std::vector<NamedOutput> outputs_of(const OptionTable& table) {
  std::vector<NamedOutput> outputs;
  for (const OptionEntry& entry : table) {
    if (!entry.value.is_output) continue;
    const bool is_main = !entry.short_name.empty();
    for (const std::string& path : entry.value.write())
      outputs.insert(is_main ? outputs.begin() : outputs.end(),
                     {is_main ? entry.short_name : entry.name, path});
  }
  return outputs;
}

/// A Hugging Face folder stands for its config and its checkpoint.
std::vector<std::string> files_to_protect(const Command& command, const OptionTable& table) {
  std::vector<std::string> files;
  for (const Input* input : inputs_of(table)) {
    if (input->is_in_memory() || command.may_overwrite(*input)) continue;
    files.push_back(input->name());
    if (std::error_code ignored; !std::filesystem::is_directory(input->name(), ignored)) continue;
    files.push_back(input->name() + "/config.json");
    for (const std::string& file : checkpoint_files(input->name())) files.push_back(file);
  }
  return files;
}

std::filesystem::path place_of_output(const std::string& path) {
  return is_standard_output(path)
             ? "-"
             : std::filesystem::weakly_canonical(std::filesystem::absolute(path));
}

/// Fails before the work begins, and not after it, if an output cannot or must not be written.
void check_outputs(Command& command) {
  const OptionTable table = command.options();
  const std::vector<std::string> inputs = files_to_protect(command, table);
  const std::vector<NamedOutput> outputs = outputs_of(table);
  for (auto first = outputs.begin(); first != outputs.end(); ++first) {
    for (auto second = first + 1; second != outputs.end(); ++second) {
      if (place_of_output(first->path) != place_of_output(second->path)) continue;
      throw InputError(
          fmt::format("{}: is named by both {} and {}", first->path, first->flag, second->flag),
          "name two files");
    }
  }
  for (const auto& [flag, output] : outputs) {
    check_writable(output);
    for (const std::string& input : inputs) {
      std::error_code ignored;
      if (output == "-" || !std::filesystem::equivalent(output, input, ignored)) continue;
      throw InputError(output + ": is also an input, which writing it would destroy",
                       "name another file");
    }
  }
}

void read_standard_input(const OptionTable& table) {
  std::vector<Input*> readers = inputs_of(table);
  std::erase_if(readers, [](const Input* input) { return input->name() != "-"; });
  if (readers.size() > 1)
    throw InputError("-: standard input is named for several files", "save all but one of them");
  if (!readers.empty()) *readers[0] = Input::from_standard_input();
}

}  // namespace

Answer execute_and_write(Command& command, const Environment& environment) {
  // Under a launcher, only the first process writes files.
  if (environment.world.index() == 0) {
    command.make_folders();
    check_outputs(command);
  } else {
    command.output.reset();
  }
  Answer given = command.execute(environment);
  if (!given.text_is_file) given.text = fitted(given.text);
  if (command.output && !given.file.empty()) {
    write_atomically(*command.output, given.file);
    given.text +=
        fmt::format("{}Wrote {}\n", given.text.empty() ? "" : "\n", written_name(*command.output));
    for (const auto& [name, text] : given.further_files) {
      write_atomically(name, text);
      given.text += fmt::format("Wrote {}\n", written_name(name));
    }
  }
  // The afterword is added after the text was wrapped, so that its commands can be pasted.
  if (!given.text_is_file && !given.afterword.empty())
    given.text += std::exchange(given.afterword, "") + "\n";
  return given;
}

void execute_as_program(Command& command, const Frontend& frontend,
                        std::shared_ptr<ProcessWorld>& world) {
  const OptionTable table = command.options();
  if (std::ranges::any_of(outputs_of(table), is_standard_output, &NamedOutput::path))
    frontend.yield_output();
  read_standard_input(table);
  const auto respond = [&](ProcessWorld& processes) {
    frontend.show(execute_and_write(command, {frontend.reporter, processes, frontend.has_reader}));
  };
  if (!command.uses_ranks()) {
    respond(lone_process());
    return;
  }
  world = std::make_shared<ProcessWorld>(WatchSettings{command.timeout_s, frontend.last_words});
  if (world->index() > 0) frontend.mute();
  world->together("to end", [&] { respond(*world); });
}

}  // namespace tp_plan
