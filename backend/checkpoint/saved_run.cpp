#include "backend/checkpoint/saved_run.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "backend/checkpoint/checksum.hpp"

namespace tp_plan {
namespace {

namespace fs = std::filesystem;

constexpr int kCheckpointVersion = 1;
constexpr const char* kModelFile = "model.safetensors";
constexpr const char* kAdapterFile = "adapter_model.safetensors";
// Engines load every safetensors file beside the config, so the moments lie further down.
constexpr const char* kStatesFolder = "training-state";
constexpr const char* kStateFile = "state.json";
constexpr const char* kMomentsFile = "optimizer.safetensors";
constexpr const char* kStateKey = "tp_plan_state";
constexpr const char* kStatePrefix = "step-";
constexpr const char* kUseAnother =
    "copy the checkpoint again, or use an earlier one; --weights takes a whole model without its "
    "state";

std::string hexadecimal(std::uint64_t checksum) { return fmt::format("{:016x}", checksum); }

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

/// The name of the state that belongs to a file of weights, if a run has saved that.
std::optional<std::string> state_name(const std::string& weights_path) {
  const std::optional<JsonNode> metadata = Checkpoint(weights_path).metadata();
  const std::optional<JsonNode> name = metadata ? metadata->find(kStateKey) : std::nullopt;
  if (!name) return std::nullopt;
  if (!name->text().starts_with(kStatePrefix) || name->text().find('/') != std::string::npos)
    name->fail("is damaged", kUseAnother);
  return name->text();
}

std::string weights_in(const fs::path& folder) {
  for (const char* name : {kAdapterFile, kModelFile}) {
    if (is_there(folder / name)) return folder / name;
  }
  throw InputError(
      fmt::format("{}: {}", folder.string(),
                  is_there(folder) ? "holds no checkpoint of `run --save`" : "does not exist"),
      "name the folder that --save wrote; --weights starts from any other model");
}

std::string state_folder_of(const std::string& weights_path) {
  const std::optional<std::string> name = state_name(weights_path);
  if (!name)
    throw InputError(
        weights_path + ": was not written by `run --save`, so it has no state to go on from",
        "start from it with --weights");
  return fs::path(weights_path).parent_path() / kStatesFolder / *name;
}

/// It is taken of the values, so that a change of line ends or indentation does not count.
std::string state_checksum(Json state) {
  state.erase("checksum");
  return hexadecimal(checksum_of(state.dump()));
}

JsonNode read_state(const fs::path& path) {
  if (!is_there(path)) throw InputError(path.string() + ": is missing", kUseAnother);
  JsonNode state = JsonNode::load(path);
  state.check_format("checkpoint", kCheckpointVersion);
  if (state["checksum"].text() != state_checksum(state.value()))
    state["checksum"].fail("does not match the rest, so the file is damaged or was edited",
                           "copy it again; flags change the settings of a resumed run");
  return state;
}

/// Makes an empty folder for the state, under a name that the present checkpoint does not have.
std::string new_state_name(const fs::path& states, int steps) {
  fs::create_directories(states);
  std::string name = fmt::format("{}{}", kStatePrefix, steps);
  for (int other = 2; !fs::create_directory(states / name); ++other)
    name = fmt::format("{}{}-{}", kStatePrefix, steps, other);
  return name;
}

/// Removes the states that the weights do not name: an earlier one, or what a kill left.
void remove_other_states(const fs::path& weights_path) {
  const std::optional<std::string> kept =
      is_there(weights_path) ? state_name(weights_path) : std::nullopt;
  std::error_code ignored;  // What stays takes only room, and the next save tries again.
  for (const auto& entry :
       fs::directory_iterator(weights_path.parent_path() / kStatesFolder, ignored)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kStatePrefix) && name != kept) fs::remove_all(entry.path(), ignored);
  }
}

Json file_entry(TensorFile& file) {
  const std::uint64_t checksum = file.finish();
  return {{"bytes", file.size()}, {"checksum", hexadecimal(checksum)}};
}

/// Returns the entries of the two files for the state.
Json write_tensors(const fs::path& draft, const SavedTensors& tensors, Ranks& ranks,
                   ProcessWorld& world) {
  const fs::path own = draft.parent_path();
  TensorFile weights(draft, tensors.weight_rooms(),
                     {{"format", "pt"}, {kStateKey, own.filename().string()}}, world);
  TensorFile moments(own / kMomentsFile, tensors.moment_rooms(), {{"format", "pt"}}, world);
  ranks.separately([&](Executor& executor) { tensors.write(executor, weights, moments); },
                   "saving the checkpoint");
  world.together("to copy the frozen weights", [&] { tensors.copy_unchanged(weights, world); });
  return {{"weights", file_entry(weights)}, {"optimizer", file_entry(moments)}};
}

}  // namespace

