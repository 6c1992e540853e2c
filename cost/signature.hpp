#pragma once

#include <compare>
#include <cstdint>
#include <string_view>
#include <variant>

#include "io/json.hpp"
#include "program/instruction.hpp"

namespace tp_plan {

struct Platform;

/// All that an instruction's time depends on. Prices are computed from it, and measurements are
/// keyed by it.
struct Signature {
  std::variant<KernelKind, CommKind> kind;
  DType dtype{};
  /// For a kernel, program/kernel_sizes.hpp defines the sizes. For communication they count the
  /// group's members under each link level, innermost first: {8, 32} is 32 ranks in nodes of 8.
  Shape sizes;
  /// A kernel's traffic to memory, or a collective's larger buffer, as nccl-tests counts it.
  std::int64_t bytes = 0;
  Usage usage{};
  std::int64_t host_bytes = 0;  // the part of a kernel's traffic that is to the host's memory

  [[nodiscard]] std::string_view name() const;
  [[nodiscard]] bool communicates() const { return std::holds_alternative<CommKind>(kind); }
  /// In either direction.
  [[nodiscard]] bool copies_to_host() const { return kind == decltype(kind)(CommKind::HostCopy); }
  friend auto operator<=>(const Signature&, const Signature&) = default;
};

/// The signature of an action on the rank with the largest shards.
Signature signature_of(const Action& action, const Mesh& mesh, Platform platform);

/// What a collective or a transfer is for.
Usage usage_of(const Action& communication);

/// The bytes that one rank sends in a collective or a transfer, by a bandwidth-optimal algorithm.
double wire_bytes(const Signature& signature);

Json signature_json(const Signature& signature);
Signature read_signature(const JsonNode& node);

}  // namespace tp_plan
