#include <fmt/format.h>

#include <csignal>
#include <thread>

#include "commands/common/plans.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "io/files.hpp"
#include "planner/plan_file.hpp"
#include "support/child.hpp"
#include "support/mpirun.hpp"
#include "support/random_plan.hpp"
#include "support/token_data.hpp"

namespace tp_plan::testing {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> files_in(const fs::path& folder, const std::string& end = "") {
  std::vector<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file() && entry.path().string().ends_with(end))
      files.push_back(entry.path());
  }
  return files;
}

/// The weights and the moments.
std::map<std::string, Values> saved_tensors(const std::string& folder) {
  std::map<std::string, Values> tensors;
  for (const fs::path& path : files_in(folder, ".safetensors")) {
    const Checkpoint file(path);
    for (const auto& [name, stored] : file.tensors())
      stored.read(0, 1, tensors[name] = Values(stored.bytes.size() / 4));
  }
  return tensors;
}

/// Each tensor is held against its largest value. Moments of gradients that are only rounding
/// errors, such as those of a key's bias, are below the floor.
void check_same_state(const std::string& folder, const std::string& reference) {
  const auto actual = saved_tensors(folder);
  const auto expected = saved_tensors(reference);
  REQUIRE(actual.size() == expected.size());
  for (const auto& [name, values] : expected) {
    float scale = name.starts_with("exp_avg_sq.") ? 1e-8F : 1e-4F;
    float error = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      scale = std::max(scale, std::abs(values[i]));
      error = std::max(error, std::abs(actual.at(name).at(i) - values[i]));
    }
    CHECK_MESSAGE(error <= 1e-3 * scale, name);
  }
}

struct RandomJob {
  RandomJob(const Plan& plan, unsigned seed) {
    const std::string data = scratch.file(
        "data.jsonl",
        random_lines((2 * plan.workload.global_batch) + 1, plan.workload.seq_len, seed));
    recipe = Words{"--data", data, "--seed", std::to_string(seed)} +
             split(
                 "--shuffle --dropout --lr 0.01 --warmup-steps 1 --lr-decay cosine --total-steps 5 "
                 "--clip-grad-norm 1",
                 ' ') +
             Words{"--pack", seed % 2 == 0 ? "on" : "off"};
    // A large epsilon keeps Adam from amplifying rounding errors.
    if (plan.workload.optimizer != Optimizer::Sgd)
      recipe = recipe + Words{"--adam-eps", "1e-3", "--decay-vectors", "off"};
  }

  [[nodiscard]] std::vector<double> run(const Plan& plan, bool under_mpi,
                                        const Words& flags) const {
    const Plan on_cpus =
        on_cluster(plan, load_cluster(fmt::format("cpu:{}", plan.layout.devices())));
    const Words words =
        Words{"run", scratch.file("plan.json", json_text(plan_json(on_cpus)))} + flags;
    if (!under_mpi) return losses_of(json_of(words));
    const Reply reply =
        Child(mpirun(plan.layout.devices()) + Words{TP_PLAN_PROGRAM} + words + Words{"--json"})
            .finish();
    REQUIRE_MESSAGE(reply.status == 0, reply.err);
    return losses_of(Json::parse(reply.out));
  }

  void check_resumes(const Plan& first, bool first_under_mpi, const Plan& second,
                     bool second_under_mpi) const {
    const std::string whole = scratch.path("whole");
    const std::string cut = scratch.path("cut");
    const std::vector<double> expected = run(first, false, recipe + Words{"--save", whole});
    std::vector<double> losses =
        run(first, first_under_mpi, recipe + Words{"--steps", "2", "--save", cut});
    if (!first_under_mpi) {
      const std::string same = scratch.path("same");
      CHECK(run(first, false, {"--resume", cut, "--save", same}) ==
            std::vector(expected.begin() + 2, expected.end()));
      CHECK(saved_tensors(same) == saved_tensors(whole));
    }
    std::ranges::copy(
        run(second, second_under_mpi, {"--resume", cut, "--save", cut, "--save-every", "2"}),
        std::back_inserter(losses));
    REQUIRE(losses.size() == 5);
    for (int step = 0; step < 5; ++step) CHECK(losses[step] == about(expected[step], 1e-5));
    check_same_state(cut, whole);
  }

  Scratch scratch;
  Words recipe;
};

TEST_CASE(
    "a run that is saved under one layout and resumed under another matches one that never "
    "stopped") {
  for (unsigned seed = 0; seed < 40; ++seed) {
    CAPTURE(seed);
    const Plan first = seed < 34 ? random_combined_plan(seed, 8) : random_hybrid_plan(seed, 6);
    RandomJob(first, seed)
        .check_resumes(first, false, randomly_laid_out(first, 100 + seed, 8), false);
  }
}

