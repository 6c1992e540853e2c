#include "fuzz/targets.hpp"

#include <bit>
#include <cmath>
#include <fstream>
#include <functional>
#include <nlohmann/json.hpp>

#include "backend/checkpoint/safetensors.hpp"
#include "backend/launch/world.hpp"
#include "backend/runtime/batch.hpp"
#include "calibration/fit/topology_links.hpp"
#include "calibration/readers/megatron_run.hpp"
#include "calibration/readers/nccl_setup.hpp"
#include "calibration/readers/serving_benchmark.hpp"
#include "calibration/readers/text_lines.hpp"
#include "calibration/readers/timing_table.hpp"
#include "commands/compare/run_reader.hpp"
#include "commands/plan/questions/budget.hpp"
#include "commands/plan/questions/sweep_counts.hpp"
#include "commands/plan/request_trace.hpp"
#include "commands/simulate/stragglers.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "cost/measurements.hpp"
#include "cost/price.hpp"
#include "io/text_decoding.hpp"
#include "models/graph_reader.hpp"
#include "models/huggingface/config_reader.hpp"
#include "models/inference.hpp"
#include "models/load_model.hpp"
#include "planner/plan_file.hpp"

namespace tp_plan::fuzz {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSource = "input";

template <class Read>
int takes(const Read& read) {
  try {
    read();
    return 1;
  } catch (const InputError&) {
    return 0;
  }
}

template <class... Reads>
int takers(const Reads&... reads) {
  return (takes(reads) + ...);
}

/// Counts the readers that take the document, which is parsed once.
template <class... Reads>
int json_takers(std::string_view bytes, const Reads&... reads) {
  int count = 0;
  takes([&] {
    const JsonNode document = JsonNode::parse(bytes, kSource);
    count = (takes([&] { reads(document); }) + ...);
  });
  return count;
}

/// Some inputs name further files, which must not lie outside the fuzzer's own folder.
bool leaves_folder(const Json& name) {
  return name.is_string() && name.get<std::string>().find('/') != std::string::npos;
}

/// Two sequences of eight tokens, from a vocabulary of 100.
Program program_with_tokens() {
  Program program;
  StageProgram& stage_program = program.stage_programs.emplace_back();
  const Operand ids{{}, {DType::Int32, {2, 8}, {}}};
  stage_program.inputs = {{"tokens", InputKind::Tokens, ids, 0, 1, 100},
                          {"labels", InputKind::NextTokens, ids, 0, 1, 100}};
  stage_program.output = OutputEntry{ids};
  return program;
}

std::string with_nulls_for_specials(std::string text) {
  for (const std::string_view word : {"NaN", "-Infinity", "Infinity"}) {
    for (auto at = text.find(word); at != std::string::npos; at = text.find(word, at))
      text.replace(at, word.size(), "null");
  }
  return text;
}

int fuzz_text(std::string_view bytes, const fs::path& /*scratch*/) {
  static const Program program = program_with_tokens();
  std::string text;
  if (takes([&] { text = decoded_text(kSource, std::string(bytes)); }) == 0) return 0;
  return json_takers(
      text,
      [&](const JsonNode& document) {
        const auto parsed = [](const std::string& each) {
          return Json::parse(each, nullptr, /*allow_exceptions=*/false, true);
        };
        // Python writes NaN and Infinity, which nlohmann refuses. It must take the rest of the
        // text.
        const Json theirs = parsed(text);
        ensure(theirs.is_discarded() ? !parsed(with_nulls_for_specials(text)).is_discarded()
                                     : document.value() == theirs,
               "the document is as nlohmann builds it");
        ensure(Json::parse(json_text(document.value())) == document.value(),
               "a document reads back");
      },
      [](const JsonNode& tokens) {
        Batch batch(program, 0, tokens);
        for (const InputEntry& input : program.stage_programs[0].inputs)
          std::ignore = batch.shard(input, 0, whole_box(input.operand.layout.shape));
      });
}

int fuzz_words(std::string_view bytes, const fs::path& /*scratch*/) {
  static const Graph graph = load_model_preset("gpt2");
  static const Cluster cluster = load_cluster("h100:16");
  const std::string word(bytes);
  const JsonNode node(Json(word), kSource);
  int count = 0;
  for (const Unit unit : {Unit::Bytes, Unit::BytesPerSecond, Unit::FlopsPerSecond, Unit::Seconds})
    count += takes([&] { std::ignore = node.quantity(unit); });
  if (!leaves_folder(node.value())) count += takes([&] { load_cluster(word); });
  Pins pins;
  return count +
         takers([&] { std::ignore = node.integer(1, kMaxSeqLen, Kilo::Binary); },
                [&] { std::ignore = node.count(1, kMaxDevices); },
                [&] { std::ignore = node.number(0, 1); },
                [&] { fitted_target(parse_software(word, kSource), cluster); },
                [&] { pin_strategy(word, graph, pins); }, [&] { pin_sharding(word, graph, pins); },
                [&] { read_sweep(word, cluster.name, kMaxDevices); },
                [&] { read_token_count(word); }, [&] { read_stragglers({{word}, {}}, cluster); },
                [&] { read_stragglers({{}, {word}}, cluster); });
}

int fuzz_cluster_and_stats(std::string_view bytes, const fs::path& /*scratch*/) {
  static const Cluster gpus = load_cluster("h100:16");
  return json_takers(
      bytes, [](const JsonNode& document) { json_text(cluster_json(read_cluster(document))); },
      [](const JsonNode& document) {
        const Measurements stats = read_measurements(document);
        json_text(measurements_json(stats));
        for (const SignatureTiming& timing : stats.timings)
          modelled_seconds(timing.signature, gpus);
      });
}

int fuzz_graph(std::string_view bytes, const fs::path& /*scratch*/) {
  return json_takers(bytes, [](const JsonNode& document) {
    const Graph graph = read_graph(document);
    ensure(parameter_count(graph) > 0, "the count of parameters is in range");
    takes([&] { for_inference(graph, kSource); });
  });
}

int fuzz_config(std::string_view bytes, const fs::path& /*scratch*/) {
  return json_takers(bytes, [](const JsonNode& document) {
    ensure(parameter_count(read_config(document, kSource)) > 0,
           "the count of parameters is in range");
  });
}

int fuzz_plan(std::string_view bytes, const fs::path& /*scratch*/) {
  return json_takers(bytes, [](const JsonNode& document) {
    const Plan plan = read_plan(document);
    plan_fingerprint(plan);
    describe_layout(plan);
  });
}

fs::path saved_in(const fs::path& scratch, const char* name, std::string_view content) {
  fs::remove(scratch / name);  // overwriting would wait for the disk
  std::ofstream(scratch / name, std::ios::binary) << content;
  return scratch / name;
}

/// The bytes are tried as JSON Lines, as a file of tokens, and as Megatron's index of ten tokens.
int fuzz_data(std::string_view bytes, const fs::path& scratch) {
  const auto saved = std::bind_front(saved_in, scratch);
  saved("indexed.bin", std::string(20, '\0'));
  int count = 0;
  for (const fs::path& path :
       {saved("lines.jsonl", bytes), saved("bare.bin", bytes), saved("indexed.idx", bytes)}) {
    for (const bool packs : {false, true}) {
      count += takes([&] {
        const Dataset data(path, {.packs = packs, .truncates = true, .shuffles = true}, 4, 100, 0,
                           lone_process());
        for (std::int64_t place = 0; place < std::min<std::int64_t>(data.size(), 16); ++place)
          ensure(data.sample(place).ids.size() <= 5, "a sample fits the sequence");
      });
    }
  }
  return count;
}

void read_every_tensor(const fs::path& path) {
  const Checkpoint checkpoint(path);
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    tensor.check_readable();
    std::vector<float> values(tensor.bytes.size() / (tensor.dtype == "F32" ? 4 : 2));
    tensor.read(0, 1, values);
  }
}

