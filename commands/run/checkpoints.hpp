#pragma once

#include <map>
#include <optional>
#include <string>

#include "backend/checkpoint/saved_run.hpp"
#include "backend/runtime/trainer.hpp"
#include "commands/run/running.hpp"

// What `--save` records of a run besides its tensors, and how `--resume` takes that up.

namespace tp_plan {

/// Adds what the checkpoint has to the options: its recipe, and the weights to start from.
RunOptions resumed_options(RunOptions options, const SavedRun& saved, const Plan& plan,
                           const Reporter& reporter);

/// Where the checkpoint's run stood. Refuses another model, optimizer, base model or data.
TrainingProgress resumed_progress(const SavedRun& saved, const Plan& plan,
                                  const RunSettings& settings, const RunOptions& options);

/// Refuses a folder in which saving would destroy anything but the run that is being resumed.
void check_save_folder(const RunOptions& options, bool only_adapters);

/// Saves a run, as often as it is asked to.
class RunSaver {
 public:
  /// Refuses now what could not be saved later.
  RunSaver(std::string folder, const Plan& plan, const RunSettings& settings,
           const RunOptions& options, Trainer& trainer, const RunSite& site);

  void save();

 private:
  std::string folder_;
  const Graph& graph_;
  Trainer& trainer_;
  ProcessWorld& world_;
  std::optional<SavedTensors> tensors_;
  std::map<std::string, std::string> files_;
  std::vector<std::string> outdated_;
  std::shared_ptr<const Json> lasting_state_;
};

}  // namespace tp_plan
