#include "exports/vllm_families.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <string_view>

namespace tp_plan {
namespace {

constexpr std::array<std::string_view, 8> kTypesWithoutLora = {
    "kimi_k25",           "kimi_k3", "kimi_linear", "mimo_v2_flash", "minimax_m3_vl",
    "minimax_m3_vl_text", "step3p5", "step3p7"};

/// DeepSeek's sparse attention, in its latent and its compressed form.
void check_sparse_kernels(const ExportWorkload& request) {
  const DeviceSpec& device = request.cluster.device;
  const Architecture own = device.architecture;
  if (own != Architecture::Unstated && own < Architecture::Hopper)
    throw Obstacle(fmt::format(
        "its kernels for DeepSeek's sparse attention need Hopper or later, and the GPU is a {}",
        device.name));
  const bool has_fp8_cache = inference_of(request.workload).kv_dtype == DType::Fp8;
  if (has_fp8_cache && request.workload.dtype == DType::Fp16)
    throw Obstacle("its kernels for sparse attention need bf16 beside a KV cache in fp8",
                   {.dtype = DType::Bf16});
  if (own == Architecture::BlackwellRtx && !has_fp8_cache)
    throw Obstacle(
        fmt::format("on the {} it keeps the KV cache of sparse attention only in fp8", device.name),
        {.kv_dtype = DType::Fp8});
}

}  // namespace

void check_vllm_family(const ExportWorkload& request) {
  const ModelFacts& model = request.model;
  const TransformerSpec& spec = model.spec;
  if (spec.compressed || (spec.latent && spec.indexer)) check_sparse_kernels(request);
  const DeviceSpec& device = request.cluster.device;
  const bool has_delta_rule = spec.recurrent && spec.recurrent->kind != Recurrence::Mamba2;
  if ((has_delta_rule || spec.indexer) && device.kind == DeviceKind::Gpu &&
      request.workload.dtype == DType::Fp32)
    throw Obstacle(fmt::format("its kernels for {} have no fp32",
                               has_delta_rule ? "the delta rule" : "sparse attention"),
                   {.dtype = is_before_ampere(device) ? DType::Fp16 : DType::Bf16});
  if (model.adapters && std::ranges::count(kTypesWithoutLora, model.outer_type) > 0)
    throw Obstacle(
        fmt::format("its {} takes no adapters; merge them into the checkpoint", model.outer_type));
}

void add_vllm_family(const Export& request, Script& script) {
  const TransformerSpec& spec = request.model.spec;
  const Plan& plan = request.plan;
  Flags& flags = script.flags;
  // By default, most families would keep the state in the type of the activations.
  flags.add_if(spec.recurrent.has_value(), "--mamba-ssm-cache-dtype", "float32");
  // vLLM would choose FlashAttention, and stop at its lack of fp8 for such heads.
  flags.add_if(spec.value_size > 0 && spec.value_size != spec.head_size &&
                   inference_of(plan.workload).kv_dtype == DType::Fp8,
               "--attention-backend", "TRITON_ATTN_DIFFKV");
  if (request.model.type == "mistral4") {
    flags.add("--config-format", "mistral");
    script.paragraphs.emplace_back(
        "vLLM has this family only in Mistral's own format, so the checkpoint needs its "
        "params.json "
        "and its consolidated weights.");
  }
  if (request.model.has_own_code || request.model.outer_type.starts_with("kimi_"))
    script.paragraphs.emplace_back(
        "The checkpoint comes with Python code, which its tokenizer may need. If vLLM asks for it "
        "and you trust that code, pass --trust-remote-code to this script.");
}

}  // namespace tp_plan
