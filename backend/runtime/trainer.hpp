#pragma once

#include <cstdint>
#include <future>
#include <optional>
#include <vector>

#include "backend/runtime/batch.hpp"
#include "backend/runtime/runner.hpp"

namespace tp_plan {

/// The loss of some labels of held-out data.
struct HeldOutLoss {
  double sum = 0;
  std::int64_t labels = 0;

  [[nodiscard]] double mean() const { return labels == 0 ? 0 : sum / static_cast<double>(labels); }
  void operator+=(const HeldOutLoss& other) {
    sum += other.sum;
    labels += other.labels;
  }
};

/// Trains a Program, one step at a time.
class Trainer final : public Runner {
 public:
  Trainer(Program whole, RunSettings given, const ExecutionContext& execution = {});

  /// With `dump`, also gathers the step's loss, output and gradients, before clipping.
  StepResult step(HostTensors* dump) override;
  StepResult step() { return step(nullptr); }

  /// `weight.NAME` for each parameter that is not frozen, as the optimizer holds it now.
  HostTensors trained_weights();

  /// One batch from the sample `first` on, but not past the data's end. It changes no weight.
  HeldOutLoss evaluate(const Dataset& data, std::int64_t first);

  /// Whether the batch of the settings' tokens has a short sequence.
  [[nodiscard]] bool is_padded() const { return batch_.is_padded(); }
  [[nodiscard]] const TrainingProgress& progress() const { return progress_; }
  /// For saving and loading the state between steps.
  Ranks& ranks() { return ranks_; }

 private:
  /// A batch, as this process's ranks hold it.
  struct Shards {
    std::vector<std::vector<std::vector<std::byte>>>
        bytes;                // by rank, then by input and micro-batch
    std::int64_t labels = 0;  // that no other process counts
  };

  [[nodiscard]] Shards shards_of(Batch& batch) const;
  /// Gives the ranks the batch that `read` returns, and counts its labels.
  void load(const std::function<Shards()>& read);
  void load_next_batch();
  [[nodiscard]] StepContext step_context() const;

  Batch batch_;
  TrainingProgress progress_;
  std::int64_t labels_ = 0;
  bool holds_batch_ = false;  // whether the ranks have `batch_`
  Ranks ranks_;
  std::future<Shards> next_batch_;  // It is read while the step before it runs.
};

}  // namespace tp_plan