TEST_CASE("so does one that is saved or resumed under MPI") {
  for (unsigned seed = 0; has_mpi() && seed < 6; ++seed) {
    CAPTURE(seed);
    const Plan first = random_combined_plan(seed, 4);
    RandomJob(first, seed)
        .check_resumes(first, seed % 3 != 0, randomly_laid_out(first, 100 + seed, 4),
                       seed % 3 != 1);
  }
}

struct SavedJob {
  SavedJob() {
    json_of(planning + Words{"-o", plan});
    json_of({"run", plan, "--data", data, "--steps", "1", "--save", folder});
  }

  [[nodiscard]] Words endless() const {
    return {TP_PLAN_PROGRAM, "run",  plan,      "--resume", folder,
            "--save",        folder, "--steps", "100000"};
  }
  /// The next step's loss must be that of a run that was never stopped. Returns the saved step.
  int check_goes_on() {
    const Json stats = json_of({"run", plan, "--resume", folder, "--steps", "1"});
    const int step = stats.at("first_step");
    if (std::ssize(losses) < step)
      losses =
          losses_of(json_of({"run", plan, "--data", data, "--steps", std::to_string(2 * step)}));
    CHECK(stats["losses"][0] == losses[step - 1]);
    return step - 1;
  }
  void refused(const Words& flags, const Words& parts) const {
    const Reply reply = command(Words{"run", plan, "--steps", "1"} + flags);
    CHECK(reply.status == 2);
    check_holds(reply.err, parts);
  }

  Scratch scratch;
  std::string plan = scratch.path("plan.json");
  std::string folder = scratch.path("saved");
  std::string data = scratch.file("data.jsonl", random_lines(9, 8));
  Words planning = {
      "plan",
      scratch.file(
          "config.json",
          R"({"model_type": "llama", "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 1000, "num_hidden_layers": 2})"),
      "--cluster",
      "cpu:2",
      "--tp",
      "2",
      "--seq-len",
      "8",
      "--global-batch",
      "2"};
  std::vector<double> losses;
};

