#include "calibration/readers/trace_events.hpp"

#include <fmt/format.h>
#include <rapidjson/error/en.h>
#include <rapidjson/reader.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>

#include "calibration/readers/text_lines.hpp"
#include "core/error.hpp"
#include "core/numerals.hpp"

namespace tp_plan {
namespace {

// NOLINTBEGIN(readability-identifier-naming, bugprone-derived-method-shadowing-base-method):
// RapidJSON names the methods.
class TraceHandler : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, TraceHandler> {
 public:
  explicit TraceHandler(const std::function<void(const TraceEvent&)>& visit) : visit_(visit) {}

  bool StartObject() {
    if (is_in_events() && depth_ == kEventDepth - 1) event_ = {};
    return descend();
  }
  bool EndObject(rapidjson::SizeType /*members*/) {
    if (is_in_events() && depth_ == kEventDepth) visit_(event_);
    --depth_;
    return true;
  }
  bool StartArray() { return descend(); }
  bool EndArray(rapidjson::SizeType /*items*/) {
    --depth_;
    return true;
  }
  bool Key(const char* text, rapidjson::SizeType size, bool /*copy*/) {
    if (depth_ < keys_.size()) keys_[depth_].assign(text, size);
    return true;
  }
  /// Numbers arrive here too. Early releases wrote some of them between quotes.
  bool String(const char* text, rapidjson::SizeType size, bool /*copy*/) {
    const std::string_view value(text, size);
    if (is_in_events()) {
      take_for_event(value);
    } else {
      take_for_header(value);
    }
    return true;
  }

  [[nodiscard]] const TraceHeader& header() const { return header_; }

 private:
  static constexpr std::size_t kEventDepth = 3;
  static constexpr std::size_t kDeepest = 64;

  /// Times since 1970 in microseconds stay far below this, and sums of such values stay finite.
  static std::optional<double> number_of(std::string_view value) {
    constexpr double kLargest = 1e18;
    const std::optional<double> number = parse_number(value);
    return number && std::abs(*number) <= kLargest ? number : std::nullopt;
  }

  [[nodiscard]] bool is_in_events() const { return keys_[1] == "traceEvents"; }

  bool descend() {
    if (++depth_ < keys_.size()) keys_[depth_].clear();
    return depth_ <= kDeepest;
  }

  void take_for_event(std::string_view value) {
    if (depth_ == kEventDepth) {
      const std::string& key = keys_[depth_];
      if (key == "name") event_.name = value;
      if (key == "cat") event_.category = value;
      if (key == "ts") event_.start_us = number_of(value).value_or(0);
      if (key == "dur") event_.duration_us = std::max(0.0, number_of(value).value_or(0));
    } else if (depth_ == kEventDepth + 1 && keys_[kEventDepth] == "args") {
      const std::string& key = keys_[depth_];
      if (key == "correlation") event_.correlation = number_of(value);
      if (key == "device") event_.device = number_of(value).value_or(0);
      if (key == "Collective name") event_.collective = value;
    }
  }

  void take_for_header(std::string_view value) {
    if (depth_ == 2 && keys_[1] == "distributedInfo") {
      if (keys_[2] == "rank") header_.rank = number_of(value);
      if (keys_[2] == "world_size") header_.world_size = number_of(value);
    } else if (depth_ == 3 && keys_[1] == "deviceProperties") {
      if (keys_[3] == "name" && header_.gpu.empty()) header_.gpu = value;
      if (keys_[3] == "totalGlobalMem" && header_.gpu_bytes == 0)
        header_.gpu_bytes = number_of(value).value_or(0);
    }
  }

  const std::function<void(const TraceEvent&)>& visit_;
  std::array<std::string, kEventDepth + 2> keys_;  // the latest key at each depth
  std::size_t depth_ = 0;
  TraceEvent event_;
  TraceHeader header_;
};
// NOLINTEND(readability-identifier-naming, bugprone-derived-method-shadowing-base-method)

}  // namespace

TraceHeader read_trace_events(const std::string& path, const std::string& text,
                              const std::function<void(const TraceEvent&)>& visit) {
  TraceHandler handler(visit);
  const std::size_t start = text.size() - without_leading_filler(text).size();
  // Parsing in place needs none of RapidJSON's own stack, whose first use adds to a null pointer.
  std::string copy = text.substr(start);
  rapidjson::InsituStringStream stream(copy.data());
  constexpr unsigned kFlags = rapidjson::kParseInsituFlag | rapidjson::kParseNumbersAsStringsFlag |
                              rapidjson::kParseNanAndInfFlag | rapidjson::kParseCommentsFlag |
                              rapidjson::kParseTrailingCommasFlag;
  const rapidjson::ParseResult result = rapidjson::Reader().Parse<kFlags>(stream, handler);
  if (!result.IsError()) return handler.header();
  const std::string_view before = std::string_view(text).substr(0, start + result.Offset());
  const char* cause = result.Code() == rapidjson::kParseErrorTermination
                          ? "It is nested more than 64 deep."
                          : rapidjson::GetParseError_En(result.Code());
  if (before.size() == text.size()) cause = "It is cut off.";
  throw InputError(fmt::format("{}: line {}: the trace is no valid JSON. {}", path,
                               std::ranges::count(before, '\n') + 1, cause),
                   "give the file as the profiler wrote it, once the job has finished writing it");
}

}  // namespace tp_plan
