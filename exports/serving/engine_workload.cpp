#include "exports/serving/engine_workload.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "exports/plan_facts.hpp"
#include "exports/vllm_limits.hpp"

namespace tp_plan {

void check_engine_workload(const ExportWorkload& request) {
  if (request.workload.expert_capacity) throw Obstacle("experts drop tokens past a capacity");
  const Inference& inference = inference_of(request.workload);
  const std::int64_t context = context_length(request.model);
  if (inference.input_len + inference.output_len <= context) return;
  const std::int64_t output = std::min(inference.output_len, context / 2);
  throw Obstacle(
      fmt::format("a request has {} tokens, and the model {} positions; more take a config whose "
                  "rope_scaling and max_position_embeddings allow them",
                  inference.input_len + inference.output_len, context),
      {.input_len = std::min(inference.input_len, context - output), .output_len = output});
}

void check_fused_kernels(const ExportWorkload& request) {
  const DeviceSpec& device = request.cluster.device;
  if (is_before_ampere(device))
    throw Obstacle(
        fmt::format("its kernels need Ampere or later, and the GPU is a {}", device.name));
  if (device.kind == DeviceKind::Gpu && request.workload.dtype == DType::Fp32)
    throw Obstacle("its attention kernels have no fp32", {.dtype = DType::Bf16});
}

void check_cache_dtype(const ExportWorkload& request) {
  const DType cache = inference_of(request.workload).kv_dtype;
  if (cache != DType::Fp8 && request.model.type == "deepseek_v4")
    throw Obstacle("its usual kernels for deepseek_v4 keep the KV cache only in fp8",
                   {.kv_dtype = DType::Fp8});
  if (cache == DType::Fp8 || cache == request.workload.dtype) return;
  if (cache != DType::Nvfp4)
    throw Obstacle(fmt::format("the KV cache is in {}, which is neither fp8, nvfp4 nor the dtype",
                               name_of(cache)),
                   {.kv_dtype = request.workload.dtype});
  const auto is_unusual = [](const Operator& op) {
    return op.attends() && op.kind != OpKind::Attention;
  };
  if (request.cluster.device.architecture != Architecture::Blackwell ||
      std::ranges::any_of(request.graph.ops, is_unusual))
    throw Obstacle("it reads a KV cache in nvfp4 only in plain attention, on the B200's family",
                   {.kv_dtype = DType::Fp8});
}

std::string stage_layers_text(const Plan& plan, const ModelFacts& model) {
  return fmt::format("{}", fmt::join(config_layers(plan.layout, model.spec), ","));
}

const char* torch_dtype(DType dtype) {
  if (dtype == DType::Fp32) return "float32";
  return dtype == DType::Fp16 ? "float16" : "bfloat16";
}

}  // namespace tp_plan