/// The bytes are tried as a whole file, as the header of one with 64 bytes of data, and as an
/// index.
int fuzz_checkpoint(std::string_view bytes, const fs::path& scratch) {
  const auto file_with = [](std::string_view header) {
    const auto size = std::bit_cast<std::array<char, 8>>(std::uint64_t{header.size()});
    return std::string(size.begin(), size.end()) + std::string(header) + std::string(64, '\x3C');
  };
  const auto saved = std::bind_front(saved_in, scratch);
  return takers(
      [&] { read_every_tensor(saved("whole", bytes)); },
      [&] { read_every_tensor(saved("headed", file_with(bytes))); },
      [&] {
        const JsonNode index = JsonNode::parse(decoded_text(kSource, std::string(bytes)), kSource);
        if (std::ranges::any_of(index["weight_map"].value(), leaves_folder)) return;
        for (const char* shard : {"a", "b"})
          saved(shard,
                file_with(R"({"w": {"dtype": "F16", "shape": [2], "data_offsets": [0, 4]}})"));
        saved("model.safetensors.index.json", bytes);
        read_every_tensor(scratch);
      });
}

int fuzz_logs(std::string_view bytes, const fs::path& /*scratch*/) {
  static const Cluster cluster = load_cluster("h100:16");
  std::vector<std::string> lines;
  if (takes([&] { lines = plain_lines(kSource, bytes); }) == 0) return 0;
  const auto read_matrix = [&] {
    Cluster changed = cluster;
    apply_topology(read_topology(kSource, lines), kSource, changed);
  };
  const auto read_log = [&] {
    for (const NcclTest& test : read_nccl_log(kSource, lines)) {
      if (!test.rows.empty()) setup_of(test, kSource, cluster);
    }
  };
  const auto read_table = [&] {
    LeftOut left_out;
    log_errors(cluster, placed_on(cluster, read_timing_table(kSource, lines, left_out), left_out));
  };
  return (has_topology(lines) ? takes(read_matrix) : 0) +
         (is_nccl_log(lines) ? takes(read_log) : 0) +
         (is_timing_table(lines) ? takes(read_table) : 0);
}

