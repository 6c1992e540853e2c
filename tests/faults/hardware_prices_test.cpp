#include "cost/hardware/cluster_file.hpp"
#include "cost/kernel_price.hpp"
#include "cost/own_kernels.hpp"
#include "cost/price.hpp"
#include "program/kernel_sizes.hpp"
#include "support/child.hpp"

namespace tp_plan::testing {
namespace {

double predicted(const std::string& words, const char* key) {
  return json_of(split("plan " + words, ' '))["prediction"][key];
}

TEST_CASE("experts decode on tensor cores, but not as fast as a library's") {
  const std::string job = "mixtral-8x7b --cluster h200:1 --task infer --input-len 16 --batch ";
  // Two experts of three matrices in 32 layers, at the GPU's peak in fp32.
  const double scalar_s = 256 * 2 * 3 * 32 * 2.0 * 4096 * 14336 / 67e12;
  CHECK(predicted(job + "256", "token_s") < scalar_s);
  CHECK(predicted(job + "256 --target vllm", "token_s") < scalar_s);
  CHECK(predicted(job + "1", "token_s") < 12e-3);
  const Cluster cluster = load_cluster("h100:1");
  const Shape sizes = GemmSizes{{8, 4096, 4096, 4096}, false, true}.list();
  const double grouped_s =
      modelled_seconds({KernelKind::ExpertMatmul, DType::Bf16, sizes, 1 << 29}, cluster);
  const double library_s =
      library_seconds({KernelKind::Matmul, DType::Bf16, sizes, 1 << 29}, cluster);
  CHECK(grouped_s > 1.5 * library_s);
  CHECK(grouped_s < 3 * library_s);
}

TEST_CASE("one long sequence reads its cache nearly as fast as many short ones") {
  const Cluster cluster = load_cluster("h100:1");
  const auto seconds = [&](std::int64_t batch, std::int64_t keys) {
    return modelled_seconds(
        {KernelKind::CachedAttention, DType::Bf16, {batch, keys, 8, 4, 128}, batch * keys * 4096},
        cluster);
  };
  CHECK(seconds(1, 32768) == about(seconds(64, 512), 0.05));
  CHECK(seconds(1, 32768) > (1 << 27) / cluster.device.memory_bandwidth);
  // With few keys, a block's trips to memory come one after the other.
  CHECK(seconds(1, 64) > cluster.device.default_rates.latency_s + 2e-6);
}

TEST_CASE("the own backend pays for its further launches and its scans") {
  const Cluster cluster = load_cluster("h100:1");
  const auto over_library = [&](KernelKind kind, const Shape& sizes, std::int64_t bytes) {
    const Signature signature{kind, DType::Bf16, sizes, bytes};
    return modelled_seconds(signature, cluster) - kernel_seconds(kind, signature, cluster.device);
  };
  CHECK(over_library(KernelKind::Route, {3, 65536}, 1 << 20) ==
        about((2 * cluster.device.rates(KernelKind::Route).latency_s) + (64 * 0.2e-6)));
  CHECK(over_library(KernelKind::EmbeddingBackward, {1, 65536}, 1 << 20) == about(0.41e-3, 0.02));
  CHECK(over_library(KernelKind::Matmul, {1, 8192, 4096, 1024, 1}, 1 << 27) == 0);
  GemmSizes padded{{1, 8192, 50304, 1024}, false, true};
  padded.has_tail = true;
  CHECK(over_library(KernelKind::Matmul, padded.list(), 1 << 27) ==
        about(cluster.device.rates(KernelKind::Matmul).latency_s));
}

TEST_CASE("a faster GPU on the same bus is not slower") {
  const std::string job = "llama-3.2-1b --global-batch 32 --target fsdp --dp 8 --cluster ";
  CHECK(predicted(job + "l40s:8", "step_time_s") < predicted(job + "l4:8", "step_time_s"));
  // No GPU's preset has a bus that is far from the others' of its generation.
  const auto gather_s = [](const std::string& gpu) {
    return modelled_seconds({CommKind::AllGather, DType::Bf16, {8}, 1 << 28},
                            load_cluster(gpu + ":8"));
  };
  for (const char* gpu : {"l40s", "l4", "rtx-4090", "a10"})
    CHECK(gather_s(gpu) == about(gather_s("a100-pcie"), 0.15));
}

TEST_CASE("one host's slow bus is not fitted into a preset") {
  const Scratch scratch;
  std::string table = "gpu,link,collective,ranks,ranks_per_node,bytes,time_us,source\n";
  for (const char* row : {"2,2,268435456,13500", "4,4,268435456,200000", "8,8,268435456,900000"})
    table += std::string("a10,pcie,all_reduce,") + row + ",mine\n";
  const Json report = json_of(
      {"calibrate", "presets", scratch.file("slow.csv", table), "-o", scratch.path("fit.json")});
  check_holds(report["left_out"].dump(), {R"("rows":2)", "too few hosts"});
}

}  // namespace
}  // namespace tp_plan::testing
