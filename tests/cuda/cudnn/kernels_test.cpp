#include <doctest/doctest.h>

#include <nlohmann/json.hpp>

#include "backend/cuda/cudnn/cudnn_attention.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "cost/own_kernels.hpp"

// What the planner assumes of cuDNN, against the real library. It compiles each kernel, for a GPU
// that is absent.

namespace tp_plan::cuda {
namespace {

struct AbsentGpu {
  std::string_view preset;
  int capability;
  int shared_kib;  // that a block can have

  [[nodiscard]] DeviceSpec device() const {
    return load_cluster(std::string(preset) + ":1").device;
  }

  [[nodiscard]] std::string properties() const {
    Json all = Json::parse(R"({"warpSize": 32, "maxSharedMemoryPerBlock": 49152,
        "reservedSharedMemoryPerBlock": 1024, "maxRegistersPerSM": 65536, "regsPerBlock": 65536,
        "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048,
        "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2147483647, 65535, 65535],
        "smClockRateKHz": 1700000, "memClockRateKHz": 2600000, "l2CacheSize": 50000000,
        "supportCoopLaunch": 1, "pciDeviceId": 0, "cudaDeviceId": 0, "isTccDriver": 0,
        "driverVer": 13000})");
    all.update({{"deviceName", preset},
                {"deviceVer", 10 * capability},
                {"multiProcessorCount", device().multiprocessors},
                {"totalGlobalMem", device().memory_bytes},
                {"maxSharedMemoryPerBlockOptin", 1024 * shared_kib}});
    return all.dump();
  }

  [[nodiscard]] bool fuses(const AttentionSize& size) const {
    return can_fuse(size, DType::Bf16, {}, device().widest_fused_head);
  }

  /// It throws if cuDNN has no such kernel.
  [[nodiscard]] std::int64_t workspace_bytes(const AttentionSize& size, bool backward) const {
    const FusedShape shape{.batch = size.batch,
                           .seq = size.seq,
                           .heads = size.kv_heads * size.group,
                           .kv_heads = size.kv_heads,
                           .head_size = size.head_size,
                           .value_size = size.value_size};
    return cudnn_workspace_bytes(shape, backward ? Direction::Backward : Direction::Forward,
                                 capability, properties());
  }
};

constexpr AbsentGpu kA100{"a100", 80, 163};
constexpr AbsentGpu kL40s{"l40s", 89, 99};
constexpr AbsentGpu kH100{"h100", 90, 227};
constexpr AbsentGpu kB200{"b200", 100, 227};

TEST_CASE("cuDNN asks for no more workspace than is planned") {
  constexpr AttentionSize kLlama{1, 4096, 8, 4, 128};
  for (const AbsentGpu& gpu : {kA100, kL40s, kH100, kB200}) {
    CAPTURE(gpu.capability);
    CHECK(gpu.workspace_bytes(kLlama, true) <= own_fused_workspace_bytes(kLlama, true));
  }
  for (const AttentionSize& size :
       {AttentionSize{4, 1024, 12, 1, 64}, AttentionSize{64, 130, 4, 8, 64, 128}}) {
    const std::int64_t wanted = kA100.workspace_bytes(size, true);
    CHECK(wanted <= own_fused_workspace_bytes(size, true));
    CHECK(wanted > 0.9 * own_fused_workspace_bytes(size, true));
  }
  CHECK(kH100.workspace_bytes(kLlama, false) <= own_fused_workspace_bytes(kLlama, false));
}

TEST_CASE("cuDNN has kernels for queries, keys and values that are columns of one matrix") {
  constexpr AttentionSize kLlama{2, 2048, 8, 4, 128};
  constexpr std::int64_t kJoined = std::int64_t{32 + 8 + 8} * 128;
  FusedShape shape{.batch = 2, .seq = 2048, .heads = 32, .kv_heads = 8, .head_size = 128};
  shape.query_stride = shape.key_stride = shape.value_stride = kJoined;
  const auto check = [&](const AbsentGpu& gpu, Direction direction) {
    CAPTURE(gpu.capability);
    CHECK(cudnn_workspace_bytes(shape, direction, gpu.capability, gpu.properties()) <=
          own_fused_workspace_bytes(kLlama, direction == Direction::Backward));
  };
  check(kH100, Direction::Backward);  // with dense gradients
  shape.query_gradient_stride = shape.key_gradient_stride = shape.value_gradient_stride = kJoined;
  for (const AbsentGpu& gpu : {kA100, kH100, kB200}) {
    check(gpu, Direction::Forward);
    check(gpu, Direction::Backward);
  }
}

TEST_CASE("cuDNN has a backward kernel for each wide head that a preset fuses") {
  int fused = 0;
  for (const AbsentGpu& gpu : {kA100, kL40s, kH100, kB200}) {
    for (const AttentionSize& size :
         {AttentionSize{1, 2048, 8, 2, 256}, AttentionSize{1, 2048, 8, 2, 160},
          AttentionSize{1, 2048, 8, 1, 192, 128}, AttentionSize{1, 2048, 8, 1, 160, 96}}) {
      if (!gpu.fuses(size)) continue;
      CAPTURE(gpu.capability);
      CAPTURE(size.head_size);
      CHECK(gpu.workspace_bytes(size, true) <= own_fused_workspace_bytes(size, true));
      ++fused;
    }
  }
  CHECK(fused == 4);
}

}  // namespace
}  // namespace tp_plan::cuda
