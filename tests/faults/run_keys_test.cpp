#include <regex>
#include <set>

#include "support/child.hpp"

namespace tp_plan::testing {
namespace {

Reply compared_with(const Json& patch) {
  Json run = Json::parse(R"({"model": "llama-3.2-1b", "cluster": {"gpu": "h100", "gpus": 2},
      "workload": {"seq_len": 512, "global_batch": 4}, "software": {"target": "native"},
      "layout": {"dp": 1, "tp": 2, "pp": 1, "cp": 1, "micro_batch": 2, "zero": 0}})");
  run.merge_patch(patch);
  const Scratch scratch;
  return command({"compare", scratch.file("runs.jsonl", run.dump()), "--json"});
}

TEST_CASE("a run is priced as plan prices the same flags") {
  const Words job = split(
      "plan llama-3.2-1b --cluster h100:2 --seq-len 512 --global-batch 4 --dp 1 --tp 2 --pp 1 "
      "--cp 1 --micro-batch 2 --zero 0",
      ' ');
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"{}", "--task train"},
      {R"({"workload": {"lora_rank": 16}})", "--lora-rank 16"},
      {R"({"layout": {"lora_rank": 64, "lora_on": ["q_proj", "v_proj"]}})",
       "--lora-rank 64 --lora-on q_proj,v_proj"},
      {R"({"workload": {"freeze": "up,down"}})", "--freeze up,down"},
      {R"({"layout": {"strategy": {"up": "row"}}})", "--strategy up=row"}};
  std::set<double> times;
  for (const auto& [patch, flags] : cases) {
    const Reply reply = compared_with(Json::parse(patch));
    REQUIRE_MESSAGE(reply.status == 0, reply.out);
    CHECK(reply.err.empty());
    const double seconds = Json::parse(reply.out)["runs"][0]["step_time_s"];
    CHECK(seconds == about(json_of(job + split(flags, ' '))["prediction"]["step_time_s"]));
    times.insert(seconds);
  }
  CHECK(times.size() == cases.size());
}

TEST_CASE("every flag of plan that describes the job is a key of a run") {
  // These name a part of a run, or ask for advice.
  const std::set<std::string> others = {
      "help",  "json",  "output",       "cluster",      "target", "headroom",  "fewest_devices",
      "sweep", "price", "token_budget", "memory_front", "why",    "operators", "set"};
  const std::string help = command({"plan", "--help"}).out;
  const std::regex flag(R"(\n  (?:-\w,)?--([a-z-]+))");
  Json layout;
  for (auto each = std::sregex_iterator(help.begin(), help.end(), flag);
       each != std::sregex_iterator(); ++each) {
    if (const std::string key = replace_all((*each)[1], "-", "_"); !others.contains(key))
      layout[key] = Json::array({false});
  }
  CHECK(layout.size() > 30);
  CHECK(compared_with({{"layout", layout}}).err == "");
}

TEST_CASE("a key that a run's price ignores gets a note") {
  for (const char* part : {"workload", "layout", "software", "cluster"}) {
    const Reply reply = compared_with({{part, {{"liquid_cooling", true}}}});
    CHECK(reply.status == 0);
    check_holds(reply.err, {std::string(part) + ".liquid_cooling", "is ignored"});
  }
  check_holds(compared_with({{"workload", {{"lora-rank", 8}}}}).err, {"did you mean 'lora_rank'"});
  check_holds(compared_with({{"lora_rank", 8}}).err, {"did you mean 'workload.lora_rank'"});
  CHECK(compared_with({{"notes", "mine"}, {"measured", {{"loss", 2}}}}).err == "");
}

}  // namespace
}  // namespace tp_plan::testing
