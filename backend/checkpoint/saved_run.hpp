#pragma once

#include <map>
#include <optional>
#include <string>

#include "backend/checkpoint/saved_tensors.hpp"
#include "backend/runtime/ranks.hpp"

// A checkpoint is a Hugging Face or PEFT folder, with the state to go on from in a subfolder that
// the header of its weights names. So one rename of the weights replaces all of it at once.

namespace tp_plan {

/// The checkpoint in a folder.
class SavedRun {
 public:
  /// Refuses a folder that has none, and a state that is damaged.
  explicit SavedRun(const std::string& folder);

  /// Reads both files of tensors, and refuses them unless they are as they were written.
  void verify(ProcessWorld& world) const;
  /// Gives the ranks the adapters and the moments.
  void load(const SavedTensors& tensors, Ranks& ranks) const;

  [[nodiscard]] const JsonNode& state() const { return state_; }
  [[nodiscard]] bool has_only_adapters() const;

 private:
  std::string weights_path_;
  std::string state_folder_;
  JsonNode state_;
};

/// Whether the folder has a checkpoint that saving would replace. Refuses a folder with weights
/// that saving would destroy or hide, and that are no such checkpoint.
bool holds_saved_run(const std::string& folder, bool only_adapters);

/// Replaces the folder's checkpoint whole, or not at all. `files` are small ones by their names,
/// such as config.json. All processes call this, and must see the same folder.
void save_run(const std::string& folder, const SavedTensors& tensors, const Json& state,
              const std::map<std::string, std::string>& files, Ranks& ranks, ProcessWorld& world);

}  // namespace tp_plan
