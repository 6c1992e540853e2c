#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "exports/exporters.hpp"

namespace tp_plan {

/// A workload and the target's settings, in the terms of Trainer and TRL.
struct TrainerChoices {
  explicit TrainerChoices(const ExportWorkload& request);

  std::string sharding;      // ddp, fsdp or deepspeed
  std::string attention;     // an `attn_implementation`
  std::string quantisation;  // the method of the frozen weights; empty for none
  Json bitsandbytes;         // what the config states for that method, if it is this one
  bool master_weights = true;
  bool mixes_precision = true;  // the argument `bf16` or `fp16`
  bool separates_documents = false;

  [[nodiscard]] bool has_4_bits() const;
};

/// Throws an Obstacle if the target's sharding cannot run the workload.
void check_trainer_workload(const ExportWorkload& request);

}  // namespace tp_plan
