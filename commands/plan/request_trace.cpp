#include "commands/plan/request_trace.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

#include "calibration/readers/run_lines.hpp"
#include "calibration/readers/text_lines.hpp"
#include "core/arithmetic.hpp"
#include "core/error.hpp"
#include "core/numerals.hpp"
#include "io/csv.hpp"
#include "io/plain_text.hpp"
#include "planner/plan.hpp"

namespace tp_plan {
namespace {

using TraceCells = std::vector<std::string>;

constexpr double kLongestTrace = 366 * 86400.0;

// The names in the traces of Azure, BurstGPT, Mooncake and Vidur, and in the APIs' usage records.
constexpr const char* kArrivalNames =
    "arrivals arrivalms timestampms timestamp arrivaltime arrivedat arrival time";
constexpr const char* kInputNames =
    "inputlen inputlength inputtokens contexttokens requesttokens prompttokens promptlen "
    "numprefilltokens";
constexpr const char* kOutputNames =
    "outputlen outputlength outputtokens generatedtokens responsetokens completiontokens "
    "numdecodetokens";

std::string bare_name(const std::string& name) {
  std::string bare = lower_case(name);
  std::erase_if(bare, [](char letter) { return letter < 'a' || letter > 'z'; });
  return bare;
}

/// Where a row has each of its three values, or -1.
struct TraceColumns {
  explicit TraceColumns(TraceCells all)
      : names(std::move(all)),
        arrival(place_of(kArrivalNames)),
        input(place_of(kInputNames)),
        output(place_of(kOutputNames)) {}

  [[nodiscard]] int place_of(const char* known) const {
    for (const std::string& name : split(known, ' ')) {
      const auto found = std::ranges::find(names, name, bare_name);
      if (found != names.end()) return static_cast<int>(found - names.begin());
    }
    return -1;
  }
  [[nodiscard]] int found() const {
    return (arrival < 0 ? 0 : 1) + (input < 0 ? 0 : 1) + (output < 0 ? 0 : 1);
  }
  void require_all(const std::string& place) const {
    if (found() == 3) return;
    const char* const length = input < 0 ? "length of the input" : "length of the output";
    throw InputError(fmt::format("{}: has no {}", place, arrival < 0 ? "time of arrival" : length),
                     "name the three columns or keys arrival_s, input_len and output_len");
  }
  /// Mooncake's traces count milliseconds, and do not say so.
  [[nodiscard]] double unit_s() const {
    const std::string time = bare_name(names[arrival]);
    const bool is_mooncake = time == "timestamp" && bare_name(names[input]) == "inputlength";
    return is_mooncake || time.ends_with("ms") ? 1e-3 : 1;
  }

  TraceCells names;
  int arrival;
  int input;
  int output;
};

/// Reads a time of ISO 8601, such as 2023-11-16 18:15:46.68, as seconds since 1970.
std::optional<double> calendar_seconds(const std::string& text) {
  constexpr std::size_t kSecondsAt = 17;
  if (text.size() < kSecondsAt + 2 || text[4] != '-' || text[13] != ':') return std::nullopt;
  const std::size_t zone = std::min(text.find_first_of("Zz+-", kSecondsAt), text.size());
  const auto field = [&](std::size_t first, std::size_t size) {
    return parse_number(std::string_view(text).substr(first, size)).value_or(NAN);
  };
  double seconds =
      (3600 * field(11, 2)) + (60 * field(14, 2)) + field(kSecondsAt, zone - kSecondsAt);
  if (zone + 3 <= text.size()) {
    const double minutes = zone + 3 == text.size() ? 0 : field(text.size() - 2, 2);
    seconds -= (text[zone] == '-' ? -60 : 60) * ((60 * field(zone + 1, 2)) + minutes);
  }
  if (std::isnan(seconds + field(0, 4) + field(5, 2) + field(8, 2))) return std::nullopt;
  const std::chrono::year_month_day day = std::chrono::year(static_cast<int>(field(0, 4))) /
                                          static_cast<int>(field(5, 2)) /
                                          static_cast<int>(field(8, 2));
  if (!day.ok()) return std::nullopt;
  return (86400.0 * static_cast<double>(std::chrono::sys_days(day).time_since_epoch().count())) +
         seconds;
}

class TraceReader {
 public:
  TraceReader(const std::string& path, std::optional<int> most) : path_(path), most_(most) {}

  [[nodiscard]] bool is_full() const { return length(requests_) == most_; }

