#pragma once

#include <fstream>
#include <string>

#include "io/json.hpp"

namespace tp_plan {

/// JSON Lines that can be read while the run goes on.
class MetricsLog {
 public:
  /// Keeps the file's lines up to `steps_done`. Later ones are of steps that will be taken again.
  MetricsLog(std::string path, int steps_done);

  void add(const Json& row);

 private:
  std::string path_;
  std::ofstream file_;
};

}  // namespace tp_plan
