#include "support/advice.hpp"

// The choices of fine-tuning, as `plan` prices them. tests/targets/tune holds the totals against
// the libraries themselves.

namespace tp_plan::testing {
namespace {

constexpr double kLlamaParameters = 8030261248;
constexpr double kLlamaLayerMatrices = 32.0 * 4096 * ((2 * 4096) + (2 * 1024) + (3 * 14336));
const std::string kTuned = "llama-3-8b --target transformers --seq-len 2048 --global-batch 8 ";

Json fullest_stage(const Json& answer) { return answer["prediction"]["stages"][0]; }

double bytes_of_kinds(const Json& answer, const Words& kinds) {
  double bytes = 0;
  for (const std::string& kind : kinds)
    bytes += fullest_stage(answer)["bytes_by_kind"][kind].get<double>();
  return bytes;
}

double state_of(const Json& answer) {
  return bytes_of_kinds(answer, {"weights", "gradients", "optimizer"});
}

Words changes_in(const Json& answer) {
  Words changes;
  for (const Json& remedy : answer["remedies"]) changes.push_back(remedy["change"]);
  return changes;
}

TEST_CASE("each kind of training state takes its known bytes for a parameter") {
  const std::string job =
      kTuned + "--cluster b300:1 --set sharding=ddp --micro-batch 1 --recompute full ";
  const auto each = [&](const char* flags) {
    return state_of(planned(job + flags)) / kLlamaParameters;
  };
  CHECK(each("--optimizer adamw") == about(16, 0.01));
  CHECK(each("--set master_weights=false") == about(8, 0.01));
  CHECK(each("--optimizer sgd") == about(8, 0.01));
  // The embedding's moments stay in fp32.
  CHECK(each("--optimizer adam8bit") == about(10 + (6.0 * 128256 * 4096 / kLlamaParameters), 0.01));
  CHECK(each("--optimizer muon") == about(16 - (4 * kLlamaLayerMatrices / kLlamaParameters), 0.01));
}

TEST_CASE("--base-weights shrinks the layers' matrices, and leaves the embedding and the head") {
  const std::string job = kTuned + "--cluster h100:1 --set sharding=ddp --lora-rank 1";
  const double unpacked = bytes_of_kinds(planned(job), {"weights"});
  for (const auto& [word, bits] : {std::pair{"nf4", 4.127}, {"int8", 8.0}, {"gptq-int4", 4.156}}) {
    const Json packed = planned(job + " --base-weights " + word);
    CHECK(unpacked - bytes_of_kinds(packed, {"weights"}) ==
          about(kLlamaLayerMatrices * (16 - bits) / 8, 0.005));
  }
  const Reply trained = command(typed("plan " + kTuned + "--cluster h100:1 --base-weights nf4"));
  CHECK(trained.status == 2);
  check_holds(trained.err, {"--base-weights", "--lora-rank"});
}

TEST_CASE("offload moves the state to the host, and takes longer") {
  const std::string job =
      kTuned + "--cluster b300:1 --micro-batch 1 --recompute full --chunked-loss on --offload ";
  const Json kept = planned(job + "none");
  const Json optimizer = planned(job + "optimizer");
  const Json all = planned(job + "all");
  CHECK(fullest_stage(kept)["host_bytes"] == 0);
  CHECK(fullest_stage(optimizer)["host_bytes"] >= 16 * kLlamaParameters);
  CHECK(bytes_of_kinds(optimizer, {"optimizer"}) == 0);
  CHECK(bytes_of_kinds(optimizer, {"weights"}) == about(2 * kLlamaParameters, 0.01));
  CHECK(state_of(all) < state_of(optimizer) / 2);
  CHECK(step_s(optimizer) > step_s(kept) + 1);
  CHECK(step_s(all) >= step_s(optimizer));
  CHECK(planned(kTuned + "--cluster b300:1")["layout"].value("offload", "none") == "none");
}

TEST_CASE("a host that is too small does not fit, and the remedy names its memory") {
  const Json answer = planned(kTuned + "--cluster h100:1 --host-memory 64GiB", 1);
  CHECK(changes_in(answer)[0] == "--host-memory 256GiB");
  check_remedies(answer);
}

TEST_CASE("each rank of FSDP needs room on the host for the whole 4-bit model as it loads") {
  const Json answer = planned(kTuned +
                              "--cluster h100:4 --dp 4 --set sharding=fsdp --lora-rank 8 "
                              "--base-weights nf4 --offload none --offload-activations off");
  CHECK(fullest_stage(answer)["host_bytes"].get<double>() ==
        about(kLlamaLayerMatrices * 4.127 / 8, 0.005));
}

TEST_CASE("the remedies go from those that keep the numbers to those that change them most") {
  const Json answer = planned("llama-3-8b --cluster h200:1 --target megatron --seq-len 6144", 1);
  const Words changes = changes_in(answer);
  std::ptrdiff_t last = -1;
  for (const std::string& word :
       Words{"transformers", "adam8bit", "master_weights", "lora", "int8", "nf4"}) {
    const auto found = std::ranges::find_if(
        changes, [&](const std::string& change) { return change.find(word) != std::string::npos; });
    REQUIRE_MESSAGE((found != changes.end()), word);
    CHECK(found - changes.begin() > std::exchange(last, found - changes.begin()));
  }
  CHECK_FALSE(answer["remedies"][0].contains("cost"));
  CHECK(answer["remedies"][last].contains("cost"));
  check_remedies(answer);
}

TEST_CASE("the chunked loss saves the logits") {
  const std::string job = kTuned +
                          "--cluster h100:1 --set sharding=ddp --lora-rank 8 --micro-batch 4 "
                          "--recompute full --offload-activations off --chunked-loss ";
  const auto allocated = [&](const char* word) {
    return fullest_stage(planned(job + word))["allocated_bytes"].get<double>();
  };
  CHECK(allocated("off") - allocated("on") > 8.0 * 4 * 2048 * 128256);
}

TEST_CASE("short samples shorten attention if packed, and the whole step if padded") {
  const std::string job =
      "llama-3-8b --target transformers --cluster h100:1 --lora-rank 8 --seq-len 8192 "
      "--global-batch 4 --micro-batch 1 --recompute full --set sharding=ddp --chunked-loss on "
      "--set attention=flash_attention_2 --offload-activations off";
  const Json full = planned(job);
  const Json packed = planned(job + " --mean-len 1024");
  const Json padded = planned(job + " --mean-len 1024 --packing off");
  CHECK(step_s(packed) < 0.9 * step_s(full));
  CHECK(step_s(packed) > 0.6 * step_s(full));
  CHECK(step_s(padded) < 0.25 * step_s(full));
  CHECK(tokens_per_s(padded) == about(4 * 1024 / step_s(padded)));
  CHECK(planned(job + " --mean-len 1024 --packing off --token-budget 4096000")["budget"]["steps"] ==
        1000);
  // The longest sample must fit too.
  CHECK(fullest_stage(padded)["allocated_bytes"] == fullest_stage(full)["allocated_bytes"]);
}

TEST_CASE("a reference model costs a forward pass, and weights unless adapters are trained") {
  const std::string job = kTuned +
                          "--cluster b300:1 --set sharding=ddp --micro-batch 2 --recompute full "
                          "--chunked-loss on --offload-activations off";
  for (const auto& [flags, bytes] : {std::pair{"", 2.0}, {" --lora-rank 8", 0.0}}) {
    const Json alone = planned(job + flags);
    const Json paired = planned(job + flags + " --reference-model");
    CHECK(state_of(paired) == about(state_of(alone) + (bytes * kLlamaParameters), 0.01));
    CHECK(step_s(paired) > 1.1 * step_s(alone));
    CHECK(step_s(paired) < 1.4 * step_s(alone));
  }
}

TEST_CASE("a plan for DPO verifies") {
  const Scratch scratch;
  const std::string file = scratch.path("plan.json");
  planned("llama-tiny --cluster h100:2 --reference-model --seq-len 64 --global-batch 4 -o " + file);
  CHECK(json_of({"verify", file})["passed"] == true);
}

TEST_CASE("idle GPUs leave their share of the host to the others") {
  const Scratch scratch;
  const std::string file = scratch.path("plan.json");
  const std::string job =
      "llama-3-70b --target transformers --lora-rank 16 --base-weights nf4 --host-memory 128GiB "
      "--global-batch 16 --cluster rtx-4090:";
  const Json on_four = planned(job + "4 -o " + file);
  CHECK(step_s(on_four) == about(step_s(planned(job + "2"))));
  CHECK(planned(file)["prediction"] == on_four["prediction"]);
}

TEST_CASE("an optimizer that rules out sharding is offered for replacement") {
  for (const auto& [flags, change] :
       {std::pair{"--optimizer adam8bit", "--optimizer adamw"},
        {"--set paged_optimizer=true", "--set paged_optimizer=false"}}) {
    const Json answer = planned(std::string("llama-3-70b --target transformers --cluster "
                                            "rtx-4090:2 --lora-rank 16 --base-weights nf4 ") +
                                    flags,
                                1);
    CHECK(changes_in(answer).at(0) == change);
    check_remedies(answer);
  }
}

TEST_CASE("plain LoRA on one GPU needs neither DeepSpeed nor offload, and --why knows that") {
  const std::string job = kTuned + "--cluster h100:1 --lora-rank 16 --lora-on all-linear";
  const Json best = planned(job);
  CHECK(best["sharding"] == "ddp");
  for (const char* pin : {" --offload all", " --set sharding=deepspeed"})
    CHECK(step_s(planned(job + pin + " --why")["why"]["best"]) == step_s(best));
}

TEST_CASE("a config's ancestor is not taken for its checkpoint") {
  const Scratch scratch;
  const std::string file = scratch.path("plan.json");
  const std::string config =
      scratch.file("tuned.json", R"({"model_type": "gpt2", "_name_or_path": "its/ancestor"})");
  planned(config + " --cluster h100:1 --target transformers -o " + file);
  const Reply exported = command({"export", file});
  check_holds(exported.out, {"MODEL: str | None = None"});
}

TEST_CASE("a plan file keeps the settings for a new search") {
  const Scratch scratch;
  const std::string file = scratch.path("plan.json");
  const Json first = planned(kTuned + "--cluster h100:2 --set Master-Weights=off -o " + file);
  CHECK(first["workload"]["settings"]["master_weights"] == false);
  CHECK(json_of({"simulate", file})["prediction"] == first["prediction"]);
  CHECK(planned(file)["prediction"] == first["prediction"]);
}

TEST_CASE("a choice of fine-tuning that cannot hold is refused with the remedy") {
  const std::vector<std::pair<std::string, Words>> cases = {
      {"--set sharding", {"KEY=VALUE"}},
      {"--set shardng=fsdp", {"shardng", "sharding"}},
      {"--set attention=xformers", {"xformers", "sdpa"}},
      {"--set sharding=ddp --offload all", {"fsdp or deepspeed", "DDP offloads no state"}},
      {"--offload-activations on --recompute none", {"fully recomputed"}},
      {"--mean-len 4096", {"--mean-len", "--seq-len"}},
      {"--packing off", {"--mean-len"}},
      {"--host-memory 64", {"--host-memory", "128GiB"}}};
  for (const auto& [flags, parts] : cases) {
    const Reply reply = command(typed("plan " + kTuned + "--cluster h100:2") + typed(flags));
    CHECK_MESSAGE(reply.status == 2, flags);
    check_holds(reply.err, parts);
  }
  check_holds(
      command(typed("plan llama-3-8b --cluster h100:8 --target megatron --offload all")).err,
      {"--offload all", "transformers"});
}

TEST_CASE("projections that are one module share their adapter's A, as in PEFT") {
  // Phi-3-mini has 32 layers of qkv_proj, o_proj, gate_up_proj and down_proj.
  static_assert(32 * 16 * ((3072 + 9216) + (3072 + 3072) + (3072 + 16384) + (8192 + 3072)) ==
                25'165'824);
  check_holds(command(typed("plan phi-3-mini --cluster h100:1 --lora-rank 16")).out,
              {"25,165,824 of"});
}

}  // namespace
}  // namespace tp_plan::testing
