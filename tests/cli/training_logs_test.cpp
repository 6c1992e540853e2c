#include <fmt/format.h>

#include <cstdlib>
#include <map>

#include "io/files.hpp"
#include "support/command.hpp"

namespace tp_plan::testing {
namespace {

constexpr double kLoggedGiB = 1 << 30;

/// Small logs that were written for these tests, and serve as the fuzzer's seeds too.
std::string own_log(const std::string& name) {
  return source_path("tests/fuzz/seeds/training/" + name);
}

class Launches {
 public:
  [[nodiscard]] std::string plan(const std::string& flags) {
    const std::string path = scratch.path(fmt::format("plan{}.json", ++files_));
    json_of(split("plan " + flags, ' ') + Words{"-o", path});
    return path;
  }

  /// The job of the small logs.
  [[nodiscard]] std::string small(const std::string& flags) {
    return plan(
        "llama-3.2-1b --cluster h100:8 --seq-len 2048 --global-batch 32 --pp 1 --cp 1 "
        "--micro-batch 2 --recompute none " +
        flags);
  }

  [[nodiscard]] std::string megatron() {
    return small("--target megatron --tp 2 --sequence-parallel on --zero 1");
  }

  [[nodiscard]] std::string file(const std::string& text) {
    return scratch.file(fmt::format("file{}", ++files_), text);
  }

  [[nodiscard]] std::string edited(const std::string& name,
                                   const std::map<std::string, std::string>& edits) {
    std::string text = read_text(own_log(name));
    for (const auto& [from, to] : edits) {
      REQUIRE_MESSAGE(text.find(from) != std::string::npos, from);
      text = replace_all(text, from, to);
    }
    return file(text);
  }

  /// The small Megatron log with other or further arguments.
  [[nodiscard]] std::string with_arguments(const std::map<std::string, std::string>& arguments) {
    // The first statement of an argument counts.
    std::string head = "arguments ------------------------\n";
    const std::string plain = head;
    for (const auto& [name, value] : arguments)
      head += fmt::format("  {} ...... {}\n", name, value);
    return edited("megatron.log", {{plain, head}});
  }

  Scratch scratch;

