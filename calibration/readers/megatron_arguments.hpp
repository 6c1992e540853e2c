#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "calibration/readers/training_record.hpp"

namespace tp_plan {

/// The block of arguments at the head of a Megatron log. Each release and fork has other arguments,
/// so one that is absent reads as None.
class MegatronArguments {
 public:
  explicit MegatronArguments(const TrainingRecord& log) : path_(log.path), values_(log.arguments) {}

  [[nodiscard]] bool has(const std::string& name) const { return values_.contains(name); }
  /// In lower case, and empty for None.
  [[nodiscard]] std::string word(const std::string& name) const;
  [[nodiscard]] bool is_on(const std::string& name) const { return word(name) == "true"; }
  [[nodiscard]] std::optional<double> number(const std::string& name) const;
  [[nodiscard]] std::optional<std::int64_t> count(const std::string& name) const;
  /// Refuses a log without it.
  [[nodiscard]] std::int64_t required(const std::string& name) const;
  [[noreturn]] void fail(const std::string& name, const std::string& problem,
                         const std::string& remedy) const;

  [[nodiscard]] bool has_experts() const;
  /// Whether its layers follow a pattern, in which attention and an MLP count as a layer each.
  [[nodiscard]] bool is_hybrid() const;
  [[nodiscard]] std::optional<std::int64_t> kv_heads() const;
  [[nodiscard]] std::string dtype() const;
  [[nodiscard]] std::string recompute() const;
  [[nodiscard]] std::int64_t zero() const;
  /// The replicas over which the optimizer's state is sharded.
  [[nodiscard]] std::int64_t zero_group() const;
  /// The target's settings that the arguments decide.
  [[nodiscard]] std::map<std::string, std::string> settings() const;

 private:
  const std::string& path_;
  const std::map<std::string, std::string>& values_;
};

/// Adds what the log's arguments say of its job.
void state_megatron_job(TrainingRecord& log);

}  // namespace tp_plan
