#include "calibration/readers/timing_table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "calibration/readers/evidence.hpp"
#include "calibration/readers/text_lines.hpp"
#include "core/arithmetic.hpp"
#include "core/error.hpp"
#include "core/numerals.hpp"
#include "io/csv.hpp"

namespace tp_plan {
namespace {

using Cells = std::vector<std::string>;

struct TableHeader {
  int line = 0;
  char separator = ',';
  Cells columns;

  [[nodiscard]] bool has(const std::string& column) const {
    return std::ranges::count(columns, column) > 0;
  }
};

std::optional<TableHeader> find_table_header(const std::vector<std::string>& lines) {
  constexpr int kMostTitleLines = 20;
  for (int index = 0; index < std::min(kMostTitleLines, length(lines)); ++index) {
    for (const char separator : {',', ';', '\t'}) {
      TableHeader header{index, separator, csv_cells(lower_case(lines[index]), separator)};
      for (std::string& column : header.columns) std::ranges::replace(column, ' ', '_');
      if (header.has("time_us") || (header.has("gpu") && header.columns.size() > 3)) return header;
    }
  }
  return std::nullopt;
}

class TableRow {
 public:
  TableRow(const std::string& path, const TableHeader& header, int index, const std::string& line)
      : path_(path), header_(header), index_(index), cells_(csv_cells(line, header.separator)) {
    while (cells_.size() > header.columns.size() && cells_.back().empty()) cells_.pop_back();
    if (cells_.size() == header.columns.size()) return;
    throw InputError(fmt::format("{}: line {}: has {} cells, and the header {}", path, index + 1,
                                 cells_.size(), header.columns.size()),
                     "give each column a cell, or remove the line");
  }

  [[nodiscard]] const std::string& text(const std::string& column) const {
    const auto found = std::ranges::find(header_.columns, column);
    if (found != header_.columns.end()) return cells_[found - header_.columns.begin()];
    const auto slip = std::ranges::find_if(
        header_.columns, [&](const std::string& other) { return is_slip_for(other, column); });
    throw InputError(
        fmt::format("{}: line {}: has no column '{}'", path_, header_.line + 1, column),
        fmt::format(
            "add it{}; docs/calibration.md lists the columns of each table",
            slip == header_.columns.end() ? "" : ", or rename '" + *slip + "' if that is meant"));
  }
  [[nodiscard]] std::string label(const std::string& column) const {
    return header_.has(column) ? lower_case(text(column)) : "";
  }
  [[nodiscard]] double number(const std::string& column, double least, double most) const {
    // Where commas do not separate cells, they may be decimal points.
    const auto value =
        parse_number(header_.separator == ',' ? text(column) : replace_all(text(column), ",", "."));
    if (!value || *value < least || *value > most)
      fail(column, fmt::format("give a number from {} to {}", least, most));
    return *value;
  }
  [[nodiscard]] std::int64_t count(const std::string& column, double most = 1 << 24) const {
    if (const auto doubt = doubt_about_whole(text(column))) fail(column, *doubt);
    const double value = number(column, 1, most);
    if (value != std::floor(value)) fail(column, "give a whole number, in digits alone");
    return std::llround(value);
  }
  [[nodiscard]] std::string one_of(const std::string& column, const Cells& known) const {
    std::string word = lower_case(text(column));
    if (std::ranges::count(known, word) == 0) fail(column, suggest(word, known));
    return word;
  }
  [[noreturn]] void fail(const std::string& column, const std::string& remedy) const {
    throw InputError(
        fmt::format("{}: line {}: {}: cannot be '{}'", path_, index_ + 1, column, text(column)),
        remedy);
  }