  void add(const std::string& place, const TraceColumns& columns, const TraceCells& cells) {
    const auto refuse = [&](int column, const std::string& remedy) {
      return InputError(fmt::format("{}: {}: cannot be '{}'", place, columns.names[column],
                                    shortened(cells[column], 60)),
                        remedy);
    };
    const auto tokens = [&](int column) {
      const std::string& cell = cells[column];
      if (const auto doubt = doubt_about_whole(cell)) throw refuse(column, *doubt);
      const std::int64_t count = parse_whole(cell).value_or(-1);
      if (count < 0 || count > kMaxSeqLen)
        throw refuse(column, fmt::format("give a whole number of tokens, up to {}", kMaxSeqLen));
      return count;
    };
    const std::string& time = cells[columns.arrival];
    const std::optional<double> number = parse_number(time);
    const std::optional<double> arrival_s =
        number ? *number * columns.unit_s() : calendar_seconds(time);
    if (!arrival_s)
      throw refuse(columns.arrival, "give seconds, or a time such as 2024-05-10 18:15:46.68");
    const ServedRequest request{*arrival_s, tokens(columns.input), tokens(columns.output)};
    // BurstGPT records a request that failed with no tokens, and no server worked on it.
    if (request.input_len == 0 || request.output_len == 0) return;
    if (length(requests_) == kMaxRequests)
      throw InputError(fmt::format("{}: has more than {} requests", path_, kMaxRequests),
                       "take its first ones with --requests, or cut out its busiest hour");
    requests_.push_back(request);
  }

  void add(const JsonNode& object) {
    const TraceColumns columns(object.keys());
    columns.require_all(object.place());
    TraceCells cells(columns.names.size());
    for (const int column : {columns.arrival, columns.input, columns.output}) {
      const Json& value = object.value().at(columns.names[column]);
      cells[column] = value.is_string() ? value.get<std::string>() : value.dump();
    }
    add(object.place(), columns, cells);
  }

  std::vector<ServedRequest> finish() && {
    if (requests_.empty())
      throw InputError(path_ + ": has no request with both a prompt and an answer",
                       "add a line for each request, with arrival_s, input_len and output_len");
    std::ranges::stable_sort(requests_, {}, &ServedRequest::arrival_s);
    const double start_s = requests_.front().arrival_s;
    for (ServedRequest& request : requests_) request.arrival_s -= start_s;
    if (requests_.back().arrival_s > kLongestTrace)
      throw InputError(path_ + ": its requests span more than a year",
                       "give times in seconds, or name their column arrival_ms");
    return std::move(requests_);
  }

 private:
  const std::string& path_;
  std::optional<int> most_;
  std::vector<ServedRequest> requests_;
};

std::string line_place(const std::string& path, int index) {
  return fmt::format("{}: line {}", path, index + 1);
}

void read_trace_table(const std::string& path, const std::vector<std::string_view>& lines,
                      TraceReader& reader) {
  constexpr int kMostTitleLines = 20;
  TraceColumns columns({});
  int header = 0;
  char separator = ',';
  for (int index = 0; index < std::min(kMostTitleLines, length(lines)); ++index) {
    for (const char tried : {',', ';', '\t'}) {
      TraceColumns own(csv_cells(lines[index], tried));
      if (own.found() <= columns.found()) continue;
      columns = std::move(own);
      header = index;
      separator = tried;
    }
  }
  columns.require_all(line_place(path, header));
  for (int index = header + 1; index < length(lines) && !reader.is_full(); ++index) {
    // A file that was concatenated from several tables repeats its header.
    if (is_empty_row(lines[index]) || lines[index] == lines[header]) continue;
    TraceCells cells = csv_cells(lines[index], separator);
    while (cells.size() > columns.names.size() && cells.back().empty()) cells.pop_back();
    if (cells.size() != columns.names.size())
      throw InputError(fmt::format("{}: has {} cells, and the header {}", line_place(path, index),
                                   cells.size(), columns.names.size()),
                       "give each column a cell, or remove the line");
    // Where commas do not separate cells, they may be decimal points.
    if (separator != ',') std::ranges::replace(cells[columns.arrival], ',', '.');
    reader.add(line_place(path, index), columns, cells);
  }
}

}  // namespace

std::vector<ServedRequest> read_request_trace(const std::string& path, std::string_view text,
                                              std::optional<int> most) {
  TraceReader reader(path, most);
  const std::string_view body = trimmed(without_leading_filler(text));
  if (is_list_of_objects(body)) {
    for (const JsonNode& object : JsonNode::parse(text, path).items()) {
      if (!reader.is_full()) reader.add(object);
    }
  } else if (const std::vector<std::string_view> lines = raw_lines(path, text);
             body.starts_with('{')) {
    for (int index = 0; index < length(lines) && !reader.is_full(); ++index) {
      if (!is_filler(lines[index]))
        reader.add(JsonNode::parse(lines[index], line_place(path, index)));
    }
  } else {
    read_trace_table(path, lines, reader);
  }
  return std::move(reader).finish();
}

}  // namespace tp_plan
