#pragma once

#include <memory>
#include <string>

#include "cost/hardware/cluster.hpp"
#include "models/graph.hpp"

namespace tp_plan {

/// What a command reads: a preset, a file, or a document that is already in memory.
class Input {
 public:
  Input() = default;
  Input(std::string name_or_path) : name_(std::move(name_or_path)) {}
  Input(const char* name_or_path) : name_(name_or_path) {}

  /// A document from a C++ or Python caller. Messages call it `<title>`.
  static Input in_memory(std::string title, std::string contents);
  /// Reads all of standard input now, since a command may need the document more than once.
  static Input from_standard_input();

  /// The preset, the path, `<title>`, or `-` for standard input.
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool empty() const { return name_.empty(); }
  [[nodiscard]] bool is_in_memory() const { return contents_ != nullptr; }

  /// The document or the file, as UTF-8.
  [[nodiscard]] std::string text() const;
  /// The same for a file that may be compressed with gzip.
  [[nodiscard]] std::string unpacked_text() const;
  [[nodiscard]] JsonNode json() const;
  /// These two also take the name of a preset, and a plan file.
  [[nodiscard]] Graph model() const;
  [[nodiscard]] Cluster cluster() const;

 private:
  std::string name_;
  std::string title_;  // A model in memory has no file to be named after, so it takes this name.
  std::shared_ptr<const std::string> contents_;
};

}  // namespace tp_plan
