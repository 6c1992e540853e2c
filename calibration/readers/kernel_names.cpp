#include "calibration/readers/kernel_names.hpp"

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "calibration/readers/log_fields.hpp"
#include "core/names.hpp"

namespace tp_plan {
namespace {

struct KernelRule {
  std::string_view kind;
  std::vector<std::string_view> parts;  // of the name, in lower case
  /// Whether only the function's own name counts. Libraries such as CUTLASS and ATen have one
  /// function for many kernels, and tell them apart by its template arguments.
  bool is_of_function = false;
};

const std::vector<KernelRule>& collective_rules() {
  static const std::vector<KernelRule> rules = {
      {"all_reduce", {"allreduce"}}, {"reduce_scatter", {"reducescatter"}},
      {"all_gather", {"allgather"}}, {"all_to_all", {"alltoall"}},
      {"broadcast", {"broadcast"}},  {"send_receive", {"send", "recv"}},
      {"reduce", {"reduce"}},        {"gather", {"gather"}},
      {"scatter", {"scatter"}}};
  return rules;
}

/// The first rule that matches decides.
const std::vector<KernelRule>& kernel_rules() {
  static const std::vector<KernelRule> rules = {
      {kExpertExchangeKernels, {"deep_ep::", "hybrid_ep::", "::internode", "::intranode"}, true},
      // Transformer Engine's own collectives, which overlap with its GEMMs.
      {"reduce_scatter", {"userbuffers_fp16_sum_inplace_gpu_rr_rs", "_gpu_mc_rs"}, true},
      {"all_gather", {"userbuffers"}, true},
      {"loss",
       {"cross_entropy", "crossentropy", "nll_loss", "log_softmax", "logsoftmax",
        "online_softmax"}},
      // Inductor names a pointwise kernel after all its neighbours, GEMMs and attention included.
      {"elementwise", {"triton_poi_", "triton_per_", "triton_red_"}, true},
      {"attention", {"flash", "fmha", "sdpa", "attn", "attention"}},
      {"recurrence", {"delta_rule", "_chunk_scan", "_chunk_state", "_state_passing", "chunk_kda"}},
      {kConvolutionKernels,
       {"convolution", "implicit_gemm", "fprop", "scudnn", "winograd", "bn_fw", "bn_bw",
        "batch_norm", "nchw"}},
      {"optimizer", {"multi_tensor_apply", "adam"}},
      {"elementwise", {"swiglu", "geglu", "gelu", "rotary", "rope", "layer_norm", "rmsnorm"}, true},
      {"copies", {"transpose", "cast", "quantize"}, true},
      {"matmul", {"gemm", "nvjet", "cublas", "matmul", "cijk_", "gemv", "triton_tem_"}},
      {"routing",
       {"permute", "topk", "sort", "moe", "router", "expert", "_to_fused", "reduce_fused",
        "fused_mapping", "dispatch_layout"},
       true},
      {"softmax", {"softmax"}},
      {"copies", {"copy", "memcpy", "memset", "fillfunctor", "chunk_cat"}},
      {"elementwise",
       {"at::native", "elementwise", "norm", "dropout", "embedding", "act_kernel", "triton_"}}};
  return rules;
}

std::string_view kind_by_rules(std::span<const KernelRule> rules, std::string_view name) {
  const std::string_view function = name.substr(0, name.find_first_of("<("));
  for (const KernelRule& rule : rules) {
    const auto matches = [&](std::string_view part) {
      return mentions(rule.is_of_function ? function : name, part);
    };
    if (std::ranges::any_of(rule.parts, matches)) return rule.kind;
  }
  return kOtherKernels;
}

}  // namespace

std::string_view kind_of_kernel(std::string_view name, std::string_view collective) {
  const std::string plain = replace_all(lower_case(name), "(anonymous namespace)::", "");
  if (!mentions(plain, "nccl") && !mentions(plain, "rccl"))
    return kind_by_rules(kernel_rules(), plain);
  const std::string_view stated =
      kind_by_rules(collective_rules(), replace_all(lower_case(collective), "_", ""));
  return stated != kOtherKernels ? stated : kind_by_rules(collective_rules(), plain);
}

}  // namespace tp_plan
