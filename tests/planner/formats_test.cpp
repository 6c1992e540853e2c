#include <fmt/format.h>

#include "core/arithmetic.hpp"
#include "io/files.hpp"
#include "models/load_model.hpp"
#include "support/advice.hpp"

namespace tp_plan::testing {
namespace {

// Llama 3 8B has this many parameters in its layers' matrices, and this many elsewhere.
constexpr double kLayerMatrices = 32 * 218'103'808.0;
constexpr double kOtherParameters = 8'030'261'248 - kLayerMatrices;

Json eight_billion(const std::string& quantisation) {
  Json config = load_model("llama-3-8b").document->at("config");
  config["quantization_config"] = Json::parse(quantisation);
  return config;
}

const Quantisation* packing_of(const Graph& graph, const std::string& name) {
  for (int index = 0; index < length(graph.tensors); ++index) {
    const auto& packing = graph.tensors[index].quantised;
    if (graph.full_name(index) == name) return packing ? &*packing : nullptr;
  }
  FAIL("no tensor ", name);
  return nullptr;
}

void check_packed(const Graph& graph, const std::string& name, double bits, DType format,
                  std::optional<DType> products) {
  INFO(name);
  const Quantisation* const packing = packing_of(graph, name);
  REQUIRE(packing != nullptr);
  CHECK(packing->bits == about(bits, 1e-3));
  CHECK((packing->format == format));
  CHECK((packing->products == products));
}

Json served_alone(const std::string& model, const std::string& flags) {
  return planned(model + " --task infer --batch 1 --input-len 4096 --output-len 1 " + flags);
}

double bytes_of_kind(const Json& answer, const char* kind) {
  return answer["prediction"]["stages"][0]["bytes_by_kind"][kind].get<double>();
}

double prefill_s(const Json& answer) { return answer["prediction"]["first_token_s"].get<double>(); }

std::string exported_text(const std::string& job) {
  const Scratch scratch;
  planned(job + " -o " + scratch.path("plan.json"));
  const Reply reply = command({"export", scratch.path("plan.json"), "-o", scratch.path("launch")});
  REQUIRE_MESSAGE(reply.status == 0, reply.err);
  return read_text(scratch.path("launch"));
}

void check_job_refused(const std::string& job, const Words& parts) {
  const Reply reply = command(typed("plan " + job));
  CHECK_MESSAGE(reply.status == 2, job);
  check_holds(join(typed(replace_all(reply.err, "\n", " ")), " "), parts);
}

TEST_CASE("weights and caches in a block-scaled type count their scales") {
  for (const auto& [name, bits] : {std::pair{"nvfp4", 4.5}, {"mxfp4", 4.25}, {"mxfp8", 8.25}}) {
    const Json answer = served_alone(
        "llama-3-8b", fmt::format("--cluster b200:1 --dtype {0} --kv-dtype {0}", name));
    CHECK(bytes_of_kind(answer, "weights") ==
          about((kLayerMatrices * bits / 8) + (2 * kOtherParameters), 1e-4));
    CHECK(bytes_of_kind(answer, "kv_cache") == about(4096.0 * 32 * 2 * 1024 * bits / 8));
  }
}

TEST_CASE("fp4 is the format of the checkpoint or the GPU, and leaves the cache in 16 bits") {
  const auto types = [](const std::string& model, const std::string& gpu) {
    const Json workload = served_alone(model, "--dtype fp4 --cluster " + gpu)["workload"];
    return Words{workload["dtype"], workload["kv_dtype"]};
  };
  CHECK(types("llama-3-8b", "b200:1") == Words{"nvfp4", "bf16"});
  CHECK(types("llama-3-8b", "mi355x:1") == Words{"mxfp4", "bf16"});
  CHECK(types("gpt-oss-20b", "b200:1") == Words{"mxfp4", "bf16"});
}

TEST_CASE("a narrower type is faster only where the GPU multiplies in it") {
  const auto seconds = [](const std::string& gpu, const std::string& dtype) {
    return prefill_s(served_alone(
        "llama-3-8b", fmt::format("--target vllm --cluster {}:1 --dtype {}", gpu, dtype)));
  };
  CHECK(seconds("b200", "nvfp4") < 0.85 * seconds("b200", "fp8"));
  CHECK(seconds("b200", "mxfp8") > seconds("b200", "fp8"));
  CHECK(seconds("b200", "mxfp8") < 0.85 * seconds("b200", "bf16"));
  CHECK(seconds("b300", "nvfp4") < 0.97 * seconds("b200", "nvfp4"));
  CHECK(seconds("h100", "nvfp4") == about(seconds("h100", "bf16"), 0.03));
  check_holds(
      command(typed("plan llama-3-8b --cluster h100:1 --task infer --target vllm --dtype fp4")).out,
      {"cannot multiply in nvfp4", "widened to bf16"});
  check_job_refused("llama-3-8b --cluster h100:1 --task infer --dtype fp4",
                    {"nvfp4 cannot be planned on H100", "--target vllm"});
  check_job_refused("llama-3-8b --cluster h100:8 --target megatron --dtype mxfp8",
                    {"mxfp8 cannot be planned on H100", "fp32, bf16, fp16, fp8"});
}

TEST_CASE("training in a block-scaled type is faster, and holds all of its state") {
  for (const char* target : {"native", "megatron"}) {
    const std::string job = fmt::format(
        "llama-3-8b --cluster b200:8 --target {} --dp 8 --zero 1 --micro-batch 2 --dtype ", target);
    const Json plain = planned(job + "bf16");
    for (const char* dtype : {"mxfp8", "nvfp4"}) {
      const Json narrow = planned(job + dtype);
      CHECK(step_s(narrow) < 0.9 * step_s(plain));
      for (const char* kind : {"gradients", "optimizer"})
        CHECK(bytes_of_kind(narrow, kind) == bytes_of_kind(plain, kind));
      // Megatron keeps 4-bit copies of the layers' matrices, by rows and by columns.
      const bool has_copies = std::string(target) == "megatron" && std::string(dtype) == "nvfp4";
      const double copies = has_copies ? 2 * 4.5 / 8 * 32 * 4096 * ((2.5 * 4096) + (3 * 14336)) : 0;
      CHECK(bytes_of_kind(narrow, "weights") ==
            about(bytes_of_kind(plain, "weights") + copies, 1e-4));
    }
  }
}

TEST_CASE("training in nvfp4 gains over mxfp8 what published runs gain") {
  const auto file = shared_path("measurements/training_2026.jsonl");
  if (!file) return;
  const Scratch scratch;
  int pairs = 0;
  for (const std::string& line : split(read_text(*file), '\n')) {
    if (line.find("-nvfp4-") == std::string::npos) continue;
    const Json narrow = Json::parse(line);
    const std::string twin = replace_all(narrow["id"], "-nvfp4-", "-mxfp8-");
    for (const std::string& other : split(read_text(*file), '\n')) {
      if (other.find(twin) == std::string::npos) continue;
      Json wide = Json::parse(other);
      wide["workload"]["dtype"] = "mxfp8";
      const Json runs =
          json_of({"compare", scratch.file("runs.jsonl", line + "\n" + wide.dump())})["runs"];
      const auto ratio = [](const Json& first, const Json& second) {
        return first["step_time_s"].get<double>() / second["step_time_s"].get<double>();
      };
      CHECK_MESSAGE(
          ratio(runs[0], runs[1]) == about(ratio(narrow["measured"], wide["measured"]), 0.12),
          twin);
      ++pairs;
    }
  }
  CHECK(pairs >= 3);
}

TEST_CASE("each method's forms of fp4 and mxfp8 are known") {
  const auto graph = [](const std::string& scheme) {
    return config_from(eight_billion(scheme).dump());
  };
  const auto tensors = [&](int bits, int group, const std::string& activations) {
    return graph(fmt::format(R"({{"quant_method": "compressed-tensors", "config_groups": {{"a":
        {{"targets": ["Linear"], "input_activations": {},
          "weights": {{"num_bits": {}, "type": "float", "group_size": {}}}}}}}}})",
                             activations, bits, group));
  };
  const std::string up = "decoder.up.weight";
  check_packed(tensors(4, 16, R"({"num_bits": 4})"), up, 4.5, DType::Nvfp4, DType::Nvfp4);
  check_packed(tensors(4, 16, "null"), up, 4.5, DType::Nvfp4, {});
  check_packed(tensors(4, 32, R"({"num_bits": 8})"), up, 4.25, DType::Mxfp4, DType::Mxfp8);
  check_packed(tensors(8, 32, R"({"num_bits": 8})"), up, 8.25, DType::Mxfp8, DType::Mxfp8);
  check_packed(graph(R"({"quant_algo": "MXFP8"})"), up, 8.25, DType::Mxfp8, DType::Mxfp8);
  check_packed(graph(R"({"quant_algo": "W4A16_NVFP4"})"), up, 4.5, DType::Nvfp4, {});
  const Graph quark = graph(R"({"quant_method": "quark", "exclude": ["*down_proj"],
      "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32},
                              "input_tensors": {"dtype": "fp4"}},
      "layer_quant_config": {"*self_attn*": {"weight": {"dtype": "fp8_e4m3"}}}})");
  check_packed(quark, up, 4.25, DType::Mxfp4, DType::Mxfp4);
  check_packed(quark, "decoder.q.weight", 8, DType::Fp8, {});
  CHECK(packing_of(quark, "decoder.down.weight") == nullptr);
  CHECK(packing_of(quark, "head.logits.weight") == nullptr);

  Json deepseek = load_model("deepseek-v3").document->at("config");
  deepseek["expert_dtype"] = "fp4";
  const Graph mixed = config_from(deepseek.dump());
  check_packed(mixed, "decoder.expert_up.weight", 4.25, DType::Mxfp4, DType::Mxfp8);
  check_packed(mixed, "decoder.shared_up.weight", 8, DType::Fp8, DType::Fp8);
}

