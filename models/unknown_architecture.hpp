#pragma once

#include <memory>
#include <string>

#include "core/error.hpp"
#include "io/json.hpp"

namespace tp_plan {

/// A config that no family reads. PyTorch may still build its model, which can then be traced.
class UnknownArchitecture : public InputError {
 public:
  UnknownArchitecture(const std::string& problem, const std::string& remedy, const JsonNode& config)
      : InputError(problem, remedy), config_(std::make_shared<const JsonNode>(config)) {}

  [[nodiscard]] const JsonNode& config() const { return *config_; }

 private:
  std::shared_ptr<const JsonNode> config_;  // so that a copy cannot throw
};

}  // namespace tp_plan