 private:
  int files_ = 0;
};

void check_log_refused(const Words& words, const Words& parts) {
  const Reply reply = command(words);
  CHECK(reply.status == 2);
  check_holds(reply.err, parts);
}

Json part_called(const Json& compared, const std::string& name) {
  for (const Json& part : compared["parts"]) {
    if (part["name"] == name) return part;
  }
  FAIL("no part ", name);
  return {};
}

TEST_CASE("a Megatron log is read without its warm-up, evaluation, checkpoint and stalls") {
  Launches launches;
  const std::string plan = launches.megatron();
  const Json compared = json_of({"compare", plan, own_log("megatron.log")});
  CHECK(compared["measured_s"].get<double>() == about(0.4));
  CHECK(compared["predicted_s"] == json_of({"simulate", plan})["prediction"]["step_time_s"]);
  CHECK(compared["measured_peak_bytes"] == 16 * kLoggedGiB);
  CHECK(compared["memory_counter"] == "allocated");
  CHECK(compared["log"]["steps"] == 7);
  CHECK(compared["log"]["left_out"] ==
        Json{{"warm-up", 2}, {"evaluation", 1}, {"checkpoint", 1}, {"slow", 1}});
  const std::string text = command({"compare", plan, own_log("megatron.log")}).out;
  check_holds(text, {"Counted: 7 steps", "2 of warm-up", "cuda_graphs=false"});
  check_width(text);

  const Json profiled = json_of({"compare", plan, launches.with_arguments({{"profile", "True"}})});
  CHECK(profiled["log"]["left_out"]["profiled"] == 3);
  const Json ramped =
      json_of({"compare", plan,
               launches.edited("megatron.log", {{"401.0 | global batch size:    32",
                                                 "201.0 | global batch size:    16"}})});
  CHECK(ramped["log"]["left_out"]["ramp-up"] == 1);
}

TEST_CASE("a log reads alike with a launcher's prefixes, repeated, cut off, and gzipped") {
  Launches launches;
  const std::string plan = launches.megatron();
  const std::string text = read_text(own_log("megatron.log"));
  const Json clean = json_of({"compare", plan, own_log("megatron.log")});
  const std::string cut = " iteration 13/ 13 | elapsed time per iteration (ms): 4";
  for (const std::string& saved :
       {replace_all("\n" + text, "\n", "\r\n 0: [default0]:\x1b[32m"), text + text, text + cut})
    CHECK(json_of({"compare", plan, launches.file(saved)}) == clean);

  const std::string packed = launches.file(text);
  // NOLINTNEXTLINE(bugprone-command-processor, concurrency-mt-unsafe): on the test's own files
  const auto shell = [](const std::string& line) { REQUIRE(std::system(line.c_str()) == 0); };
  shell("gzip " + shell_word(packed));
  CHECK(json_of({"compare", plan, packed + ".gz"}) == clean);
  const MappedFile whole(packed + ".gz");
  check_log_refused({"compare", plan, launches.file(std::string(whole.bytes().substr(0, 300)))},
                    {"gzip, and cut off"});
  // Members of a gzip file follow each other, so these unpack to 300 MiB.
  const std::string blanks = launches.file(std::string(std::size_t{1} << 20U, ' '));
  shell("gzip " + shell_word(blanks));
  const MappedFile member(blanks + ".gz");
  std::string bomb;
  for (int copy = 0; copy < 300; ++copy) bomb += member.bytes();
  check_log_refused({"compare", plan, launches.file(bomb)}, {"larger than 256 MiB"});
}

TEST_CASE("a log of another job is refused with all that differs") {
  Launches launches;
  const std::string plan = launches.megatron();
  check_log_refused(
      {"compare", plan,
       launches.with_arguments(
           {{"num_layers", "24"}, {"seq_length", "4096"}, {"recompute_granularity", "full"}})},
      {"another job", "layers 24, not 16", "sequence length 4096, not 2048",
       "recompute full, not none"});
  check_log_refused(
      {"calibrate", plan, own_log("torchtitan.log"), "-o", launches.scratch.path("c")},
      {"another job", "dp 8, not 4", "tp 1, not 2"});
  const std::string other = read_text(launches.with_arguments({{"global_batch_size", "64"}}));
  check_log_refused({"compare", plan, launches.file(read_text(own_log("megatron.log")) + other)},
                    {"two different jobs", "global batch"});
  std::string fast;
  for (int step = 1; step < 4; ++step)
    fast += fmt::format(" iteration {}/ 9 | elapsed time per iteration (ms): 2.0 |\n", step);
  check_log_refused({"compare", plan, launches.file(fast)}, {"another job", "GPUs' peak"});
  check_log_refused({"compare", plan, launches.file(fast.substr(0, fast.find('\n')))},
                    {"no step to count", "warm-up"});
  check_log_refused({"compare", plan, launches.file("Hello\n")}, {"no kind of file"});
}

TEST_CASE("a log that ends out of memory counts as that, unless the job went on") {
  Launches launches;
  const std::string plan = launches.megatron();
  const std::string text = read_text(own_log("megatron.log"));
  const std::string failure = "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to\n";
  const std::string arguments = text.substr(0, text.find(" [2026"));
  for (const std::string& saved : {text + failure, arguments + failure, failure}) {
    const Json compared = json_of({"compare", plan, launches.file(saved)});
    CHECK(compared["status"] == "oom");
    CHECK(compared["measured_s"].is_null());
  }
  CHECK(json_of({"compare", plan, launches.file(arguments + failure + text)})["status"] == "ok");
  const std::string cluster = launches.scratch.path("cluster.json");
  json_of({"calibrate", plan, launches.file(text + failure), "-o", cluster});
  CHECK(json_of({"compare", plan, "--out-of-memory", "--cluster", cluster})["fits"] == false);
  check_log_refused(
      {"calibrate", plan, own_log("megatron.log"), launches.file(failure), "-o", cluster},
      {"unlike an earlier file"});
}

TEST_CASE("a Megatron log stands for a run of its own model and layout") {
  Launches launches;
  const std::string log = own_log("megatron.log");
  const std::string plan = launches.small(
      "--target megatron --tp 2 --sequence-parallel on --zero 1 --tp-overlap off --set "
      "cuda_graphs=false --set fused_cross_entropy=false");
  const Json run = json_of({"compare", log, "--cluster", "h100:8"})["runs"][0];
  CHECK(run["measured_s"].get<double>() == about(0.4));
  CHECK(run["step_time_s"].get<double>() ==
        about(json_of({"compare", plan, log})["predicted_s"].get<double>(), 0.01));
  const std::string cluster = launches.scratch.path("cluster.json");
  CHECK(json_of({"calibrate", "h100:8", log, "-o", cluster})["files"][0]["kind"] == "megatron");
  CHECK(json_of({"compare", log, "--cluster", cluster})["runs"][0]["step_time_s"].get<double>() ==
        about(0.4));
  check_log_refused({"compare", log}, {"--cluster h100:8"});
  check_log_refused({"compare", own_log("torchtitan.log"), "--cluster", "h100:8"},
                    {"does not state its model"});
  check_log_refused({"compare", launches.with_arguments({{"hybrid_layer_pattern", "M*M-"}}),
                     "--cluster", "h100:8"},
                    {"hybrid_layer_pattern", "name that plan"});
}

TEST_CASE("calibrate makes a plan's log its prediction, and spares the plan file") {
  Launches launches;
  const std::string plan = launches.megatron();
  const std::string cluster = launches.scratch.path("cluster.json");
  // The trace is half as long as the log's steps, and does not count beside it.
  const Reply reply =
      command({"calibrate", plan, own_log("trace.json"), own_log("megatron.log"), "-o", cluster});
  check_holds(reply.out, {"whose step took 400 ms", "2 of warm-up", "pace"});
  const Json compared = json_of({"compare", plan, "--step-time", "0.5s", "--cluster", cluster});
  CHECK(compared["predicted_s"].get<double>() == about(0.4));
  CHECK(compared["relative_error"].get<double>() == about(-0.2));
  check_log_refused({"calibrate", plan, own_log("megatron.log"), "-o", plan}, {"also an input"});
  check_log_refused({"compare", plan, own_log("megatron.log"), "--step-time", "1s"}, {"either"});
}

TEST_CASE("torchtitan's tokens a second become a step's time") {
  Launches launches;
  const std::string plan = launches.small("--target torchtitan --tp 1 --zero 3");
  const Json compared = json_of({"compare", plan, own_log("torchtitan.log")});
  CHECK(compared["measured_s"].get<double>() == about(0.25));
  CHECK(compared["measured_peak_bytes"] == 20 * kLoggedGiB);
  CHECK(compared["memory_counter"] == "reserved");
  CHECK(compared["log"]["left_out"] == Json{{"warm-up", 5}, {"evaluation", 5}, {"checkpoint", 5}});
  check_log_refused({"compare", plan, own_log("torchtitan.log"), "--cluster", "a100:8"},
                    {"ran on NVIDIA H100"});

  // An excerpt states no batch, but its time stamps do.
  const std::string text = read_text(own_log("torchtitan.log"));
  const std::string excerpt = launches.file(text.substr(text.find("step: 20")));
  CHECK(json_of({"compare", plan, excerpt})["log"]["steps"] == 15);
  const std::string larger =
      launches.plan("llama-3.2-1b --cluster h100:8 --seq-len 2048 --target torchtitan");
  check_log_refused({"compare", larger, excerpt}, {"in a step about 8192, not 16384"});
  check_log_refused(
      {"compare", plan,
       launches.file(read_text(excerpt) + replace_all(read_text(excerpt), "tps: 3", "tps: 4"))},
      {"holds two runs"});

  // `export --to` launches a plan for other software.
  const Json moved =
      json_of({"compare", launches.small("--tp 1 --zero 3"), own_log("torchtitan.log")});
  check_holds(moved["log"]["caveats"].dump(), {"export --to torchtitan"});
  CHECK(moved["measured_s"] == compared["measured_s"]);
}

TEST_CASE("DeepSpeed's samples a second become a step's time") {
  Launches launches;
  const std::string plan = launches.small("--target deepspeed --tp 1 --zero 2");
  const Json compared = json_of({"compare", plan, own_log("deepspeed.log")});
  CHECK(compared["measured_s"].get<double>() == about(0.5));
  CHECK(compared["measured_peak_bytes"] == 18.5 * kLoggedGiB);
  CHECK(compared["log"]["left_out"] == Json{{"warm-up", 5}, {"evaluation", 5}, {"overflow", 5}});
  check_log_refused({"compare", plan,
                     launches.edited("deepspeed.log", {{"3.2-1B", "3.1-8B"}, {"=64.0", "=128.0"}})},
                    {"model size about 8", "global batch about 64, not 32"});
}

TEST_CASE("a Trainer's state gives the time of its steps without that of its evaluations") {
  Launches launches;
  const std::string plan = launches.small("--target transformers");
  CHECK(json_of({"compare", plan, own_log("trainer_state.json")})["measured_s"] == 2);
  const auto refuses = [&](const std::string& from, const std::string& to, const Words& parts) {
    check_log_refused({"compare", plan, launches.edited("trainer_state.json", {{from, to}})},
                      parts);
  };
  refuses("12.8", "25.6", {"global batch about 64, not 32"});
  refuses(R"("train_loss": 1.5)", R"("train_loss": 0.5)", {"resumed"});
  refuses(R"("train_runtime")", R"("other")", {"has no train_runtime", "save_state"});

  // This job saves after step 25, and resumes from step 50.
  Json state = {{"save_steps", 25}};
  int step = 0;
  for (const double seconds : {90, 110, 135, 155, 175, 80, 100})
    state["log_history"].push_back({{"step", step += 10}, {"loss", 1}, {"train_runtime", seconds}});
  const Json timed = json_of({"compare", plan, launches.file(state.dump())});
  CHECK(timed["measured_s"] == 2);
  CHECK(timed["log"]["left_out"] == Json{{"warm-up", 20}, {"checkpoint", 10}});
}

TEST_CASE("a trace is compared for each kind of kernel and collective") {
  Launches launches;
  const std::string plan = launches.megatron();
  const Json compared = json_of({"compare", plan, own_log("trace.json")});
  // The host leaves the second step 50 ms before its last kernel ends.
  CHECK(compared["measured_s"].get<double>() == about(0.2));
  CHECK(compared["log"]["steps"] == 2);
  const std::map<std::string, double> kinds = {{"matmul", 0.1},
                                               {"attention", 0.02},
                                               {"elementwise", 0.03},
                                               {"optimizer", 0.025},
                                               {"reduce_scatter", 0.01},
                                               {"all_to_all", 0.005},
                                               {"no compute kernel", 0.025}};
  for (const auto& [kind, seconds] : kinds)
    CHECK(part_called(compared, kind)["measured_s"].get<double>() == about(seconds));
  CHECK(part_called(compared, "matmul")["predicted_s"] > 0.05);
  CHECK(part_called(compared, "all_gather")["predicted_s"] > 0);
  check_width(command({"compare", plan, own_log("trace.json")}).out);

  const std::string part =
      launches.edited("trace.json", {{"multi_tensor_apply_kernel<Adam", "k<"}});
  CHECK(json_of({"compare", plan, part})["measured_s"].is_null());
  check_log_refused({"calibrate", plan, part, "-o", launches.scratch.path("c")}, {"only a part"});
  const auto refuses = [&](const std::string& from, const std::string& to, const Words& parts) {
    check_log_refused({"compare", plan, launches.edited("trace.json", {{from, to}})}, parts);
  };
  refuses(R"("world_size": 8)", R"("world_size": 16)", {"GPUs 16, not 8"});
  refuses(R"("dur": 100000)", R"("dur": 1000)", {"another job", "its GEMMs take"});
  refuses("nvjet", "cudnn::bn_fw", {"convolutional"});
  refuses(R"("cat": "kernel")", R"("cat": "cpu_op")", {"without any kernel"});
  refuses("]\n}\n", "", {"cut off"});
  refuses(R"("traceEvents": [)", R"("traceEvents": )" + std::string(100, '['), {"nested"});
}

TEST_CASE("an export names the command that reads its launch") {
  Launches launches;
  const std::string plan = launches.small("--tp 1 --zero 3");
  for (const std::string target : {"megatron", "torchtitan", "deepspeed"})
    CHECK(json_of({"export", plan, "--to", target})["compare"] ==
          "tp-plan compare " + plan + " train.log");
  check_holds(command({"export", launches.small("--target transformers"), "-o",
                       launches.scratch.path("train.py")})
                  .out,
              {"tp-plan compare ", " trained/trainer_state.json"});
}

TEST_CASE("published Megatron logs are read") {
  const auto folder = shared_path("samples/logs");
  if (!folder) return;
  struct Sample {
    const char* name;
    double step_s;
    double peak_mib;
    int tp;
  };
  for (const Sample& sample : {Sample{"llama-8b-a100x8-tp4", 8.06, 23006.86, 4},
                               Sample{"mistral-7b-a100x8-tp2", 8.56, 31127.04, 2},
                               Sample{"qwen2-7b-a100x16-tp4-pp2", 10.38, 16476.67, 4}}) {
    const std::string log = fmt::format("{}/megatron-{}.log", *folder, sample.name);
    const Json compared = json_of({"compare", log, "--cluster", "a100-40gb:16"});
    const Json& run = compared["runs"][0];
    CHECK(run["measured_s"].get<double>() == about(sample.step_s, 0.001));
    CHECK(run["measured_peak_bytes"].get<double>() == about(sample.peak_mib * (1 << 20), 1e-6));
    CHECK(run["layout"]["tp"] == sample.tp);
    CHECK(compared["log"]["left_out"]["profiled"] == 3);
    check_holds(compared["log"]["caveats"].dump(), {"TCP sockets", "first step"});
    // The log's nodes have four GPUs, and the prediction takes them over from it.
    CHECK(compared["log"]["caveats"].dump().find("GPUs in a node") == std::string::npos);
  }
}

TEST_CASE("other published logs and traces are read, or refused with the cause") {
  const auto folder = shared_path("samples/logs");
  if (!folder) return;
  Launches launches;
  const auto sample = [&](const std::string& name) { return *folder + "/" + name; };
  const auto step_of = [&](const std::string& plan, const std::string& name) {
    return json_of({"compare", plan, sample(name)})["measured_s"].get<double>();
  };
  const std::string titan = launches.plan(
      "llama-3.1-8b --cluster h100:8 --target torchtitan --seq-len 8192 --global-batch 8 --dp 8");
  CHECK(step_of(titan, "torchtitan-llama-8b-h100x8-bf16.log") == about(8192 / 6310.5, 1e-4));
  check_log_refused({"compare", titan, sample("torchtitan-llama-8b-slurm-colours.log")},
                    {"two runs", "step 1990"});
  const std::string tuned = launches.plan(
      "llama-3-8b --cluster a100:4 --target transformers --global-batch 32 --micro-batch 1");
  CHECK(step_of(tuned, "trainer_state-llama-8b-full.json") == about(6074.5427 / 372));
  check_log_refused({"compare", tuned, sample("trainer_state-many-evals.json")},
                    {"has no train_runtime"});
  const std::string chat = launches.plan(
      "gpt2-xl --cluster a100:16 --target deepspeed --seq-len 512 --global-batch 128 --dp 16 "
      "--micro-batch 8 --zero 2");
  CHECK(step_of(chat, "deepspeed-chat-opt-1.3b-zero2.log") == about(128 / 171.6, 0.002));
  check_log_refused({"compare", tuned, sample("kineto-ddp-a100x2-nccl.json.gz")},
                    {"convolutional network", "GPUs 2, not 4"});
  const Json chunks = json_of(
      {"compare",
       launches.plan("deepseek-v2-lite --cluster h800:64 --target megatron --dp 64 --ep 64"),
       sample("kineto-deepseek-v3-h800-ep64.json.gz")});
  CHECK(chunks["traced_s"].get<double>() == about(0.129545, 1e-4));
  CHECK(part_called(chunks, "all_to_all")["measured_s"].get<double>() == about(0.11303, 1e-3));
  CHECK(part_called(chunks, "attention")["measured_s"].get<double>() == about(0.021965, 1e-3));
}

}  // namespace
}  // namespace tp_plan::testing