TEST_CASE("layers of one kind in different formats each keep their own size and speed") {
  Json mixed = {{"quant_algo", "MIXED_PRECISION"}};
  mixed["quantized_layers"]["lm_head"]["quant_algo"] = "FP8";
  for (int layer = 8; layer < 32; ++layer)
    mixed["quantized_layers"][fmt::format("model.layers.{}", layer)]["quant_algo"] =
        layer < 16 ? "FP8" : "NVFP4";
  const Scratch scratch;
  const std::string config = scratch.file("config.json", eight_billion(mixed.dump()).dump());
  const Graph graph = load_model(config);
  CHECK(parameter_count(graph) == 8'030'261'248);
  CHECK(packing_of(graph, "layer0_decoder.up.weight") == nullptr);
  check_packed(graph, "layer8_decoder.up.weight", 8, DType::Fp8, DType::Fp8);
  check_packed(graph, "decoder.up.weight", 4.5, DType::Nvfp4, DType::Nvfp4);
  check_packed(graph, "head.logits.weight", 8, DType::Fp8, DType::Fp8);
  CHECK(graph.layers[3].first_layer == 16);
  // Naming one of the checkpoint's formats leaves the other layers as they are.
  for (const char* flag : {"", " --dtype fp4", " --dtype fp8"})
    CHECK(bytes_of_kind(served_alone(config, std::string("--cluster b200:1") + flag), "weights") ==
          about((kLayerMatrices * (16 + 8 + (2 * 4.5)) / 32) + (1.5 * kOtherParameters), 1e-3));
  const std::string script = exported_text(config + " --cluster b200:1 --task infer --target vllm");
  CHECK(script.find("--quantization") == std::string::npos);
}

TEST_CASE("a list of 50,000 modules is read by the names of its matrices") {
  Json config = load_model("deepseek-v3").document->at("config");
  Json::object_t modules;
  Json ignored = Json::array();
  for (int layer = 3; layer < 61; ++layer) {
    for (int expert = 0; expert < 256; ++expert) {
      const std::string name = fmt::format("model.layers.{}.mlp.experts.{}.", layer, expert);
      for (const char* matrix : {"gate_proj", "up_proj", "down_proj"})
        modules.emplace_back(name + matrix, Json{{"quant_algo", "NVFP4"}});
      ignored.push_back(name + "down_proj");
    }
  }
  config["quantization_config"] = {{"quant_algo", "MIXED_PRECISION"}, {"ignore", ignored}};
  config["quantization_config"]["quantized_layers"] = std::move(modules);
  const Graph graph = config_from(config.dump());
  check_packed(graph, "decoder.expert_up.weight", 4.5, DType::Nvfp4, DType::Nvfp4);
  CHECK(packing_of(graph, "decoder.expert_down.weight") == nullptr);
  CHECK(packing_of(graph, "decoder.shared_up.weight") == nullptr);
}

TEST_CASE("what hf_quant_config.json and a bare Infinity say lasts through plans and exports") {
  const Scratch scratch;
  const std::string plain = load_model("llama-3-8b").document->at("config").dump();
  static_cast<void>(
      scratch.file("config.json", R"({"limit": [0.0, Infinity], )" + plain.substr(1)));
  static_cast<void>(scratch.file("hf_quant_config.json", R"({"quantization":
      {"quant_algo": "NVFP4", "kv_cache_quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}})"));
  const std::string plan = scratch.path("plan.json");
  const Json first = served_alone(scratch.path(), "--cluster b200:1 --target vllm -o " + plan);
  CHECK(first["workload"]["kv_dtype"] == "nvfp4");
  CHECK(Json::accept(read_text(plan)));
  std::filesystem::remove(scratch.path("hf_quant_config.json"));
  CHECK(planned(plan)["prediction"] == first["prediction"]);
  check_holds(exported_text(plan), {"--kv-cache-dtype nvfp4"});
}

TEST_CASE("ModelOpt's real checkpoints have the size that their exempt modules leave") {
  const auto folder = shared_path("samples/configs-2026/");
  if (!folder) return;
  // The parameters that stay in 16 bits, counted from each model's sizes.
  const double deepseek = (2.0 * 129280 * 7168) + (58.0 * 256 * 7168) +
                          (61.0 * ((7168 * (1536 + 576)) + (1536 * 128 * 192) + (512 * 128 * 256)));
  const double qwen = (2.0 * 151936 * 4096) + (94.0 * 128 * 4096);
  for (const auto& [name, wide] : {std::pair{"nvidia--DeepSeek-V3.1-NVFP4.json", deepseek},
                                   {"nvidia--Qwen3-235B-A22B-NVFP4.json", qwen}}) {
    const Scratch scratch;
    static_cast<void>(scratch.file("config.json", read_text(*folder + name)));
    static_cast<void>(
        scratch.file("hf_quant_config.json", read_text(*folder + "hf_quant_config/" + name)));
    const auto all = static_cast<double>(parameter_count(load_model(scratch.path())));
    const std::string roomy = scratch.file(
        "cluster.json", R"({"preset": "b200", "devices": 1, "device": {"memory": "1 TiB"}})");
    const Json answer = served_alone(scratch.path(), "--cluster " + roomy);
    CHECK(answer["workload"]["kv_dtype"] == "fp8");
    CHECK(bytes_of_kind(answer, "weights") == about(((all - wide) * 4.5 / 8) + (2 * wide), 1e-4));
  }
}

TEST_CASE("real checkpoints in mixed formats have each module in its own") {
  const auto folder = shared_path("samples/configs-2026/");
  if (!folder) return;
  const auto parameters_in = [](const Graph& graph, DType format) {
    double count = 0;
    for (const Tensor& tensor : graph.tensors) {
      if (tensor.quantised && tensor.quantised->format == format)
        count += static_cast<double>(element_count(graph.shape_of(tensor.dims))) *
                 graph.layer_count(tensor.block);
    }
    return count;
  };
  const Graph qwen = load_model(*folder + "nvidia--Qwen3.6-35B-A3B-NVFP4.json");
  // The routed and the shared experts and the head; and the two kinds of mixer without their gates.
  CHECK(parameters_in(qwen, DType::Nvfp4) == (40.0 * 257 * 3 * 2048 * 512) + (248320.0 * 2048));
  CHECK(parameters_in(qwen, DType::Fp8) ==
        2048.0 * ((30 * (8192 + 4096 + 4096)) + (10 * (8192 + 512 + 512 + 4096))));
  CHECK(parameters_in(load_model(*folder + "deepseek-ai--DeepSeek-V4-Flash.json"), DType::Mxfp4) ==
        43.0 * 256 * 3 * 4096 * 2048);
  const std::string flash =
      *folder + "deepseek-ai--DeepSeek-V4-Flash.json --cluster b200:4" + kServe;
  check_holds(exported_text(flash + " --batch 1"), {"--kv-cache-dtype fp8"});
  check_job_refused(flash + " --kv-dtype bf16", {"only in fp8"});
  CHECK(parameters_in(load_model(*folder + "nvidia--GLM-5.2-NVFP4.json"), DType::Nvfp4) ==
        75.0 * 256 * 3 * 6144 * 2048);
}

TEST_CASE("an export has the format's flags") {
  const std::string serve = " --task infer --target vllm --batch 1 --cluster ";
  check_holds(exported_text("llama-3-8b --dtype mxfp8" + serve + "b200:1"),
              {"--quantization mxfp8", "--kv-cache-dtype auto"});
  check_holds(exported_text("llama-3-8b --dtype fp4" + serve + "mi355x:1"),
              {"--quantization mxfp4"});
  for (const std::string& job : {"llama-3-8b --dtype fp4" + serve + "b200:1",
                                 "deepseek-v3 --dtype mxfp4 --tp 8" + serve + "b200:8"}) {
    const std::string script = exported_text(job);
    check_holds(script, {"vllm serve \"${MODEL:?", "Set MODEL", "--kv-cache-dtype bfloat16"});
    CHECK(script.find("--quantization") == std::string::npos);
  }
  const std::string train = "llama-3-8b --cluster b200:8 --dp 8 --target megatron --dtype ";
  check_holds(exported_text(train + "fp4"), {"--fp4-format e2m1", "--fp4-recipe nvfp4"});
  check_holds(exported_text(train + "mxfp8"), {"--fp8-format e4m3", "--fp8-recipe mxfp8"});
}

TEST_CASE("a format that a framework lacks is refused with the reason") {
  const std::string serve = " --task infer --target vllm --cluster ";
  check_job_refused("llama-3-8b --kv-dtype mxfp4" + serve + "b200:1", {"neither fp8, nvfp4"});
  check_job_refused("deepseek-v3 --kv-dtype nvfp4" + serve + "b200:8",
                    {"kind of attention", "--kv-dtype fp8"});
  check_job_refused("gpt-oss-20b --kv-dtype nvfp4" + serve + "h100:1", {"heads of 64"});
  check_job_refused("gpt-oss-20b --dtype fp8" + serve + "h100:1", {"keeps the formats"});
  check_job_refused("llama-3-8b --dtype nvfp4" + serve + "mi355x:1", {"emulates", "--dtype mxfp4"});
  check_job_refused("llama-3-8b --dtype mxfp4" + serve + "mi300x:1", {"emulates", "--dtype fp8"});
  check_job_refused("llama-3-8b --cluster b200:8 --target megatron --dtype mxfp4",
                    {"--dtype nvfp4"});
  check_job_refused("llama-3-8b --cluster rtx-pro-6000:8 --target megatron --dtype mxfp8",
                    {"--dtype fp8"});
  check_job_refused("llama-3-8b --cluster b200:8 --target torchtitan --dtype mxfp8", {"torchao"});
}

}  // namespace
}  // namespace tp_plan::testing