TEST_CASE_FIXTURE(SavedJob, "a kill at any moment of a save leaves a whole checkpoint") {
  const auto states = [&] {
    return std::distance(fs::directory_iterator(folder + "/training-state"), {});
  };
  int kills_in_a_save = 0;
  for (int kills = 0; kills < 200 && kills_in_a_save < 15; ++kills) {
    Child job(endless() + Words{"--save-every", "1"});
    for (int polls = 0; states() == 1 && polls < 100'000; ++polls)
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    std::this_thread::sleep_for(std::chrono::microseconds(100 * kills * kills % 20'000));
    kill(job.pid(), SIGKILL);
    CHECK(job.finish().status == 128 + SIGKILL);
    kills_in_a_save += states() > 1 ? 1 : 0;
    check_goes_on();
    json_of({"run", plan, "--resume", folder, "--save", folder, "--steps", "1"});
    CHECK(states() == 1);
  }
  CHECK(kills_in_a_save == 15);
}

TEST_CASE_FIXTURE(SavedJob, "a disk without room leaves the last checkpoint, and nothing else") {
  const std::size_t files = files_in(folder).size();
  // In blocks of 512 B: too little for the weights, and enough for them but not for the moments.
  for (const char* limit : {"100", "1000"}) {
    const Reply reply =
        Child(Words{"sh", "-c", fmt::format(R"(ulimit -f {}; exec "$@")", limit), "sh"} +
              endless() + Words{"--save-every", "1"})
            .finish();
    CHECK(reply.status == 1);
    check_holds(reply.err, {"cannot be written", "the last checkpoint is unchanged"});
    CHECK(files_in(folder).size() == files);
    CHECK(check_goes_on() == 1);
  }
}

TEST_CASE_FIXTURE(SavedJob, "Ctrl-C and a scheduler's signals save the step that is under way") {
  const std::string log = scratch.path("metrics.jsonl");
  int saved = 1;
  const auto check_saves = [&](const Words& launcher, int signal) {
    fs::remove(log);
    Child job(launcher + endless() + Words{"--metrics", log});
    for (int polls = 0; (!fs::exists(log) || fs::is_empty(log)) && polls < 60'000; ++polls)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    kill(job.pid(), signal);
    const Reply reply = job.finish();
    CHECK(reply.status == (launcher.empty() ? 128 + signal : 1));
    saved += static_cast<int>(std::ranges::count(read_text(log), '\n'));
    check_holds(reply.err, {fmt::format("step {} is saved", saved)});
  };
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGUSR1}) {
    check_saves({}, signal);
    CHECK(check_goes_on() == saved);
  }
  if (!has_mpi()) return;
  check_saves(mpirun(2), SIGUSR1);
  CHECK(json_of({"run", plan, "--resume", folder, "--steps", "1"})["first_step"] == saved + 1);
}

TEST_CASE_FIXTURE(SavedJob, "a run saves although the reader of its output has ended") {
  const Reply reply =
      Child(Words{"sh", "-c", R"("$@" | head -n 1)", "sh"} + endless() + Words{"--metrics", "-"})
          .finish();
  check_holds(reply.err, {"cannot be written", "is saved"});
  CHECK(check_goes_on() > 1);
}

TEST_CASE_FIXTURE(SavedJob, "a job of epochs keeps its length when its batch changes") {
  const Words job = {"run", plan, "--save", scratch.path("epochs")};
  const Words resume = job + Words{"--resume", scratch.path("epochs")};
  CHECK(json_of(job + Words{"--data", data, "--epochs", "2"})["losses"].size() == 9);
  planning.back() = "3";
  json_of(planning + Words{"-o", plan});
  CHECK(command(resume).status == 2);
  CHECK(json_of(resume + Words{"--epochs", "3"})["losses"].size() == 3);
  json_of(resume + Words{"--restart-data", "--steps", "2"});
  planning.back() = "1";
  json_of(planning + Words{"-o", plan});
  CHECK(json_of(resume)["losses"].size() == 27 - 6);
  CHECK(json_of({"run", plan, "--resume", folder, "--restart-data"})["losses"].size() == 9);
}

TEST_CASE_FIXTURE(SavedJob, "a folder gets the small files of its model, and of no other") {
  write_atomically(folder + "/tokenizer.json", "{}");
  const std::string second = scratch.path("second");
  json_of({"run", plan, "--weights", folder, "--save", second});
  CHECK(fs::exists(second + "/tokenizer.json"));
  json_of({"run", plan, "--save", second, "--overwrite"});
  CHECK_FALSE(fs::exists(second + "/tokenizer.json"));
  refused({"--save", scratch.path()}, {"config.json", "--overwrite"});
}

TEST_CASE_FIXTURE(SavedJob, "resuming refuses another model, or another base for adapters") {
  const std::string adapters = scratch.path("adapters");
  json_of(planning + Words{"--lora-rank", "2", "-o", plan});
  json_of({"run", plan, "--save", adapters});
  refused({"--resume", adapters, "--seed", "5"}, {"other weights", "--seed"});
  refused({"--weights", adapters}, {"only adapters", "merge_and_unload"});
  json_of(planning + Words{"--freeze", "gate", "-o", plan});
  json_of({"run", plan, "--save", scratch.path("frozen")});
  json_of(planning + Words{"--freeze", "up", "-o", plan});
  refused({"--resume", scratch.path("frozen")}, {"--freeze"});
  write_atomically(planning[1], replace_all(read_text(planning[1]), "{", R"({"rope_theta": 5, )"));
  json_of(planning + Words{"-o", plan});
  refused({"--resume", folder}, {"config.json", "--weights"});
}

TEST_CASE_FIXTURE(SavedJob, "a damaged checkpoint is recognised") {
  for (const char* name : {"model.safetensors", "optimizer.safetensors", "state.json"}) {
    const fs::path path = files_in(folder, name).at(0);
    const std::string whole(MappedFile(path).bytes());
    std::string flipped = whole;
    const std::size_t steps = whole.find("\"steps\": 1");
    flipped[steps == std::string::npos ? whole.size() / 2 : steps + 9] ^= 2;
    for (const std::string& damaged : {flipped, whole.substr(0, whole.size() - 9)}) {
      write_atomically(path, damaged);
      refused({"--resume", folder}, {name});
    }
    fs::remove(path);
    refused({"--resume", folder}, {folder});
    write_atomically(path, whole);
  }
  CHECK(check_goes_on() == 1);
}

TEST_CASE_FIXTURE(SavedJob, "saving destroys no other run and no other model") {
  refused({"--save", folder}, {"another run", "--resume", "--overwrite"});
  CHECK(check_goes_on() == 1);
  write_safetensors(scratch.path("model.safetensors"), {{"w", {{1}, {1}}}});
  refused({"--save", scratch.path(), "--overwrite"}, {"another model"});
  refused({"--resume", scratch.path()}, {"--weights"});
  write_atomically(folder + "/notes.txt", "mine");
  json_of({"run", plan, "--data", data, "--steps", "3", "--save", folder, "--overwrite"});
  CHECK(check_goes_on() == 3);
  CHECK(read_text(folder + "/notes.txt") == "mine");
}

TEST_CASE_FIXTURE(SavedJob, "resuming refuses other data, another optimizer and a spent schedule") {
  const std::string other = scratch.file("other.jsonl", random_lines(9, 8, 1));
  refused({"--resume", folder, "--data", other}, {"--restart-data"});
  refused({"--resume", folder, "--shuffle"}, {"--restart-data"});
  refused({"--resume", folder, "--lr-decay", "cosine"}, {"falls to 0", "--total-steps 2"});
  CHECK(json_of({"run", plan, "--resume", folder, "--data", other, "--restart-data", "--steps",
                 "1"})["losses"] ==
        json_of({"run", plan, "--weights", folder, "--data", other, "--steps", "1"})["losses"]);
  json_of(planning + Words{"--optimizer", "sgd", "-o", plan});
  refused({"--resume", folder}, {"optimizer", "sgd"});
}

}  // namespace
}  // namespace tp_plan::testing
