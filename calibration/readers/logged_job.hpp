#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "core/names.hpp"

// What a log or a trace says of the job that wrote it, in a form that can be held against a plan.

namespace tp_plan {

enum class JobFact : std::uint8_t {
  Layers,
  Hidden,
  Heads,
  KvHeads,
  Ffn,
  Experts,
  ExpertFfn,
  TopK,
  Vocabulary,
  Parameters,
  NamedSize,  // as in "opt-1.3b", which may count only the parameters that a token uses
  TokenFlops,
  Gpus,
  GlobalBatch,
  SeqLen,
  StepTokens,
  GpuTokens,
  Dtype,
  Dp,
  Tp,
  Pp,
  Cp,
  Ep,
  ExpertTp,
  VirtualStages,
  MicroBatch,
  MicroBatches,
  SequenceParallel,
  Zero,
  ZeroGroup,
  Recompute,
};
constexpr auto enum_names(JobFact) {
  return name_list("layers", "hidden size", "heads", "KV heads", "MLP width", "experts",
                   "expert width", "experts of a token", "vocabulary", "parameters", "model size",
                   "FLOPs of a token", "GPUs", "global batch", "sequence length",
                   "tokens in a step", "tokens of a GPU in a step", "dtype", "dp", "tp", "pp", "cp",
                   "ep", "expert-tp", "virtual stages", "micro-batch", "micro-batches",
                   "sequence parallelism", "ZeRO stage", "ZeRO group", "recompute");
}

/// A word, or a number that is known to lie in a range.
struct JobValue {
  std::string text;
  bool is_number = false;
  double least = 0;
  double most = 0;

  static JobValue exactly(double number);
  static JobValue about(double number, double least, double most);

  [[nodiscard]] bool agrees_with(const JobValue& other) const;
};

using JobFacts = std::map<JobFact, JobValue>;

/// Adds a fact. A file that has already stated otherwise holds two jobs, and is refused.
void state_fact(const std::string& path, JobFact fact, JobValue value, JobFacts& facts);

}  // namespace tp_plan