int fuzz_training(std::string_view bytes, const fs::path& /*scratch*/) {
  static const std::optional<Cluster> own = load_cluster("a100:64");
  std::optional<TrainingRecord> record;
  takes([&] { record = read_training_record({kSource, std::string(bytes)}); });
  if (!record) return 0;
  ensure(!record->steps || (record->steps->unit_s > 0 && std::isfinite(record->steps->unit_s)),
         "a step takes some time");
  return 1 + takes([&] { read_run(logged_run(*record, own->device.name), own); });
}

int fuzz_runs(std::string_view bytes, const fs::path& /*scratch*/) {
  static const std::optional<Cluster> own = load_cluster("a100:64");
  std::vector<RunLine> lines;
  holds_measured_runs(bytes);
  takes([&] { lines = read_run_lines(kSource, bytes); });
  int count = 0;
  for (const RunLine& line : lines) {
    if (line.node && (leaves_folder(line.node->value().value("model", Json())) ||
                      leaves_folder(line.node->value().value("cluster", Json()))))
      continue;
    count += takes([&] { read_run(line, line.id == "own" ? own : std::nullopt); });
  }
  return count;
}

int fuzz_requests(std::string_view bytes, const fs::path& /*scratch*/) {
  return takes([&] {
    for (const ServedRequest& request : read_request_trace(kSource, bytes))
      ensure(request.arrival_s >= 0 && request.input_len > 0 && request.output_len > 0,
             "a request of a trace can be served");
  });
}

int fuzz_benchmark(std::string_view bytes, const fs::path& /*scratch*/) {
  return takes([&] {
    for (const ServingBenchmark& each : read_serving_benchmarks({kSource, std::string(bytes)}))
      ensure(each.requests > 0 && each.mean_output_len >= 1 && std::isfinite(each.tokens_per_s),
             "a benchmark has served something");
  });
}

}  // namespace

const std::vector<FuzzTarget>& fuzz_targets() {
  static const std::vector<FuzzTarget> targets = {
      {"text", fuzz_text, {"examples/*.json"}},
      {"words", fuzz_words},
      {"cluster-and-stats",
       fuzz_cluster_and_stats,
       {"examples/*-cluster.json", "tests/formats/*/cluster.json", "tests/formats/*/stats*.json"}},
      {"graph",
       fuzz_graph,
       {"examples/mlp.json", "examples/custom-operator.json", "tests/formats/*/graph.json"}},
      {"config", fuzz_config},
      {"plan", fuzz_plan, {"tests/formats/*/plan*.json", "tests/formats/*/inference-plan.json"}},
      {"checkpoint", fuzz_checkpoint},
      {"data", fuzz_data},
      {"logs", fuzz_logs},
      {"training", fuzz_training},
      {"requests", fuzz_requests, {"examples/requests.csv"}},
      {"benchmark", fuzz_benchmark},
      {"runs", fuzz_runs, {"examples/*.jsonl"}}};
  return targets;
}

}  // namespace tp_plan::fuzz
