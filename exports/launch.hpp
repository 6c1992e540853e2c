#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "exports/request_change.hpp"
#include "io/json.hpp"

namespace tp_plan {

/// What starts a plan on another framework.
struct Launch {
  std::string file;     // the text of a script, a recipe or a config
  std::string command;  // the command that starts it, once the file has been saved
  /// What is left for the user to do, unless the file says so itself. Any further line of a
  /// step is a command.
  std::vector<std::string> steps;
  std::shared_ptr<const Json> settings;  // for programs: arguments and environment, or a config
  std::vector<std::string> installs{};   // what must be installed
  std::string slurm{};  // a batch script that runs `command`, if it takes several nodes
  /// The path and the text of each file that `command` needs beside the first.
  std::vector<std::pair<std::string, std::string>> further_files{};
  /// The file that `compare` reads after the launch, and a clause on where it comes from. Both are
  /// empty if it reads none.
  std::string record_file{};
  std::string record_source{};
};

/// A choice that a target cannot express.
class Obstacle : public std::runtime_error {
 public:
  /// `fix` is the change to the search that avoids it, if naming the target is not enough.
  explicit Obstacle(const std::string& choice, RequestChange fix = {})
      : std::runtime_error(choice), fix_(std::make_shared<const RequestChange>(std::move(fix))) {}

  [[nodiscard]] const RequestChange& fix() const { return *fix_; }

 private:
  std::shared_ptr<const RequestChange> fix_;  // so that a copy cannot throw
};

}  // namespace tp_plan
