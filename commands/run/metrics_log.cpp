#include "commands/run/metrics_log.hpp"

#include <filesystem>
#include <iostream>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.hpp"
#include "io/files.hpp"

namespace tp_plan {
namespace {

/// A kill may have left the last line unfinished.
std::uintmax_t bytes_up_to(const std::string& path, int steps_done) {
  std::ifstream file(path);
  std::uintmax_t bytes = 0;
  for (std::string line; steps_done > 0 && std::getline(file, line) && !file.eof();
       bytes += line.size() + 1) {
    const Json row = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (row.is_object() && row.value("step", Json(0)) > steps_done) break;
  }
  return bytes;
}

}  // namespace

MetricsLog::MetricsLog(std::string path, int steps_done) : path_(std::move(path)) {
  if (is_standard_output(path_)) return;
  if (std::error_code ignored; std::filesystem::is_regular_file(path_, ignored))
    std::filesystem::resize_file(path_, bytes_up_to(path_, steps_done), ignored);
  file_.open(path_, std::ios::app);
  if (!file_) throw InputError(path_ + ": cannot be written", "name a file that you may write to");
}

void MetricsLog::add(const Json& row) {
  std::ostream& out = file_.is_open() ? file_ : std::cout;
  if (!(out << row.dump() + '\n' << std::flush))
    throw RunError(path_ + ": cannot be written\n  make room, or name another place");
}

}  // namespace tp_plan
