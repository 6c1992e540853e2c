#include "cost/signature.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "core/arithmetic.hpp"
#include "cost/frameworks/target.hpp"
#include "cost/hardware/cluster.hpp"
#include "cost/own_kernels.hpp"
#include "program/kernel_sizes.hpp"

namespace tp_plan {
namespace {

/// Lists the levels up to the first that holds the whole group.
Shape span_of(const Group& group, const Cluster& cluster) {
  Shape members;
  for (const Link& link : cluster.links) {
    members.push_back(cluster.spans_all(link) ? group.size()
                                              : group.members_per_domain(link.devices));
    if (members.back() == group.size()) break;
  }
  return members;
}

bool stays_inside(const Peer& peer, const Link& link, const Cluster& cluster) {
  if (cluster.spans_all(link)) return true;
  if (peer.period > 0) {
    const bool repeats_alike = peer.period >= cluster.devices || peer.period % link.devices == 0;
    return link.devices % peer.period == 0 ||
           (repeats_alike && peer.first_rank / link.devices == peer.last_rank / link.devices);
  }
  if (peer.turn != 0) return Group{{peer.ring}}.members_per_domain(link.devices) == peer.ring.size;
  const RankStride widest =
      peer.offset != 0 ? RankStride{2, std::abs(peer.offset)}
                       : std::ranges::max(peer.first, peer.second, {}, &RankStride::stride);
  return Group{{widest}}.members_per_domain(link.devices) == widest.size;
}

Signature transfer_signature(const Transfer& transfer, const Cluster& cluster) {
  Signature signature{CommKind::SendReceive, DType::Byte, {}, 0};
  for (const auto& message : {transfer.send, transfer.receive}) {
    if (!message) continue;
    int level = 0;
    while (level + 1 < length(cluster.links) &&
           !stays_inside(message->peer, cluster.links[level], cluster))
      ++level;
    if (level >= signature.sizes.size()) signature.sizes = Shape::filled(level, 1) + Shape{2};
    signature.bytes = std::max(signature.bytes, message->bytes);
  }
  return signature;
}

/// Turns the signature of a GEMM into that of the fused or grouped GEMM which another framework
/// launches for it.
void join_gemm(const Kernel& kernel, const Traits& traits, Signature& signature) {
  const auto* options = std::get_if<MatmulOptions>(&kernel.options);
  if (options == nullptr) return;
  GemmSizes sizes = GemmSizes::of(signature.sizes);
  if (options->transpose_a && kernel.outputs[0].accumulate)
    signature.usage.purpose = Purpose::Gradients;
  if (kernel.routing) {
    signature.usage.purpose = Purpose::Experts;
    if (traits.grouped_experts) sizes.launches_each = false;
  }
  if (options->joint_share != 1) {
    // The fused GEMMs share the one operand that lacks the fused side: b if that is m, a if it is
    // n, and the result if it is k. That operand's bytes count only once.
    const int side = options->joint_side;
    const std::array sides = {&sizes.m, &sizes.n, &sizes.k};
    const Operand& shared = side == 2 ? kernel.outputs[0] : kernel.inputs[1 - side];
    const std::int64_t once =
        shared.layout.bytes_of(sizes.batch * *sides[(side + 1) % 3] * *sides[(side + 2) % 3]);
    const std::int64_t own = signature.bytes - (shared.accumulate ? 2 * once : once);
    const double share = signature.usage.share = options->joint_share;
    *sides[side] = std::llround(static_cast<double>(*sides[side]) / share);
    signature.bytes = once + std::llround(static_cast<double>(own) / share);
  }
  signature.sizes = sizes.list();
}

Usage transfer_usage(const Transfer& transfer) {
  if (transfer.usage != Usage{}) return transfer.usage;
  const std::optional<Message>& message = transfer.send ? transfer.send : transfer.receive;
  if (message && message->peer.period > 0) return {Purpose::Pipeline};
  return {message && message->peer.turn != 0 ? Purpose::Context : Purpose::Tensor};
}

/// The type whose peak rate applies to the kernel.
DType compute_dtype(const Kernel& kernel) {
  if (const auto* matmul = std::get_if<MatmulOptions>(&kernel.options))
    return matmul->quantised.value_or(kernel.inputs[0].layout.dtype);
  if (std::holds_alternative<AttentionOptions>(kernel.options) || is_sparse(kernel.kind))
    return kernel.inputs[0].layout.dtype;
  return kernel.kind == KernelKind::Stall ? DType::Fp32 : kernel.outputs[0].layout.dtype;
}

std::int64_t host_traffic(const Kernel& kernel, const Mesh& mesh) {
  std::int64_t bytes = 0;
  for (const std::vector<Operand>* operands : {&kernel.inputs, &kernel.outputs}) {
    for (const Operand& operand : *operands) {
      if (operand.ref.on_host)
        bytes += largest_shard_bytes(operand.layout, mesh) * (operand.accumulate ? 2 : 1);
    }
  }
  return bytes;
}

Signature kernel_signature(const Kernel& kernel, const Mesh& mesh) {
  const KernelWork& work = *info_of(kernel.kind).work;
  return {
      kernel.kind, compute_dtype(kernel),     work.sizes(kernel, mesh), work.bytes(kernel, mesh),
      {},          host_traffic(kernel, mesh)};
}

int least_sizes(const Signature& signature) {
  return signature.communicates() ? 1
                                  : info_of(std::get<KernelKind>(signature.kind)).work->least_sizes;
}

/// Files write the dtype of a message's raw bytes as fp8.
constexpr DType kBytesInFiles = DType::Fp8;

}  // namespace

std::string_view Signature::name() const {
  return std::visit([](auto value) { return name_of(value); }, kind);
}

Usage usage_of(const Action& communication) {
  const auto* collective = std::get_if<Collective>(&communication);
  return collective != nullptr ? collective->usage
                               : transfer_usage(std::get<Transfer>(communication));
}

Signature signature_of(const Action& action, const Mesh& mesh, Platform platform) {
  const Cluster& cluster = platform.cluster;
  const Traits& traits = platform.target.traits;
  if (const auto* kernel = std::get_if<Kernel>(&action)) {
    Signature signature = kernel_signature(*kernel, mesh);
    if (!traits.own_backend) join_gemm(*kernel, traits, signature);
    // Engines round the queries to the type of an fp8 cache, and multiply in it.
    if (kernel->kind == KernelKind::PagedAttention &&
        kernel->inputs[1].layout.dtype == DType::Fp8 && is_hopper_or_later(cluster.device))
      signature.dtype = DType::Fp8;
    if (const auto* attention = std::get_if<AttentionOptions>(&kernel->options))
      signature.usage.drops = !traits.own_backend && attention->dropout.probability > 0;
    if (traits.own_backend && cluster.device.kind == DeviceKind::Gpu)
      add_own_sizes(*kernel, mesh, signature);
    return signature;
  }
  // A reservation takes no time, so it is priced as a stall with a count of zero.
  if (std::holds_alternative<Reservation>(action))
    return {KernelKind::Stall, DType::Fp32, stall_sizes({.count = 0})};
  if (const auto* collective = std::get_if<Collective>(&action)) {
    return {collective->kind, collective->dtype,
            collective->kind == CommKind::HostCopy ? Shape{1} : span_of(collective->group, cluster),
            collective->routing
                ? collective->routing->expected_rows * collective->chunk_bytes()
                : std::max(collective->source_bytes(), collective->destination_bytes()),
            traits.own_backend ? Usage{} : collective->usage};
  }
  Signature signature = transfer_signature(std::get<Transfer>(action), cluster);
  if (!traits.own_backend) signature.usage = usage_of(action);
  return signature;
}

double wire_bytes(const Signature& signature) {
  return static_cast<double>(signature.bytes) *
         wire_share(std::get<CommKind>(signature.kind), static_cast<int>(signature.sizes.back()));
}

Json signature_json(const Signature& signature) {
  Json node = {{"kind", signature.name()},
               {"dtype", name_of(signature.dtype == DType::Byte ? kBytesInFiles : signature.dtype)},
               {"sizes", std::vector(signature.sizes.begin(), signature.sizes.end())},
               {"bytes", signature.bytes}};
  if (signature.host_bytes > 0) node["host_bytes"] = signature.host_bytes;
  return node;
}

Signature read_signature(const JsonNode& node) {
  Signature signature;
  if (const auto communication = enum_from<CommKind>(node["kind"].text())) {
    signature.kind = *communication;
  } else {
    signature.kind = node["kind"].choice<KernelKind>();
  }
  signature.dtype = node["dtype"].choice<DType>();
  if (signature.communicates() && signature.dtype == kBytesInFiles) signature.dtype = DType::Byte;
  signature.bytes = node["bytes"].integer(0, kLargestSize);
  if (const auto on_host = node.find("host_bytes"))
    signature.host_bytes = on_host->integer(0, kLargestSize);
  const auto sizes = node["sizes"].items();
  const int positive = least_sizes(signature);
  if (std::ssize(sizes) < positive || sizes.size() > kMaxRank) {
    node["sizes"].fail(fmt::format("has {} entries", sizes.size()),
                       fmt::format("give from {} to {}", positive, kMaxRank));
  }
  for (const JsonNode& size : sizes) {
    const bool counts = signature.communicates() || signature.sizes.size() < positive;
    signature.sizes.push_back(size.integer(counts ? 1 : 0, kLargestSize));
  }
  return signature;
}

}  // namespace tp_plan