 private:
  const std::string& path_;
  const TableHeader& header_;
  int index_;
  Cells cells_;
};

bool source_names(const Timing& timing, std::string_view word) {
  return timing.source.find(word) != std::string::npos;
}

// The traffic of each kernel is counted as cost/signature.cpp counts it.

void read_gemm(const TableRow& row, Timing& timing) {
  const DType dtype = *enum_from<DType>(row.one_of("dtype", {"fp32", "bf16", "fp16", "fp8"}));
  const std::int64_t m = row.count("m");
  const std::int64_t n = row.count("n");
  const std::int64_t k = row.count("k");
  const std::int64_t width = bytes_per_element(dtype);
  // An fp8 GEMM also casts its input from 16 bits.
  const std::int64_t input = dtype == DType::Fp8 ? 4 : width;
  const std::int64_t output =
      source_names(timing, "fp32acc") ? 8 : std::max<std::int64_t>(2, width);
  std::int64_t transpositions = source_names(timing, "dgrad") ? 0 : 1;
  if (source_names(timing, "wgrad")) transpositions = 2;
  timing.kind = TimingKind::Gemm;
  timing.signature = {KernelKind::Matmul,
                      dtype,
                      {1, m, n, k, transpositions},
                      (input * m * k) + (width * k * n) + (output * m * n)};
}

Signature fused_signature(const AttentionSize& size, DType dtype, bool causal, bool backward) {
  const std::int64_t key_rows = size.batch * size.seq * size.kv_heads;
  const std::int64_t operands = key_rows * 2 * 2 * (1 + size.group) * size.head_size;
  return {backward ? KernelKind::AttentionBackward : KernelKind::Attention,
          dtype,
          {size.batch, size.seq, size.kv_heads, size.group, size.head_size, causal ? 1 : 0, 0},
          (operands * (backward ? 2 : 1)) + (4 * key_rows * size.group) +
              fused_workspace_bytes(size, backward)};
}

/// Returns the reason if the row cannot be used.
std::optional<std::string> read_attention(const TableRow& row, Timing& timing) {
  const std::string phase =
      row.one_of("phase", {"prefill", "decode", "train_fwd", "train_bwd", "train_fwd_bwd"});
  const std::string type = row.one_of("dtype", {"bf16", "fp16", "fp8", "fp8kv"});
  const DType dtype = type == "fp16" ? DType::Fp16 : DType::Bf16;
  const std::int64_t heads = row.count("heads", 1 << 10);
  const std::int64_t kv_heads = row.count("kv_heads");
  if (heads % kv_heads != 0) row.fail("kv_heads", "give a divisor of heads");
  const std::int64_t head = row.count("head_dim", 1 << 10);
  const AttentionSize size{
      row.count("batch", 1 << 14), row.count("kv_len"), kv_heads, heads / kv_heads, head, head};
  if (row.count("seq_len") != (phase == "decode" ? 1 : size.seq))
    return "of several queries and a longer cache, which is not modelled";
  if (type == "fp8") return "of attention in fp8, which is not modelled";
  if (phase == "decode") {
    const std::int64_t cache = 2 * size.seq * kv_heads * head * (type == "fp8kv" ? 1 : 2);
    timing.kind = TimingKind::Decode;
    timing.signature = {KernelKind::PagedAttention,
                        dtype,
                        {size.batch, size.seq, kv_heads, size.group, head},
                        size.batch * (cache + (4 * heads * head))};
    return std::nullopt;
  }
  const std::string mask = row.one_of("causal", {"0", "1", "0.0", "1.0", "false", "true"});
  const bool causal = mask[0] == '1' || mask == "true";
  timing.kind = TimingKind::Attention;
  timing.portable = source_names(timing, "flash_attention") || source_names(timing, "flashattn2");
  timing.signature = fused_signature(size, dtype, causal, phase == "train_bwd");
  if (phase == "train_fwd_bwd") timing.backward = fused_signature(size, dtype, causal, true);
  return std::nullopt;
}

void read_collective(const TableRow& row, Timing& timing) {
  Cells known = names_of<CommKind>();
  std::erase(known, name_of(CommKind::HostCopy));
  known.emplace_back("send_recv");
  const CommKind kind =
      enum_from<CommKind>(row.one_of("collective", known)).value_or(CommKind::SendReceive);
  const std::int64_t ranks = row.count("ranks", kMaxDevices);
  if (ranks < 2) row.fail("ranks", "give at least 2");
  const bool by_engine = source_names(timing, "vllm") || source_names(timing, "trtllm");
  timing.kind = by_engine && kind == CommKind::AllReduce ? TimingKind::EngineAllReduce
                                                         : TimingKind::Collective;
  timing.signature = {kind, DType::Bf16, {ranks}, row.count("bytes", 1e15)};
  timing.ranks_per_node = static_cast<int>(std::min(ranks, row.count("ranks_per_node")));
  timing.link = row.label("link");
}

}  // namespace

bool is_timing_table(const std::vector<std::string>& lines) {
  return find_table_header(lines).has_value();
}

std::vector<Timing> read_timing_table(const std::string& path,
                                      const std::vector<std::string>& lines, LeftOut& left_out) {
  const TableHeader header = *find_table_header(lines);
  std::vector<Timing> timings;
  bool has_rows = false;
  for (int index = header.line + 1; index < length(lines); ++index) {
    // A file that was concatenated from several tables repeats its header.
    if (is_empty_row(lines[index]) || lines[index] == lines[header.line]) continue;
    has_rows = true;
    const TableRow row(path, header, index, lines[index]);
    Timing timing{.gpu = row.text("gpu"),
                  .source = row.label("source"),
                  .seconds = row.number("time_us", 1e-3, 1e12) * 1e-6};
    if (header.has("collective")) {
      read_collective(row, timing);
    } else if (!header.has("phase")) {
      read_gemm(row, timing);
    } else if (const auto obstacle = read_attention(row, timing)) {
      ++left_out[*obstacle];
      continue;
    }
    timings.push_back(std::move(timing));
  }
  if (!has_rows)
    throw InputError(path + ": has a header but no rows", "add a line for each timing");
  return timings;
}

const Reader kTimingTableReader{
    .format = "table",
    .recognises = [](const EvidenceFile& file) { return is_timing_table(file.lines()); },
    .read =
        [](const EvidenceFile& file, Evidence& evidence) {
          evidence.timings = read_timing_table(file.path(), file.lines(), evidence.left_out);
          evidence.summary = fmt::format("{} timings", evidence.timings.size());
        }};

}  // namespace tp_plan
