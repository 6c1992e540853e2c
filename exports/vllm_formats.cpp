#include "exports/vllm_formats.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "exports/serving/engine_workload.hpp"
#include "models/huggingface/quantisation.hpp"
#include "planner/target_rules.hpp"
#include "planner/weight_storage.hpp"

namespace tp_plan {
namespace {

bool is_among(const std::string& word, const std::vector<std::string>& words) {
  return std::ranges::count(words, word) > 0;
}

/// Only FlashInfer reads a cache in NVFP4, and outside B200's family only with its older kernels.
std::string nvfp4_cache_obstacle(const Graph& graph, const ModelFacts& model,
                                 const DeviceSpec& device) {
  if (device.is_amd() || is_before_ampere(device)) return "on a " + device.name;
  const bool has_newest = device.architecture == Architecture::Blackwell;
  for (const Operator& op : graph.ops) {
    if (!op.attends()) continue;
    if (op.kind != OpKind::Attention) return "in this model's kind of attention";
    const std::int64_t head = graph.input_shape(op, 0).back();
    if (head != graph.input_shape(op, 2).back()) return "with keys and values of two sizes";
    if (head != 128 && head != 256 && head != 512 && (head != 64 || !has_newest))
      return fmt::format("with heads of {} on a {}", head, device.name);
  }
  return model.spec.has_sinks && !has_newest ? "with sinks on a " + device.name : "";
}

void check_vllm_cache(const ExportWorkload& request) {
  const Workload& workload = request.workload;
  const DeviceSpec& device = request.cluster.device;
  const DType cache = inference_of(workload).kv_dtype;
  const RequestChange plain_cache{.kv_dtype = workload.dtype};
  if (cache != DType::Fp8 && request.model.type == "deepseek_v4")
    throw Obstacle("its usual kernels for deepseek_v4 keep the KV cache only in fp8",
                   {.kv_dtype = DType::Fp8});
  if (cache != DType::Fp8 && cache != DType::Nvfp4 && cache != workload.dtype)
    throw Obstacle(fmt::format("the KV cache is in {}, which is neither fp8, nvfp4 nor the dtype",
                               name_of(cache)),
                   plain_cache);
  if (cache == DType::Fp8 && is_before_ampere(device))
    throw Obstacle(fmt::format("no attention kernel for a {} reads a KV cache in fp8", device.name),
                   plain_cache);
  if (cache != DType::Nvfp4) return;
  if (workload.dtype == DType::Fp32)
    throw Obstacle("its kernels for a KV cache in nvfp4 have no fp32", plain_cache);
  if (const std::string where = nvfp4_cache_obstacle(request.graph, request.model, device);
      !where.empty())
    throw Obstacle("no attention kernel reads a KV cache in nvfp4 " + where,
                   is_before_ampere(device) ? plain_cache : RequestChange{.kv_dtype = DType::Fp8});
}

/// NVIDIA's GPUs widen a format that they lack inside the GEMM. On AMD's only experts in MXFP4 have
/// such a kernel, and any other matrix is unpacked whole, which is not what is priced.
void check_amd_format(DType format, bool of_experts, const DeviceSpec& device, RequestChange fix) {
  if (!device.is_amd() || !is_block_scaled(format) || device.computes_in(format) ||
      (of_experts && format == DType::Mxfp4))
    return;
  throw Obstacle(fmt::format("on the {} it only emulates {}, by unpacking whole matrices",
                             device.name, name_of(format)),
                 std::move(fix));
}

void check_vllm_checkpoint(const ExportWorkload& request, const std::string& method) {
  const Graph& graph = request.graph;
  const DType dtype = request.workload.dtype;
  const DeviceSpec& device = request.cluster.device;
  const bool is_old = is_before_ampere(device);
  if (imposed_dtype(graph, request.workload))
    throw Obstacle(fmt::format("it keeps the formats of a checkpoint that {} has quantised, and "
                               "none of them is fp8",
                               method),
                   {.dtype = DType::Bf16});
  const bool needs_ampere = is_among(method, {"mxfp4", "fbgemm_fp8"}) ||
                            has_matrices_in(graph, DType::Mxfp4) ||
                            has_matrices_in(graph, DType::Mxfp8) ||
                            (method == "modelopt" && has_matrices_in(graph, DType::Fp8) &&
                             !has_matrices_in(graph, DType::Nvfp4));
  if (is_volta(device) ? !is_among(method, {"gptq", "bitsandbytes"}) : is_old && needs_ampere)
    throw Obstacle(
        fmt::format("its kernels for {} need a later GPU than a {}", method, device.name));
  if (device.is_amd() && method == "bitsandbytes")
    throw Obstacle("it has no bitsandbytes on AMD's GPUs");
  for (const Tensor& tensor : graph.tensors) {
    if (tensor.quantised && tensor.quantised->format)
      check_amd_format(*tensor.quantised->format, tensor.of_experts, device, {});
  }
  if (method == "mxfp4" && dtype != DType::Bf16)
    throw Obstacle("its kernels for mxfp4 need bf16", {.dtype = DType::Bf16});
  if (method != "bitsandbytes" && dtype == DType::Fp32)
    throw Obstacle(fmt::format("its kernels for {} have no fp32", method),
                   {.dtype = is_old ? DType::Fp16 : DType::Bf16});
}

}  // namespace

bool is_volta(const DeviceSpec& device) {
  // Older files state no architecture.
  return device.architecture == Architecture::Volta ||
         (is_before_ampere(device) && device.name.find("V100") != std::string::npos);
}

void check_vllm_formats(const ExportWorkload& request) {
  const Workload& workload = request.workload;
  const DeviceSpec& device = request.cluster.device;
  check_vllm_cache(request);
  if (workload.dtype == DType::Fp16 &&
      is_among(request.model.type, {"gemma2", "gemma3", "gemma3_text", "glm4"}))
    throw Obstacle(fmt::format("{} overflows in fp16", request.model.type),
                   {.dtype = is_before_ampere(device) ? DType::Fp32 : DType::Bf16});
  const auto is_unpacked_expert = [](const Tensor& tensor) {
    return tensor.of_experts && tensor.dims.size() == 3 && !tensor.quantised;
  };
  if (workload.precision() == DType::Fp16 && device.architecture == Architecture::Blackwell &&
      std::ranges::any_of(request.graph.tensors, is_unpacked_expert))
    throw Obstacle(fmt::format("its kernel for experts on the {} needs bf16", device.name),
                   {.dtype = DType::Bf16});
  if (replaces_checkpoint(request.graph, workload)) {
    check_amd_format(workload.precision(), false, device,
                     {.dtype = device.computes_in(DType::Mxfp4) ? DType::Mxfp4 : DType::Fp8});
  } else if (const std::string method = frozen_quantisation(request.graph); !method.empty()) {
    check_vllm_checkpoint(request, method);
  }
}

/// As it loads, vLLM converts 16-bit weights to fp8 or to an MX format. Its NVFP4 GEMMs need scales
/// for the activations, which only a calibrated checkpoint has.
bool needs_other_checkpoint(const Export& request) {
  const Workload& workload = request.plan.workload;
  return replaces_checkpoint(request.plan.graph, workload) &&
         (request.model.is_quantised || workload.precision() == DType::Nvfp4);
}

void add_vllm_formats(const Export& request, Flags& flags) {
  const Workload& workload = request.plan.workload;
  const bool is_other = needs_other_checkpoint(request);
  flags.add("--dtype", torch_dtype(workload.dtype));
  flags.add_if(workload.quantised && !request.model.is_quantised && !is_other, "--quantization",
               name_of(workload.precision()));
  // With "auto", vLLM would use the KV cache dtype that the checkpoint asks for.
  const char* const plain =
      is_other || checkpoint_cache_dtype(request.plan.graph) ? torch_dtype(workload.dtype) : "auto";
  const DType cache = inference_of(workload).kv_dtype;
  flags.add("--kv-cache-dtype", is_quantised(cache) ? name_of(cache) : plain);
}

}  // namespace tp_plan