SavedRun::SavedRun(const std::string& folder)
    : weights_path_(weights_in(folder)),
      state_folder_(state_folder_of(weights_path_)),
      state_(read_state(fs::path(state_folder_) / kStateFile)) {}

bool SavedRun::has_only_adapters() const { return weights_path_.ends_with(kAdapterFile); }

void SavedRun::verify(ProcessWorld& world) const {
  const auto check = [&](const std::string& path, const JsonNode& entry) {
    if (!is_there(path)) throw InputError(path + ": is missing", kUseAnother);
    const std::int64_t saved = entry["bytes"].integer(0, INT64_MAX);
    if (const auto bytes = static_cast<std::int64_t>(fs::file_size(path)); bytes != saved)
      throw InputError(
          fmt::format("{}: is damaged: it has {} B, but {} were saved", path, bytes, saved),
          kUseAnother);
    if (hexadecimal(file_checksum(path, world)) != entry["checksum"].text())
      throw InputError(path + ": is damaged: its checksum is not the one that was saved",
                       kUseAnother);
  };
  check(weights_path_, state_["files"]["weights"]);
  check(fs::path(state_folder_) / kMomentsFile, state_["files"]["optimizer"]);
}

void SavedRun::load(const SavedTensors& tensors, Ranks& ranks) const {
  const Weights weights(weights_path_, "");
  const Weights moments(fs::path(state_folder_) / kMomentsFile, "");
  ranks.separately([&](Executor& executor) { tensors.load(weights, moments, executor); },
                   "loading the optimizer's state");
}

bool holds_saved_run(const std::string& folder, bool only_adapters) {
  const std::string own = only_adapters ? kAdapterFile : kModelFile;
  for (const char* name : {kModelFile, kAdapterFile, "model.safetensors.index.json",
                           "pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    const fs::path path = fs::path(folder) / name;
    if (!is_there(path) || (name == own && state_name(path))) continue;
    throw InputError(
        fmt::format("--save {}: holds {} of another model, which would be lost or hidden", folder,
                    name),
        "name a new folder");
  }
  return is_there(fs::path(folder) / own);
}

void save_run(const std::string& folder, const SavedTensors& tensors, const Json& state,
              const std::map<std::string, std::string>& files, Ranks& ranks, ProcessWorld& world) {
  const fs::path weights_path =
      fs::path(folder) / (tensors.has_only_adapters() ? kAdapterFile : kModelFile);
  const fs::path states = fs::path(folder) / kStatesFolder;
  const auto in_first_process = [&](const std::function<void()>& work) {
    world.together("to arrange the checkpoint's files", [&] {
      try {
        if (world.index() == 0) work();
      } catch (const fs::filesystem_error& error) {
        throw RunError(fmt::format("{}: cannot be written: {}", error.path1().string(),
                                   error.code().message()));
      }
    });
  };
  try {
    std::string name;
    in_first_process([&] {
      remove_other_states(weights_path);
      name = new_state_name(states, state.at("progress").at("steps"));
    });
    const fs::path own = states / world.exchange(name, "to name the checkpoint")[0];
    const fs::path draft = own / "weights.part";
    Json document = {{"format", "checkpoint"}, {"format_version", kCheckpointVersion}};
    document.update(state);
    document["files"] = write_tensors(draft, tensors, ranks, world);
    document["checksum"] = state_checksum(document);
    in_first_process([&] {
      write_atomically(own / kStateFile, json_text(document));
      for (const auto& [file, text] : files) write_atomically(fs::path(folder) / file, text);
      for (const fs::path& each : {own, states, fs::path(folder)}) sync_folder(each);
      fs::rename(draft, weights_path);
    });
  } catch (const RunError& error) {
    if (world.index() == 0) remove_other_states(weights_path);
    throw RunError(fmt::format(
        "{}\n  {}--save needs room for two checkpoints, in a folder that all hosts share",
        problem_of(error), is_there(weights_path) ? "the last checkpoint is unchanged; " : ""));
  }
  in_first_process([&] {
    sync_folder(folder);
    remove_other_states(weights_path);
  });
}

}  // namespace tp_plan
