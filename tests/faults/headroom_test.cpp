#include "support/advice.hpp"

namespace tp_plan::testing {
namespace {

TEST_CASE("the recommended plan keeps free what its memory may be off by") {
  for (const char* job :
       {"llama-3-70b --cluster h100:64", "llama-3-8b --cluster a100-40gb:8 --target megatron",
        "qwen3-32b --cluster h100:2 --task infer --target vllm --objective throughput"}) {
    INFO(job);
    const Json answer = planned(job);
    CHECK(answer["prediction"]["near_limit"] == false);
    CHECK(answer["prediction"]["headroom_bytes"] > kGibibyte / 2);
    CHECK(spare_bytes(answer) >= answer["prediction"]["headroom_bytes"].get<double>());
  }
}

TEST_CASE("a faster plan without headroom is the runner-up, and --headroom 0 makes it the best") {
  const std::string job =
      "llama-3-70b --cluster h100:2 --task infer --target vllm --objective throughput";
  const Json safe = planned(job);
  const Json& riskier = safe["alternatives"][0];
  CHECK(riskier["prediction"]["near_limit"] == true);
  CHECK(tokens_per_s(riskier) > tokens_per_s(safe));
  const Json bold = planned(job + " --headroom 0");
  CHECK(bold["prediction"]["near_limit"] == false);
  CHECK(tokens_per_s(bold) == about(tokens_per_s(riskier)));
  check_holds(command(typed("plan " + job)).out, {"! is faster, but near the memory limit"});
}

TEST_CASE("a stated headroom is kept, as a size or as a share") {
  const std::string job = "llama-3-8b --cluster h100:8 --target megatron --headroom ";
  const Json sized = planned(job + "30GiB");
  CHECK(spare_bytes(sized) >= 30 * kGibibyte);
  CHECK(step_s(sized) > step_s(planned(job + "0")));
  const Json shared = planned(job + "50%");
  CHECK(spare_bytes(shared) >= shared["prediction"]["capacity_bytes"].get<double>() / 2);
  for (const char* wrong : {"4", "-1GiB", "100%", "plenty"}) {
    const Reply reply = command(typed("plan " + job.substr(0, job.size() - 1) + "=" + wrong));
    CHECK(reply.status == 2);
    check_holds(reply.err, {"--headroom", "4GiB"});
  }
}

TEST_CASE("if no plan keeps the headroom, the roomiest is shown and marked") {
  const std::string job = "llama-3-8b --cluster h100:4 --target fsdp --headroom ";
  const Json answer = planned(job + "70GiB");
  CHECK(answer["prediction"]["near_limit"] == true);
  for (const char* other : {"0", "20GiB", "35GiB"})
    CHECK(spare_bytes(answer) >= spare_bytes(planned(job + other)));
  check_holds(command(typed("plan " + job + "70GiB")).out, {"No plan keeps 70.0 GiB", "roomiest"});
}

}  // namespace
}  // namespace tp_plan::testing
