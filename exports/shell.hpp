#pragma once

#include <fmt/format.h>

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "cost/hardware/cluster.hpp"
#include "exports/launch.hpp"

// Commands for a POSIX shell. Whatever comes from a user's file is quoted here.

namespace tp_plan {

class Flags {
 public:
  template <class... Values>
  void add(const char* flag, const Values&... values) {
    flags_.push_back({flag, fmt::format("{}", values)...});
  }
  template <class... Values>
  void add_if(bool holds, const char* flag, const Values&... values) {
    if (holds) add(flag, values...);
  }

  void add_list(const char* flag, std::vector<std::string> values) {
    values.insert(values.begin(), flag);
    flags_.push_back(std::move(values));
  }

  [[nodiscard]] std::vector<std::string> words() const;
  /// The flags as shell text, each on its own continuation line.
  [[nodiscard]] std::string text() const;

 private:
  std::vector<std::vector<std::string>> flags_;
};

/// The machines that hold the first `devices` devices of a cluster.
struct Hosts {
  Hosts(const Cluster& cluster, int devices);

  int count = 1;
  int gpus = 1;                    // on each host except the last
  int last_gpus = 1;               // on the last host
  std::vector<std::string> kinds;  // in a mixed cluster: which hosts have which GPU
  /// Variables that give ranks the GPUs they were priced on.
  std::map<std::string, std::string> environment;

  /// Where a command must be run; empty for one host.
  [[nodiscard]] std::string instructions() const;
};

constexpr const char* kNodeRank = R"("${NODE_RANK:-0}")";
constexpr const char* kMasterAddress = R"("${MASTER_ADDR:-localhost}")";

std::string torchrun(const Hosts& hosts);

/// A batch script that runs the command on the hosts, `copies` times side by side. It sets
/// NODE_RANK and MASTER_ADDR, and for copies that share a node, SERVER. Empty if one node holds
/// them all.
std::string slurm_script(const std::string& command, const Cluster& cluster, const Hosts& hosts,
                         int copies = 1);

/// "Install: ...", as a paragraph.
std::string installs_text(const std::vector<std::string>& installs);

/// A paragraph as comment lines of a script or of Python.
std::string comment(const std::string& paragraph);

struct Script {
  std::vector<std::string> paragraphs;
  std::map<std::string, std::string> environment{};
  std::string program{};  // shell text, as is `tail`
  Flags flags{};
  std::string tail{};
  std::string prologue{};  // shell text before the program
  std::vector<std::string> installs{};
};

/// A bash script that passes its own arguments on.
Launch script_launch(const Script& script, const std::string& file);

}  // namespace tp_plan
